//! Decides from the output folder whether a run starts afresh, resumes from a checkpoint, has finished, or is extended.

use std::fs;
use std::path::{Path, PathBuf};

use super::manifest::Unusable;
use super::names::{MANIFEST, MODEL, RUN_JSON, checkpoint_path, saved_steps};
use super::{Manifest, OutputDir, RunFingerprint, RunState, RunStatus, Warning, replaced};
use crate::distributed::World;
use crate::error::{AtPath, Result, bad_input};
use crate::hub::Pins;
use crate::model::check_export;
use crate::recipe::{Dtype, word_for};
use crate::reporter::{Metrics, Reporter};
use crate::storage::{read_json, remove_atomically};

#[derive(Default)]
pub(crate) struct ResumePoint {
    pub is_finished: bool,
    pub checkpoint: Option<Manifest>,
    /// The latest evaluation of a run that is finished or resumed.
    pub evaluation: Option<Metrics>,
    /// The warnings from before a resume.
    pub warnings: Vec<Warning>,
    /// Files of an earlier run, which make way only once the new run is ready.
    stale: Vec<PathBuf>,
    /// Whether those files are kept until the new run has a model.
    pub keeps_stale: bool,
    /// The steps at which the run had finished before it was extended, by this start or an earlier one.
    pub extended_after: Vec<u64>,
    /// The folder that the finished model moves to, if this start extends its run.
    pub finished_model: Option<PathBuf>,
}

/// The run that a command asks for.
#[derive(Clone, Copy)]
pub(crate) struct WantedRun<'run> {
    pub state: &'run RunState,
    pub steps: u64,
    pub dtype: Dtype,
    /// The files and folders that it reads.
    pub inputs: &'run [PathBuf],
    pub overwrite: bool,
}

impl ResumePoint {
    /// Moves or removes the earlier run's files. It is for rank 0.
    pub fn make_way(&self, output: &OutputDir, report: &dyn Reporter) -> Result<()> {
        let model = output.folder.join(MODEL);
        if let Some(kept) = self.finished_model.as_ref().filter(|_| model.exists()) {
            fs::rename(&model, kept).writing(kept)?;
            report.note(&format!("this extends the finished run, whose model stays in {}", kept.display()));
        }
        if !self.keeps_stale {
            return output.remove(&self.stale);
        }
        let kept = replaced::keep(&output.folder, &self.stale)?;
        report.note(&format!(
            "this run replaces the one in {}, which stays intact in {} until this one has a model",
            output.folder.display(),
            kept.display()
        ));
        Ok(())
    }
}

/// Returns the pins of the run in `folder`, if that run may be continued. `settings` is all that is known of
/// the new run before its inputs are read.
pub(crate) fn pins_of_previous_run(folder: &Path, settings: &RunFingerprint, overwrite: bool) -> Pins {
    let may_continue = |state: &RunState| {
        let is_replaced = overwrite
            && (state.status == RunStatus::Finished || !state.fingerprint.has_settings_of(settings));
        // A run that never saved starts again, and so has no reason to keep an older version's rules.
        !(is_replaced || (state.is_of_version_0_1() && state.is_unsaved(folder)))
    };
    RunState::read(folder).filter(may_continue).map_or_else(Pins::of_new_run, |state| state.pins.resumed())
}

