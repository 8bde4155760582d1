//! Adapters on a frozen base, against PEFT and bitsandbytes.

use super::numbers::gradient_error;
use super::*;
use crate::hub::Pins;
use crate::recipe::{ModelSettings, Quantize};
use crate::reporter::Silent;

fn base(model: &str, quantize: Quantize) -> ModelSource {
    let settings =
        ModelSettings { path: fixture(model).to_string_lossy().into(), quantize, ..Default::default() };
    ModelSource::base(&settings, 0, &Pins::default(), &Silent).unwrap()
}

fn adapted(quantize: Quantize) -> ModelSource {
    base("untied", quantize)
        .with_adapter(fixture("untied-adapter").to_str(), &Pins::default(), &Silent)
        .unwrap()
}

#[test]
fn trained_token_rows_and_saved_modules_have_pefts_gradients() {
    on_ranks(&[1, 3], |world, _| {
        for name in ["tied-tokens", "untied-tokens", "tied-saved", "untied-saved"] {
            let base = base(name.split('-').next().unwrap(), Quantize::None);
            let source = base.with_adapter(fixture(name).to_str(), &Pins::default(), &Silent).unwrap();
            for (placement, recompute) in [(sharded(0, 0), true), (sharded(200, 0), false)] {
                let mut engine = engine(world, Precision::Fp32, recompute);
                let all = sequences(name);
                let mut model = engine.add_trainable(&source, &placement).unwrap();
                assert_scores_as_transformers(world, &mut engine, &mut model, &all);
                engine.forward_backward(&mut model, &own_pack(world, &all), loss).unwrap();
                let error = gradient_error(&engine, &model, name);
                assert!(error < 2e-4, "{name}, {placement:?}: {error}");
            }
        }
    });
}

#[test]
fn an_adapter_has_pefts_gradients_on_a_plain_and_on_a_quantised_base() {
    on_ranks(&[1, 3], |world, _| {
        for (name, quantize) in [("untied-adapter", Quantize::None), ("untied-nf4", Quantize::Nf4)] {
            for (placement, recompute) in
                [(sharded(0, 0), true), (sharded(200, 0), false), (replicated(), false)]
            {
                let mut engine = engine(world, Precision::Fp32, recompute);
                let all = sequences(name);
                let mut model = engine.add_trainable(&adapted(quantize), &placement).unwrap();
                assert_scores_as_transformers(world, &mut engine, &mut model, &all);
                engine.forward_backward(&mut model, &own_pack(world, &all), loss).unwrap();
                let error = gradient_error(&engine, &model, name);
                assert!(error < 2e-4, "{name}, {placement:?}: {error}");
            }
        }
    });
}

#[test]
fn a_shared_base_is_held_once_and_outlives_the_model_that_loaded_it() {
    on_ranks_of(TestDevice::Cpu, &[1, 2], |world, _| {
        let mut engine = engine(world, Precision::Fp32, false);
        let placement = &sharded(0, 0);
        let mut policy = engine.add_trainable(&adapted(Quantize::None), placement).unwrap();
        let held = settled_tensor_bytes();
        let request =
            LoadRequest { source: &source("untied"), placement, trains: false, base: Some(&policy) };
        let mut reference = engine.add(request).unwrap();
        assert!(settled_tensor_bytes() < held + 2000);
        // Weights alone for the base. Weights, gradient and moments for the adapter.
        let all = policy.spec.parameters();
        let of_base = reference.spec.parameters();
        assert!(held < (4 * of_base + 16 * (all - of_base)) / world.size() + 4000);

        engine.forward_backward(&mut policy, &own_pack(world, &sequences("untied")), loss).unwrap();
        engine.step(&mut policy, &AdamW::new(0.1)).unwrap();
        drop(policy);
        assert_scores_as_transformers(world, &mut engine, &mut reference, &sequences("untied"));
    });
}

#[test]
fn quantised_linear_layers_are_stored_and_gathered_in_under_30_percent_of_bf16() {
    on_ranks_of(TestDevice::Cpu, &[2], |world, _| {
        let mut engine = engine(world, Precision::Bf16, false);
        let params = source("deep").spec.params.clone();
        let linear: usize =
            params.iter().filter(|param| param.name.contains("_proj")).map(|param| 2 * param.len()).sum();
        let [plain, quantised] = [Quantize::None, Quantize::Nf4].map(|quantize| {
            let before = settled_tensor_bytes();
            let mut model = engine.add_frozen(&base("deep", quantize), &sharded(128, 0)).unwrap();
            let held = settled_tensor_bytes() - before;
            scores(&mut engine, &mut model, &Pack::new());
            [held, model.counters().gathered_bytes as usize]
        });
        for (plain, quantised) in plain.into_iter().zip(quantised) {
            let share = 1.0 - (2 * (plain - quantised)) as f64 / linear as f64;
            assert!((0.25..0.3).contains(&share), "{share}");
        }
    });
}
