//! The kernels of CPUs and of the simulated GPU against their portable definitions.

use super::*;
use crate::data::Pack;
use crate::ops::compute::Kernels;
use crate::ops::{Activation, Cpu, FastPath, FastPaths, Heads};
use crate::testing::{TestDevice, on_ranks_of};
use crate::{Engine, EngineOptions, Precision, World};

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
    let results = check_within(rounded, Scope::StartUp, TOLERANCE_IN_FP32);
    // An embedding lookup rounds nothing, so it alone passes.
    assert!(results.iter().all(|result| result.is_good() == (result.name == "embedding")));
}

/// Yields the settings of an engine in each precision, with the tolerance of that precision.
fn with_fused_kernels(world: &World) -> impl Iterator<Item = (Compute, f64)> {
    [(Precision::Fp32, TOLERANCE_IN_FP32), (Precision::Bf16, TOLERANCE_IN_BF16)].into_iter().map(
        |(precision, tolerance)| {
            let compute =
                Engine::unchecked(world, &EngineOptions { precision, ..Default::default() }).unwrap().compute;
            assert!(compute.takes(FastPath::Norm), "the kernels did not load");
            (compute, tolerance)
        },
    )
}

/// Returns the cases that give the CUDA kernels their inputs directly, at widths that end in every kind of remainder.
fn cases_of_odd_widths() -> Vec<case::Case> {
    let mut all = Vec::new();
    for (hidden, head_width, rotated_pairs) in [(3, 2, 1), (15, 22, 11), (257, 50, 9), (2055, 496, 121)] {
        let heads = Heads::new(3, 1, head_width);
        let widths = Widths { hidden, mlp: hidden, vocabulary: 2 * hidden + 1, heads };
        all.extend([
            cases::norm(widths),
            cases::residual_norms(widths),
            cases::gate(widths, Activation::Silu, "SwiGLU"),
            cases::gate(widths, Activation::GeluTanh, "GeGLU"),
            cases::prepared_heads(widths, rotated_pairs, true),
            cases::routing(widths, 67, 5),
            cases::dequantization(widths),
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
        for (compute, tolerance) in with_fused_kernels(world) {
            let heads =
                [7, 3000, 12345].map(|vocabulary| cases::head(Widths { vocabulary, ..Widths::unaligned() }));
            for case in cases_of_odd_widths().iter().chain(&heads) {
                let error = compare(compute, |compute| {
                    let lay_out = if compute.device.is_cuda() { misaligned } else { identity };
                    case.prepare(compute, sample_pack(1, case.widths.vocabulary)?, lay_out)?.run()
                });
                let result = CheckResult::new(&case.name, error, tolerance);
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
        for (compute, _) in with_fused_kernels(world) {
            for case in cases_of_odd_widths().iter().chain([&cases::head(Widths::unaligned())]) {
                if case.inputs.is_empty() {
                    continue;
                }
                let prepared = case.prepare(compute, Pack::new(), identity).unwrap();
                let first: Vec<_> = prepared.run().unwrap().iter().map(Tensor::copy).collect();
                let (of_rows, of_params) = first.split_at(first.len() - case.params.len());
                assert!(of_rows.iter().all(|tensor| tensor.size()[0] == 0), "{}", case.name);
                let again = prepared.run().unwrap();
                assert!(
                    of_params.iter().zip(&again[of_rows.len()..]).all(|(one, other)| one.equal(other)),
                    "{}",
                    case.name
                );
            }
        }
    });
}

#[test]
fn any_one_fast_path_works_without_the_others_and_can_be_left_out() {
    on_ranks_of(TestDevice::Simulator, &[1], |world, _| {
        let (compute, _) = with_fused_kernels(world).last().unwrap();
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
