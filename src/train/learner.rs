//! Applies an objective to batches, with or without its gradient.

use std::collections::BTreeMap;
use std::rc::Rc;

use tch::Tensor;

use super::frozen::FrozenScores;
use super::metric_sums::{AUX_LOSS, BatchMetrics, LOSS, MetricSums, table_of};
use super::new_sampler::{SamplerInputs, new_sampler};
use super::{FrozenModel, Inputs};
use crate::data::{Example, MicroBatch};
use crate::engine::{AdamW, Engine, LogProbs, Model};
use crate::error::{Error, Result};
use crate::objective::{BatchLogProbs, LossInputs, Metric, Objective, PythonLoss, Reduction, Requirements};
use crate::ops::TeacherHead;
use crate::pack::HeadOutput;
use crate::planner::Plan;
use crate::recipe::{ModelRole, Recipe};
use crate::reporter::Reporter;
use crate::rollout::{RolloutSampler, SampledAhead};

/// The loaded models, and the objective that judges them.
pub(crate) struct Learner<'run> {
    pub policy: Model,
    pub frozen: BTreeMap<ModelRole, FrozenModel<'run>>,
    /// The sampler, if the policy generates the completions that it learns from.
    pub(super) sampler: Option<RolloutSampler<'run>>,
    pub(super) sampled_ahead: SampledAhead,
    /// The user's loss, which replaces the objective's. The metrics are still the objective's.
    python_loss: Option<PythonLoss<'run>>,
    pub engine: &'run mut Engine,
    pub(super) objective: &'run dyn Objective,
    pub(super) requirements: &'run Requirements,
    pub(super) recipe: &'run Recipe,
    pub(super) limits: PackLimits,
}

/// The most tokens in a pack.
#[derive(Clone, Copy)]
pub(crate) struct PackLimits {
    pub training: usize,
    /// The limit in evaluations and in rollouts, which keep no activations.
    pub scoring: usize,
}

impl PackLimits {
    pub(super) fn of(plan: &Plan) -> Self {
        let scoring = plan.choice.micro_tokens;
        Self { training: plan.pack_tokens.min(scoring), scoring }
    }
}

/// This rank's share of a batch's metrics. It stays on the device, since reading it makes the host wait.
struct OwnMetrics {
    /// Each example's term of the loss and of each metric, flattened.
    table: Tensor,
    columns: Vec<Metric>,
}

/// A batch whose first gradient has been accumulated.
pub(super) struct FirstGradient {
    prepared: PreparedBatch,
    metrics: OwnMetrics,
}

/// The results of all optimizer updates on one batch.
#[derive(Default)]
pub(super) struct LearnedBatch {
    pub sums: MetricSums,
    /// The mean norm of the gradients.
    pub grad_norm: f64,
    /// The FLOPs of all ranks' passes, those of frozen models included.
    pub flops: f64,
    /// The error of a Python loss or of sampling ahead, which all ranks share. The update in which it failed was not applied.
    pub failure: Option<Error>,
}

/// Examples that have been split into this rank's micro-batches, and scored by the frozen models.
struct ScoredBatch {
    examples: Vec<Example>,
    micro_batches: Vec<MicroBatch>,
    frozen_scores: BTreeMap<ModelRole, FrozenScores>,
    /// For each micro-batch, the head of a teacher that keeps it. The list is empty without such a teacher.
    teacher_heads: Vec<Option<Rc<TeacherHead>>>,
}

/// A batch, with the values that are reused across its optimizer updates.
struct PreparedBatch {
    scored: ScoredBatch,
    /// Whether the objective has left out some scored tokens of the batch.
    has_left_out: bool,
    loss_divisor: f64,
    metrics: Vec<Metric>,
    prescored: BatchLogProbs,
    /// For each micro-batch, the policy's log-probs at the first update.
    old_logprobs: Vec<Option<LogProbs>>,
}

