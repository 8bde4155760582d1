//! The set-up of a run, and the one training loop. It serves any objective through that objective's `Requirements`.
//!
//! `setup::train` opens the `Inputs`, finds the point to resume from, plans the memory and loads the models.
//! `Trainer` then runs the loop, in which `Learner` computes each batch's loss and update.

mod advance_scoring;
mod cache_limit;
mod evaluation;
mod frozen;
mod health;
mod inputs;
mod learner;
mod loading;
mod metric_sums;
mod new_sampler;
mod rollouts;
mod saving;
mod setup;
#[cfg(test)]
mod tests;
mod trainer;
mod warnings;

pub(crate) use cache_limit::apply_cache_limit;
pub(crate) use frozen::FrozenModel;
pub(crate) use inputs::datasets::Datasets;
pub(crate) use inputs::open::{InputNeeds, Inputs, first_rank_first, require_same_tokens};
pub(crate) use inputs::policy::ChatFormat;
pub(crate) use inputs::python_functions::{functions_of_every_rank, load_functions};
pub(crate) use inputs::shared_base::SharedBase;
pub(crate) use inputs::sources::{PolicyUse, SourceOpener};
pub(crate) use inputs::trusted_code::NamedCode;
pub(crate) use learner::{Learner, PackLimits};
pub(crate) use new_sampler::{SamplerInputs, new_sampler};
pub(crate) use setup::{RunSummary, ServerResources, train};
pub use trainer::Outcome;
pub(crate) use trainer::StepHook;