/// Collective. Even with `overwrite` an unfinished run is resumed, since a job script runs again after every stop.
pub(crate) fn find_resume_point(
    world: &World,
    output: &OutputDir,
    run: WantedRun,
    report: &dyn Reporter,
) -> Result<ResumePoint> {
    let WantedRun { state: wanted, steps, dtype, inputs, overwrite } = run;
    let is_extended = |state: &RunState| !overwrite && state.is_extended_by(wanted, steps, &output.folder);
    if let Some(finished) = world.on_first_rank(|| Ok(RunState::read(&output.folder).filter(is_extended)))? {
        return extend(world, output, finished, report);
    }

    let model = output.folder.join(MODEL);
    let (previous, has_model, export_fault) = world.on_first_rank(|| {
        output.remove(&[])?;
        replaced::require_no_input(&output.folder, inputs)?;
        let is_unfinished_same_run = |state: &RunState| {
            state.status != RunStatus::Finished && state.differences(wanted, &output.folder).is_none()
        };
        let previous = if overwrite {
            RunState::read(&output.folder).filter(is_unfinished_same_run)
        } else {
            output.same_run(wanted)?
        };
        let is_finished = previous.as_ref().is_some_and(|state| state.status == RunStatus::Finished);
        let check = || with_retry(|| check_export(&model)).err();
        let fault = (is_finished && model.exists()).then(check).flatten();
        Ok((previous, model.exists() && fault.is_none(), fault.map(|fault| fault.to_string())))
    })?;

    let mut point = ResumePoint::default();
    if let Some(state) = previous {
        point.is_finished = state.status == RunStatus::Finished && has_model;
        if point.is_finished && world.on_first_rank(|| Ok(has_other_dtype(&output.folder, dtype)))? {
            let last = latest_valid_checkpoint(world, &output.folder, &wanted.fingerprint, None, report)?;
            point.checkpoint = last.filter(Manifest::is_of_last_step);
            point.is_finished = false;
            if point.checkpoint.is_none() {
                bad_input!(
                    "this run has finished with another output.dtype, and has no checkpoint of its last step. To convert its \
                     model, use `zrl export {} --dtype {} --output DIR`",
                    output.folder.display(),
                    word_for(dtype)
                );
            }
        } else if !point.is_finished {
            // Starting again unasked could throw away days of work over a file system that is only down for a moment.
            let refusal = (!overwrite).then_some("Add --overwrite to start again");
            point.checkpoint =
                latest_valid_checkpoint(world, &output.folder, &wanted.fingerprint, refusal, report)?;
        }
        let has_lost_model = state.status == RunStatus::Finished && !has_model && export_fault.is_none();
        if has_lost_model && point.checkpoint.is_none() {
            bad_input!(
                "this run has finished, but {} is gone, and no checkpoint is left to make it from. Add --overwrite to train again",
                model.display()
            );
        }
        if let Some(manifest) = &point.checkpoint {
            for name in state.changed_functions(wanted) {
                let step = manifest.progress.step;
                report.warn_of(
                    "function_changed",
                    &format!("{name} has changed since it stopped the run, after step {step}"),
                );
            }
            point.warnings = state.warnings;
        }
        point.extended_after = state.extended_after;
        point.evaluation = state.evaluation.filter(|_| point.is_finished || point.checkpoint.is_some());
    }
    match export_fault {
        Some(fault) if point.checkpoint.is_none() => bad_input!(
            "the exported model is damaged, and no checkpoint is left to make it from: {fault}. Add --overwrite to train again"
        ),
        Some(fault) => {
            report.warn_of("damage", &format!("the exported model is damaged, and is made again: {fault}"))
        }
        None => {}
    }
    point.stale = world.on_first_rank(|| match &point.checkpoint {
        _ if point.is_finished => Ok(Vec::new()),
        // A run that was killed between its export and its last run.json exports again.
        Some(_) => output.removable(vec![model], inputs),
        None => output.removable(output.paths_of_a_run(overwrite)?, inputs),
    })?;
    point.keeps_stale = point.checkpoint.is_none()
        && world.on_first_rank(|| Ok(replaced::is_worth_keeping(&output.folder, &point.stale)))?;
    Ok(point)
}

/// Collective. Returns the point from which a `finished` run goes on. Its model is kept for good, since another run may be built
/// on it.
fn extend(
    world: &World,
    output: &OutputDir,
    finished: RunState,
    report: &dyn Reporter,
) -> Result<ResumePoint> {
    let folder = &output.folder;
    let last = latest_valid_checkpoint(world, folder, &finished.fingerprint, None, report)?;
    let Some(checkpoint) = last.filter(Manifest::is_of_last_step) else {
        bad_input!(
            "{0} holds a finished run with no checkpoint of its last step, so it cannot be extended. To train its model further, \
             set model.path={0} and another output.dir",
            folder.display()
        );
    };
    let step = checkpoint.progress.step;
    let finished_model = world.on_first_rank(|| {
        let suffixes = [String::new()].into_iter().chain((2..).map(|number| format!("-{number}")));
        Ok(suffixes
            .map(|suffix| folder.join(format!("{MODEL}-step-{step}{suffix}")))
            .find(|path| !path.exists()))
    })?;
    Ok(ResumePoint {
        checkpoint: Some(checkpoint),
        evaluation: finished.evaluation,
        warnings: finished.warnings,
        extended_after: [finished.extended_after, vec![step]].concat(),
        finished_model,
        ..ResumePoint::default()
    })
}

