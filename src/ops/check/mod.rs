//! Compares each operation, as a device computes it, with its portable definition in fp32 on the CPU.

mod case;
mod cases;
mod decoding;
mod inputs;
mod scope;
#[cfg(test)]
mod tests;
mod timing;

use std::convert::identity;

use inputs::sample_pack;
pub(crate) use scope::{Scope, Widths};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};
pub(crate) use timing::{KernelTime, KernelTimes, mean_time, time_kernels};

use super::Compute;
use crate::error::{Error, Result};

/// Tolerances are relative to a tensor's largest value. bf16 keeps eight bits, and an operation may round a few
/// times.
const TOLERANCE_IN_FP32: f64 = 1e-4;
const TOLERANCE_IN_BF16: f64 = 3e-2;
/// The share of sampled tokens that may differ, since a draw can fall within rounding of a token's edge.
const TOLERANCE_OF_SAMPLING: f64 = 0.02;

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

    pub fn describe(&self) -> String {
        match (self.error, &self.failure) {
            (Some(0.0), _) => "exact".into(),
            (Some(error), _) => format!("off by {error:.1e}, of {:.0e} allowed", self.tolerance),
            (None, Some(failure)) => failure.to_string(),
            (None, None) => "not finite".into(),
        }
    }
}

/// Runs every case in `scope`, and compares its output and all its gradients with the portable definition.
pub(crate) fn check_kernels(compute: Compute, scope: Scope) -> Vec<CheckResult> {
    let tolerance = if compute.kind == Kind::Float { TOLERANCE_IN_FP32 } else { TOLERANCE_IN_BF16 };
    check_within(compute, scope, tolerance)
}

fn check_within(compute: Compute, scope: Scope, tolerance: f64) -> Vec<CheckResult> {
    let (widths, suffix) = match scope {
        Scope::Model(widths) | Scope::Fused(widths) => (widths, format!(", width {}", widths.hidden)),
        _ => (Widths::unaligned(), String::new()),
    };
    let mut results = Vec::new();
    let mut add = |name: &str, error, tolerance| {
        results.push(CheckResult::new(&format!("{name}{suffix}"), error, tolerance))
    };

    let stretch = if let Scope::Thorough = scope { 5 } else { 1 };
    for case in cases::in_scope(scope, widths) {
        let run = |compute| case.prepare(compute, sample_pack(stretch, widths.vocabulary)?, identity)?.run();
        add(&case.name, compare(compute, run), tolerance);
    }
    for (name, heads, longest) in decoding::cases(scope, widths.heads) {
        add(
            name,
            compare(compute, |compute| decoding::attend_with_cache(compute, heads, longest)),
            tolerance,
        );
    }
    if matches!(scope, Scope::Thorough | Scope::Model(_)) {
        add("sampling", decoding::sampling_error(compute.device, widths.vocabulary), TOLERANCE_OF_SAMPLING);
    }
    results
}

/// Returns the worst relative error among the tensors that `run` returns.
fn compare(compute: Compute, run: impl Fn(Compute) -> Result<Vec<Tensor>>) -> Result<f64> {
    let mut worst = 0.0_f64;
    for (actual, expected) in run(compute)?.iter().zip(run(Compute::PORTABLE)?) {
        let error = relative_error(actual, &expected)?;
        worst = if error.is_nan() { f64::INFINITY } else { worst.max(error) };
    }
    Ok(worst)
}

/// Returns the largest absolute difference, divided by the largest magnitude in `expected`.
pub(crate) fn relative_error(actual: &Tensor, expected: &Tensor) -> Result<f64> {
    if actual.size() == expected.size() && expected.numel() == 0 {
        return Ok(0.0);
    }
    let gap = actual.f_to_device(Device::Cpu)?.f_to_kind(Kind::Float)?.f_sub(expected)?.f_abs()?.f_max()?;
    Ok(f64::try_from(gap)? / f64::try_from(expected.f_abs()?.f_max()?)?.max(f64::MIN_POSITIVE))
}
