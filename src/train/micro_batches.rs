//! A batch as this rank's packs, and a model's values for it on every rank.

use crate::data::{Example, HeadOutput, MicroBatch, partition};
use crate::engine::{Engine, Model};
use crate::error::Result;

/// With no update to wait for, a batch need only be large enough to fill packs.
pub(crate) const SCORED_BY_A_RANK_AT_ONCE: usize = 32;

pub(crate) fn micro_batches(
    engine: &Engine,
    micro_tokens: usize,
    batch: &[Example],
) -> Result<Vec<MicroBatch>> {
    partition(batch, micro_tokens, engine.group.rank, engine.group.size)
}

pub(crate) fn read_as(micro_batches: &mut [MicroBatch], head_output: HeadOutput) {
    micro_batches.iter_mut().for_each(|micro_batch| micro_batch.pack.head_output = head_output);
}

/// For each example, a log-prob for each scored token, less its collisions if the packs ask for those. A reward
/// model gives a score for each answer.
pub(crate) fn score(
    engine: &mut Engine,
    model: &mut Model,
    batch: &[Example],
    micro_batches: &[MicroBatch],
) -> Result<Vec<Vec<f32>>> {
    // Nothing is read until all passes have been given to the device.
    let scored = micro_batches
        .iter()
        .map(|micro_batch| engine.logprobs(model, &micro_batch.pack))
        .collect::<Result<Vec<_>>>()?;
    let count = |example: &Example| match model.spec.classifier {
        Some(_) => example.completions.len(),
        None => example.scored_counts().sum(),
    };
    let mut own: Vec<_> = batch.iter().map(|example| vec![0.0; count(example)]).collect();
    for (micro_batch, logprobs) in micro_batches.iter().zip(scored) {
        let aligned = logprobs
            .log_sum_squared_probs
            .as_ref()
            .map(|log_sum_squared_probs| logprobs.tokens().f_sub(log_sum_squared_probs))
            .transpose()?;
        let mut values = Vec::<f32>::try_from(aligned.as_ref().unwrap_or(logprobs.tokens()))?.into_iter();
        for &index in &micro_batch.examples {
            own[index].iter_mut().zip(&mut values).for_each(|(slot, value)| *slot = f64::from(value));
        }
    }
    // Each value is one rank's and zero elsewhere, so the sum is exact.
    let mut all = engine.group.sum(&own.concat())?.into_iter().map(|value| value as f32);
    Ok(own.iter().map(|slots| all.by_ref().take(slots.len()).collect()).collect())
}
