//! Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on completions that are each labelled good or bad.

use super::{FrozenRole, LossInputs, LossTerms, Metric, Objective, Reduction, Requirements};
use crate::data::{DataKind, Example};
use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::recipe::{KtoLoss, KtoSettings, ModelRole, Recipe};

/// With `data.max_length = "auto"`, a row of the KL estimate may always be this long, which is TRL's default limit.
const MISMATCHED_TOKENS: usize = 1024;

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
    fn metrics(&self, batch: &[Example]) -> Vec<Metric> {
        let (good, bad) = (count_labels(batch, true), count_labels(batch, false));
        let margins = Reduction::Difference("rewards/chosen", "rewards/rejected");
        vec![
            Metric::mean("kl", good + bad),
            Metric::mean("rewards/chosen", good),
            Metric::mean("rewards/rejected", bad),
            Metric { name: "rewards/margins", reduction: margins, divisor: 1.0 },
            Metric::mean("logps/chosen", good),
            Metric::mean("logps/rejected", bad),
        ]
    }

    fn loss_and_metrics(&self, inputs: &LossInputs) -> Result<LossTerms> {
        let KtoSettings { beta, desirable_weight, undesirable_weight, .. } = self.settings;
        let logps = inputs.policy.sums()?;
        let labels = inputs
            .policy
            .constants(inputs.labels().into_iter().map(|is_good| if is_good { 1.0 } else { -1.0 }))?;
        let is_good = labels.relu();
        let is_bad = (-&labels).relu();

        let rewards = (&logps - inputs.logprobs_of(ModelRole::REFERENCE)?.sums()?) * beta;
        let kl = estimate_kl(inputs);
        let gain = (&rewards - beta * kl) * &labels;
        let loss = (-gain).sigmoid() * (&is_good * desirable_weight + &is_bad * undesirable_weight);

        let by_example = |values| inputs.sum_by_example(&values);
        let metrics = vec![
            ("kl", by_example(labels.full_like(kl))?),
            ("rewards/chosen", by_example(&rewards * &is_good)?),
            ("rewards/rejected", by_example(&rewards * &is_bad)?),
            ("logps/chosen", by_example(&logps * &is_good)?),
            ("logps/rejected", by_example(&logps * &is_bad)?),
        ];
        Ok(LossTerms { loss: by_example(loss)?, metrics })
    }

    fn loss_divisor(&self, batch: &[Example]) -> f64 {
        batch.iter().flat_map(Example::labels).count() as f64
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

fn count_labels(batch: &[Example], is_good: bool) -> usize {
    batch.iter().flat_map(Example::labels).filter(|&&label| label == is_good).count()
}

/// Estimates the policy's KL divergence from the reference, which gains and losses are measured from.
fn estimate_kl(inputs: &LossInputs) -> f64 {
    let policy = inputs.prescored_by(ModelRole::POLICY).iter().flatten();
    let reference = inputs.prescored_by(ModelRole::REFERENCE).iter().flatten();
    let sum: f64 = policy.zip(reference).map(|(policy, reference)| f64::from(policy - reference)).sum();
    (sum / inputs.batch.iter().flat_map(Example::labels).count() as f64).clamp(0.0, f64::INFINITY)
}
