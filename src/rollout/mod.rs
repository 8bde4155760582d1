//! Rollouts: the policy samples completions for prompts, and rewards grade them.

mod bulk;
mod episode;
mod episode_runner;
#[cfg(test)]
mod exchange_benchmark;
mod generator;
mod group;
mod metrics;
mod rewards;
mod sampler;
mod stop_rules;
mod transcript;

pub(crate) use bulk::BulkJob;
pub(crate) use episode_runner::EpisodeRunner;
pub use generator::Completion;
pub(crate) use generator::{Generator, Sample, sample_seed};
pub(crate) use group::PromptGroup;
pub(crate) use metrics::{metric_names, metrics};
pub(crate) use rewards::{Grades, PromptRow, RewardModel, Rewards, Rollout};
pub(crate) use sampler::{RolloutBatch, RolloutModels, RolloutSampler};
