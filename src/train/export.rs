//! `zrl export`: a checkpoint's weights as a Hugging Face folder, a parameter at a time.

use std::path::{Path, PathBuf};

use tch::Kind;

use super::checkpoint::{MANIFEST, Manifest, path_of, saved_steps};
use crate::engine::{SavedState, kind_of};
use crate::error::{Result, bad_input};
use crate::model::{Exporter, ModelSource};
use crate::recipe::{Dtype, Precision};
use crate::report::Reporter;

pub(crate) fn export_checkpoint(
    path: &Path,
    target: &Path,
    dtype: Dtype,
    shard_bytes: usize,
    report: &dyn Reporter,
) -> Result<()> {
    let (folder, manifest) = find(path, report)?;
    let source = ModelSource::open(&folder.to_string_lossy())?;
    let computed_in = if manifest.precision == Precision::Bf16 { Kind::BFloat16 } else { Kind::Float };
    let kind = kind_of(dtype).unwrap_or(computed_in);
    let (params, state) = (&source.blueprint.params, SavedState::new(&folder, &manifest.parts));
    let exporter = Exporter::begin(target, params, &source.companions(report)?, kind, shard_bytes)?;
    for (done, param) in (1..).zip(params) {
        exporter.write(param, &state.master(param)?)?;
        report.progress("exporting", done, params.len() as u64, "tensors");
    }
    exporter.commit()?;
    report.note(&format!("exported step {} to {}", manifest.progress.step, target.display()));
    Ok(())
}

/// A run's folder stands for its latest checkpoint that is whole.
fn find(path: &Path, report: &dyn Reporter) -> Result<(PathBuf, Manifest)> {
    let checked = |folder: PathBuf| {
        let manifest = Manifest::read(&folder)?;
        manifest.verify(&folder, 0, 1).map(|()| (folder, manifest))
    };
    if path.join(MANIFEST).exists() {
        return checked(path.into());
    }
    for step in saved_steps(path)? {
        match checked(path_of(path, step)) {
            Ok(found) => return Ok(found),
            Err(error) => report.warn(&format!("the checkpoint of step {step} is passed over: {error}")),
        }
    }
    bad_input!(
        "{} is not a checkpoint, such as RUN/checkpoints/step-100, nor a run with a whole one",
        path.display()
    )
}
