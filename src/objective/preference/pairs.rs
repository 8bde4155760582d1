//! A micro-batch of pairs, in the quantities that preference losses are written with.

use tch::Tensor;

use crate::data::Example;
use crate::engine::LogProbs;
use crate::error::Result;
use crate::objective::LossInputs;
use crate::objective::loss_inputs::PairValues;
use crate::recipe::{DpoSettings, ModelRole};

pub(super) struct Pairs<'step> {
    pub inputs: &'step LossInputs<'step>,
    pub settings: &'step DpoSettings,
    /// The policy's log-prob of each sequence, weighted as `dpo.ld_alpha` says.
    logps: Tensor,
    /// `logps` minus the reference's, or `logps` itself in a run without a reference.
    log_ratios: Tensor,
}

/// The log-probs of one pair's completions, from a pass without gradients.
#[derive(Clone, Copy)]
pub(super) struct PrescoredPair {
    pub chosen: f32,
    pub rejected: f32,
}

impl<'step> Pairs<'step> {
    pub fn new(
        inputs: &'step LossInputs<'step>,
        settings: &'step DpoSettings,
        has_reference: bool,
    ) -> Result<Self> {
        let policy = inputs.policy;
        // A pair's completions are neighbours, so `sequence ^ 1` is the other one.
        let weight = |sequence: usize, index| ld_weight(settings, index, policy.counts()[sequence ^ 1]);
        let weights = settings.ld_alpha.map(|_| policy.per_token(weight)).transpose()?;
        let sums = |model: &LogProbs| match &weights {
            Some(weights) => model.sum_by_sequence(&(model.tokens() * weights)),
            None => model.sums(),
        };

        let logps = sums(policy)?;
        let log_ratios = if has_reference {
            &logps - sums(inputs.logprobs_of(ModelRole::REFERENCE)?)?
        } else {
            logps.shallow_clone()
        };
        Ok(Self { inputs, settings, logps, log_ratios })
    }

    /// Returns the policy's log-prob of each completion.
    pub fn logps(&self) -> PairValues {
        PairValues::split(self.inputs, &self.logps)
    }

    /// Returns the policy's log-prob of each completion, divided by its number of tokens.
    pub fn mean_logps(&self) -> Result<PairValues> {
        Ok(PairValues::split(self.inputs, &(&self.logps / self.inputs.policy.lengths()?)))
    }

    /// Returns `log(policy / reference)` for each completion.
    pub fn log_ratios(&self) -> PairValues {
        PairValues::split(self.inputs, &self.log_ratios)
    }

    /// Returns each completion's log-ratio, divided by its number of tokens.
    pub fn mean_log_ratios(&self) -> Result<PairValues> {
        Ok(PairValues::split(self.inputs, &(&self.log_ratios / self.inputs.policy.lengths()?)))
    }

    /// Returns DPO's implicit rewards, which are the log-ratios times `dpo.beta`.
    pub fn rewards(&self) -> PairValues {
        PairValues::split(self.inputs, &(&self.log_ratios * self.settings.beta))
    }

    /// Scales sums over each pair's tokens, so that their mean over the batch's pairs is the mean over its chosen
    /// tokens. With `with_prompts`, the tokens of scored prompts count too.
    pub fn mean_over_tokens(&self, sums: &Tensor, with_prompts: bool) -> Tensor {
        let tokens = |pair: &Example| {
            let prompt_tokens = if with_prompts && pair.scores_prompt { pair.prompt.len() - 1 } else { 0 };
            prompt_tokens + pair.completions[0].len()
        };
        let batch = self.inputs.batch;
        sums * (batch.len() as f64 / batch.iter().map(tokens).sum::<usize>() as f64)
    }

    /// Returns a model's log-probs for every pair of the batch. They exist under `LossScope::SortedBatch`, and under
    /// `LossScope::BatchTokens` with WPO.
    pub fn prescored(&self, role: ModelRole) -> Vec<PrescoredPair> {
        let sum = |own: &[f32], other: &[f32]| {
            let weighted = |(index, logp)| logp * ld_weight(self.settings, index, other.len());
            own.iter().enumerate().map(weighted).sum()
        };
        self.prescored_tokens(role)
            .map(|(chosen, rejected)| PrescoredPair {
                chosen: sum(chosen, rejected),
                rejected: sum(rejected, chosen),
            })
            .collect()
    }

    /// Returns WPO's weight of each pair (Zhou et al., 2024), which says how likely the policy is to sample it.
    pub fn wpo_weights(&self) -> Result<Option<Tensor>> {
        let policy = self.inputs.policy;
        let Some(log_sum_squared_probs) = &policy.log_sum_squared_probs else { return Ok(None) };
        let aligned = policy.tokens().detach() - log_sum_squared_probs;
        let means = policy.sum_by_sequence(&aligned)? / policy.lengths()?;
        Ok(Some(self.inputs.sum_by_example(&means)?.exp()))
    }

    /// Returns the batch's mean WPO weight, for a loss that the batch has only one of.
    pub fn mean_wpo_weight(&self) -> f64 {
        let mean = |tokens: &[f32]| f64::from(tokens.iter().sum::<f32>()) / tokens.len() as f64;
        let weight = |(chosen, rejected)| (mean(chosen) + mean(rejected)).exp();
        self.prescored_tokens(ModelRole::POLICY).map(weight).sum::<f64>() / self.inputs.batch.len() as f64
    }

    /// Yields the token log-probs of each pair's chosen and rejected completion.
    fn prescored_tokens(&self, role: ModelRole) -> impl Iterator<Item = (&[f32], &[f32])> {
        let pairs = self.inputs.batch.iter().zip(self.inputs.prescored_by(role));
        pairs.map(|(pair, tokens)| tokens.split_at(pair.completions[0].len()))
    }
}

/// LD-DPO (Liu et al., 2024) discounts the tokens beyond the other completion's length.
fn ld_weight(settings: &DpoSettings, index: usize, other_length: usize) -> f32 {
    settings.ld_alpha.filter(|_| index >= other_length).unwrap_or(1.0) as f32
}
