//! Applies an objective to batches, with or without its gradient.

use tch::Tensor;

use super::Metrics;
use super::reference::{Reference, Scores};
use crate::data::{Example, Hand, Split, deal};
use crate::engine::{Engine, LogProbs, Model};
use crate::error::Result;
use crate::objective::Objective;
use crate::recipe::Recipe;
use crate::report::Reporter;
use crate::torch::upload;

/// With no update to wait for, a batch need only be large enough to fill packs.
pub(super) const SCORED_BY_A_RANK_AT_ONCE: usize = 32;

pub(super) fn hands(engine: &Engine, micro_tokens: usize, batch: &[Example]) -> Result<Vec<Hand>> {
    deal(batch, micro_tokens, engine.group.rank, engine.group.size)
}

/// The models, and the objective that judges them.
pub(super) struct Learner<'run> {
    pub policy: Model,
    pub reference: Option<Reference<'run>>,
    pub engine: &'run mut Engine,
    pub objective: Box<dyn Objective>,
    pub recipe: &'run Recipe,
    pub micro_tokens: usize,
}

/// The loss and each metric, for each example of some batches, over all ranks.
#[derive(Default)]
pub(super) struct Tally {
    pub by_example: Vec<Vec<f64>>,
    weight: f64,
}

impl Learner<'_> {
    /// With `learn`, the gradient of the batch's mean loss is added to the policy's.
    pub fn measure(&mut self, batch: &[Example], learn: bool) -> Result<Tally> {
        let Self { engine, policy, objective, .. } = self;
        let hands = hands(engine, self.micro_tokens, batch)?;
        let scores =
            self.reference.as_mut().map(|reference| reference.score(engine, batch, &hands)).transpose()?;
        // Cached values may come from other packs, and so differ in rounding from those of the very same weights.
        let mirrors_policy = policy.updates() == 0
            && self.reference.as_ref().is_some_and(|reference| reference.is_policy_at_start)
            && scores.as_ref().is_some_and(|scores| scores.from_cache);
        let weight: f64 = batch.iter().map(|example| objective.weight(example)).sum();
        let of_balancing = Some(self.recipe.train.router_aux_loss).filter(|&factor| learn && factor > 0.0);
        let columns = 1 + objective.metrics().len() + usize::from(of_balancing.is_some());
        let mut measured = Vec::new();
        for hand in &hands {
            let mut loss = |logprobs: &LogProbs| {
                let reference = match &scores {
                    Some(_) if mirrors_policy => Some(logprobs.detached()?),
                    Some(scores) => Some(of_hand(scores, hand, logprobs)?),
                    None => None,
                };
                let mut terms = objective.evaluate(logprobs, reference.as_ref())?;
                if let Some((factor, balancing)) = of_balancing.zip(logprobs.balancing.as_ref()) {
                    // Every example counts alike in it, whatever it counts for in the objective.
                    let means =
                        balancing.f_view([hand.examples.len() as i64, -1])?.f_mean_dim(1, false, None)?;
                    let own = means.f_mul_scalar(weight / batch.len() as f64)?;
                    terms[0] = terms[0].f_add(&own.f_mul_scalar(factor)?)?;
                    terms.push(own);
                }
                measured.push((hand, Tensor::f_stack(&terms, 1)?.f_detach()?));
                Ok(terms[0].f_sum(None)?.f_div_scalar(weight)?)
            };
            if learn {
                engine.forward_backward(policy, &hand.pack, loss)?;
            } else if let logprobs = engine.logprobs(policy, &hand.pack)?
                && !hand.examples.is_empty()
            {
                let _ = loss(&logprobs)?;
            }
        }
        // Reading them earlier would make the host wait for the device in the middle of a pass.
        let mut table = vec![0.0; batch.len() * columns];
        for (hand, terms) in measured {
            for (&index, values) in hand.examples.iter().zip(Vec::<Vec<f64>>::try_from(terms)?) {
                table[index * columns..][..columns].copy_from_slice(&values);
            }
        }
        Ok(Tally { by_example: engine.group.sum(&table)?.chunks(columns).map(Vec::from).collect(), weight })
    }

    /// Held-out metrics, or `None` if some rank came to want to stop.
    pub fn evaluate(
        &mut self,
        held_out: &Split,
        wants_stop: impl Fn() -> bool,
        report: &dyn Reporter,
    ) -> Result<Option<Metrics>> {
        let (mut all, rows) = (Tally::default(), held_out.len() as u64);
        for batch in held_out.batches(SCORED_BY_A_RANK_AT_ONCE * self.engine.group.size) {
            if self.engine.group.any([wants_stop()])? == [true] {
                return Ok(None);
            }
            let tally = self.measure(&batch, false)?;
            all.by_example.extend(tally.by_example);
            all.weight += tally.weight;
            report.progress("evaluating", all.by_example.len() as u64, rows, "rows");
        }
        let mut metrics = self.means(&all, "eval_");
        metrics.insert("eval_examples".into(), rows.into());
        Ok(Some(metrics))
    }

    pub fn means(&self, tally: &Tally, prefix: &str) -> Metrics {
        let names = ["loss"]
            .iter()
            .chain(self.objective.metrics())
            .chain(&["aux_loss"])
            .take(tally.by_example.first().map_or(0, Vec::len));
        let mean =
            |column: usize| tally.by_example.iter().map(|values| values[column]).sum::<f64>() / tally.weight;
        names.enumerate().map(|(column, name)| (format!("{prefix}{name}"), mean(column).into())).collect()
    }
}

fn of_hand(scores: &Scores, hand: &Hand, like: &LogProbs) -> Result<LogProbs> {
    let values: Vec<f32> =
        hand.examples.iter().flat_map(|&index| &scores.by_example[index]).copied().collect();
    Ok(LogProbs::new(upload(&values, like.tokens().device())?, &hand.pack))
}
