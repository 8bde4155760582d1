//! The names of all that a run writes into its output folder, and how to tell a user's file from zrl's.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::model::{CARD, is_exported_file};
use crate::storage::{fingerprint, names_in, read_string};

pub(crate) const MODEL: &str = "model";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
/// This folder holds the run that `--overwrite` replaces, until the new one has a model.
pub(super) const REPLACED: &str = "replaced-run";
/// This folder holds the export of another run's checkpoint, if the run's frozen weights come from one.
pub(crate) const BASE: &str = "frozen-base";
pub(crate) const MANIFEST: &str = "manifest.json";
pub(crate) const RUN_JSON: &str = "run.json";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const SAMPLES: &str = "samples.jsonl";
pub(crate) const HARDEST: &str = "hardest.json";
pub(crate) const HELD_OUT: &str = "held-out.json";
/// This file has the result of the latest `zrl eval` of the run.
pub(crate) const VERDICT: &str = "verdict.json";
pub(crate) const TENSORBOARD: &str = "tensorboard";
pub(crate) const TRACKERS: &str = "trackers.json";
pub(crate) const EVENTS_PREFIX: &str = "events.out.tfevents.";
pub(super) const LOGS: [&str; 7] = [METRICS, SAMPLES, HARDEST, HELD_OUT, VERDICT, TENSORBOARD, TRACKERS];
const CARD_CHECKSUM: &str = "\n<!-- zrl card ";

pub(crate) fn checkpoint_path(output: &Path, step: u64) -> PathBuf {
    output.join(CHECKPOINTS).join(format!("step-{step}"))
}

/// Returns the steps that have a checkpoint, the latest first.
pub(crate) fn saved_steps(output: &Path) -> Result<Vec<u64>> {
    let mut steps: Vec<_> =
        names_in(&output.join(CHECKPOINTS))?.iter().filter_map(|name| step_of(name)).collect();
    steps.sort_unstable_by(|one, other| other.cmp(one));
    Ok(steps)
}

/// Returns the step of a checkpoint's folder, or `None` for any other name.
pub(super) fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok().filter(|step| name == format!("step-{step}"))
}

/// Returns a file that zrl did not write in a checkpoint, an exported model or the folder of TensorBoard events.
pub(super) fn foreign_file(folder: &Path) -> Result<Option<PathBuf>> {
    let is_rank_file = |name: &str| name.starts_with("rank-") && name.ends_with(".safetensors");
    let is_ours = |name: &str| match name {
        CARD => is_unedited_card(&folder.join(name)),
        _ => {
            is_exported_file(name)
                || is_rank_file(name)
                || name == MANIFEST
                || name.starts_with(EVENTS_PREFIX)
        }
    };
    let foreign = names_in(folder)?.into_iter().find(|name| !is_ours(name));
    Ok(foreign.map(|name| folder.join(name)))
}

/// Appends a checksum to a model card. A card that no longer matches it is the user's, and is never removed.
pub(crate) fn card_with_checksum(card: &str) -> String {
    format!("{card}{CARD_CHECKSUM}{} -->\n", fingerprint(&card))
}

fn is_unedited_card(path: &Path) -> bool {
    let matches_checksum = |text: String| {
        text.rsplit_once(CARD_CHECKSUM).is_some_and(|(card, _)| card_with_checksum(card) == text)
    };
    read_string(path).is_ok_and(matches_checksum)
}
