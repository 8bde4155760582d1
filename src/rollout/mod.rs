//! Rollouts: the policy samples completions for prompts, and rewards grade them.
//!
//! `RolloutSampler` (sampler.rs) turns a step's prompts into a `RolloutBatch` (batch.rs) of training examples. It has a
//! `RolloutRunner` (in_flight.rs) make a group of `Trajectory`s (trajectory.rs) for each prompt, has rewards/ grade them, and has the
//! objective turn the rewards into advantages.
//!
//! The tokens come from a `RolloutSource` (source.rs): the ranks' own `Generator` (generator.rs), or the vLLM server of server/.
//! episodes/ runs the tools between turns. bulk.rs samples for a whole file, outside any training.

mod batch;
mod bulk;
mod episode;
mod episodes;
#[cfg(test)]
mod exchange_benchmark;
mod generator;
mod group;
mod in_flight;
mod metrics;
mod request;
mod rewards;
mod sampler;
mod server;
mod source;
mod stop_rules;
mod trajectory;

pub(crate) use batch::{RolloutBatch, SampledAhead};
pub(crate) use bulk::BulkJob;
pub(crate) use episodes::EpisodeRunner;
pub(crate) use generator::{Generator, end_tokens, sample_seed};
pub(crate) use group::PromptGroup;
pub(crate) use in_flight::RolloutRunner;
pub(crate) use metrics::{metric_names, metrics};
pub(crate) use request::RolloutRequest;
pub(crate) use rewards::{Grades, Judge, PromptRow, Question, RewardModel, Rewards, Rollout, opening_tag};
pub(crate) use sampler::{PendingGroups, RolloutModels, RolloutSampler};
pub(crate) use server::{SamplingServer, name_file_of};
pub(crate) use source::{RolloutSource, TrainerRanks};
pub(crate) use stop_rules::StopRules;
pub use trajectory::Completion;
pub(crate) use trajectory::Trajectory;
