//! Keeps the run that `--overwrite` replaces whole, until the new run has a model.
//!
//! A job script may run again after its job has finished, and then be stopped. That must not cost the finished model.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::names::{
    CHECKPOINTS, LOGS, MODEL, REPLACED, RUN_JSON, checkpoint_path, foreign_file, saved_steps,
};
use crate::error::{AtPath, Result, bad_input};
use crate::storage::{names_in, remove_atomically};

/// Returns whether the `stale` paths of the run in `output` are to be kept. If an earlier run is kept already and this one has
/// no model, the earlier one stays and this one goes.
pub(super) fn is_worth_keeping(output: &Path, stale: &[PathBuf]) -> bool {
    let kept = output.join(REPLACED);
    let has_checkpoints = stale.iter().any(|path| path.starts_with(output.join(CHECKPOINTS)));
    // run.json moves last, so a folder without it is from a move that was cut short.
    let has_room = !kept.join(RUN_JSON).exists();
    stale.contains(&output.join(MODEL))
        || (has_room && !stale.is_empty() && (has_checkpoints || kept.exists()))
}

/// Refuses a run that reads from the kept run, which it would remove when it finishes.
pub(super) fn require_no_input(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let kept = [output.join(REPLACED), on_checkpoints_drive(output)].map(|kept| kept.canonicalize());
    let is_inside = |input: &&PathBuf| {
        input.canonicalize().is_ok_and(|input| kept.iter().flatten().any(|kept| input.starts_with(kept)))
    };
    match inputs.iter().find(is_inside) {
        Some(input) => {
            bad_input!(
                "{} is an input of this run, and would be removed. Move it, or choose another output.dir",
                input.display()
            )
        }
        None => Ok(()),
    }
}

/// Moves the `stale` paths into a folder of their own, and returns that folder.
pub(super) fn keep(output: &Path, stale: &[PathBuf]) -> Result<PathBuf> {
    let kept = output.join(REPLACED);
    if kept.join(RUN_JSON).exists() {
        remove_replaced_run(output)?;
    }
    for path in stale {
        let target = kept.join(path.strip_prefix(output).unwrap_or(path));
        match move_to(path, &target) {
            // The checkpoints' folder may be a link to another drive, and they then stay on that.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                move_to(path, &on_checkpoints_drive(output).join(path.strip_prefix(output).unwrap_or(path)))
            }
            moved => moved,
        }
        .writing(&target)?;
    }
    Ok(kept)
}

/// Removes all that zrl wrote of the run that was kept. A folder to which the user has added a file stays.
pub(crate) fn remove_replaced_run(output: &Path) -> Result<()> {
    for kept in [output.join(REPLACED), on_checkpoints_drive(output)].iter().filter(|kept| kept.exists()) {
        let mut paths: Vec<_> =
            saved_steps(kept)?.into_iter().map(|step| checkpoint_path(kept, step)).collect();
        let damaged =
            names_in(&kept.join(CHECKPOINTS))?.into_iter().filter(|name| name.ends_with(".damaged"));
        paths.extend(damaged.map(|name| kept.join(CHECKPOINTS).join(name)));
        // run.json goes first, so that what is left after a kill never passes for a whole run.
        for path in [RUN_JSON, MODEL].into_iter().chain(LOGS).map(|name| kept.join(name)).chain(paths) {
            if path.is_file() {
                fs::remove_file(&path).writing(&path)?;
            } else if path.is_dir() && foreign_file(&path)?.is_none() {
                remove_atomically(&path)?;
            }
        }
        let _ = fs::remove_dir(kept.join(CHECKPOINTS));
        let _ = fs::remove_dir(kept);
    }
    Ok(())
}

fn on_checkpoints_drive(output: &Path) -> PathBuf {
    output.join(CHECKPOINTS).join(REPLACED)
}

/// A folder in the way is left from an earlier run that was kept, and may hold the user's files, so it is renamed.
fn move_to(path: &Path, target: &Path) -> std::io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    if target.is_dir()
        && let Some(free) =
            (1..).map(|number| target.with_extension(format!("older-{number}"))).find(|name| !name.exists())
    {
        fs::rename(target, free)?;
    }
    fs::rename(path, target)
}
