//! Times each fused kernel against the libtorch operators that it replaces, and against the memory's bandwidth.

use std::convert::identity;
use std::time::{Duration, Instant};

use serde::Serialize;
use tch::{Device, Kind, Tensor};

use super::case::Case;
use super::inputs::sample_pack;
use super::{ModelSizes, cases};
use crate::error::Result;
use crate::ops::{Activation, Compute, FastPaths, LmHead, ParamId, RmsNorm};
use crate::torch::{AdamStep, AdamWTensors, synchronize};

const REPEATS: u32 = 5;
/// The routing case has the shape of Qwen3-30B-A3B's router.
const EXPERTS: i64 = 128;
const CHOSEN_EXPERTS: i64 = 8;

/// The times of all fused kernels. `zrl doctor --json` prints these fields.
#[derive(Serialize)]
pub(crate) struct KernelTimes {
    /// The bytes that a plain copy within the device reads and writes in a second.
    pub bandwidth: f64,
    pub kernels: Vec<KernelTime>,
}

/// The time of one operation, forward and backward together.
#[derive(Serialize)]
pub(crate) struct KernelTime {
    pub name: String,
    pub seconds: f64,
    pub libtorch_seconds: f64,
    /// The bytes that the operation must read and write.
    pub bytes: f64,
}

/// Returns the mean time of `work`, after one run that warms it up.
pub(crate) fn mean_time<T>(device: Device, work: impl Fn() -> Result<T>) -> Result<Duration> {
    work()?;
    synchronize(device)?;
    let began = Instant::now();
    for _ in 0..REPEATS {
        work()?;
    }
    synchronize(device)?;
    Ok(began.elapsed() / REPEATS)
}

/// Times the kernels at `widths`, on a pack of about `tokens`.
pub(crate) fn time_kernels(compute: Compute, widths: ModelSizes, tokens: usize) -> Result<KernelTimes> {
    let stretch = (tokens / sample_pack(1, widths.vocabulary)?.tokens.len()).max(1);
    let pack = || sample_pack(stretch, widths.vocabulary);
    let mut kernels = Vec::new();
    let mut add = |name: &str, bytes, time: &dyn Fn(Compute) -> Result<Duration>| -> Result<()> {
        let seconds = time(compute)?.as_secs_f64();
        let libtorch_seconds = time(compute.with_fast_paths(FastPaths::NONE))?.as_secs_f64();
        kernels.push(KernelTime { name: name.into(), seconds, libtorch_seconds, bytes });
        Ok(())
    };

    let rows = pack()?.tokens.len() as f64;
    let element = compute.kind.elt_size_in_bytes() as f64;
    for (case, bytes) in cases_with_bytes(widths, rows, pack()?.keys.len() as f64, element) {
        add(&case.name, bytes, &|compute| {
            let prepared = case.prepare(compute, pack()?, identity)?;
            mean_time(compute.device, || prepared.run())
        })?;
    }

    let elements = widths.hidden * widths.mlp;
    let full = |kind| Tensor::f_full([elements], 0.5, (kind, compute.device));
    let [weights, gradient, first, second] =
        [full(Kind::Float)?, full(Kind::Float)?, full(Kind::Float)?, full(Kind::Float)?];
    let rounded = full(Kind::BFloat16)?;
    let adam = AdamStep {
        step: 1,
        lr: 1e-6,
        betas: [0.9, 0.999],
        epsilon: 1e-8,
        weight_decay: 0.1,
        gradient_divisor: 2.0,
    };
    let piece = || AdamWTensors {
        weights: weights.shallow_clone(),
        gradient: gradient.shallow_clone(),
        first_moment: first.shallow_clone(),
        second_moment: second.shallow_clone(),
        rounded: Some(rounded.shallow_clone()),
    };
    add("AdamW", 34.0 * elements as f64, &|compute| {
        mean_time(compute.device, || compute.adamw(vec![piece()], &adam))
    })?;

    let copy = mean_time(compute.device, || Ok(first.shallow_clone().f_copy_(&second)?))?;
    Ok(KernelTimes { bandwidth: 8.0 * elements as f64 / copy.as_secs_f64(), kernels })
}

/// Returns the timed cases, each with the bytes that it must move. An activation has `element` bytes.
fn cases_with_bytes(widths: ModelSizes, rows: f64, gathered_rows: f64, element: f64) -> Vec<(Case, f64)> {
    let ModelSizes { hidden, mlp, vocabulary, heads, .. } = widths;
    let [hidden, mlp, vocabulary] = [hidden, mlp, vocabulary].map(|width| width as f64);
    let [queries, keys] = [heads.query, heads.key_value].map(|count| (count * heads.head_dim) as f64);
    let of_heads = 2.0 * element * (2.0 * rows * queries + 2.0 * (rows + gathered_rows) * keys);
    let routed = rows * hidden * element * (5.0 + 5.0 * CHOSEN_EXPERTS as f64);
    vec![
        (add_and_norm(widths), rows * hidden * (20.0 + 4.0 * element)),
        (cases::prepared_heads(widths, heads.head_dim / 2, false), of_heads),
        (
            cases::prepared_heads(widths, heads.head_dim / 2, true),
            of_heads + element * rows * (queries + keys),
        ),
        (cases::gate(widths, Activation::Silu, "SwiGLU"), 8.0 * element * rows * mlp),
        (cases::gate(widths, Activation::GeluTanh, "GeGLU"), 8.0 * element * rows * mlp),
        (log_softmax(widths), rows * vocabulary * (12.0 + 3.0 * element)),
        (cases::dequantization(widths), hidden * mlp * (element + 36.0 / 64.0)),
        (cases::routing(widths, EXPERTS, CHOSEN_EXPERTS), routed),
    ]
}

fn add_and_norm(widths: ModelSizes) -> Case {
    let case = Case::with_outputs("residual addition and RMSNorm", widths, |graph, _, inputs| {
        let norm = RmsNorm { weight: ParamId(0), epsilon: 1e-5, offset: 0.0 };
        Ok(graph.add_and_norm(&inputs[0], Some(&inputs[1]), norm)?.into())
    });
    Case { inputs: vec![widths.hidden; 2], reads_stream: true, params: vec![vec![widths.hidden]], ..case }
}

/// The head is so narrow that its three matmuls only write and read the logits.
fn log_softmax(widths: ModelSizes) -> Case {
    let widths = ModelSizes { hidden: 8, ..widths };
    let case = Case::new("the head's log-softmax", widths, |graph, pack, inputs| {
        Ok(graph.lm_head(&inputs[0], LmHead::plain(ParamId(0)), &pack.targets, pack.head_output)?.per_target)
    });
    Case { inputs: vec![widths.hidden], params: vec![vec![widths.vocabulary, widths.hidden]], ..case }
}
