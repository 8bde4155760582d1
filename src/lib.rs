//! Preference training of language models, with every model sharded under one coordinator.
//!
//! [`run_recipe`] does what the command line does. For a loop of your own, use an [`Engine`]:
//!
//! ```no_run
//! use std::path::Path;
//! use zrl::{AdamW, Dtype, Engine, EngineOptions, ModelSource, Pack, Placement, World};
//!
//! # fn main() -> zrl::Result<()> {
//! let world = World::from_env(std::time::Duration::from_secs(300))?;
//! let mut engine = Engine::new(&world, &EngineOptions::default())?;
//! let source = ModelSource::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mut policy = engine.add_trainable(&source, &Placement::default())?;
//!
//! let mut pack = Pack::new();
//! pack.push(&[1, 4093, 198], &[2683, 2])?;
//! engine.forward_backward(&mut policy, &pack, |logprobs| Ok(-logprobs.sums()?.f_sum(None)?))?;
//! engine.step(&mut policy, &AdamW::new(2e-5))?;
//! engine.export(&policy, Path::new("tuned"), Dtype::Auto)
//! # }
//! ```
#![warn(missing_docs)]

#[doc(hidden)]
pub mod cli;
mod data;
mod engine;
mod error;
mod hub;
mod model;
mod objective;
mod ops;
mod recipe;
mod report;
mod serve;
mod storage;
#[cfg(test)]
mod testing;
mod torch;
mod train;

pub use data::Pack;
pub use engine::{AdamW, Counters, Engine, EngineOptions, LogProbs, Model, Placement};
pub use error::{Error, Result};
pub use model::ModelSource;
pub use recipe::{DeviceChoice, Dtype, Method, Offload, Precision, Sharding};
pub use report::{Reporter, Silent};
/// The tensors that a loss is written with.
pub use tch::Tensor;
pub use torch::World;
pub use train::{Outcome, run_recipe};
