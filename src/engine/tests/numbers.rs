//! Log-probs and every gradient, under every switch.

use std::collections::HashMap;

use tch::Kind;

use super::*;
use crate::model::Param;
use crate::ops::ParamId;

/// The worst error of any parameter's gradient, relative to the largest element of that gradient.
pub(super) fn gradient_error(engine: &Engine, model: &Model, name: &str) -> f64 {
    let expected = Tensor::read_safetensors(fixture(&format!("{name}-gradients.safetensors"))).unwrap();
    let mut expected: HashMap<_, _> = expected.into_iter().collect();
    let error = worst_gradient(engine, model, |param| expected.remove(&param.name).unwrap()).0;
    assert!(expected.is_empty());
    error
}

/// Returns the largest relative error against the gradients that `expected` gives, with the name of its parameter.
pub(super) fn worst_gradient(
    engine: &Engine,
    model: &Model,
    mut expected: impl FnMut(&Param) -> Tensor,
) -> (f64, String) {
    let mut worst = (0.0, String::new());
    for (id, ours) in whole_gradients(engine, model) {
        let param = &model.spec.params[id.0];
        let theirs = expected(param).flatten(0, -1);
        let error =
            f64::try_from((ours - &theirs).abs().max() / theirs.abs().max().clamp_min(1e-30)).unwrap();
        assert!(error.is_finite(), "{}", param.name);
        if error > worst.0 {
            worst = (error, param.name.clone());
        }
    }
    worst
}

/// Collective. Returns the flat gradient of each trained parameter, on the host.
pub(super) fn whole_gradients(engine: &Engine, model: &Model) -> Vec<(ParamId, Tensor)> {
    let mut gradients = Vec::new();
    // An offloaded gradient may still be on its way to the host.
    crate::torch::synchronize(engine.compute.device).unwrap();
    for (unit, training) in
        model.units.iter().filter_map(|unit| Some((&unit.layout, unit.training.as_ref()?)))
    {
        let shard =
            training.gradient.read(0..unit.shard_len()).unwrap().to_device(engine.compute.device).copy();
        let all = engine.group.all_gather(&shard).unwrap().wait().unwrap().to_device(tch::Device::Cpu);
        let grid = [unit.grid.replicas, unit.grid.shards, unit.grid.owners, unit.shard_len()]
            .map(|size| size as i64);
        let by_owner = all.view(grid).sum_dim_intlist(0, false, None).transpose(0, 1).flatten(1, 2).unbind(0);
        for (params, whole) in unit.params_by_owner.iter().zip(by_owner) {
            gradients.extend(
                params
                    .iter()
                    .map(|(id, place)| (*id, whole.narrow(0, place.start as i64, place.len() as i64))),
            );
        }
    }
    gradients
}

#[test]
fn every_switch_gives_the_gradients_of_transformers() {
    on_ranks(&[1, 2, 3], |world, _| {
        for (name, recompute) in [("tied", false), ("tied", true), ("untied", false), ("untied", true)] {
            let mut engine = engine(world, Precision::Fp32, recompute);
            let all = sequences(name);
            for placement in [
                sharded(0, 0),
                sharded(100, 0),
                sharded(100, 90_000),
                Placement { gradient_budget: 90_000, ..sharded(100, 90_000) },
                sharded(1 << 30, 0),
                replicated(),
                Placement { offload: Offload::Cpu, ..sharded(100, 0) },
                Placement { offload: Offload::Disk, ..sharded(100, 0) },
                Placement { offload: Offload::Disk, ..replicated() },
            ] {
                // One pack shares every common start. Packs of one share none, and leave ranks idle.
                for in_a_pass in [all.len(), 1] {
                    let mut model = engine.add_trainable(&source(name), &placement).unwrap();
                    assert_scores_as_transformers(world, &mut engine, &mut model, &all);
                    for pass in all.chunks(in_a_pass) {
                        engine.forward_backward(&mut model, &own_pack(world, pass), loss).unwrap();
                    }
                    if placement.gradient_budget > 0 {
                        engine.finish_reductions(&mut model).unwrap();
                    }
                    let error = gradient_error(&engine, &model, name);
                    assert!(error < 2e-4, "{name}, recompute {recompute}, {placement:?}: {error}");
                }
            }
        }
    });
}

#[test]
fn bf16_is_close_with_and_without_bf16_products() {
    on_ranks(&[2], |world, _| {
        for matmul_kind in [Kind::Float, Kind::BFloat16] {
            let mut engine = engine(world, Precision::Bf16, false);
            engine.compute.matmul_kind = matmul_kind;
            let mut model = engine.add_trainable(&source("untied"), &sharded(100, 0)).unwrap();
            engine.forward_backward(&mut model, &own_pack(world, &sequences("untied")), loss).unwrap();
            let error = gradient_error(&engine, &model, "untied");
            assert!((1e-3..0.1).contains(&error), "{matmul_kind:?}: {error}");
        }
    });
}

#[test]
fn a_loss_that_is_not_finite_on_one_rank_is_applied_on_none() {
    on_ranks(&[2], |world, _| {
        let mut engine = engine(world, Precision::Fp32, false);
        let all = sequences("tied");
        for placement in [sharded(100, 0), replicated()] {
            let mut model = engine.add_trainable(&source("tied"), &placement).unwrap();
            // The gradient stays finite.
            let offset = if world.rank() == 1 { f64::INFINITY } else { 0.0 };
            engine
                .forward_backward(&mut model, &own_pack(world, &all), |logprobs| Ok(loss(logprobs)? + offset))
                .unwrap();
            assert!(!engine.step(&mut model, &AdamW::new(0.1)).unwrap().is_finite());
            assert_scores_as_transformers(world, &mut engine, &mut model, &all);
            engine.forward_backward(&mut model, &own_pack(world, &all), loss).unwrap();
            assert!(gradient_error(&engine, &model, "tied") < 2e-4);
        }
    });
}

#[test]
fn misuse_on_one_rank_is_an_error_that_leaves_the_ranks_in_step() {
    on_ranks(&[2], |world, _| {
        let mut other = engine(world, Precision::Fp32, false);
        let mut engine = engine(world, Precision::Fp32, false);
        let all = sequences("tied");
        let is_second = world.rank() == 1;
        let mut model = engine.add_trainable(&source("tied"), &sharded(100, 0)).unwrap();
        let mut pack = Pack::new();
        pack.push(&[1], &[if is_second { 100_000 } else { 2 }]).unwrap();
        assert_eq!(engine.logprobs(&mut model, &pack).is_err(), is_second);
        let constant = |logprobs: &LogProbs| if is_second { Ok(Tensor::from(1.0)) } else { loss(logprobs) };
        assert_eq!(engine.forward_backward(&mut model, &own_pack(world, &all), constant).is_err(), is_second);
        assert!(other.logprobs(&mut model, &Pack::new()).is_err());
        let mut frozen = engine.add_frozen(&source("tied"), &sharded(100, 0)).unwrap();
        assert!(engine.step(&mut frozen, &AdamW::new(0.1)).is_err());
        assert_scores_as_transformers(world, &mut engine, &mut model, &all);
    });
}
