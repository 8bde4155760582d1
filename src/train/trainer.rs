//! The one training loop.

use std::time::{Duration, Instant};

use serde_json::json;

use super::health::{self, Illness, StepHealth};
use super::learner::LearnedBatch;
use super::metric_sums::MetricSums;
use super::saving::RunWriter;
use super::{Datasets, Learner};
use crate::checkpoint::{Progress, RunStatus, retention};
use crate::data::{BatchSampler, Example, Split};
use crate::distributed::World;
use crate::engine::{Engine, LrSchedule};
use crate::error::{Error, Result};
use crate::logging::Trackers;
use crate::old_runs::OldRule;
use crate::ops::random;
use crate::python::{TrainerState, Worker};
use crate::recipe::SaveEvery;
use crate::reporter::{Metrics, Reporter};
use crate::rollout::RolloutBatch;
use crate::torch::Trace;

const MOST_SKIPPED_IN_A_ROW: u32 = 5;

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every step is done, and the model is exported.
    Finished,
    /// The run stopped early, and the same call resumes it.
    Stopped,
}

/// Code that runs on every rank after each step, and may use the engine meanwhile.
pub(crate) trait StepHook {
    fn after_step(&self, engine: &mut Engine, step: u64, steps: u64, metrics: &Metrics) -> Result<()>;
}

pub(super) struct Trainer<'run> {
    pub world: &'run World,
    pub learner: Learner<'run>,
    pub writer: RunWriter<'run>,
    pub datasets: &'run Datasets,
    pub batches: BatchSampler,
    pub schedule: LrSchedule,
    pub progress: Progress,
    pub hook: Option<&'run dyn StepHook>,
    pub python: &'run Worker,
    pub trackers: Trackers<'run>,
    pub report: &'run dyn Reporter,
}

/// The work of one step, over all ranks.
struct StepSize {
    examples: usize,
    tokens: usize,
    flops: f64,
}

#[derive(PartialEq)]
enum EvaluationOutcome {
    NewBest,
    Interrupted,
    /// No evaluation was due, or its result is not the best so far.
    Other,
}