impl<'run> Learner<'run> {
    /// Collective. Sets up the frozen models and the sampler beside a loaded policy.
    pub fn new(
        engine: &'run mut Engine,
        (policy, mut frozen): (Model, BTreeMap<ModelRole, FrozenModel<'run>>),
        (objective, requirements): (&'run dyn Objective, &'run Requirements),
        inputs: &'run Inputs,
        recipe: &'run Recipe,
        limits: PackLimits,
        report: &'run dyn Reporter,
    ) -> Result<Self> {
        let policy_files = inputs.policy()?;
        let sampler = requirements.rollouts().map(|settings| {
            new_sampler(settings, engine, SamplerInputs::of_run(inputs)?, recipe, limits.scoring, report)
        });
        // The sampler reads files, which a stop or a bad file system may fail on one rank alone.
        let sampler = engine.world.agree(sampler.transpose())?;

        for (role, model) in &mut frozen {
            model.join_policy(&inputs.frozen[role], policy_files, &policy, recipe, engine)?;
        }
        let python_loss = recipe.train.loss.clone().map(|function| {
            PythonLoss::new(
                &inputs.python,
                function,
                requirements.data,
                recipe.train.timeout.0,
                engine.group.size,
            )
        });
        Ok(Self {
            policy,
            frozen,
            sampler,
            sampled_ahead: SampledAhead::default(),
            python_loss,
            engine,
            objective,
            requirements,
            recipe,
            limits,
        })
    }

    /// Collective. Makes a batch's optimizer updates.
    /// An update whose norm is not finite changes nothing, and is the batch's last.
    pub(super) fn learn(&mut self, batch: &[Example], adamw: &AdamW) -> Result<LearnedBatch> {
        let gradient = self.first_gradient(batch, &mut || {})?;
        self.update(gradient, adamw)
    }

    /// Collective. Accumulates the gradient of a batch's first update, and calls `meanwhile` as often as it can.
    pub(super) fn first_gradient(
        &mut self,
        batch: &[Example],
        meanwhile: &mut dyn FnMut(),
    ) -> Result<FirstGradient> {
        // An evaluation's passes belong to no step.
        self.engine.flops.set(0.0);
        meanwhile();
        let mut prepared = self.prepare(batch, self.limits.training)?;
        let metrics = self.compute_loss(&mut prepared, Some(meanwhile))?;
        Ok(FirstGradient { prepared, metrics })
    }

    /// Collective. Applies the first gradient, and makes the batch's further updates.
    pub(super) fn update(&mut self, gradient: FirstGradient, adamw: &AdamW) -> Result<LearnedBatch> {
        let FirstGradient { mut prepared, mut metrics } = gradient;
        let updates = self.requirements.rollouts().map_or(1, |settings| settings.updates_per_batch);
        let mut learned = LearnedBatch::default();
        for update in 0..updates {
            if update > 0 {
                metrics = self.compute_loss(&mut prepared, Some(&mut || {}))?;
            }
            let OwnMetrics { table, columns } = &metrics;
            let totals = self.engine.step_and_sum(&mut self.policy, adamw, table)?;
            if !totals.grad_norm.is_finite()
                && let Err(error) = self.agree_on_python_loss()
            {
                return Ok(LearnedBatch { failure: Some(error), ..learned });
            }
            learned
                .sums
                .add_batch(prepared.results(&totals.metrics, columns), self.objective.margin_metric());
            learned.grad_norm += totals.grad_norm / updates as f64;
            learned.flops += totals.flops;
            if !learned.grad_norm.is_finite() {
                break;
            }
        }
        Ok(learned)
    }

    /// Collective. Adds a batch's loss and metrics to `sums`, without a gradient.
    pub(super) fn judge(&mut self, batch: &[Example], sums: &mut MetricSums) -> Result<()> {
        let mut prepared = self.prepare(batch, self.limits.scoring)?;
        let OwnMetrics { table, columns } = self.compute_loss(&mut prepared, None)?;
        let table = self.engine.group.sum_tensor(&table)?;
        sums.add_batch(prepared.results(&table, &columns), self.objective.margin_metric());
        self.agree_on_python_loss()
    }

    /// Collective. Fails on all ranks if the Python loss has failed on any.
    fn agree_on_python_loss(&self) -> Result<()> {
        self.python_loss.as_ref().map_or(Ok(()), |loss| loss.agree_on_failure(&self.engine.world))
    }

    /// Collective. Writes the frozen models' new log-probs to their caches.
    pub fn flush_caches(&mut self) -> Result<()> {
        for frozen in self.frozen.values_mut() {
            frozen.flush_cache(self.engine)?;
        }
        Ok(())
    }

    fn prepare(&mut self, batch: &[Example], micro_tokens: usize) -> Result<PreparedBatch> {
        let scored =
            self.score_with_frozen_models(self.objective.select(batch, &self.policy.spec), micro_tokens)?;
        let prescored = match self.objective.examples_to_prescore(&scored.examples, &self.policy.spec) {
            Some(examples) if examples == scored.examples => self.prescore(&scored)?,
            Some(examples) => {
                let others = self.score_with_frozen_models(examples, micro_tokens)?;
                self.prescore(&others)?
            }
            None => BatchLogProbs::new(),
        };
        let old_logprobs = scored.micro_batches.iter().map(|_| None).collect();
        let tokens = |examples: &[Example]| examples.iter().flat_map(Example::scored_counts).sum::<usize>();
        let has_left_out = tokens(&scored.examples) < tokens(batch);
        let loss_divisor = match &self.python_loss {
            Some(loss) => loss.divisor(batch),
            None => self.objective.loss_divisor(batch),
        };
        let metrics = self.objective.metrics(batch);
        Ok(PreparedBatch { scored, has_left_out, loss_divisor, metrics, prescored, old_logprobs })
    }

    fn score_with_frozen_models(
        &mut self,
        examples: Vec<Example>,
        micro_tokens: usize,
    ) -> Result<ScoredBatch> {
        let mut micro_batches = self.engine.micro_batches(&self.policy.spec, &examples, micro_tokens)?;
        let head_output = self.requirements.head_output;
        for_frozen_models(&mut micro_batches, head_output);
        let mut frozen_scores = BTreeMap::new();
        let mut teacher_heads = Vec::new();
        for (&role, model) in &mut self.frozen {
            if model.declared.keeps_head() {
                let teacher = model.load(self.engine)?;
                teacher_heads =
                    self.engine.teacher_heads(teacher, micro_batches.iter().map(|part| &part.pack))?;
            } else if model.declared.reads_policy_tokens() {
                frozen_scores.insert(role, model.score(self.engine, &examples, &micro_batches)?);
            }
        }
        set_head_output(&mut micro_batches, head_output);
        Ok(ScoredBatch { examples, micro_batches, frozen_scores, teacher_heads })
    }

    /// Scores a batch with the policy too, without gradients, and returns every model's log-probs.
    fn prescore(&mut self, batch: &ScoredBatch) -> Result<BatchLogProbs> {
        let policy = self.engine.score_batch(&mut self.policy, &batch.examples, &batch.micro_batches)?;
        let frozen = batch.frozen_scores.iter().map(|(&role, scores)| (role, scores.by_example.clone()));
        Ok(frozen.chain([(ModelRole::POLICY, policy)]).collect())
    }

    /// Runs the policy over each micro-batch. With `between_stages`, the passes accumulate the gradient of the batch's loss, and
    /// call that after each stage.
    fn compute_loss(
        &mut self,
        prepared: &mut PreparedBatch,
        mut between_stages: Option<&mut dyn FnMut()>,
    ) -> Result<OwnMetrics> {
        let backward = between_stages.is_some();
        let PreparedBatch { scored, loss_divisor, metrics, prescored, old_logprobs, .. } = prepared;
        let loss_divisor = *loss_divisor;
        let mirrors = self.roles_reusing_policy_logprobs(scored);
        let aux_loss_weight =
            Some(self.recipe.train.router_aux_loss).filter(|&weight| backward && weight > 0.0);
        let sequences = scored.examples.iter().map(Example::sequences).sum();
        let mut columns = vec![Metric { name: LOSS, reduction: Reduction::Sum, divisor: loss_divisor }];
        columns.extend(metrics.iter());
        columns.extend(aux_loss_weight.map(|_| Metric::mean(AUX_LOSS, sequences)));

        let mut tables = Vec::new();
        for (index, (micro_batch, old_logprobs)) in scored.micro_batches.iter().zip(old_logprobs).enumerate()
        {
            let mut loss = |logprobs: &LogProbs| {
                let inputs = LossInputs {
                    batch: &scored.examples,
                    indices: &micro_batch.examples,
                    policy: logprobs,
                    frozen: &scored.frozen_logprobs(micro_batch, logprobs, &mirrors)?,
                    old_logprobs: old_logprobs.as_ref(),
                    prescored,
                };
                let mut terms = self.objective.loss_and_metrics(&inputs)?;
                if let Some(python_loss) = &self.python_loss {
                    terms.loss = python_loss.compute(&inputs)?;
                }
                if let Some((weight, aux_loss)) = aux_loss_weight.zip(logprobs.aux_loss.as_ref()) {
                    // Every sequence counts alike in the load-balancing loss, whatever the objective divides by.
                    let aux_loss = inputs.sum_by_example(aux_loss)?;
                    terms.loss = terms
                        .loss
                        .f_add(&aux_loss.f_mul_scalar(weight * loss_divisor / sequences as f64)?)?;
                    terms.metrics.push((AUX_LOSS, aux_loss));
                }
                old_logprobs.get_or_insert(logprobs.detached()?);
                tables.push((micro_batch, table_of(&terms, &columns)?));
                Ok(terms.loss.f_sum(None)?.f_div_scalar(loss_divisor)?)
            };
            self.policy.teacher = scored.teacher_heads.get(index).cloned().flatten();
            if let Some(between_stages) = &mut between_stages {
                let ends_step = index + 1 == scored.micro_batches.len();
                self.engine.accumulate(
                    &mut self.policy,
                    &micro_batch.pack,
                    ends_step,
                    loss,
                    between_stages,
                )?;
            } else {
                let logprobs = self.engine.logprobs(&mut self.policy, &micro_batch.pack)?;
                if !micro_batch.examples.is_empty() {
                    let _ = loss(&logprobs)?;
                }
            }
        }
        self.policy.teacher = None;
        let counts = vec![columns.len(); scored.examples.len()];
        Ok(OwnMetrics { table: self.engine.in_batch_order(&counts, tables)?, columns })
    }

    /// Returns the frozen models whose cached log-probs are to be replaced by the policy's own. Before the first update
    /// both have the same weights, but cached values may come from other packs and so differ in rounding.
    fn roles_reusing_policy_logprobs(&self, batch: &ScoredBatch) -> Vec<ModelRole> {
        let mirrors = |role: &ModelRole| {
            self.policy.updates() == 0
                && self.frozen[role].is_policy_at_start
                && batch.frozen_scores[role].from_cache
        };
        batch.frozen_scores.keys().copied().filter(mirrors).collect()
    }
}

impl ScoredBatch {
    /// Returns each frozen model's log-probs for one micro-batch, on the device of the policy's.
    fn frozen_logprobs(
        &self,
        micro_batch: &MicroBatch,
        policy: &LogProbs,
        mirrors: &[ModelRole],
    ) -> Result<BTreeMap<ModelRole, LogProbs>> {
        let mut logprobs = BTreeMap::new();
        for (&role, scores) in &self.frozen_scores {
            let own = if mirrors.contains(&role) {
                policy.detached()?
            } else {
                let values =
                    micro_batch.examples.iter().flat_map(|&index| &scores.by_example[index]).copied();
                LogProbs::new(policy.constants(values)?, &micro_batch.pack)
            };
            logprobs.insert(role, own);
        }
        Ok(logprobs)
    }
}

impl PreparedBatch {
    /// `table` is the sum of every rank's `OwnMetrics::table`.
    fn results<'batch>(
        &'batch self,
        table: &'batch [f64],
        columns: &'batch [Metric],
    ) -> BatchMetrics<'batch> {
        BatchMetrics { examples: &self.scored.examples, has_left_out: self.has_left_out, table, columns }
    }
}

/// Asks of the head what an objective with this `head_output` needs of its frozen models.
pub(super) fn for_frozen_models(micro_batches: &mut [MicroBatch], head_output: HeadOutput) {
    let of_frozen_models = match head_output {
        // A loss uses the squared probabilities of the policy alone.
        HeadOutput::WithSquaredProbs => HeadOutput::LogProbs,
        HeadOutput::Divergence(_) => HeadOutput::Hidden,
        same => same,
    };
    set_head_output(micro_batches, of_frozen_models);
}

fn set_head_output(micro_batches: &mut [MicroBatch], head_output: HeadOutput) {
    for micro_batch in micro_batches {
        micro_batch.pack.head_output = head_output;
    }
}
