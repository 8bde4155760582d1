//! Which checkpoints to keep, and the room and time that they take.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;

use super::names::{checkpoint_path, foreign_file, saved_steps};
use super::{Best, Progress};
use crate::error::{Result, bad_input};
use crate::recipe::{SaveEvery, TrainSettings};
use crate::reporter::{Metrics, Reporter};
use crate::storage::remove_atomically;

/// The disk is assumed to write at this rate until a save has been timed.
const ASSUMED_BYTES_PER_SECOND: f64 = 200e6;

pub(crate) fn estimated_save_time(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / ASSUMED_BYTES_PER_SECOND)
}

/// Removes all checkpoints but the latest `train.keep_last`, the best, and any to which the user has added a file.
pub(crate) fn prune(
    output: &Path,
    settings: &TrainSettings,
    progress: &Progress,
    report: &dyn Reporter,
) -> Result<()> {
    let best = progress.best.as_ref().map(|best| best.step);
    for step in saved_steps(output)?.into_iter().skip(settings.keep_last).filter(|&step| Some(step) != best) {
        match foreign_file(&checkpoint_path(output, step))? {
            Some(file) => report
                .warn(&format!("the checkpoint of step {step} is kept, since it holds {}", file.display())),
            None => remove_atomically(&checkpoint_path(output, step))?,
        }
    }
    Ok(())
}

/// Records this step as the best if it is.
pub(crate) fn update_best(progress: &mut Progress, metric: &str, evaluation: &Metrics) -> bool {
    let Some(value) = evaluation.get(metric).and_then(|value| value.as_f64()) else { return false };
    let lower_is_better = is_better_when_lower(metric);
    let beats = |best: &Best| if lower_is_better { value < best.value } else { value > best.value };
    let is_best = progress.best.as_ref().filter(|best| best.metric == metric).is_none_or(beats);
    if is_best {
        progress.best = Some(Best { metric: metric.into(), value, step: progress.step });
    }
    is_best
}

/// A metric's name may begin with that of a held-out set, so only its end counts.
fn is_better_when_lower(metric: &str) -> bool {
    const ENDS: [&str; 9] = [
        "loss",
        "_kl",
        "/rejected",
        "clipped_ratio",
        "clip_ratio",
        "failure_frequency",
        "frac_reward_zero_std",
        "difference/mean",
        "difference/max",
    ];
    ENDS.iter().any(|end| metric.ends_with(end)) || metric.contains("_clip_ratio/")
}

/// Refuses a run that would fill the disk. A new checkpoint is written before an old one is removed, so there must
/// be room for one more than is kept.
pub(crate) fn require_room(
    output: &Path,
    room: u64,
    settings: &TrainSettings,
    steps: u64,
    checkpoint_bytes: u64,
    export_bytes: u64,
) -> Result<()> {
    let saves = match settings.save_every {
        _ if settings.max_time.is_some() || settings.keep_best.is_some() => steps,
        SaveEvery::Never => 0,
        SaveEvery::Steps(every) => steps.div_ceil(every),
        SaveEvery::Time(_) => steps,
    };
    let at_once =
        saves.min((settings.keep_last as u64).saturating_add(1 + u64::from(settings.keep_best.is_some())));
    let needed = checkpoint_bytes.saturating_mul(at_once).saturating_add(export_bytes);
    if needed > room {
        bad_input!(
            "{} has room for {}, but the export and {at_once} checkpoints of {} need {}. Free some space, or lower train.keep_last",
            output.display(),
            ByteSize(room),
            ByteSize(checkpoint_bytes),
            ByteSize(needed)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_metric_knows_its_direction() {
        for (metric, best_step) in [
            ("eval_loss", 1),
            ("eval_kl", 1),
            ("eval_math_reverse_kl", 1),
            ("eval_rewards/rejected", 1),
            ("eval_completions/clipped_ratio", 1),
            ("eval_tools/failure_frequency", 1),
            ("eval_reward", 2),
            ("eval_rewards/margins", 2),
            ("eval_rewards/no_loss/mean", 2),
        ] {
            let mut progress = Progress::default();
            for step in [1, 2] {
                progress.step = step;
                update_best(&mut progress, metric, &[(metric.into(), step.into())].into_iter().collect());
            }
            assert_eq!(progress.best.unwrap().step, best_step, "{metric}");
        }
    }
}
