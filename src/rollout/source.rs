//! Where trajectories come from. The training loop knows only the trait, and so not who samples.

use super::request::RolloutRequest;
use super::{EpisodeRunner, Generator, Trajectory};
use crate::engine::{Engine, Model};
use crate::error::{Error, Result};

/// Every rank makes the same calls, in the same order.
pub(crate) trait RolloutSource {
    /// Takes the policy's current weights, for all requests from now on.
    fn update_weights(&mut self, engine: &mut Engine, policy: &mut Model) -> Result<()>;

    fn submit(&mut self, requests: Vec<RolloutRequest>);

    /// Collective. Waits for all submitted requests, and returns their trajectories in the same order.
    fn collect(&mut self, engine: &mut Engine, policy: &mut Model) -> Result<Vec<Trajectory>>;
}

/// The training ranks themselves sample, from the trainer's own weights.
pub(crate) struct TrainerRanks<'run> {
    generator: Generator<'run>,
    episodes: Option<EpisodeRunner<'run>>,
    submitted: Vec<RolloutRequest>,
    weights_version: u64,
}

impl<'run> TrainerRanks<'run> {
    pub fn new(generator: Generator<'run>, episodes: Option<EpisodeRunner<'run>>) -> Self {
        Self { generator, episodes, submitted: Vec::new(), weights_version: 0 }
    }
}

impl RolloutSource for TrainerRanks<'_> {
    /// Nothing is copied, since `collect` gathers the weights and frees them again before training needs the memory.
    fn update_weights(&mut self, _: &mut Engine, policy: &mut Model) -> Result<()> {
        self.weights_version = policy.updates();
        Ok(())
    }

    fn submit(&mut self, requests: Vec<RolloutRequest>) {
        self.submitted.extend(requests);
    }

    fn collect(&mut self, engine: &mut Engine, policy: &mut Model) -> Result<Vec<Trajectory>> {
        if policy.updates() != self.weights_version {
            return Err(Error::Failure(
                "the policy has changed while rollouts were waiting, which is a bug in zrl".into(),
            ));
        }
        let requests = std::mem::take(&mut self.submitted);
        if let Some(episodes) = &self.episodes {
            return episodes.run(&self.generator, engine, policy, &requests);
        }
        let prompts: Vec<_> = requests.iter().map(RolloutRequest::prompt).collect();
        self.generator.generate(engine, policy, &prompts)
    }
}
