//! Finds out which fast paths fail their checks on one GPU, and remembers it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tch::Device;

use super::checker::{Checker, TrialFailure};
use super::compiling::kernel_cache;
use crate::error::{Error, Result};
use crate::ops::{FastPath, FastPaths};
use crate::storage::{cache_key, read_json, write_json};
use crate::torch::{Driver, Nvrtc, version};

#[derive(Default, Serialize, Deserialize)]
pub(in crate::engine) struct Verdict {
    pub rejections: Vec<Rejection>,
    /// The file in which the verdict is remembered, if it is.
    pub file: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::engine) struct Rejection {
    pub path: FastPath,
    /// The name of the check, and how it failed.
    pub reason: String,
}

impl Verdict {
    /// Returns the verdict on the checker's fast paths. The checks run only if no earlier start has left one.
    pub fn recall_or_find(checker: &Checker) -> Result<Self> {
        let file = file_for(checker);
        if let Some(rejections) = file.as_ref().and_then(|file| read_json(file).ok()) {
            return Ok(Self { rejections, file });
        }

        let wanted = checker.compute.fast_paths();
        let mut rejections = Vec::new();
        if let Some(TrialFailure { reason, .. }) = checker.first_failure(&[wanted])? {
            rejections = find_culprits(checker, wanted)?;
            // A failure that does not repeat may be a race in any kernel, or an accident. It costs only this run its speed.
            if rejections.is_empty() {
                let reject = |path| Rejection { path, reason: format!("{reason}, though only once") };
                return Ok(Self { rejections: wanted.iter().map(reject).collect(), file: None });
            }
        }
        // A cache that cannot be written only costs the next start a few seconds.
        let file = file.filter(|file| write_json(file, &rejections).is_ok());
        Ok(Self { rejections, file })
    }
}

/// Turns the `wanted` paths on one after another, and rejects each with which a check begins to fail.
fn find_culprits(checker: &Checker, wanted: FastPaths) -> Result<Vec<Rejection>> {
    if let Some(TrialFailure { reason, .. }) = checker.first_failure(&[FastPaths::NONE])? {
        return Err(refusal(&reason));
    }
    let mut rejections = Vec::new();
    let mut valid = FastPaths::NONE;
    let mut untried: Vec<_> = wanted.iter().collect();
    while !untried.is_empty() {
        let trials: Vec<FastPaths> = (0..untried.len())
            .map(|last| valid.iter().chain(untried[..=last].iter().copied()).collect())
            .collect();
        let Some(TrialFailure { trial, reason }) = checker.first_failure(&trials)? else { break };
        rejections.push(Rejection { path: untried[trial], reason });
        valid = trials[trial].without(untried[trial]);
        untried.drain(..=trial);
    }
    Ok(rejections)
}

/// Returns the verdict's file. Its name holds the GPU's own id, since a single GPU can be faulty too.
fn file_for(checker: &Checker) -> Option<PathBuf> {
    let Device::Cuda(index) = checker.compute.device else { return None };
    let driver = Driver::query().ok()?;
    let gpu = driver.gpus.get(index)?;
    let software = (version(), driver.cuda_version, Nvrtc::load().ok().map(|nvrtc| nvrtc.version));
    let checked = (checker.compute.arithmetic(), checker.settings.scope);
    Some(kernel_cache().join(cache_key(&(software, gpu, gpu.uuid, checked))))
}

pub(in crate::engine) fn refusal(reason: &str) -> Error {
    Error::Failure(format!(
        "this device fails the check of {reason}. Nothing was trained; `zrl doctor` shows all checks"
    ))
}
