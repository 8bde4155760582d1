//! The set-up of a run, and the one training loop. It serves any objective through that objective's `Requirements`.
//!
//! `setup::train` opens the `Inputs`, finds the point to resume from, plans the memory and loads the models.
//! `Trainer` then runs the loop, in which `Learner` computes each batch's loss and update.

mod advance_scoring;
mod cache_limit;
mod checks;
mod datasets;
mod evaluation;
mod frozen;
mod health;
mod inputs;
mod learner;
mod loading;
mod metric_sums;
mod policy;
mod python_functions;
mod saving;
mod setup;
mod shared_base;
mod sources;
#[cfg(test)]
mod tests;
mod trainer;
mod warnings;

pub(crate) use cache_limit::apply_cache_limit;
pub(crate) use datasets::Datasets;
pub(crate) use frozen::FrozenModel;
pub(crate) use inputs::{InputNeeds, Inputs, first_rank_first};
pub(crate) use learner::{Learner, PackLimits};
pub(crate) use policy::ChatFormat;
pub(crate) use python_functions::load_functions;
pub(crate) use setup::{RunSummary, ServerResources, train};
pub(crate) use shared_base::SharedBase;
pub(crate) use sources::{PolicyUse, SourceOpener};
pub use trainer::Outcome;
pub(crate) use trainer::StepHook;
