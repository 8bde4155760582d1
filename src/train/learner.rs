//! Applies an objective to batches, with or without its gradient.

use tch::Tensor;

use crate::data::{Example, HeadOutput, MicroBatch, Split};
use crate::engine::{AdamW, Engine, LogProbs, Model};
use crate::error::Result;
use crate::objective::{LossInputs, Objective, Preview};
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::train::Metrics;
use crate::train::micro_batches::{self, SCORED_BY_A_RANK_AT_ONCE, micro_batches, read_as};
use crate::train::reference::{Reference, Scores};
use crate::train::sampler::Sampler;

/// The models, and the objective that judges them.
pub(crate) struct Learner<'run> {
    pub policy: Model,
    pub reference: Option<Reference<'run>>,
    /// Set if the policy writes the answers that it learns from.
    pub sampler: Option<Sampler<'run>>,
    pub engine: &'run mut Engine,
    pub objective: Box<dyn Objective>,
    pub recipe: &'run Recipe,
    pub micro_tokens: usize,
}

/// The loss and each metric of some batches, over all ranks.
#[derive(Default)]
pub(crate) struct MetricSums {
    /// Each with its row.
    pub by_example: Vec<(u64, Vec<f64>)>,
    divisors: Vec<f64>,
}

pub(crate) struct Evaluation {
    pub metrics: Metrics,
    /// For each held-out pair, by how much its chosen answer is ahead. Other rows have none.
    pub margins: Vec<f64>,
}

/// A batch that has been dealt, with all that stays the same over its updates.
struct PreparedBatch {
    examples: Vec<Example>,
    divisors: Vec<f64>,
    micro_batches: Vec<MicroBatch>,
    scores: Option<Scores>,
    previews: Vec<Preview>,
    /// For each hand, the policy's log-probs at the first update.
    old_logprobs: Vec<Option<LogProbs>>,
}

