//! How a typical step's rows fall into ranks and passes.

use super::Machine;
use super::Workload;
use crate::data::{ExampleLoad, assign};
use crate::engine::Decoding;
use crate::model::ModelMatmuls;
use crate::objective::RolloutSettings;
use crate::pack::PackSize;
use crate::recipe::GenerationSettings;

#[derive(Clone, Copy)]
pub(super) struct StepShape {
    pub passes: u64,
    /// The mean of the packs that the other ranks wait for.
    pub pack: PackSize,
    /// The sum of all ranks' packs.
    pub total: PackSize,
    /// The step's tokens as `tokens_per_second` counts them.
    pub sequence_tokens: f64,
    pub decoding: Option<Decoding>,
}

impl StepShape {
    /// Returns the shape of a step on rows of the data set. A group of ranks that share their packs counts as one of the `ranks`.
    pub fn of_rows(work: &Workload, matmuls: &ModelMatmuls, pack_tokens: usize, ranks: usize) -> Self {
        let rows = work.rows;
        let mean = rows.mean();
        let per_rank = rows.per_step.div_ceil(ranks);
        let mut passes = per_rank.div_ceil((pack_tokens / mean.cost.max(1)).max(1)) as u64;
        let mut slowest = rows.packed(mean.size * per_rank as f64, per_rank, passes);

        // Whole batches are partitioned as training would, which shows how evenly they split.
        let batches = rows.sample.chunks_exact(rows.per_step);
        let count = batches.len();
        if count > 0 {
            let mut packs = Vec::new();
            for batch in batches {
                let loads: Vec<_> = batch
                    .iter()
                    .map(|row| ExampleLoad { tokens: row.cost, work: matmuls.work(row.size) })
                    .collect();
                let by_rank = assign(&loads, pack_tokens, ranks);
                for pass in 0..by_rank[0].len() {
                    let of_ranks = by_rank.iter().map(|own| &own[pass]);
                    let longest =
                        of_ranks.max_by_key(|pack| pack.iter().map(|&index| loads[index].work).sum::<u64>());
                    let examples = longest.map_or(&[][..], Vec::as_slice);
                    let sum = examples.iter().map(|&index| batch[index].size).sum();
                    packs.push(rows.packed(sum, examples.len(), 1));
                }
            }
            passes = (packs.len() as f64 / count as f64).round() as u64;
            slowest = PackSize::mean(&packs) * (packs.len() as f64 / count as f64);
        }
        Self {
            passes,
            pack: slowest * (1.0 / passes as f64),
            total: rows.packed(
                mean.size * rows.per_step as f64,
                rows.per_step,
                passes.saturating_mul(ranks as u64),
            ),
            sequence_tokens: mean.sequence_tokens as f64 * rows.per_step as f64,
            decoding: None,
        }
    }

    /// Returns the shape of a step on rollouts, all of which run to `generation.max_tokens`.
    pub fn of_rollouts(
        work: &Workload,
        settings: &RolloutSettings,
        generation: &GenerationSettings,
        pack_tokens: usize,
        groups: usize,
        machine: &Machine,
    ) -> Self {
        let prompt = work.rows.mean().size;
        let prompt_tokens = prompt.tokens as usize;
        let completion =
            PackSize::of_positions(prompt_tokens..prompt_tokens + generation.max_tokens).all_scored();
        let samples = work.examples_per_step();
        let prompts_of = |samples: usize| prompt * samples.div_ceil(settings.completions_per_prompt) as f64;
        // Every rank samples, even where several share the packs of training.
        let (sampled, trained) = (samples.div_ceil(machine.ranks), samples.div_ceil(groups));
        let own = prompts_of(trained) + completion * trained as f64;

        let sequence = prompt.tokens + completion.tokens;
        // As in `Example::cost`, every completion gathers its prompt's keys again.
        let cost = own.tokens.max(sequence * trained as f64 / 2.0);
        let passes = ((cost / pack_tokens as f64).ceil() as u64).clamp(1, trained as u64);
        let batches = sampled.div_ceil(generation.batch_size_on(machine.is_gpu));
        let steps = (batches as u64).saturating_mul(generation.max_tokens as u64);
        Self {
            passes,
            pack: own * (1.0 / passes as f64),
            total: prompt * work.rows.per_step as f64 + completion * samples as f64,
            sequence_tokens: sequence * samples as f64,
            decoding: generation.server.is_none().then_some(Decoding {
                prompts: prompts_of(sampled),
                step: completion * (sampled as f64 / steps as f64),
                steps,
            }),
        }
    }
}
