//! The measures that need only the two models' log-probs: loss, preference accuracy and KL divergence.

use super::interval::{Paired, share_of_win};
use crate::data::Example;
use crate::engine::{Engine, Model};
use crate::error::Result;
use crate::pack::{Divergence, HeadOutput};
use crate::reporter::Reporter;

/// Two models' scores for each completion of one row: the sum of its log-probs, or a reward model's score.
#[derive(Clone)]
pub(super) struct ScoredRow<'set> {
    pub example: &'set Example,
    pub before: Vec<f64>,
    pub after: Vec<f64>,
}

/// Collective. Returns the score of each completion of each of `examples`.
pub(super) fn scores(
    engine: &mut Engine,
    model: &mut Model,
    examples: &[Example],
    micro_tokens: usize,
    report: &dyn Reporter,
) -> Result<Vec<Vec<f64>>> {
    let is_classifier = model.spec.classifier.is_some();
    let mut all = Vec::new();
    for batch in examples.chunks(engine.scoring_batch_size()) {
        let micro_batches = engine.micro_batches(&model.spec, batch, micro_tokens)?;
        for (example, values) in batch.iter().zip(engine.score_batch(model, batch, &micro_batches)?) {
            let mut values = values.into_iter().map(f64::from);
            let counts = example.scored_counts().map(|tokens| if is_classifier { 1 } else { tokens });
            all.push(counts.map(|count| values.by_ref().take(count).sum()).collect());
        }
        report.progress("scoring", all.len() as u64, examples.len() as u64, "rows");
    }
    Ok(all)
}

/// Returns the cross-entropy for each token of the completions that are wanted: the chosen ones, or those that are labelled good.
pub(super) fn loss(rows: &[ScoredRow]) -> Paired {
    let mut losses = Paired::default();
    for ScoredRow { example, before, after } in rows {
        for (index, tokens) in example.scored_counts().enumerate() {
            if example.labels().get(index).copied().unwrap_or(index == 0) {
                let tokens = tokens as f64;
                losses.add_weighted(
                    example.prompt_key,
                    -before[index] / tokens,
                    -after[index] / tokens,
                    tokens,
                );
            }
        }
    }
    losses
}

/// Returns the share of pairs in which training has favoured the chosen completion over the rejected one. That is the accuracy of
/// DPO's implicit reward, whose sign does not depend on beta. A model that has not changed ties, and so has a half.
///
/// A labelled completion counts as right if training has moved it in its label's direction. Both labels weigh the same in all, so
/// a model that makes everything less likely gains nothing.
pub(super) fn preference_accuracy(rows: &[ScoredRow]) -> Paired {
    let labels = rows.iter().flat_map(|row| row.example.labels());
    let counts = [false, true].map(|label| labels.clone().filter(|&&own| own == label).count() as f64);
    let mut accuracy = Paired::default();
    for ScoredRow { example, before, after } in rows {
        let gain = |index: usize| after[index] - before[index];
        if example.labels().is_empty() && after.len() == 2 {
            accuracy.add(example.prompt_key, 0.5, share_of_win(gain(0), gain(1)));
        }
        for (index, &is_good) in example.labels().iter().enumerate().take(after.len()) {
            let share = share_of_win(if is_good { gain(index) } else { -gain(index) }, 0.0);
            accuracy.add_weighted(example.prompt_key, 0.5, share, counts[usize::from(!is_good)]);
        }
    }
    accuracy
}

/// Returns the share of pairs in which each model by itself scores the chosen completion higher.
pub(super) fn ranking_accuracy(rows: &[ScoredRow]) -> Paired {
    let mut accuracy = Paired::default();
    for ScoredRow { example, before, after } in rows.iter().filter(|row| row.after.len() == 2) {
        accuracy.add(
            example.prompt_key,
            share_of_win(before[0], before[1]),
            share_of_win(after[0], after[1]),
        );
    }
    accuracy
}

/// Collective. Returns for each of `examples` the mean of KL(`model` || `other`) over its scored tokens. It is exact over the whole
/// vocabulary, where a sampled token's log-ratio would only estimate it.
pub(super) fn mean_kl(
    engine: &mut Engine,
    model: &mut Model,
    other: &mut Model,
    examples: &[Example],
    micro_tokens: usize,
) -> Result<Vec<f64>> {
    let mut means = Vec::new();
    for batch in examples.chunks(engine.scoring_batch_size()) {
        let mut micro_batches = engine.micro_batches(&model.spec, batch, micro_tokens)?;
        micro_batches.iter_mut().for_each(|own| own.pack.head_output = HeadOutput::Hidden);
        let heads = engine.teacher_heads(other, micro_batches.iter().map(|own| &own.pack))?;
        let reverse_kl = HeadOutput::Divergence(Divergence { beta: 1.0, temperature: 1.0 });
        micro_batches.iter_mut().for_each(|own| own.pack.head_output = reverse_kl);

        let mut values = Vec::new();
        for (micro_batch, head) in micro_batches.iter().zip(heads) {
            model.teacher = head;
            values.push((micro_batch, engine.logprobs(model, &micro_batch.pack)?.tokens().shallow_clone()));
        }
        model.teacher = None;
        let counts: Vec<usize> = batch.iter().map(|example| example.scored_counts().sum()).collect();
        let mut all = engine.group.sum_tensor(&engine.in_batch_order(&counts, values)?)?.into_iter();
        means.extend(counts.iter().map(|&count| all.by_ref().take(count).sum::<f64>() / count as f64));
    }
    Ok(means)
}
