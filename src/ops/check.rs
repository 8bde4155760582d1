//! Holds each operation, as a device computes it, against its portable definition in fp32 on the CPU.

use std::collections::HashMap;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::{
    Compute, Graph, Heads, Linear, LowRank, Noise, ParamId, RmsNorm, Rope, Rotation, Stored, Value, Weights,
    nf4, random,
};
use crate::data::Pack;
use crate::error::Result;

/// Relative to the largest value. bf16 keeps eight bits, and an operation may round a few times.
const TOLERANCE_IN_FP32: f64 = 1e-4;
const TOLERANCE_IN_BF16: f64 = 3e-2;
const WIDTH: i64 = 136;
const VOCABULARY: i64 = 1003;

/// How far one thing is from what it should be.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub name: String,
    /// Absent if it is not finite, or if there was no result.
    pub error: Option<f64>,
    pub tolerance: f64,
    pub failure: Option<String>,
}

impl Finding {
    pub fn new(name: &str, error: Result<f64>, tolerance: f64) -> Self {
        let failure = error.as_ref().err().map(ToString::to_string);
        Self { name: name.into(), error: error.ok().filter(|error| error.is_finite()), tolerance, failure }
    }

    pub fn is_good(&self) -> bool {
        self.error.is_some_and(|error| error <= self.tolerance)
    }

    pub fn describe(&self) -> String {
        match (self.error, &self.failure) {
            (Some(0.0), _) => "exact".into(),
            (Some(error), _) => format!("off by {error:.1e}, of {:.0e} allowed", self.tolerance),
            (None, Some(failure)) => failure.clone(),
            (None, None) => "not finite".into(),
        }
    }
}

type Operation = Box<dyn Fn(&mut Graph, &Pack, &[Value]) -> Result<Value>>;

#[derive(Default)]
struct Case {
    /// The widths of its inputs, which have a row for each token.
    inputs: Vec<i64>,
    /// Its first input is the fp32 residual stream.
    reads_stream: bool,
    params: Vec<Vec<i64>>,
    /// Of its first parameter.
    quantized: bool,
    low_rank: Option<LowRank>,
}

/// Outputs and all gradients are compared. `thorough` adds longer sequences and more shapes of heads.
pub(crate) fn check_kernels(compute: Compute, thorough: bool) -> Vec<Finding> {
    let tolerance = if compute.kind == Kind::Float { TOLERANCE_IN_FP32 } else { TOLERANCE_IN_BF16 };
    check_against(compute, Compute::PORTABLE, thorough, tolerance)
}

fn check_against(ours: Compute, portable: Compute, thorough: bool, tolerance: f64) -> Vec<Finding> {
    let compare = |(name, case, operation): (String, Case, Operation)| {
        let error = sample_pack(if thorough { 5 } else { 1 }).and_then(|pack| {
            let [ours, theirs] = [ours, portable].map(|compute| case.run(compute, &pack, &operation));
            ours?.iter().zip(theirs?).try_fold(0.0, |worst: f64, (ours, theirs)| {
                let error = relative_error(ours, &theirs)?;
                Ok(if error.is_nan() { f64::INFINITY } else { worst.max(error) })
            })
        });
        Finding::new(&name, error, tolerance)
    };
    cases(thorough).into_iter().map(compare).collect()
}

pub(crate) fn relative_error(ours: &Tensor, theirs: &Tensor) -> Result<f64> {
    let gap = ours.f_to_device(Device::Cpu)?.f_to_kind(Kind::Float)?.f_sub(theirs)?.f_abs()?.f_max()?;
    Ok(f64::try_from(gap)? / f64::try_from(theirs.f_abs()?.f_max()?)?.max(f64::MIN_POSITIVE))
}

fn cases(thorough: bool) -> Vec<(String, Case, Operation)> {
    let [first, second, third, fourth] = [0, 1, 2, 3].map(ParamId);
    let linear = || -> Operation {
        Box::new(move |graph, _, inputs| {
            graph.linear(&inputs[0], Linear { weight: first, bias: Some(second) })
        })
    };
    let of_linear = || Case {
        inputs: vec![WIDTH],
        params: vec![vec![200, WIDTH], vec![200], vec![8, WIDTH], vec![200, 8]],
        ..Case::default()
    };
    let low_rank = Some(LowRank { down: third, up: fourth, scale: 0.5, dropout: 0.25 });
    let mut cases: Vec<(String, Case, Operation)> = vec![
        ("linear".into(), of_linear(), linear()),
        ("linear, nf4 and LoRA".into(), Case { quantized: true, low_rank, ..of_linear() }, linear()),
        (
            "embedding".into(),
            Case { params: vec![vec![VOCABULARY, WIDTH]], ..Case::default() },
            Box::new(move |graph, pack, _| {
                graph.embed(graph.compute.indices(pack.tokens.iter().copied())?, first, Some(7))
            }),
        ),
        (
            "norm".into(),
            Case { inputs: vec![WIDTH], reads_stream: true, params: vec![vec![WIDTH]], ..Case::default() },
            Box::new(move |graph, _, inputs| {
                graph.rms_norm(&inputs[0], RmsNorm { weight: first, epsilon: 1e-2, offset: 0.5 })
            }),
        ),
        (
            "rotary".into(),
            Case { inputs: vec![3 * 50], ..Case::default() },
            Box::new(|graph, pack, inputs| {
                let frequencies: Vec<_> = (0..22).map(|index| 0.7_f32.powi(index + 4)).collect();
                graph.rotate(&inputs[0], &Rotation::new(graph.compute, pack, &Rope::plain(frequencies))?, 50)
            }),
        ),
        (
            "SwiGLU".into(),
            Case { inputs: vec![WIDTH + 3; 2], ..Case::default() },
            Box::new(|graph, _, inputs| graph.swiglu(&inputs[0], &inputs[1])),
        ),
        (
            "head".into(),
            Case { inputs: vec![WIDTH], params: vec![vec![VOCABULARY, WIDTH]], ..Case::default() },
            Box::new(move |graph, pack, inputs| graph.target_logprobs(&inputs[0], first, &pack.targets)),
        ),
    ];
    let shapes: &[_] = if thorough {
        &[(9, 3, 64, None), (8, 2, 128, None), (2, 2, 96, Some(150)), (2, 1, 256, Some(5)), (3, 1, 10, None)]
    } else {
        &[(4, 2, 64, Some(20)), (4, 1, 128, None)]
    };
    cases.extend(shapes.iter().map(|&(query, key_value, width, window)| -> (_, _, Operation) {
        let heads = Heads { window, scale: 0.1, ..Heads::new(query, key_value, width) };
        (
            format!("attention, {query} heads of {width}"),
            Case { inputs: vec![query * width, key_value * width, key_value * width], ..Case::default() },
            Box::new(move |graph, pack, inputs| {
                graph.attend([&inputs[0], &inputs[1], &inputs[2]], heads, pack)
            }),
        )
    }));
    cases
}

