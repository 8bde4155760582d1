//! Compares each operation, as a device computes it, with its portable definition in fp32 on the CPU.
//!
//! A [`Scope`] names a list of [`Check`]s. Most of them run a `Case`, which is one operation forward and backward on inputs
//! of the magnitude that a model gives it. `comparison.rs` measures the error, and has each kind of operation's tolerance.

mod case;
mod cases;
mod comparison;
mod decoding;
mod fp8;
mod inputs;
mod recurrent;
mod scope;
#[cfg(test)]
mod tests;
mod timing;
mod update;

use std::convert::identity;

pub(crate) use comparison::relative_error;
use comparison::{Tolerance, compare, compare_with};
use inputs::sample_pack;
pub(crate) use scope::{ExpertCounts, ModelSizes, Scope};
use serde::{Deserialize, Serialize};
pub(crate) use timing::{KernelTime, KernelTimes, mean_time, time_kernels};

use super::{Compute, FastPath};
use crate::error::{Error, Result};
use crate::torch::CudnnShape;

/// The share of sampled tokens that may differ, since a draw can fall within rounding of a token's edge.
const TOLERANCE_OF_SAMPLING: f64 = 0.02;
/// The update is in fp32 in any precision.
const TOLERANCE_OF_THE_UPDATE: f64 = 1e-5;

/// One comparison that has yet to run.
pub(crate) struct Check {
    pub name: String,
    tolerance: f64,
    measure_error: Box<dyn Fn() -> Result<f64>>,
}

/// The outcome of one check.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CheckResult {
    pub name: String,
    /// The measured error, or `None` if it is not finite or the check failed to run.
    pub error: Option<f64>,
    pub tolerance: f64,
    /// The reason why the check failed to run.
    pub failure: Option<Error>,
}

impl CheckResult {
    pub fn new(name: &str, error: Result<f64>, tolerance: f64) -> Self {
        let failure = error.as_ref().err().cloned();
        Self { name: name.into(), error: error.ok().filter(|error| error.is_finite()), tolerance, failure }
    }

    /// Returns whether the check ran and its error is within the tolerance.
    pub fn is_good(&self) -> bool {
        self.error.is_some_and(|error| error <= self.tolerance)
    }

    /// Fails if the check ran out of memory, since a full device is no fault of its kernels.
    pub fn require_memory(&self) -> Result<()> {
        match &self.failure {
            Some(error @ Error::OutOfMemory(_)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub fn describe(&self) -> String {
        match (self.error, &self.failure) {
            (Some(0.0), _) => "exact".into(),
            (Some(error), _) => format!("off by {error:.1e}, of {:.1e} allowed", self.tolerance),
            (None, Some(failure)) => failure.to_string(),
            (None, None) => "not finite".into(),
        }
    }
}

impl Check {
    pub fn run(&self) -> CheckResult {
        CheckResult::new(&self.name, (self.measure_error)(), self.tolerance)
    }
}

/// Returns the checks in `scope`. Each compares an operation's outputs and all its gradients.
pub(crate) fn checks(compute: Compute, scope: Scope) -> Vec<Check> {
    // Only the cases that are about FP8 turn it on.
    let (uses_fp8, compute) = (compute.uses_fp8, Compute { uses_fp8: false, ..compute });
    let (widths, suffix) = match scope {
        Scope::Model(widths) | Scope::Fused(widths) => (widths, format!(", width {}", widths.hidden)),
        _ => (ModelSizes::unaligned(), String::new()),
    };
    let mut checks = Vec::new();
    let mut add = |name: &str, tolerance, measure_error: Box<dyn Fn() -> Result<f64>>| {
        checks.push(Check { name: format!("{name}{suffix}"), tolerance, measure_error })
    };

    let stretch = if let Scope::Thorough = scope { 5 } else { 1 };
    let mut cases: Vec<_> =
        cases::in_scope(scope, widths).into_iter().map(|case| (case, Compute::PORTABLE)).collect();
    if uses_fp8 && matches!(scope, Scope::StartUp | Scope::Thorough) {
        let with_portable_casts = compute.with_fast_paths(compute.fast_paths().without(FastPath::Fp8Casts));
        cases.extend([(fp8::linear(), Compute::PORTABLE), (fp8::fused_casts(), with_portable_casts)]);
    }
    for (case, reference) in cases {
        let (name, tolerance) = (case.name.clone(), case.tolerance.of(compute));
        let run = move |compute| {
            case.prepare(compute, sample_pack(stretch, widths.vocabulary)?, identity)?.results()
        };
        add(&name, tolerance, Box::new(move || compare_with(compute, reference, &run)));
    }
    for (name, heads, longest) in decoding::cases(scope, widths.heads) {
        let run = move |compute| decoding::attend_with_cache(compute, heads, longest);
        add(name, Tolerance::SOFTMAX.of(compute), Box::new(move || compare(compute, run)));
    }
    for (name, operation) in recurrent::decoding_cases(scope, widths) {
        let run = move |compute| recurrent::decode(compute, operation);
        add(&name, Tolerance::MATMUL.of(compute), Box::new(move || compare(compute, run)));
    }
    if matches!(scope, Scope::Thorough | Scope::Model(_)) {
        let measure_error = move || decoding::sampling_error(compute.device, widths.vocabulary);
        add("sampling", TOLERANCE_OF_SAMPLING, Box::new(measure_error));
    }
    if matches!(scope, Scope::StartUp | Scope::Thorough) {
        // Attention does without cuDNN for a call that it refuses, so only this check tells the user why.
        if compute.takes(FastPath::CudnnAttention) {
            let shape = CudnnShape::new([1; 3], [4, 1, 128], 0.1, true);
            add("cuDNN's graphs", 0.0, Box::new(move || shape.build_graphs().map(|()| 0.0)));
        }
        add("AdamW", TOLERANCE_OF_THE_UPDATE, Box::new(move || update::error_of_update(compute)));
        add(
            "AdamW with the compact state",
            TOLERANCE_OF_THE_UPDATE,
            Box::new(move || update::error_of_compact_update(compute)),
        );
    }
    checks
}
