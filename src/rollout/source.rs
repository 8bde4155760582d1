//! Who samples: the training ranks themselves, or a server. The rest of a rollout is the same for both.

use super::Generator;
use crate::engine::{CompletionQueue, Engine, Model};
use crate::error::Result;
use crate::model::GenerationSize;

pub(super) type Queue<'run> = Box<dyn CompletionQueue + 'run>;

pub(crate) trait RolloutSource<'run> {
    /// Collective. Returns a queue that samples from the policy's present weights. The policy must not be updated while it is open.
    /// The inner error is this rank's alone.
    fn open(
        &mut self,
        generator: &Generator<'run>,
        engine: &mut Engine,
        policy: &mut Model,
        size: GenerationSize,
    ) -> Result<Result<Queue<'run>>>;
}

/// The training ranks sample from the trainer's own weights, which are gathered only while a queue is open.
pub(crate) struct TrainerRanks;

impl<'run> RolloutSource<'run> for TrainerRanks {
    fn open(
        &mut self,
        generator: &Generator<'run>,
        engine: &mut Engine,
        policy: &mut Model,
        size: GenerationSize,
    ) -> Result<Result<Queue<'run>>> {
        Ok(Ok(Box::new(generator.start_batch(engine, policy, size)?)))
    }
}