impl Trainer<'_> {
    /// Collective. Between any two steps the run evaluates, saves or stops, as is due.
    pub fn run(&mut self) -> Result<Outcome> {
        let settings = &self.learner.recipe.train;
        let first_step = self.progress.step;
        loop {
            let step = self.progress.step;
            let is_last = step >= self.schedule.steps;
            self.python.trainer_state.set(self.state());
            // Time never stops a run before its first step, or a short limit would keep it from ever advancing.
            let time_limit = settings.max_time.filter(|_| step > first_step).map(|limit| limit.0);
            let clock = self.writer.clock.clone();
            let report = self.report;
            let wants_stop =
                || report.wants_stop() || time_limit.is_some_and(|limit| clock.must_stop_before(limit));

            let evaluation = self.evaluate_if_due(is_last, wants_stop)?;
            let stop_is_due = evaluation == EvaluationOutcome::Interrupted || (!is_last && wants_stop());
            let save_is_due = match settings.save_every {
                SaveEvery::Steps(every) => is_last || step.is_multiple_of(every),
                SaveEvery::Time(every) => is_last || clock.since_save() >= every.0,
                SaveEvery::Never => false,
            };
            // This wait is for the last step's update on a GPU, so the next step's time includes it.
            let mut began = Instant::now();
            // Clocks and signals differ between ranks, so they decide together.
            let flags = [stop_is_due, save_is_due, self.writer.save_has_ended()];
            let [stops, saves, save_has_ended] = self.learner.engine.group.any(flags)?;
            if save_has_ended {
                self.writer.wait_for_save()?;
            }
            if stops || saves || evaluation == EvaluationOutcome::NewBest {
                self.writer.save_checkpoint(&mut self.learner, &self.progress, stops || is_last)?;
                began = Instant::now();
            }

            if (stops || is_last) && settings.profile {
                self.report.note(&self.learner.engine.profile.describe());
            }
            if stops {
                return self.stop();
            }
            if is_last {
                return self.finish();
            }
            self.step(began)?;
        }
    }

    fn state(&self) -> TrainerState {
        let LrSchedule { steps, steps_per_epoch, .. } = self.schedule;
        let step = self.progress.step;
        TrainerState {
            global_step: step,
            max_steps: steps,
            epoch: step as f64 / steps_per_epoch as f64,
            num_train_epochs: steps.div_ceil(steps_per_epoch),
        }
    }

    fn step(&mut self, began: Instant) -> Result<()> {
        let step = self.progress.step + 1;
        let recipe = self.learner.recipe;
        // A run's first step also pays for new memory, so it is not profiled.
        if recipe.train.profile && self.writer.clock.has_stepped() {
            self.learner.engine.profile.start();
        }
        self.world.set_step(Some(step));
        let trace = self.start_trace()?;

        self.datasets.require_unchanged()?;
        let batch = self.batches.batch(step, &self.datasets.train);
        let ahead = self.learner.roll_out(step, self.schedule.steps, &mut self.batches, &self.datasets.train);
        let ahead = self.save_if_users_code_failed(ahead)?;
        let rollouts = self.learner.sampled_ahead.batches.pop_front();
        if let Some(rollouts) = &rollouts {
            self.writer.log(|logs| logs.add_samples(step, &rollouts.samples))?;
        }

        let learner = &mut self.learner;
        let uses_dropout = recipe.train.dropout && learner.requirements.uses_dropout;
        learner.policy.dropout_seed = uses_dropout.then(|| random::bits(recipe.train.seed, step));
        let adamw = self.schedule.adamw(step, &recipe.optimizer);
        let examples = rollouts.as_ref().map_or(&batch, |rollouts| &rollouts.examples);
        let tokens = examples.iter().map(Example::tokens_of_sequences).sum();
        let updates_before = learner.policy.updates();
        let LearnedBatch { sums, grad_norm, flops, failure } = match ahead {
            Some(ahead) => learner.learn_while_sampling(examples, &adamw, ahead)?,
            None => learner.learn(examples, &adamw)?,
        };
        // If the step has made some of its updates, it counts as done, since only whole steps can be saved.
        if let Some(error) = failure.clone().filter(|_| learner.policy.updates() == updates_before) {
            // Rollouts from earlier weights could not be sampled again.
            if let Some(rollouts) = rollouts
                && learner.requirements.rollouts().is_some_and(|settings| settings.max_staleness > 0)
            {
                learner.sampled_ahead.batches.push_front(rollouts);
            }
            return self.save_if_users_code_failed(Err(error));
        }
        for frozen in learner.frozen.values_mut() {
            frozen.sync_if_due(learner.engine, &learner.policy, step)?;
        }
        self.progress.add_step(tokens as u64);

        learner.engine.profile.stop()?;
        let took = began.elapsed();
        self.writer.clock.record_step(took);
        self.world.set_step(None);
        if let Some(trace) = trace {
            trace.save()?;
        }

        // A KL term has a tiny gradient of rounding errors, from which nothing is learned.
        let learns_from_rewards = learner.has_rewards() && recipe.train.loss.is_none();
        let has_signal = !learns_from_rewards || rollouts.as_ref().is_some_and(RolloutBatch::has_advantages);
        let (tool_calls, failed_tool_calls) =
            rollouts.as_ref().map_or((0, 0), |batch| (batch.tool_calls, batch.failed_tool_calls));
        health::record(
            &mut self.progress.health,
            StepHealth {
                is_skipped: !grad_norm.is_finite(),
                has_gradient: has_signal && grad_norm > 0.0,
                completions: examples.iter().map(|example| example.completions.len()).sum(),
                tool_calls,
                failed_tool_calls,
            },
        );

        let mut metrics = sums.means();
        metrics.extend(rollouts.map(|rollouts| rollouts.metrics).unwrap_or_default());
        metrics.insert("grad_norm".into(), json!(grad_norm));
        metrics.insert("learning_rate".into(), json!(adamw.lr));
        self.log_step(
            &mut metrics,
            StepSize { examples: batch.len(), tokens, flops },
            took,
            grad_norm.is_finite(),
        )?;
        if grad_norm.is_finite() {
            self.progress.skipped_in_a_row = 0;
        } else {
            self.report_skipped_step(&sums)?;
        }

        if step.is_multiple_of(self.schedule.steps_per_epoch) && step < self.schedule.steps {
            self.prepare_frozen_models()?;
        }
        self.track(&metrics)?;
        if let Some(error) = failure {
            return self.fail_for_users_code(&error);
        }
        self.require_health(false)?;
        match self.hook {
            Some(hook) => hook.after_step(self.learner.engine, step, self.schedule.steps, &metrics),
            None => Ok(()),
        }
    }

    /// Adds the step's size and time to its metrics, writes them, and reports progress.
    fn log_step(
        &mut self,
        metrics: &mut Metrics,
        StepSize { examples, tokens, flops }: StepSize,
        took: Duration,
        was_applied: bool,
    ) -> Result<()> {
        let step = self.progress.step;
        metrics.insert("epoch".into(), json!(self.state().epoch));
        metrics.insert("examples".into(), json!(examples));
        metrics.insert("seconds".into(), json!(took.as_secs_f64()));
        let speed = tokens as f64 / took.as_secs_f64();
        metrics.insert("tokens_per_second".into(), json!(speed));
        let peak = self.learner.engine.peak_flops.filter(|_| flops > 0.0);
        let mfu = peak.map(|peak| flops / took.as_secs_f64() / peak);
        metrics.extend(mfu.map(|mfu| ("mfu".into(), json!(mfu))));
        if !was_applied {
            metrics.insert("skipped".into(), json!(true));
        }
        self.writer.log(|logs| logs.add_metrics(step, metrics))?;

        let headline = if metrics.contains_key("reward") { "reward" } else { "loss" };
        let value = metrics[headline].as_f64().unwrap_or(f64::NAN);
        let share = mfu.map_or(String::new(), |mfu| format!(", {:.1}% MFU", 100.0 * mfu));
        let detail = format!("{headline} {value:.4}, {speed:.0} tokens/s{share}");
        self.report.progress("training", step, self.schedule.steps, &detail);
        Ok(())
    }

    fn evaluate_if_due(&mut self, is_last: bool, wants_stop: impl Fn() -> bool) -> Result<EvaluationOutcome> {
        let settings = &self.learner.recipe.train;
        let step = self.progress.step;
        let is_due = is_last
            || if step == 0 {
                settings.eval_on_start
            } else {
                settings.eval_every.is_some_and(|every| step.is_multiple_of(every))
            };
        // A resumed run may have been saved after this step's evaluation.
        let Some(held_out) =
            self.datasets.held_out.as_ref().filter(|_| is_due && self.progress.evaluation.is_none())
        else {
            return Ok(EvaluationOutcome::Other);
        };

        self.datasets.require_unchanged()?;
        let evaluation = self.learner.evaluate(self.datasets, wants_stop, self.report);
        let Some(evaluation) = self.save_if_users_code_failed(evaluation)? else {
            return Ok(EvaluationOutcome::Interrupted);
        };
        self.writer.log(|logs| logs.add_evaluation(step, &evaluation, held_out, &self.datasets.tokenizer))?;
        let metrics = evaluation.metrics;
        // The starting weights are no checkpoint, so they cannot be kept as the best.
        let is_best = step > 0
            && settings
                .keep_best
                .as_ref()
                .is_some_and(|name| retention::update_best(&mut self.progress, name, &metrics));
        self.progress.evaluation = Some(metrics.clone());
        self.writer.state.evaluation = Some(metrics.clone());
        self.track(&metrics)?;
        Ok(if is_best { EvaluationOutcome::NewBest } else { EvaluationOutcome::Other })
    }

    /// Starts `train.trace` on rank 0, if the run's last step is next. By then nothing is still warming up.
    fn start_trace(&self) -> Result<Option<Trace>> {
        let is_due = self.world.rank() == 0 && self.progress.step + 1 == self.schedule.steps;
        let path = self.learner.recipe.train.trace.as_ref().filter(|_| is_due);
        path.map(|path| Trace::start(path, self.learner.engine.compute.device)).transpose()
    }

    /// A reward or a Python loss fails on all ranks alike and does the weights no harm, so they are saved before the run ends.
    fn save_if_users_code_failed<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let step = self.progress.step;
        let has_users_code = self.learner.sampler.is_some() || self.learner.recipe.train.loss.is_some();
        let can_save = has_users_code && self.learner.engine.is_in_sync() && step > 0;
        match outcome {
            Err(error @ (Error::Input(_) | Error::Failure(_))) if can_save => {
                self.fail_for_users_code(&error)
            }
            // A failed allocation names its rank once the ranks have shared it, and only then can they save together.
            Err(Error::OutOfMemory(facts)) if can_save && facts.place.is_some() => {
                self.save()?;
                self.report.note(&format!("the run is saved after step {step}"));
                Err(Error::OutOfMemory(facts))
            }
            other => other,
        }
    }

    /// Passes a line of metrics on to Python. The run is saved if the caller's function raises.
    fn track(&mut self, metrics: &Metrics) -> Result<()> {
        match self.trackers.add_metrics(self.progress.step, metrics) {
            Err(error @ Error::Failure(_)) if self.progress.step > 0 => self.save_and_fail(&error),
            other => other,
        }
    }

    /// Saves and fails, with a record that lets the run go on after the user has changed that code.
    fn fail_for_users_code<T>(&mut self, error: &Error) -> Result<T> {
        self.writer.state.stopped_by_function = true;
        self.save_and_fail(error)
    }

    fn save_and_fail<T>(&mut self, error: &Error) -> Result<T> {
        self.save()?;
        let error = error.to_string();
        // A traceback's last line is the user's own text.
        let separator = if error.contains('\n') { "\n" } else { ". " };
        let step = self.progress.step;
        Err(Error::Failure(format!(
            "{error}{separator}The run is saved, and the same command goes on after step {step}"
        )))
    }

    /// Saves and ends a run that cannot be learning.
    fn require_health(&mut self, is_at_end: bool) -> Result<()> {
        let recipe = self.learner.recipe;
        // A checkpoint of version 0.1 has no counts of the steps before it.
        let is_checked = recipe.train.health_check && !recipe.release.keeps(OldRule::NoNewChecks);
        let counts = &mut self.progress.health;
        let Some(illness) = health::diagnose(counts, is_at_end).filter(|_| is_checked) else { return Ok(()) };
        let cause = illness.describe(counts, self.learner.has_rewards());
        if illness == Illness::MostlySkipped && !is_at_end {
            // A resumed run is judged by its own steps, or it could never get going again.
            (counts.steps, counts.skipped_steps) = (0, 0);
        }
        self.save()?;
        Err(Error::Failure(format!(
            "{cause}. The run is saved and stops, and exports no model. To go on all the same, set train.health_check = false"
        )))
    }

    /// Names the rows of a step that the engine did not apply, and ends the run after too many such steps.
    fn report_skipped_step(&mut self, sums: &MetricSums) -> Result<()> {
        let losses_are_finite = sums.by_example.iter().all(|example| example.loss.is_finite());
        let suspects =
            sums.by_example.iter().filter(|example| losses_are_finite || !example.loss.is_finite());
        let rows: Vec<_> = suspects.map(|example| example.row.to_string()).collect();
        let what = if losses_are_finite { "gradient" } else { "loss" };
        let fault = format!(
            "step {} is skipped: the {what} is not finite for rows {}",
            self.progress.step,
            rows.join(", ")
        );
        self.progress.skipped_in_a_row += 1;
        if self.progress.skipped_in_a_row < MOST_SKIPPED_IN_A_ROW {
            self.report.warn_of("skipped_step", &fault);
            return Ok(());
        }

        // The weights are still valid, so they are saved. A resumed run has as many tries again.
        let count = std::mem::take(&mut self.progress.skipped_in_a_row);
        self.save()?;
        Err(Error::Failure(format!(
            "{fault}. That makes {count} in a row, so the run is saved and stops. Check those rows and \
             optimizer.lr; `zrl export` gives the weights, and the same command goes on after these steps"
        )))
    }

    /// Collective. Loads or frees each frozen model, according to what the rest of the run needs.
    pub fn prepare_frozen_models(&mut self) -> Result<()> {
        self.datasets.require_unchanged()?;
        for frozen in self.learner.frozen.values_mut() {
            let steps = self.schedule.steps_of_every_row(self.progress.step);
            let upcoming = steps.flat_map(|step| self.batches.batch(step, &self.datasets.train));
            let held_out = self.datasets.held_out.iter().flat_map(Split::iter);
            frozen.prepare_for(self.learner.engine, upcoming.chain(held_out))?;
        }
        Ok(())
    }

    /// Saves a run that is about to fail.
    fn save(&mut self) -> Result<()> {
        self.writer.save_checkpoint(&mut self.learner, &self.progress, true)?;
        // The step may have had its checkpoint already, from before the failure.
        self.writer.write_run_json(RunStatus::Running, &self.learner, &self.progress)?;
        self.trackers.end(None)
    }

    fn stop(&mut self) -> Result<Outcome> {
        self.writer.write_run_json(RunStatus::Stopped, &self.learner, &self.progress)?;
        self.report.note(&format!(
            "stopped after step {} of {}. The same command resumes the run",
            self.progress.step, self.schedule.steps
        ));
        self.trackers.end(Some(RunStatus::Stopped))?;
        Ok(Outcome::Stopped)
    }

    fn finish(&mut self) -> Result<Outcome> {
        if self.learner.policy.updates() == 0 {
            return Err(Error::Failure(
                "every step was skipped as not finite, so nothing was trained".into(),
            ));
        }
        self.require_health(true)?;
        if !self.progress.health.has_had_gradient && !self.learner.recipe.release.keeps(OldRule::NoNewChecks)
        {
            let cause = Illness::NoGradient.describe(&self.progress.health, self.learner.has_rewards());
            self.report.warn_of("no_gradient", &format!("the model has learned nothing: {cause}"));
        }
        self.writer.finish(&mut self.learner, &self.progress)?;
        self.trackers.end(Some(RunStatus::Finished))?;
        Ok(Outcome::Finished)
    }
}
