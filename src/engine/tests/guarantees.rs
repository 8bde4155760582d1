//! The five guarantees of docs/architecture.md.

use super::*;
use crate::recipe::Dtype;
use crate::torch::memory::gpu_memory;

fn train(world: &World, engine: &mut Engine, model: &mut Model, batch: &[ExpectedSequence]) -> f64 {
    engine.forward_backward(model, &own_pack(world, batch), loss).unwrap();
    engine.step(model, &AdamW::new(0.01)).unwrap()
}

#[test]
fn g1_each_model_has_its_own_persistent_set() {
    on_ranks(&[2, 3], |world, _| {
        let mut engine = engine(world, Precision::Fp32, false);
        let all = sequences("tied");
        let tied = source("tied");
        let mut policy = engine.add_trainable(&tied, &sharded(30, 0)).unwrap();
        let mut reference = engine.add_frozen(&tied, &sharded(0, 1 << 20)).unwrap();
        let mut third = engine.add_frozen(&tied, &sharded(0, 0)).unwrap();
        assert_eq!(policy.persistent_set().len(), 5);
        assert!(policy.persistent_set().iter().all(|name| name.contains("norm")));
        assert_eq!(reference.persistent_set().len(), tied.spec.params.len());
        assert!(third.persistent_set().is_empty());

        for _ in 0..3 {
            assert_scores_as_transformers(world, &mut engine, &mut reference, &all);
            assert_scores_as_transformers(world, &mut engine, &mut third, &all);
            engine.forward_backward(&mut policy, &own_pack(world, &all), loss).unwrap();
            train(world, &mut engine, &mut policy, &all);
        }
        let counts = |model: &Model| (model.counters().gathers, model.counters().persistent_hits);
        // The embedding, two blocks and the last norm: once in the run.
        assert_eq!(counts(&reference), (4, 2 * 4));
        // The same in every pass, and the tied embedding again for the head.
        assert_eq!(counts(&third), (3 * 5, 0));
        // The norms once a step. In each pass the embedding twice, and the blocks twice.
        assert_eq!(counts(&policy), (3 * (1 + 2 * 6), 3));
        let others_share = 4 * tied.parameters() * (world.size() - 1) / world.size();
        assert!(reference.counters().gathered_bytes.abs_diff(others_share as u64) < 1000);
    });
}

#[test]
fn g2_evaluating_between_steps_changes_nothing() {
    on_ranks(&[2, 3], |world, _| {
        let mut engine = engine(world, Precision::Fp32, true);
        let all = sequences("untied");
        let [mut evaluated, mut plain] =
            [(); 2].map(|()| engine.add_trainable(&source("untied"), &sharded(100, 0)).unwrap());
        let mut reference = engine.add_frozen(&source("untied"), &sharded(0, 0)).unwrap();
        for (held_out, batch) in [(1, 5), (7, 3), (5, 1)] {
            scores(&mut engine, &mut evaluated, &own_pack(world, &all[..held_out]));
            assert_scores_as_transformers(world, &mut engine, &mut reference, &all[..held_out]);
            assert!(engine.group.is_idle());
            let norm = train(world, &mut engine, &mut evaluated, &all[..batch]);
            assert_eq!(norm, train(world, &mut engine, &mut plain, &all[..batch]));
        }
        let pack = own_pack(world, &all);
        let trained = scores(&mut engine, &mut evaluated, &pack);
        assert_eq!(trained, scores(&mut engine, &mut plain, &pack));
        assert_ne!(trained, scores(&mut engine, &mut reference, &pack));
    });
}

#[test]
fn g3_an_export_within_a_step_leaves_the_step_unchanged() {
    on_ranks(&[1, 2, 3], |world, scratch| {
        let mut engine = engine(world, Precision::Fp32, false);
        let all = sequences("tied");
        let folder = scratch.join("midway");
        let pack = own_pack(world, &all);
        let mut step = |exports: bool| {
            let mut model = engine.add_trainable(&source("tied"), &sharded(100, 0)).unwrap();
            for (index, pass) in all.chunks(3).enumerate() {
                engine.forward_backward(&mut model, &own_pack(world, pass), loss).unwrap();
                if exports && index == 0 {
                    engine.export(&model, &folder, Dtype::Fp32).unwrap();
                }
            }
            (engine.step(&mut model, &AdamW::new(0.01)).unwrap(), scores(&mut engine, &mut model, &pack))
        };
        assert_eq!(step(true), step(false));
        let exported = ModelSource::open(folder.to_str().unwrap()).unwrap();
        let mut exported = engine.add_frozen(&exported, &sharded(0, 0)).unwrap();
        assert_scores_as_transformers(world, &mut engine, &mut exported, &all);
        assert!(engine.export(&exported, &folder, Dtype::Fp32).is_err());
    });
}

#[test]
fn g4_engines_come_and_go_and_give_their_memory_back() {
    on_ranks(&[1, 2], |world, _| {
        let all = sequences("untied");
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let run = || {
            let mut engine = engine(world, Precision::Fp32, false);
            let mut model = engine.add_trainable(&source("untied"), &sharded(100, 0)).unwrap();
            let norms = [(); 2].map(|()| train(world, &mut engine, &mut model, &all));
            let device = engine.compute.device;
            let on_gpu = || gpu_memory(device).unwrap().map_or(0, |gpu| gpu.allocated as usize);
            let with_model = on_gpu();
            assert!(settled_tensor_bytes() + with_model > 100_000);
            drop((model, engine));
            // cuBLAS keeps a workspace on a real GPU.
            let is_real = matches!(TestDevice::chosen(), TestDevice::Cuda { .. });
            (norms, settled_tensor_bytes() + if is_real { 0 } else { on_gpu() }, threads())
        };
        let (norms, bytes, threads) = run();
        assert_eq!(bytes, 0);
        for (later_norms, later_bytes, later_threads) in [run(), run()] {
            assert_eq!((later_norms, later_bytes), (norms, 0));
            // A thread that was joined may linger in /proc for a moment.
            assert!(later_threads <= threads + 1);
        }
    });
}

#[test]
fn g5_a_sharded_and_a_replicated_model_train_side_by_side() {
    on_ranks(&[2, 3], |world, scratch| {
        let mut engine = engine(world, Precision::Fp32, false);
        let all = sequences("tied");
        let mut models = [sharded(100, 0), replicated()]
            .map(|place| engine.add_trainable(&source("tied"), &place).unwrap());
        for _ in 0..3 {
            let [one, other] = models.each_mut().map(|model| train(world, &mut engine, model, &all));
            assert!((one / other - 1.0).abs() < 1e-4);
        }
        let [one, other] = models.each_mut().map(|model| scores(&mut engine, model, &own_pack(world, &all)));
        assert_close(&one, &other, 1e-3);
        assert_eq!(models.each_ref().map(|model| model.counters().gathers > 0), [true, false]);

        // A model is sized from its config alone.
        let folder = scratch.join(world.rank().to_string());
        std::fs::create_dir(&folder).unwrap();
        std::fs::copy(fixture("tied/config.json"), folder.join("config.json")).unwrap();
        let stored = Tensor::read_safetensors(fixture("tied/model.safetensors")).unwrap();
        let sized = ModelSource::open(folder.to_str().unwrap()).unwrap();
        assert_eq!(sized.parameters(), stored.iter().map(|(_, tensor)| tensor.numel()).sum::<usize>());
    });
}
