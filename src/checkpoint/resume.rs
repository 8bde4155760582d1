//! What to make of the output folder: start afresh, resume from which checkpoint, or do nothing.

use std::fs;
use std::path::{Path, PathBuf};

use crate::distributed::World;
use crate::error::{AtPath, Result, bad_input};
use crate::hub::Pins;
use crate::reporter::Reporter;
use crate::storage::remove_atomically;
use crate::train::Metrics;
use crate::train::checkpoint::{Manifest, Unusable, path_of, saved_steps};
use crate::train::fingerprint::RunFingerprint;
use crate::train::output::{MODEL, Output, previous_run};
use crate::train::record::Status;

#[derive(Default)]
pub(crate) struct Found {
    pub is_finished: bool,
    pub saved: Option<Manifest>,
    /// The latest one, of a run that is finished or resumed.
    pub evaluation: Option<Metrics>,
    /// To be removed once the new run is ready.
    pub stale: Vec<PathBuf>,
}

/// Those of the run in `folder`, if it may be continued. `settings` is all that is known before the inputs are read.
pub(crate) fn pins(folder: &Path, settings: &RunFingerprint, overwrite: bool) -> Pins {
    let previous = previous_run(folder).filter(|record| {
        !overwrite || (record.status != Status::Finished && record.identity.has_settings_of(settings))
    });
    previous.map(|record| record.pins).unwrap_or_default()
}

/// Collective. Even with `overwrite` an unfinished run is resumed, since a job script runs again after every stop.
pub(crate) fn examine(
    world: &World,
    output: &Output,
    identity: &RunFingerprint,
    inputs: &[PathBuf],
    overwrite: bool,
    report: &dyn Reporter,
) -> Result<Found> {
    let model = output.folder.join(MODEL);
    let (previous, has_model) = world.on_first_rank(|| {
        output.remove(&[])?;
        let previous = match output.same_run(identity) {
            same if overwrite => same.ok().flatten().filter(|record| record.status != Status::Finished),
            same => same?,
        };
        Ok((previous, model.exists()))
    })?;
    let mut found = Found::default();
    if let Some(record) = previous {
        found.is_finished = record.status == Status::Finished && has_model;
        if !found.is_finished {
            found.saved = latest_valid(world, &output.folder, identity, overwrite, report)?;
        }
        found.evaluation = record.evaluation.filter(|_| found.is_finished || found.saved.is_some());
    }
    found.stale = world.on_first_rank(|| match &found.saved {
        _ if found.is_finished => Ok(Vec::new()),
        // A run that was killed between its export and its last record exports again.
        Some(_) => output.removable(vec![model], inputs),
        None => output.removable(output.written(overwrite)?, inputs),
    })?;
    Ok(found)
}

/// The latest checkpoint that is whole. Damaged ones after it are reported and set aside.
fn latest_valid(
    world: &World,
    output: &Path,
    identity: &RunFingerprint,
    overwrite: bool,
    report: &dyn Reporter,
) -> Result<Option<Manifest>> {
    let mut damaged = Vec::new();
    for step in world.on_first_rank(|| saved_steps(output))? {
        let folder = path_of(output, step);
        let checked = match Manifest::read(&folder) {
            Ok(manifest) => {
                if manifest.progress.step != step
                    || manifest.identity.differences(identity, ["", ""]).is_some()
                {
                    bad_input!("{} belongs to another run or step. Move it away", folder.display());
                }
                manifest.verify(&folder, world.rank(), world.size()).map(|()| manifest)
            }
            Err(too_new @ Unusable::TooNew(_)) => return Err(too_new.into()),
            Err(unusable) => Err(unusable.into()),
        };
        let faults = world.all_gather_object(Ok(checked.as_ref().err().map(ToString::to_string)))?;
        if let Some(fault) = faults.into_iter().flatten().next() {
            damaged.push((folder, format!("the checkpoint of step {step} is damaged: {fault}")));
            continue;
        }
        for (folder, fault) in &damaged {
            let aside = folder.with_extension("damaged");
            report.warn(&format!("{fault}. It is set aside as {}", aside.display()));
            world.on_first_rank(|| {
                if aside.exists() {
                    remove_atomically(&aside)?;
                }
                fs::rename(folder, &aside).writing(&aside)
            })?;
        }
        return checked.map(Some);
    }
    // Starting again unasked could throw away days of work over a drive that is only down for a moment.
    match damaged.first().filter(|_| !overwrite) {
        Some((_, fault)) => {
            bad_input!("{fault}, and no earlier one is whole. Add --overwrite to start again")
        }
        None => Ok(None),
    }
}