/// Branches on branches, with segments of one token and of several blocks.
fn sample_pack(stretch: usize) -> Result<Pack> {
    let draw = |key, count: usize| {
        (0..count as u64).map(move |index| (random::bits(key, index) % VOCABULARY as u64) as u32)
    };
    let mut pack = Pack::new();
    for (shared, own, key) in [(70, 37, 1), (70, 61, 2), (33, 0, 3), (0, 9, 4)] {
        let prompt: Vec<_> = draw(0, shared * stretch).chain(draw(key, 1)).collect();
        pack.push(&prompt, &draw(key + 10, own * stretch + 1).collect::<Vec<_>>())?;
    }
    Ok(pack)
}

impl Case {
    /// The output, and the gradients of the inputs and of the parameters.
    fn run(&self, compute: Compute, pack: &Pack, operation: &Operation) -> Result<Vec<Tensor>> {
        // Both sides start from values that bf16 holds exactly.
        let draw = |key: usize, shape: &[i64], deviation, kind| -> Result<Tensor> {
            let values = random::normal(key as u64, 0..shape.iter().product::<i64>() as usize, deviation)?;
            Ok(values
                .f_to_kind(Kind::BFloat16)?
                .f_view(shape)?
                .f_to_kind(kind)?
                .f_to_device(compute.device)?)
        };
        let kind_of = |index| if self.reads_stream && index == 0 { Kind::Float } else { compute.kind };
        let inputs = self
            .inputs
            .iter()
            .enumerate()
            .map(|(index, &width)| draw(index, &[pack.tokens.len() as i64, width], 1.0, kind_of(index)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let mut weights = Weights {
            low_rank: Rc::new(HashMap::from_iter(self.low_rank.map(|update| (ParamId(0), update)))),
            noise: Some(Rc::new(Noise::new(1, pack, compute.device)?)),
            ..Weights::default()
        };
        let mut of_params = Vec::new();
        for (index, shape) in self.params.iter().enumerate() {
            let values = draw(10 + index, shape, 0.2, compute.kind)?;
            if self.quantized && index == 0 {
                let blocks = nf4::quantize(&values.f_view([-1])?)?;
                weights
                    .values
                    .insert(ParamId(index), Stored::Nf4 { blocks, shape: shape.clone(), kind: compute.kind });
            } else {
                // A gradient must add to what is there.
                let sum = draw(20 + index, shape, 1.0, Kind::Float)?;
                weights.gradients.insert(ParamId(index), sum.shallow_clone());
                weights.values.insert(ParamId(index), Stored::Dense(values));
                of_params.push(sum);
            }
        }
        let (mut results, tape) = Graph::run(compute, &weights, &inputs, true, |graph, inputs| {
            Ok(vec![operation(graph, pack, inputs)?])
        })?;
        let of_output = draw(30, &results[0].size(), 1.0, results[0].f_kind()?)?;
        let of_inputs = tape.map(|tape| tape.backward(vec![Some(of_output)], &weights)).transpose()?;
        results.extend(of_inputs.into_iter().flatten().flatten().chain(of_params));
        Ok(results)
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::ops::Cpu;
    use crate::ops::compute::Kernels;

    #[test]
    fn every_kernel_gives_its_portable_definition() {
        for (kind, product_kind) in
            [(Kind::Float, Kind::Float), (Kind::BFloat16, Kind::Float), (Kind::BFloat16, Kind::BFloat16)]
        {
            let tuned =
                Cpu::detect().into_iter().flat_map(|cpu| [cpu, cpu.with_wide_tiles()]).map(Kernels::Cpu);
            let all = tuned.chain([Kernels::Portable]).map(|kernels| Compute {
                kind,
                product_kind,
                kernels,
                ..Compute::PORTABLE
            });
            for finding in all.flat_map(|compute| check_kernels(compute, product_kind == Kind::Float)) {
                assert!(finding.is_good(), "{} in {kind:?}: {}", finding.name, finding.describe());
            }
        }
    }

    #[test]
    fn a_kernel_that_computes_something_else_is_found() {
        let rounded = Compute { kind: Kind::BFloat16, ..Compute::PORTABLE };
        let findings = check_against(rounded, Compute::PORTABLE, false, TOLERANCE_IN_FP32);
        // A lookup rounds nothing.
        assert!(findings.iter().all(|finding| finding.is_good() == (finding.name == "embedding")));
    }
}