/// Returns whether the run in `folder` was exported with another `output.dtype`.
fn has_other_dtype(folder: &Path, dtype: Dtype) -> bool {
    let run = read_json::<serde_json::Value>(&folder.join(RUN_JSON)).unwrap_or_default();
    run["recipe"]["output"]["dtype"].as_str().is_some_and(|stored| stored != word_for(dtype))
}

/// Collective. Returns the latest checkpoint that is intact, and sets aside damaged ones after it. If all are damaged,
/// the result is an error that ends with `advice_if_all_damaged`, or `None` if no advice is given.
pub(crate) fn latest_valid_checkpoint(
    world: &World,
    output: &Path,
    fingerprint: &RunFingerprint,
    advice_if_all_damaged: Option<&str>,
    report: &dyn Reporter,
) -> Result<Option<Manifest>> {
    let mut damaged = Vec::new();
    for step in world.on_first_rank(|| saved_steps(output))? {
        let folder = checkpoint_path(output, step);
        let verified = match with_retry(|| Manifest::read(&folder)) {
            Ok(manifest) => {
                // A checkpoint from before the run was extended has its earlier length.
                let lengthened = manifest.fingerprint.clone().with_length_of(fingerprint);
                let is_same_run = lengthened.differences(fingerprint, ["", ""]).is_none();
                if manifest.progress.step != step || !is_same_run {
                    bad_input!("{} belongs to another run or step. Move it away", folder.display());
                }
                with_retry(|| manifest.verify(&folder, world.rank(), world.size())).map(|()| manifest)
            }
            Err(too_new @ Unusable::TooNew(_)) => return Err(too_new.into()),
            Err(unusable) => Err(unusable.into()),
        };

        let faults = world.all_gather_object(Ok(verified.as_ref().err().map(ToString::to_string)))?;
        let Some(fault) = faults.into_iter().flatten().next() else {
            set_aside(world, &damaged, report)?;
            return verified.map(Some);
        };
        damaged.push((folder, format!("the checkpoint of step {step} is damaged: {fault}")));
    }
    match damaged.first().zip(advice_if_all_damaged) {
        Some(((_, fault), advice)) => bad_input!("{fault}, and no earlier one is intact. {advice}"),
        None => Ok(None),
    }
}

/// Tries a read twice, since one that fails once may be the file system's fault and not the file's.
fn with_retry<T, E>(read: impl Fn() -> Result<T, E>) -> Result<T, E> {
    read().or_else(|_| read())
}

/// Collective. Renames each damaged checkpoint, so that the run can save that step again.
fn set_aside(world: &World, damaged: &[(PathBuf, String)], report: &dyn Reporter) -> Result<()> {
    for (folder, fault) in damaged {
        let aside = folder.with_extension("damaged");
        report.warn_of("damage", &format!("{fault}. It is set aside as {}", aside.display()));
        world.on_first_rank(|| {
            if aside.exists() {
                remove_atomically(&aside)?;
            }
            fs::rename(folder, &aside).writing(&aside)
        })?;
    }
    Ok(())
}

/// Reads and verifies the checkpoint at `path`. A run's folder stands for its latest checkpoint that is intact.
pub(crate) fn find_checkpoint(path: &Path, report: &dyn Reporter) -> Result<Option<(PathBuf, Manifest)>> {
    let verified = |folder: PathBuf| {
        let manifest = Manifest::read(&folder)?;
        manifest.verify(&folder, 0, 1).map(|()| Some((folder, manifest)))
    };
    if path.join(MANIFEST).exists() {
        return verified(path.into());
    }
    for step in saved_steps(path)? {
        match verified(checkpoint_path(path, step)) {
            Ok(found) => return Ok(found),
            Err(error) => {
                report.warn_of("damage", &format!("the checkpoint of step {step} is passed over: {error}"))
            }
        }
    }
    Ok(None)
}