impl Learner<'_> {
    /// Returns the gradient's mean norm too. The first update whose norm is not finite is the last.
    pub fn learn(&mut self, batch: &[Example], adamw: &AdamW) -> Result<(MetricSums, f64)> {
        let (mut prepared, mut sums, mut norm) = (self.prepare(batch)?, MetricSums::default(), 0.0_f64);
        let updates = if self.sampler.is_some() { self.recipe.grpo.iterations } else { 1 };
        for _ in 0..updates {
            sums.add(self.measure(&mut prepared, true)?);
            norm += self.engine.step(&mut self.policy, adamw)? / updates as f64;
            if !norm.is_finite() {
                break;
            }
        }
        Ok((sums, norm))
    }

    /// `None` if some rank came to want to stop.
    pub fn evaluate(
        &mut self,
        held_out: &Split,
        wants_stop: impl Fn() -> bool,
        report: &dyn Reporter,
    ) -> Result<Option<Evaluation>> {
        let (mut sums, mut samples, mut done, rows) =
            (MetricSums::default(), Vec::new(), 0, held_out.len() as u64);
        let size = match self.objective.couples_examples() {
            true => self.recipe.train.batch_size,
            false => SCORED_BY_A_RANK_AT_ONCE * self.engine.group.size,
        };
        for batch in held_out.batches(size) {
            if self.engine.group.any([wants_stop()])? == [true] {
                return Ok(None);
            }
            if let Some(sampler) = &mut self.sampler {
                samples.extend(sampler.sample(self.engine, &mut self.policy, &batch, None)?);
            } else {
                let mut prepared = self.prepare(&batch)?;
                sums.add(self.measure(&mut prepared, false)?);
            }
            done += batch.len() as u64;
            report.progress("evaluating", done, rows, "rows");
        }
        let metrics =
            self.sampler.as_ref().map_or_else(|| self.means(&sums), |sampler| sampler.metrics(&samples));
        let metrics = metrics.into_iter().chain([("examples".into(), rows.into())]);
        Ok(Some(Evaluation {
            metrics: metrics.map(|(name, value)| (format!("eval_{name}"), value)).collect(),
            margins: self
                .objective
                .margin()
                .into_iter()
                .flat_map(|metric| sums.by_example.iter().map(move |(_, values)| values[1 + metric]))
                .collect(),
        }))
    }

    pub fn means(&self, sums: &MetricSums) -> Metrics {
        let names = ["loss"].into_iter().chain(self.objective.metrics()).chain(["aux_loss"]);
        let sum = |column: usize| sums.by_example.iter().fold(0.0, |sum, (_, values)| sum + values[column]);
        let mean = |(column, &divisor): (usize, &f64)| (divisor > 0.0).then(|| sum(column) / divisor);
        let mut means: Vec<_> = sums.divisors.iter().enumerate().map(mean).collect();
        self.objective.complete(&mut means);
        names.zip(means).filter_map(|(name, mean)| Some((name.into(), mean?.into()))).collect()
    }

    fn prepare(&mut self, batch: &[Example]) -> Result<PreparedBatch> {
        let (examples, divisors) = (self.objective.select(batch), self.objective.divisors(batch));
        let (micro_batches, scores) = self.partition(&examples)?;
        let mut previews = Vec::new();
        if let Some(previewed) = self.objective.to_preview(&examples) {
            let other = (previewed != examples).then(|| self.partition(&previewed)).transpose()?;
            let (micro_batches, scores) = other
                .as_ref()
                .map_or((&micro_batches, &scores), |(micro_batches, scores)| (micro_batches, scores));
            let ours = micro_batches::score(self.engine, &mut self.policy, &previewed, micro_batches)?;
            let theirs = scores.iter().flat_map(|scores| scores.by_example.clone());
            previews.extend(
                ours.into_iter().zip(theirs).map(|(policy, reference)| Preview { policy, reference }),
            );
        }
        Ok(PreparedBatch {
            old_logprobs: micro_batches.iter().map(|_| None).collect(),
            examples,
            divisors,
            micro_batches,
            scores,
            previews,
        })
    }

    /// This rank's packs, and the reference's log-probs.
    fn partition(&mut self, examples: &[Example]) -> Result<(Vec<MicroBatch>, Option<Scores>)> {
        let (mut micro_batches, head_output) =
            (micro_batches(self.engine, self.micro_tokens, examples)?, self.objective.head_output());
        read_as(
            &mut micro_batches,
            if head_output == HeadOutput::WithSquaredProbs { HeadOutput::LogProbs } else { head_output },
        );
        let scores =
            self.reference.as_mut().map(|reference| reference.score(self.engine, examples, &micro_batches));
        read_as(&mut micro_batches, head_output);
        Ok((micro_batches, scores.transpose()?))
    }

    /// With `learn`, the gradient of the batch's loss is added to the policy's.
    fn measure(&mut self, prepared: &mut PreparedBatch, learn: bool) -> Result<MetricSums> {
        let Self { engine, policy, objective, .. } = self;
        let PreparedBatch { examples, micro_batches, scores, previews, .. } = prepared;
        // Cached values may come from other packs, and so differ in rounding from those of the very same weights.
        let mirrors_policy = policy.updates() == 0
            && self.reference.as_ref().is_some_and(|reference| reference.is_policy_at_start)
            && scores.as_ref().is_some_and(|scores| scores.from_cache);
        let of_balancing = Some(self.recipe.train.router_aux_loss).filter(|&factor| learn && factor > 0.0);
        let (mut divisors, sequences) =
            (prepared.divisors.clone(), examples.iter().map(Example::sequences).sum::<usize>() as f64);
        divisors.extend(of_balancing.map(|_| sequences));
        let mut measured = Vec::new();
        for (micro_batch, old_logprobs) in micro_batches.iter().zip(&mut prepared.old_logprobs) {
            let mut loss = |logprobs: &LogProbs| {
                let reference = match &*scores {
                    Some(_) if mirrors_policy => Some(logprobs.detached()?),
                    Some(scores) => Some(of_hand(scores, micro_batch, logprobs)?),
                    None => None,
                };
                let (members, reference) = (&micro_batch.examples, reference.as_ref());
                let seen = LossInputs {
                    step: examples,
                    members,
                    policy: logprobs,
                    reference,
                    old_logprobs: old_logprobs.as_ref(),
                    previews,
                };
                let mut terms = objective.evaluate(&seen)?;
                if let Some((factor, aux_loss)) = of_balancing.zip(logprobs.aux_loss.as_ref()) {
                    // Every sequence counts alike in it, whatever it counts for in the objective.
                    let own = seen.by_example(aux_loss)?;
                    terms[0] = terms[0].f_add(&own.f_mul_scalar(factor * divisors[0] / sequences)?)?;
                    terms.push(own);
                }
                old_logprobs.get_or_insert(logprobs.detached()?);
                measured.push((micro_batch, Tensor::f_stack(&terms, 1)?.f_detach()?));
                Ok(terms[0].f_sum(None)?.f_div_scalar(divisors[0])?)
            };
            if learn {
                engine.forward_backward(policy, &micro_batch.pack, loss)?;
            } else if let logprobs = engine.logprobs(policy, &micro_batch.pack)?
                && !micro_batch.examples.is_empty()
            {
                let _ = loss(&logprobs)?;
            }
        }
        // Reading them earlier would make the host wait for the device in the middle of a pass.
        let mut table = vec![vec![0.0; divisors.len()]; examples.len()];
        for (micro_batch, terms) in measured {
            micro_batch
                .examples
                .iter()
                .zip(Vec::<Vec<f64>>::try_from(terms)?)
                .for_each(|(&index, values)| table[index] = values);
        }
        let table = engine.group.sum(&table.concat())?;
        let rows = examples.iter().zip(table.chunks(divisors.len()));
        Ok(MetricSums {
            by_example: rows.map(|(example, values)| (example.row, values.into())).collect(),
            divisors,
        })
    }
}

impl MetricSums {
    fn add(&mut self, other: Self) {
        self.by_example.extend(other.by_example);
        self.divisors.resize(other.divisors.len(), 0.0);
        self.divisors.iter_mut().zip(other.divisors).for_each(|(sum, divisor)| *sum += divisor);
    }
}

fn of_hand(scores: &Scores, micro_batch: &MicroBatch, like: &LogProbs) -> Result<LogProbs> {
    let values = micro_batch.examples.iter().flat_map(|&index| &scores.by_example[index]).copied();
    Ok(LogProbs::new(like.constants(values)?, &micro_batch.pack))
}
