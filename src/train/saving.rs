//! When to save, which checkpoints to keep, and which one to resume from.

use std::fs;
use std::path::Path;

use bytesize::ByteSize;

use super::Metrics;
use super::checkpoint::{Best, Manifest, Progress, Unusable, path_of, saved_steps};
use crate::error::{AtPath, Result, bad_input};
use crate::recipe::{SaveEvery, TrainSettings};
use crate::report::Reporter;
use crate::storage::remove_atomically;
use crate::torch::World;

/// An fp32 master and two moments.
const BYTES_FOR_A_PARAMETER: u64 = 12;

/// Collective: the latest checkpoint that is whole. Damaged ones after it are reported and set aside.
pub(super) fn latest_sound(world: &World, output: &Path, report: &dyn Reporter) -> Result<Option<Manifest>> {
    let mut damaged = Vec::new();
    for step in world.on_first_rank(|| Ok(saved_steps(output)))? {
        let folder = path_of(output, step);
        let checked = match Manifest::read(&folder) {
            Ok(manifest) => manifest.verify(&folder, world.rank(), world.size()).map(|()| manifest),
            Err(too_new @ Unusable::TooNew(_)) => return Err(too_new.into()),
            Err(unusable) => Err(unusable.into()),
        };
        let faults = world.share(Ok(checked.as_ref().err().map(ToString::to_string)))?;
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
    match damaged.first() {
        Some((_, fault)) => {
            bad_input!("{fault}, and no earlier one is whole. Add --overwrite to start again")
        }
        None => Ok(None),
    }
}

/// Removes all but the latest checkpoints and the best.
pub(super) fn prune(output: &Path, settings: &TrainSettings, progress: &Progress) -> Result<()> {
    let best = progress.best.as_ref().map(|best| best.step);
    let old = saved_steps(output).into_iter().skip(settings.keep_last).filter(|&step| Some(step) != best);
    old.into_iter().try_for_each(|step| remove_atomically(&path_of(output, step)))
}

/// Records this step as the best if it is. A loss is better when lower, and any other metric when higher.
pub(super) fn update_best(progress: &mut Progress, metric: &str, evaluation: &Metrics) -> bool {
    let Some(value) = evaluation.get(metric).and_then(|value| value.as_f64()) else { return false };
    let beats = |best: &Best| if metric.ends_with("loss") { value < best.value } else { value > best.value };
    let is_best = progress.best.as_ref().filter(|best| best.metric == metric).is_none_or(beats);
    if is_best {
        progress.best = Some(Best { metric: metric.into(), value, step: progress.step });
    }
    is_best
}

/// A new checkpoint is written before an old one goes, so there must be room for one more than is kept.
pub(super) fn require_room(
    output: &Path,
    room: u64,
    settings: &TrainSettings,
    steps: u64,
    parameters: u64,
    export_bytes: u64,
) -> Result<()> {
    let kept = settings.keep_last as u64;
    let at_once = u64::from(settings.keep_best.is_some())
        + match settings.save_every {
            SaveEvery::Never => u64::from(settings.max_time.is_some() || settings.keep_best.is_some()),
            SaveEvery::Steps(every) => steps.div_ceil(every).min(kept.saturating_add(1)),
            SaveEvery::Time(_) => steps.min(kept.saturating_add(1)),
        };
    let one = BYTES_FOR_A_PARAMETER * parameters;
    let needed = one.saturating_mul(at_once).saturating_add(export_bytes);
    if needed > room {
        bad_input!(
            "{} has room for {}, but the export and {at_once} checkpoints of {} need {}. Free some space, or lower train.keep_last",
            output.display(),
            ByteSize(room),
            ByteSize(one),
            ByteSize(needed)
        );
    }
    Ok(())
}
