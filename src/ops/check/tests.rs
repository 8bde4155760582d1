//! The kernels of CPUs and of the simulated GPU against their portable definitions.

use tch::{Kind, Tensor};

use super::*;
use crate::ops::device::compute::Kernels;
use crate::ops::{Activation, ConvShape, Cpu, DeltaHeads, FastPaths, Heads, Value};
use crate::pack::Pack;
use crate::testing::{TestDevice, on_ranks_of};
use crate::{Engine, EngineOptions, Precision, World};

fn check_kernels(compute: Compute, scope: Scope) -> Vec<CheckResult> {
    checks(compute, scope).iter().map(Check::run).collect()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn every_cpu_kernel_matches_its_portable_definition() {
    for (kind, matmul_kind) in
        [(Kind::Float, Kind::Float), (Kind::BFloat16, Kind::Float), (Kind::BFloat16, Kind::BFloat16)]
    {
        let tuned = Cpu::detect().into_iter().flat_map(|cpu| [cpu, cpu.with_wide_tiles()]).map(Kernels::Cpu);
        let all = tuned.chain([Kernels::Portable]).map(|kernels| Compute {
            kind,
            matmul_kind,
            kernels,
            ..Compute::PORTABLE
        });
        let scope = if matmul_kind == Kind::Float { Scope::Thorough } else { Scope::StartUp };
        for result in all.flat_map(|compute| check_kernels(compute, scope)) {
            assert!(result.is_good(), "{} in {kind:?}: {}", result.name, result.describe());
        }
    }
}

#[test]
fn a_kernel_that_computes_something_else_is_found() {
    let rounded = Compute { kind: Kind::BFloat16, ..Compute::PORTABLE };
    for result in check_kernels(rounded, Scope::StartUp) {
        // An embedding lookup rounds nothing and the update is in fp32, so these alone would pass as fp32.
        let passes_as_fp32 = result.error.unwrap() <= Tolerance::SOFTMAX.of(Compute::PORTABLE);
        assert_eq!(
            passes_as_fp32,
            result.name == "embedding" || result.name.starts_with("AdamW"),
            "{}",
            result.name
        );
    }
}

#[test]
fn a_missing_gradient_and_a_shape_that_would_broadcast_are_found() {
    let rounded = Compute { kind: Kind::BFloat16, ..Compute::PORTABLE };
    let failure_of = |operation: fn(&Value) -> Value| {
        let case = case::Case::new("faulty", ModelSizes::unaligned(), move |graph, _, inputs| {
            let ones = graph.derived([&inputs[0]], |[input]| Ok(input - input.detach() + 1))?;
            Ok(if graph.compute.kind == Kind::Float { ones } else { operation(&ones) })
        });
        let case = case::Case { inputs: vec![4], ..case };
        compare(rounded, |compute| case.prepare(compute, sample_pack(1, 9)?, identity)?.results())
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        failure_of(|ones| Value::constant(ones.tensor.shallow_clone())),
        "the gradient of input 0 is missing"
    );

    let ones = |name: &str, rows| (name.to_owned(), Tensor::ones([rows, 4], tch::kind::FLOAT_CPU));
    let failure_with = |actual: &dyn Fn() -> comparison::NamedTensors| {
        let run = |compute: Compute| {
            Ok(if compute.kind == Kind::Float { vec![ones("a", 3), ones("b", 3)] } else { actual() })
        };
        compare(rounded, run).unwrap_err().to_string()
    };
    assert_eq!(failure_with(&|| vec![ones("a", 3)]), "b is missing");
    assert_eq!(failure_with(&|| vec![ones("a", 3), ones("b", 1)]), "b has the shape [1, 4], and not [3, 4]");
}

#[test]
fn attention_scales_from_granites_to_gemma_4s_raise_no_alarm() {
    on_ranks_of(TestDevice::Simulator, &[1], |world, _| {
        let compute = with_fused_kernels(world).last().unwrap();
        for (width, scale) in [(256, 1.0), (512, 1.0), (128, 1.0 / 128.0)] {
            let widths =
                ModelSizes { heads: Heads { scale, ..Heads::new(8, 1, width) }, ..ModelSizes::unaligned() };
            for compute in [compute, compute.with_fast_paths(FastPaths::NONE)] {
                for result in check_kernels(compute, Scope::Fused(widths)) {
                    // Half of each tolerance is left for a real GPU's rounding.
                    let has_margin = result.error.is_some_and(|error| error <= result.tolerance / 2.0);
                    assert!(has_margin, "{}: {}", result.name, result.describe());
                }
            }
        }
    });
}

/// Yields the settings of an engine in each precision.
fn with_fused_kernels(world: &World) -> impl Iterator<Item = Compute> {
    [Precision::Fp32, Precision::Bf16].into_iter().map(|precision| {
        let compute =
            Engine::unchecked(world, &EngineOptions { precision, ..Default::default() }).unwrap().compute;
        assert!(compute.takes(FastPath::Norm), "the kernels did not load");
        compute
    })
}

/// Returns the cases that give the CUDA kernels their inputs directly, at widths that end in every kind of remainder.
fn cases_of_odd_widths() -> Vec<case::Case> {
    let mut all = Vec::new();
    for (hidden, head_dim, rotated_pairs) in [(3, 2, 1), (15, 22, 11), (257, 50, 9), (2055, 496, 121)] {
        let heads = Heads::new(3, 1, head_dim);
        let widths = ModelSizes::of_dense_model(hidden, hidden, 2 * hidden + 1, heads);
        all.extend([
            cases::norm(widths),
            cases::residual_norms(widths),
            cases::gate(widths, Activation::Silu, "SwiGLU"),
            cases::gate(widths, Activation::GeluTanh, "GeGLU"),
            cases::prepared_heads(widths, rotated_pairs, true),
            cases::routing(widths, 67, 5),
            cases::dequantization(widths),
            cases::biased_experts(widths),
            cases::hyper_connection(ModelSizes { streams: 3, ..widths }),
            cases::grouped_norms(widths, hidden),
            recurrent::short_conv(
                widths,
                ConvShape { channels: hidden, taps: 2 + hidden % 3, dilation: 1 + hidden % 2 },
            ),
            recurrent::gates(
                widths,
                DeltaHeads {
                    key: 1,
                    value: 35,
                    key_head_dim: 8,
                    value_head_dim: head_dim.min(200),
                    erases: hidden > 20,
                },
            ),
        ]);
    }
    all
}

/// Copies a matrix into the middle of a wider one, whose other elements are NaN.
fn misaligned(values: Tensor) -> Tensor {
    let width = *values.size().last().unwrap();
    values.pad([1, 2], "constant", f64::NAN).narrow(-1, 1, width)
}

#[test]
fn cuda_kernels_match_for_odd_widths_and_misaligned_views() {
    on_ranks_of(TestDevice::Simulator, &[1], |world, _| {
        for compute in with_fused_kernels(world) {
            let heads = [7, 3000, 12345]
                .map(|vocabulary| cases::head(ModelSizes { vocabulary, ..ModelSizes::unaligned() }));
            for case in cases_of_odd_widths().iter().chain(&heads) {
                let error = compare(compute, |compute| {
                    let lay_out = if compute.device.is_cuda() { misaligned } else { identity };
                    case.prepare(compute, sample_pack(1, case.widths.vocabulary)?, lay_out)?.results()
                });
                let result = CheckResult::new(&case.name, error, case.tolerance.of(compute));
                assert!(
                    result.is_good(),
                    "{} of {} in {:?}: {}",
                    case.name,
                    case.widths.hidden,
                    compute.kind,
                    result.describe()
                );
            }
        }
    });
}

#[test]
fn cuda_kernels_leave_gradients_as_they_are_for_an_empty_pack() {
    on_ranks_of(TestDevice::Simulator, &[1], |world, _| {
        for compute in with_fused_kernels(world) {
            for case in cases_of_odd_widths().iter().chain([&cases::head(ModelSizes::unaligned())]) {
                if case.inputs.is_empty() {
                    continue;
                }
                for (name, tensor) in case.prepare(compute, Pack::new(), identity).unwrap().results().unwrap()
                {
                    let entries = if name.contains("parameter") {
                        tensor.count_nonzero(None).int64_value(&[])
                    } else {
                        tensor.size()[0]
                    };
                    assert_eq!(entries, 0, "{name} of {}", case.name);
                }
            }
        }
    });
}

#[test]
fn any_one_fast_path_works_without_the_others_and_can_be_left_out() {
    on_ranks_of(TestDevice::Simulator, &[1], |world, _| {
        let compute = with_fused_kernels(world).last().unwrap();
        for path in compute.fast_paths().iter() {
            let others = compute.fast_paths().iter().filter(|&other| other != path).collect();
            for paths in [FastPaths::NONE.with(path), others] {
                for result in check_kernels(compute.with_fast_paths(paths), Scope::StartUp) {
                    assert!(result.is_good(), "{} with {paths:?}: {}", result.name, result.describe());
                }
            }
        }
    });
}
