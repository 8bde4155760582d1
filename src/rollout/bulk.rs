//! Samples for all prompts of a data set, on all ranks, without ever letting a rank's batch run empty.
//!
//! Each rank takes every `n`th prompt. Between decoding steps the ranks exchange what they have finished, so that
//! completions can be written in order while the rest is still being generated.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::trajectory::Trajectory;
use super::{Generator, sample_seed};
use crate::data::Split;
use crate::engine::{
    CompletionQueue, ContinuousBatch, Engine, Generated, Model, Occupancy, Prompt, Sampling,
};
use crate::error::Result;
use crate::model::GenerationSize;
use crate::reporter::Reporter;
use crate::torch::catch_out_of_memory;

/// Several ranks exchange their completions this often. Each exchange makes a rank wait for another's current step,
/// with that step's prefills.
const EXCHANGE_INTERVAL: Duration = Duration::from_secs(1);

/// The completions that are wanted. They are numbered by prompt, and then by sample.
pub(crate) struct BulkJob<'run> {
    pub prompts: &'run Split,
    pub samples: usize,
    pub seed: u64,
    /// The number of leading completions that an earlier run has made.
    pub done: usize,
}

/// The totals of one `BulkJob::run`, over all ranks.
#[derive(Default)]
pub(crate) struct BulkSummary {
    /// The number of leading completions that have been written, by this run or an earlier one.
    pub done: usize,
    pub tokens: usize,
    /// The most sequences that one rank has decoded at once, and the size of its KV cache.
    pub batch_size: usize,
    pub cache_bytes: u64,
    pub occupancy: Occupancy,
}

/// A rank sends this at each exchange, with the completions that it has finished since the last one.
#[derive(Serialize, Deserialize)]
struct RankReport {
    finished: Vec<(usize, Generated)>,
    occupancy: Occupancy,
    wants_stop: bool,
}

impl BulkJob<'_> {
    pub fn completions(&self) -> usize {
        self.prompts.len() * self.samples
    }

    /// Returns the size of one rank's generation.
    fn size(&self, generator: &Generator, ranks: usize) -> GenerationSize {
        let left = self.done / self.samples..self.prompts.len();
        let samples = left.len().div_ceil(ranks) * self.samples;
        let lengths = left.map(|index| self.prompts.get(index).prompt.len()).collect();
        let Sampling { batch_size, max_tokens, .. } = generator.sampling;
        GenerationSize::of_completions(batch_size, samples, lengths, max_tokens)
    }

    /// Collective. Generates until all is done or a rank is asked to stop. Every rank calls `write` with the next completions
    /// in order, each with its number.
    pub fn run(
        &self,
        generator: &Generator,
        engine: &mut Engine,
        model: &mut Model,
        mut write: impl FnMut(Vec<(usize, Trajectory)>) -> Result<()>,
        report: &dyn Reporter,
    ) -> Result<BulkSummary> {
        let weights_version = model.updates();
        let size = self.size(generator, engine.world.size());
        let mut batch = generator.start_batch(engine, model, size)?;
        let world = &engine.world;
        let mut own_prompts =
            (self.done / self.samples..self.prompts.len()).skip(world.rank()).step_by(world.size());
        let interval = if world.size() == 1 { Duration::ZERO } else { EXCHANGE_INTERVAL };

        let began = Instant::now();
        let mut summary = BulkSummary {
            done: self.done,
            batch_size: size.sequences,
            cache_bytes: batch.cache_bytes(),
            ..BulkSummary::default()
        };
        let mut out_of_order = BTreeMap::new();
        let mut wants_stop = false;
        while summary.done < self.completions() && !wants_stop {
            let finished = catch_out_of_memory(|| self.run_for(interval, &mut batch, &mut own_prompts, size));
            batch.serve_other_ranks(finished.as_ref().err())?;
            generator.warn_of_decoding(model);
            let occupancy = std::mem::take(&mut batch.occupancy);
            let own =
                finished.map(|finished| RankReport { finished, occupancy, wants_stop: report.wants_stop() });
            for of_rank in world.all_gather_object(own)? {
                summary.tokens +=
                    of_rank.finished.iter().map(|(_, generated)| generated.tokens.len()).sum::<usize>();
                summary.occupancy.busy_rows += of_rank.occupancy.busy_rows;
                summary.occupancy.all_rows += of_rank.occupancy.all_rows;
                wants_stop |= of_rank.wants_stop;
                out_of_order.extend(of_rank.finished);
            }

            let mut next = Vec::new();
            while let Some(generated) = out_of_order.remove(&summary.done) {
                next.push((summary.done, generator.decode(generated, weights_version)));
                summary.done += 1;
            }
            world.agree(write(next))?;
            let speed = format!("{:.0} tokens/s", summary.tokens as f64 / began.elapsed().as_secs_f64());
            report.progress(
                "generating",
                (summary.done + out_of_order.len()) as u64,
                self.completions() as u64,
                &speed,
            );
        }
        Ok(summary)
    }

    /// Decodes for at least `interval`, or until this rank has nothing left, and returns the completions that have ended.
    fn run_for(
        &self,
        interval: Duration,
        batch: &mut ContinuousBatch,
        prompts: &mut impl ExactSizeIterator<Item = usize>,
        size: GenerationSize,
    ) -> Result<Vec<(usize, Generated)>> {
        let began = Instant::now();
        let mut finished = Vec::new();
        loop {
            // So many wait that a step can fill the batch, even if many sequences end with their first token.
            while batch.waiting() <= 2 * size.sequences
                && let Some(index) = prompts.next()
            {
                let example = self.prompts.get(index);
                for number in (index * self.samples).max(self.done)..(index + 1) * self.samples {
                    let seed = sample_seed(self.seed, 0, example.row, number % self.samples);
                    batch.submit(number, &Prompt { tokens: &example.prompt, seed })?;
                }
            }
            finished.extend(batch.step()?);
            if (batch.is_idle() && prompts.len() == 0) || began.elapsed() >= interval {
                return Ok(finished);
            }
        }
    }
}
