//! Rollouts that have been started. They can be driven to their end at once, or a little at a time while training goes on.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::episodes::{EpisodeRunner, RunningEpisodes};
use super::generator::{Generator, own_part};
use super::request::RolloutRequest;
use super::source::{Queue, RolloutSource};
use super::trajectory::Trajectory;
use crate::engine::{Engine, Generated, Model};
use crate::error::Result;
use crate::model::GenerationSize;
use crate::torch::catch_out_of_memory;

/// A poll samples for at most this long, since the other ranks may be waiting for this one in a collective.
const LONGEST_POLL: Duration = Duration::from_secs(1);

/// All that turns requests into trajectories.
pub(crate) struct RolloutRunner<'run> {
    pub generator: Rc<Generator<'run>>,
    pub episodes: Option<Rc<EpisodeRunner<'run>>>,
    pub source: Box<dyn RolloutSource<'run> + 'run>,
}

/// This rank's part of some requests.
pub(crate) struct InFlight<'run> {
    generator: Rc<Generator<'run>>,
    episodes: Option<Rc<EpisodeRunner<'run>>>,
    /// The requests of all ranks.
    requests: Vec<RolloutRequest>,
    /// The queue is closed as soon as it is done, which frees the KV cache.
    queue: Option<Queue<'run>>,
    /// An error stays here until `finish`, where all ranks learn of it.
    progress: Result<OwnRollouts>,
}

/// One of the two stays empty.
#[derive(Default)]
struct OwnRollouts {
    completions: Vec<Generated>,
    episodes: RunningEpisodes,
}

impl<'run> RolloutRunner<'run> {
    /// Collective. Returns the trajectory of each request.
    pub fn run(
        &mut self,
        engine: &mut Engine,
        policy: &mut Model,
        requests: Vec<RolloutRequest>,
    ) -> Result<Vec<Trajectory>> {
        self.start(engine, policy, requests)?.finish(engine, policy)
    }

    /// Collective. Starts to sample from the policy's present weights, which must not change before `InFlight::finish`.
    pub(super) fn start(
        &mut self,
        engine: &mut Engine,
        policy: &mut Model,
        requests: Vec<RolloutRequest>,
    ) -> Result<InFlight<'run>> {
        let own = &requests[own_part(requests.len(), &engine.world)];
        let prompts: Vec<_> = own.iter().map(RolloutRequest::prompt).collect();
        let sampling = &self.generator.sampling;
        let size = match self.episodes {
            Some(_) => {
                let lengths = prompts.iter().map(|prompt| prompt.tokens.len()).collect();
                GenerationSize::of_episodes(sampling.batch_size, lengths, sampling.max_tokens)
            }
            None => sampling.size(&prompts),
        };

        let mut queue = None;
        let progress = self.source.open(&self.generator, engine, policy, size)?.and_then(|opened| {
            let queue = queue.insert(opened);
            if let Some(runner) = &self.episodes {
                return Ok(OwnRollouts {
                    episodes: runner.begin(own, engine.world.size())?,
                    ..OwnRollouts::default()
                });
            }
            prompts.iter().enumerate().try_for_each(|(id, prompt)| queue.submit(id, prompt))?;
            Ok(OwnRollouts {
                completions: vec![Generated::default(); prompts.len()],
                ..OwnRollouts::default()
            })
        });
        Ok(InFlight {
            generator: self.generator.clone(),
            episodes: self.episodes.clone(),
            requests,
            queue,
            progress,
        })
    }
}

impl InFlight<'_> {
    /// Does the work that needs no waiting for a tool or a server.
    pub fn poll(&mut self) {
        let began = Instant::now();
        while self.advance(false) && began.elapsed() < LONGEST_POLL {}
        if self.has_ended() {
            self.queue = None;
        }
    }

    /// Collective. Waits for all requests, and returns their trajectories in order.
    pub(super) fn finish(mut self, engine: &Engine, policy: &mut Model) -> Result<Vec<Trajectory>> {
        engine.world.enter("the sampling");
        let began = Instant::now();
        if self.queue.as_ref().is_some_and(|queue| queue.is_needed_by_other_ranks()) {
            self.advance_with_other_ranks(engine.world.timeout())?;
        }
        while self.advance(true) {}
        if let Some(queue) = self.queue.take() {
            queue.serve_other_ranks(self.progress.as_ref().err())?;
        }
        policy.was_busy_since(began);

        let Self { generator, episodes, requests, progress, .. } = self;
        generator.warn_of_decoding(policy);
        let (world, version) = (&engine.world, policy.updates());
        match episodes {
            Some(runner) => {
                runner.gather(world, &generator, &requests, progress.map(|own| own.episodes), version)
            }
            None => generator.gather(world, progress.map(|own| own.completions), version),
        }
    }

    /// Does all the work without blocking on Python, which would keep the other ranks from sampling. Standing by counts as progress, so
    /// after `patience` without an answer it gives up, and leaves the waiting to a call that the heartbeat can find stuck.
    fn advance_with_other_ranks(&mut self, patience: Duration) -> Result<()> {
        let mut last_work = Instant::now();
        while !self.has_ended() && last_work.elapsed() < patience {
            if self.advance(false) {
                last_work = Instant::now();
            } else if let (Some(queue), Ok(_)) = (&self.queue, &self.progress) {
                queue.stand_by()?;
            }
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        let (Some(queue), Ok(progress)) = (&self.queue, &self.progress) else { return true };
        queue.is_idle() && !progress.episodes.waits_for_python()
    }

    /// Does one piece of work, and returns whether there was any. If it `may_wait`, there is until all is done.
    fn advance(&mut self, may_wait: bool) -> bool {
        let (false, Some(queue), Ok(progress)) = (self.has_ended(), &mut self.queue, &mut self.progress)
        else {
            return false;
        };
        let outcome = catch_out_of_memory(|| match &self.episodes {
            Some(runner) => runner.advance(&self.generator, &mut **queue, &mut progress.episodes, may_wait),
            None if may_wait || queue.is_ready() => {
                queue.step()?.into_iter().for_each(|(id, generated)| progress.completions[id] = generated);
                Ok(true)
            }
            None => Ok(false),
        });
        outcome.unwrap_or_else(|error| {
            self.progress = Err(error);
            false
        })
    }
}
