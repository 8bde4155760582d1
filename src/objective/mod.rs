//! Training objectives. Each declares what it needs, and computes its loss from log-probs or scores alone.
//!
//! Losses compute on a few small tensors whose shapes they know, so they use tch's operators and read as formulas.

mod definition;
mod distill;
mod grpo;
mod kto;
mod loss_inputs;
mod metric;
mod preference;
mod python_loss;
mod registry;
mod requirements;
mod reward;
mod sft;
pub(crate) mod statistics;

pub(crate) use definition::Objective;
pub(crate) use loss_inputs::{BatchLogProbs, LossInputs};
pub(crate) use metric::{LossTerms, Metric, Reduction};
pub(crate) use python_loss::PythonLoss;
#[cfg(test)]
pub(crate) use registry::apply_defaults;
pub(crate) use registry::{build, check_recipe, recipe_schema, resolve};
#[cfg(test)]
pub(crate) use requirements::PolicySync;
pub(crate) use requirements::{
    BatchSource, EpisodeSettings, FrozenRole, FrozenUse, Requirements, RolloutSettings,
};
