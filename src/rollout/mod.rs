//! Rollouts: the policy samples completions for prompts, and rewards grade them.
//!
//! `RolloutSampler` (sampler.rs) turns a step's prompts into training examples. It asks a `RolloutSource` (source.rs) for a group of
//! `Trajectory`s (trajectory.rs) for each prompt, has rewards/ grade them, and has the objective turn the rewards into advantages.
//!
//! The source on the training ranks uses a `Generator` (generator.rs) for single turns, and an `EpisodeRunner` (episode_runner.rs)
//! where tools answer between turns. The source in server/ has a vLLM server sample instead. bulk.rs samples for a whole file, outside any training.

mod bulk;
mod episode;
mod episode_runner;
#[cfg(test)]
mod exchange_benchmark;
mod generator;
mod group;
mod metrics;
mod request;
mod rewards;
mod sampler;
mod server;
mod source;
mod stop_rules;
mod trajectory;
mod transcript;

pub(crate) use bulk::BulkJob;
pub(crate) use episode_runner::EpisodeRunner;
pub(crate) use generator::{Generator, sample_seed};
pub(crate) use group::PromptGroup;
pub(crate) use metrics::{metric_names, metrics};
pub(crate) use rewards::{Grades, PromptRow, RewardModel, Rewards, Rollout};
pub(crate) use sampler::{RolloutBatch, RolloutModels, RolloutSampler};
pub(crate) use server::SamplingServer;
pub(crate) use source::{RolloutSource, TrainerRanks};
pub use trajectory::Completion;
pub(crate) use trajectory::Trajectory;
