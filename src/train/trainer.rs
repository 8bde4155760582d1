//! The one training loop.

use std::time::Instant;

use serde_json::json;

use crate::data::{BatchSampler, Example, Split};
use crate::distributed::World;
use crate::error::{Error, Result};
use crate::ops::random;
use crate::recipe::{Method, SaveEvery};
use crate::reporter::Reporter;
use crate::torch::Trace;
use crate::train::checkpoint::{Manifest, Origin, Progress, path_of};
use crate::train::clock::Clock;
use crate::train::logs::Logs;
use crate::train::measure::{Learner, MetricSums};
use crate::train::output::{MODEL, Output};
use crate::train::record::{RunRecord, Status};
use crate::train::reference::Reference;
use crate::train::sampler::Rollout;
use crate::train::schedule::LrSchedule;
use crate::train::{Datasets, Outcome, StepHook, saving};

const MOST_SKIPPED_IN_A_ROW: u32 = 5;

pub(crate) struct Run<'run> {
    pub world: &'run World,
    pub learner: Learner<'run>,
    pub data: &'run Datasets,
    pub order: BatchSampler,
    pub timetable: LrSchedule,
    pub progress: Progress,
    pub record: RunRecord,
    /// On rank 0.
    pub logs: Option<Logs>,
    pub method: Method,
    pub output: &'run Output,
    pub clock: Clock,
    pub origin: Option<Origin>,
    pub hook: Option<&'run dyn StepHook>,
    pub report: &'run dyn Reporter,
}

