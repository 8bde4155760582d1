//! What a rank holds, as the allocator counts it.

use super::*;
use crate::pack::PackBound;
use crate::torch::memory::take_peak_tensor_bytes;

#[test]
fn a_rank_holds_its_share_its_slots_and_its_persistent_set() {
    on_ranks_of(TestDevice::Cpu, &[2, 3], |world, _| {
        let deep = source("deep");
        let block = deep.spec.stages[1].1.iter().map(|id| deep.spec.params[id.0].len()).sum::<usize>();
        let mut pack = Pack::new();
        pack.push(&[5, 6], &[7]).unwrap();
        for (recompute, budget) in [(false, 0), (true, 0), (false, 4 << 20)] {
            let mut engine = engine(world, Precision::Bf16, recompute);
            take_peak_tensor_bytes();
            let mut policy = engine.add_trainable(&deep, &sharded(128, budget)).unwrap();
            let mut reference = engine.add_frozen(&deep, &sharded(128, 0)).unwrap();
            // bf16 weights for both, and the policy's master, gradient and two moments.
            let share = deep.parameters() * (2 * 2 + 4 * 4) / world.size();
            assert!((share..share + share / 100).contains(&settled_tensor_bytes()));
            assert!(
                take_peak_tensor_bytes() < share + share / 100 + 4 * block,
                "loading held more than a block"
            );

            for _ in 0..2 {
                scores(&mut engine, &mut reference, &pack);
                engine.forward_backward(&mut policy, &pack, loss).unwrap();
                engine.step(&mut policy, &AdamW::new(0.01)).unwrap();
            }
            // An update drops the persistent copies, and this brings them back.
            scores(&mut engine, &mut policy, &pack);
            let persistent: usize = [&policy, &reference]
                .iter()
                .flat_map(|model| model.persistent_params())
                .map(|param| 2 * param.len())
                .sum();
            assert_eq!(persistent > 3 << 20, budget > 0);
            // The engine holds two gathered units and two whole gradients, the other ranks' parts of the gradient that
            // is in flight, and the matmuls' scratch.
            let slots = block * (2 * (2 + 4) + 4 + 4);
            // Keeping every gathered unit, as a graph that held views of them would, does not fit in that.
            assert!(slots < 2 * deep.parameters());
            let resident = settled_tensor_bytes() - share - persistent;
            let peak = take_peak_tensor_bytes() - share - persistent;
            let activations =
                if recompute { 0 } else { deep.spec.kept_bytes(engine.compute, pack.tokens.len()) };
            assert!(peak < slots + activations, "{peak} bytes at the peak, and slots of {slots}");
            assert!(resident < slots / 2, "{resident} bytes between passes");
        }
    });
}

#[test]
fn what_is_on_disk_takes_no_memory_and_the_plan_counts_what_the_engine_holds_and_moves() {
    on_ranks_of(TestDevice::Cpu, &[1, 3], |world, _| {
        let deep = source("deep");
        let mut engine = engine(world, Precision::Bf16, true);
        let mut pack = Pack::new();
        pack.push(&[5, 6], &[7]).unwrap();
        let scenario = Scenario {
            compute: engine.compute,
            pack: PackBound::of_one_sequence(2),
            held_out_pack: None,
            recompute_before: usize::MAX,
            offload_activations: Offload::None,
            reduce_dtype: crate::ReduceDtype::Fp32,
            generation: None,
        };
        let held =
            [(Offload::None, Offload::None), (Offload::None, Offload::Disk), (Offload::Disk, Offload::Disk)]
                .map(|(offload, optimizer_offload)| {
                    let placement = Placement { offload, optimizer_offload, ..sharded(128, 0) };
                    let ranks = world.size();
                    let outline = ModelOutline::new(
                        &deep.spec,
                        &placement,
                        Some(tch::Kind::Float),
                        engine.compute,
                        ranks,
                        Arrangement { shard_ranks: ranks, expert_ranks: 1 },
                    );
                    let plan = ModelPlan::new(&outline, false, scenario);
                    let step = Timeline::new(&outline, scenario, Speeds::of_cpu(1, 1), ranks)
                        .train(1, pack.size(None));
                    let before = settled_tensor_bytes();
                    let mut model = engine.add_trainable(&deep, &placement).unwrap();
                    let held = settled_tensor_bytes() - before;
                    assert!(
                        held.abs_diff((plan.resident().host_bytes - plan.persistent.host_bytes) as usize)
                            < 50_000
                    );
                    engine.forward_backward(&mut model, &pack, loss).unwrap();
                    assert_eq!(model.counters().gathered_bytes, step.traffic.gathered_bytes);
                    held
                });
        assert!(held[1] < held[0] * 34 / 100 && held[2] < held[0] / 100, "{held:?}");
    });
}
