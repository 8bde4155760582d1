//! Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on completions that are each labelled good or bad.

use tch::Tensor;

use super::{FrozenRole, LossInputs, Objective, Requirements};
use crate::data::{DataKind, Example};
use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::recipe::{KtoLoss, KtoSettings, ModelRole, Recipe};

/// With `data.max_length = "auto"`, a row of the KL estimate may always be this long, which is TRL's default limit.
const MISMATCHED_TOKENS: usize = 1024;

const GOOD: f32 = 1.0;
const BAD: f32 = -1.0;

pub(super) struct Kto {
    settings: KtoSettings,
    max_length: Option<usize>,
}

impl Kto {
    pub fn new(recipe: &Recipe) -> Self {
        Self { settings: recipe.kto.clone(), max_length: recipe.data.max_length.0 }
    }

    fn estimates_kl(&self) -> bool {
        self.settings.loss == KtoLoss::Kto
    }
}

impl Objective for Kto {
    fn name(&self) -> &'static str {
        "kto"
    }

    fn description(&self) -> String {
        "Kahneman-Tversky optimisation".into()
    }

    fn requirements(&self, recipe: &Recipe) -> Requirements {
        Requirements {
            frozen_models: vec![FrozenRole::reference(recipe)],
            // The KL estimate pairs prompts and completions anew in each batch.
            repeats_examples: !self.estimates_kl(),
            ..Requirements::new(DataKind::Labelled, &["kto"])
        }
    }

    fn check(&self, recipe: &Recipe) -> Result<()> {
        if self.estimates_kl() && recipe.train.batch_size < 2 {
            bad_input!("KTO compares the rows of a step, so train.batch_size must be at least 2");
        }
        Ok(())
    }

    /// The margin is a difference between two means, which no single row has, so `margin_metric` stays unset.
    fn metric_names(&self) -> Vec<&'static str> {
        vec!["kl", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"]
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<Vec<Tensor>> {
        let KtoSettings { beta, desirable_weight, undesirable_weight, .. } = self.settings;
        let logps = inputs.policy.sums()?;
        let labels = inputs.policy.constants(inputs.advantages_or_labels())?;
        let is_good = labels.relu();
        let is_bad = (-&labels).relu();

        let rewards = (&logps - inputs.logprobs_of(ModelRole::REFERENCE)?.sums()?) * beta;
        let kl = estimate_kl(inputs);
        let gain = (&rewards - beta * kl) * &labels;
        let loss = (-gain).sigmoid() * (&is_good * desirable_weight + &is_bad * undesirable_weight);

        let margins = labels.zeros_like();
        let kl = labels.full_like(kl);
        let columns =
            [loss, kl, &rewards * &is_good, &rewards * &is_bad, margins, &logps * &is_good, &logps * &is_bad];
        columns.iter().map(|column| inputs.sum_by_example(column)).collect()
    }

    fn divisors(&self, batch: &[Example]) -> Vec<f64> {
        let good = count_labels(batch, GOOD);
        let bad = count_labels(batch, BAD);
        vec![good + bad, good + bad, good, bad, 0.0, good, bad]
    }

    fn derive_metrics(&self, means: &mut [Option<f64>]) {
        if let [_, _, chosen, rejected, margin, ..] = means {
            *margin = chosen.zip(*rejected).map(|(chosen, rejected)| chosen - rejected);
        }
    }

    fn couples_examples(&self) -> bool {
        true
    }

    /// The KL estimate needs each prompt with the completions of the row before it.
    fn examples_to_prescore(&self, batch: &[Example], policy: &ModelSpec) -> Option<Vec<Example>> {
        let mismatched = |(example, previous): (&Example, &Example)| {
            let prompt_tokens = if policy.has_encoder() { 0 } else { example.prompt.len() };
            // A long prompt with another row's long completion could pass both the context and the plan.
            let longer_row = example.length().max(previous.length()).max(MISMATCHED_TOKENS);
            example.with_completions_of(previous, self.max_length.unwrap_or(longer_row) - prompt_tokens)
        };
        let previous = batch.last().into_iter().chain(batch);
        self.estimates_kl().then(|| batch.iter().zip(previous).map(mismatched).collect())
    }
}

fn count_labels(batch: &[Example], label: f32) -> f64 {
    batch.iter().flat_map(|example| &example.advantages_or_labels).filter(|&&own| own == label).count() as f64
}

/// Estimates the policy's KL divergence from the reference, which gains and losses are measured from.
fn estimate_kl(inputs: &LossInputs) -> f64 {
    let policy = inputs.prescored_by(ModelRole::POLICY).iter().flatten();
    let reference = inputs.prescored_by(ModelRole::REFERENCE).iter().flatten();
    let sum: f64 = policy.zip(reference).map(|(policy, reference)| f64::from(policy - reference)).sum();
    (sum / (count_labels(inputs.batch, GOOD) + count_labels(inputs.batch, BAD))).clamp(0.0, f64::INFINITY)
}