impl Run<'_> {
    pub fn train(&mut self) -> Result<Outcome> {
        let (settings, first_step) = (&self.learner.recipe.train, self.progress.step);
        loop {
            let step = self.progress.step;
            let is_last = step >= self.timetable.steps;
            // Time never stops a run before its first step, or a short limit would keep it from ever advancing.
            let limit = settings.max_time.filter(|_| step > first_step).map(|limit| limit.0);
            let (clock, report) = (self.clock.clone(), self.report);
            let wants_stop = || report.wants_stop() || limit.is_some_and(|limit| clock.is_near(limit));

            let (mut is_best, mut interrupted) = (false, false);
            let evaluates =
                is_last || (step > 0 && settings.eval_every.is_some_and(|every| step.is_multiple_of(every)));
            if let Some(held_out) =
                self.data.held_out.as_ref().filter(|_| evaluates && self.progress.evaluation.is_none())
            {
                let evaluation = self.learner.evaluate(held_out, wants_stop, report);
                match self.saving_on_failure(evaluation)? {
                    Some(evaluation) => {
                        let tokenizer = &self.data.tokenizer;
                        self.log(|logs| logs.add_evaluation(step, &evaluation, held_out, tokenizer))?;
                        let metrics = evaluation.metrics;
                        is_best = settings
                            .keep_best
                            .as_ref()
                            .is_some_and(|name| saving::update_best(&mut self.progress, name, &metrics));
                        self.record.evaluation = Some(self.progress.evaluation.insert(metrics).clone());
                    }
                    None => interrupted = true,
                }
            }
            let save_is_due = match settings.save_every {
                SaveEvery::Steps(every) => is_last || step.is_multiple_of(every),
                SaveEvery::Time(every) => is_last || clock.since_save() >= every.0,
                SaveEvery::Never => false,
            };
            let [stops, saves] =
                self.learner.engine.group.any([interrupted || (!is_last && wants_stop()), save_is_due])?;
            if stops || saves || is_best {
                self.save()?;
            }
            if (stops || is_last) && settings.profile {
                self.report.note(&self.learner.engine.profile.describe());
            }
            if stops {
                return self.stop();
            } else if is_last {
                return self.finish();
            }
            self.step()?;
        }
    }

    fn step(&mut self) -> Result<()> {
        let (began, step) = (Instant::now(), self.progress.step + 1);
        // A run's first step also pays for new memory, and is left out.
        if self.learner.recipe.train.profile && self.clock.has_stepped() {
            self.learner.engine.profile.start();
        }
        self.world.set_step(Some(step));
        let trace = self.start_trace()?;
        let batch = self.order.batch(step, &self.data.train);
        let rollout = self.roll_out(&batch, step)?;
        let (recipe, learner) = (self.learner.recipe, &mut self.learner);
        // Log-probs that are compared with each other must not be noisy.
        learner.policy.dropout_seed = (recipe.train.dropout && self.method == Method::Sft)
            .then(|| random::bits(recipe.train.seed, step));
        let adamw = self.timetable.adamw(step, &recipe.optimizer);
        let (sums, grad_norm) =
            learner.learn(rollout.as_ref().map_or(&batch, |rollout| &rollout.examples), &adamw)?;
        if let Some(reference) = &mut learner.reference
            && recipe.reference.sync_every.is_some_and(|every| step.is_multiple_of(every))
        {
            reference.follow(learner.engine, &learner.policy, recipe.reference.sync_alpha)?;
        }
        (self.progress.step, self.progress.evaluation) = (step, None);

        learner.engine.profile.stop();
        let seconds = began.elapsed();
        self.clock.stepped(seconds);
        self.world.set_step(None);
        if let Some(trace) = trace {
            trace.save()?;
        }
        let mut metrics = learner.means(&sums);
        metrics.extend(rollout.map(|rollout| rollout.metrics).unwrap_or_default());
        let (speed, headline) = (
            batch.len() as f64 / seconds.as_secs_f64(),
            if learner.sampler.is_some() { "reward" } else { "loss" },
        );
        let detail =
            format!("{headline} {:.4}, {speed:.1} rows/s", metrics[headline].as_f64().unwrap_or(f64::NAN));
        let facts = [
            ("grad_norm", json!(grad_norm)),
            ("learning_rate", json!(adamw.lr)),
            ("epoch", json!(step as f64 / self.timetable.steps_per_epoch as f64)),
            ("examples", json!(batch.len())),
            ("seconds", json!(seconds.as_secs_f64())),
        ];
        let skipped = (!grad_norm.is_finite()).then_some(("skipped", json!(true)));
        metrics.extend(facts.into_iter().chain(skipped).map(|(name, value)| (name.into(), value)));
        self.log(|logs| logs.add_metrics(step, &metrics))?;
        self.report.progress("training", step, self.timetable.steps, &detail);

        if grad_norm.is_finite() {
            self.progress.skipped_in_a_row = 0;
        } else {
            self.skip(&sums)?;
        }
        if step.is_multiple_of(self.timetable.steps_per_epoch) && step < self.timetable.steps {
            self.prepare_reference()?;
        }
        self.hook
            .map_or(Ok(()), |hook| hook.after_step(self.learner.engine, step, self.timetable.steps, &metrics))
    }

    /// Starts `train.trace` on rank 0, if the run's last step is next. By then nothing is still warming up.
    fn start_trace(&self) -> Result<Option<Trace>> {
        let is_due = self.world.rank() == 0 && self.progress.step + 1 == self.timetable.steps;
        let path = self.learner.recipe.train.trace.as_ref().filter(|_| is_due);
        path.map(|path| Trace::start(path, self.learner.engine.compute.device)).transpose()
    }

    /// The policy's answers to a step's prompts, if it learns from those.
    fn roll_out(&mut self, prompts: &[Example], step: u64) -> Result<Option<Rollout>> {
        let Learner { sampler, engine, policy, .. } = &mut self.learner;
        let rollout =
            sampler.as_mut().map(|sampler| sampler.roll_out(engine, policy, prompts, step)).transpose();
        let rollout = self.saving_on_failure(rollout)?;
        if let Some(rollout) = &rollout {
            self.log(|logs| rollout.lines.iter().try_for_each(|line| logs.add_sample(step, line)))?;
        }
        Ok(rollout)
    }

    /// Writes on rank 0. The other ranks wait outside any collective, whose timeout a slow drive could outlast.
    fn log(&mut self, write: impl FnOnce(&mut Logs) -> Result<()>) -> Result<()> {
        if let Some(logs) = &mut self.logs {
            write(logs)?;
        }
        self.world.wait_for_first_rank()
    }

    /// A reward fails on all ranks alike and does the weights no harm, so they are saved before the run ends.
    fn saving_on_failure<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let can_save =
            self.learner.sampler.is_some() && self.learner.engine.is_in_sync() && self.progress.step > 0;
        match outcome {
            Err(error @ (Error::Input(_) | Error::Failure(_))) if can_save => {
                self.save()?;
                let step = self.progress.step;
                Err(Error::Failure(format!(
                    "{error}. The run is saved, and the same command goes on after step {step}"
                )))
            }
            // A failed allocation names its rank once the ranks have shared it, and only then can they save together.
            Err(Error::OutOfMemory(facts)) if can_save && facts.place.is_some() => {
                self.save()?;
                self.report.note(&format!("the run is saved after step {}", self.progress.step));
                Err(Error::OutOfMemory(facts))
            }
            other => other,
        }
    }

    /// The engine has left the weights as they were.
    fn skip(&mut self, sums: &MetricSums) -> Result<()> {
        let losses = || sums.by_example.iter().map(|(row, values)| (row, values[0].is_finite()));
        let only_gradient = losses().all(|(_, finite)| finite);
        let rows: Vec<_> =
            losses().filter(|(_, finite)| only_gradient || !finite).map(|(row, _)| row.to_string()).collect();
        let what = if only_gradient { "gradient" } else { "loss" };
        let fault = format!(
            "step {} is skipped: the {what} is not finite for rows {}",
            self.progress.step,
            rows.join(", ")
        );
        self.progress.skipped_in_a_row += 1;
        if self.progress.skipped_in_a_row < MOST_SKIPPED_IN_A_ROW {
            self.report.warn(&fault);
            return Ok(());
        }
        // The weights are sound, so they are kept. A resume then has as many tries again.
        let count = std::mem::take(&mut self.progress.skipped_in_a_row);
        self.save()?;
        Err(Error::Failure(format!(
            "{fault}. That makes {count} in a row, so the run is saved and stops. Check those rows and \
             optimizer.lr; `zrl export` gives the weights, and the same command goes on after these steps"
        )))
    }

    /// Loads or releases the reference, according to what the rest of the run needs.
    pub fn prepare_reference(&mut self) -> Result<()> {
        let Some(reference) = &mut self.learner.reference else { return Ok(()) };
        // Any two epochs' worth of steps hold every example.
        let last = self.timetable.steps.min(self.progress.step + 2 * self.timetable.steps_per_epoch);
        let upcoming =
            (self.progress.step + 1..=last).flat_map(|step| self.order.batch(step, &self.data.train));
        reference
            .prepare_for(self.learner.engine, upcoming.chain(self.data.held_out.iter().flat_map(Split::iter)))
    }

    fn save(&mut self) -> Result<()> {
        let (began, step) = (Instant::now(), self.progress.step);
        if step == self.clock.saved_step {
            return Ok(());
        }
        self.flush_reference()?;
        let Learner { engine, policy, reference, recipe, .. } = &self.learner;
        let reference = reference.as_ref().and_then(Reference::moved);
        let manifest = Manifest::new(
            self.progress.clone(),
            self.timetable,
            self.record.identity.clone(),
            self.record.pins.clone(),
            self.origin.clone(),
        );
        let ready =
            self.world.on_first_rank(|| self.output.require_still_ours().and_then(|()| self.sync_logs()));
        let saved = ready.and_then(|()| {
            manifest.save(self.world, engine, policy, reference, &path_of(&self.output.folder, step))
        });
        saved.map_err(|error| match (error, self.clock.saved_step) {
            (error @ (Error::Link(_) | Error::OutOfMemory(_)), _) => error,
            (error, 0) => Error::Failure(format!("the checkpoint of step {step} was not saved: {error}")),
            (error, whole) => Error::Failure(format!(
                "the checkpoint of step {step} was not saved: {error}. That of step {whole} is whole, and the same command resumes from it"
            )),
        })?;
        self.world.on_first_rank(|| {
            if let Err(error) = saving::prune(&self.output.folder, &recipe.train, &self.progress, self.report)
            {
                self.report.warn(&format!("an old checkpoint was not removed: {error}"));
            }
            Ok(())
        })?;
        self.clock.saved(step, began.elapsed());
        self.write_record(Status::Running)
    }

    fn stop(&mut self) -> Result<Outcome> {
        self.write_record(Status::Stopped)?;
        let (step, steps) = (self.progress.step, self.timetable.steps);
        self.report.note(&format!("stopped after step {step} of {steps}. The same command resumes the run"));
        Ok(Outcome::Stopped)
    }

    fn finish(&mut self) -> Result<Outcome> {
        if self.learner.policy.updates() == 0 {
            return Err(Error::Failure(
                "every step was skipped as not finite, so nothing was trained".into(),
            ));
        }
        self.flush_reference()?;
        let Learner { engine, policy, recipe, .. } = &mut self.learner;
        engine.export(policy, &self.output.folder.join(MODEL), recipe.output.dtype)?;
        self.world.agree(self.sync_logs())?;
        if let Some(best) = &self.progress.best {
            let folder = path_of(&self.output.folder, best.step);
            self.report.note(&format!(
                "the best {} is {:.4}, in {}",
                best.metric,
                best.value,
                folder.display()
            ));
        }
        self.write_record(Status::Finished)?;
        Ok(Outcome::Finished)
    }

    fn sync_logs(&self) -> Result<()> {
        self.logs.iter().try_for_each(Logs::sync)
    }

    fn flush_reference(&mut self) -> Result<()> {
        self.learner.reference.iter_mut().try_for_each(|reference| reference.flush(self.learner.engine))
    }

    pub fn write_record(&mut self, status: Status) -> Result<()> {
        self.record.status = status;
        self.record.write(&self.output.folder, self.progress.step, &self.learner)
    }
}
