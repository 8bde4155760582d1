//! Every family's log-probs and gradients, against transformers.

use super::numbers::worst_gradient;
use super::*;

// Each list has a test of its own, so that none comes near the time limit.
pub(super) const LIKE_LLAMA: &[&str] = &[
    "qwen2",
    "qwen2-older",
    "qwen3",
    "mistral",
    "ministral",
    "ministral3",
    "phi3",
    "phi3-older",
    "smollm3",
    "granite",
    "olmo2",
    "olmo3-older",
];
pub(super) const GEMMAS_AND_T5: &[&str] =
    &["gemma2", "gemma2-aligned", "gemma3", "gemma3-older", "gemma4", "gemma4-moe-older", "t5", "flan-t5"];
pub(super) const MIXTURES: &[&str] = &[
    "mixtral",
    "qwen2-moe",
    "qwen3-moe",
    "gpt-oss",
    "deepseek-v3",
    "deepseek-v3-lite",
    "glm4-moe",
    "glm4-moe-lite",
];
pub(super) const HYBRIDS: &[&str] =
    &["qwen3-next", "qwen3_5", "qwen3_5-moe", "lfm2-older", "lfm2-moe", "lfm3"];
pub(super) const QWEN4_AND_NEMOTRON: &[&str] = &["qwen4", "qwen4-moe", "nemotron-h", "nemotron-h-older"];
const MULTIMODAL: &[&str] = &[
    "gemma3-vision",
    "gemma4-vision",
    "gemma4-unified",
    "mistral3-vision",
    "muse-glimmer",
    "qwen3_5-vision",
    "qwen3_5-moe-vision",
    "qwen4-vision",
    "qwen4-moe-vision",
];

/// The loss whose gradients the fixtures hold.
pub(super) fn with_balancing(logprobs: &LogProbs) -> Result<Tensor> {
    Ok(logprobs.aux_loss.iter().fold(loss(logprobs)?, |sum, aux_loss| sum + aux_loss.sum(None) * 7.0))
}

#[test]
fn families_like_llama_give_the_gradients_of_transformers() {
    on_ranks(&[1, 3], |world, _| assert_gradients_of_transformers(world, LIKE_LLAMA));
}

#[test]
fn gemma_and_t5_give_the_gradients_of_transformers() {
    on_ranks(&[1, 3], |world, _| assert_gradients_of_transformers(world, GEMMAS_AND_T5));
}

#[test]
fn mixtures_of_experts_give_the_gradients_of_transformers() {
    on_ranks(&[1, 3], |world, _| assert_gradients_of_transformers(world, MIXTURES));
}

#[test]
fn hybrids_give_the_gradients_of_transformers() {
    on_ranks(&[1, 3], |world, _| assert_gradients_of_transformers(world, HYBRIDS));
}

#[test]
fn qwen4_and_nemotron_give_the_gradients_of_transformers() {
    on_ranks(&[1, 3], |world, _| assert_gradients_of_transformers(world, QWEN4_AND_NEMOTRON));
}

#[test]
fn multimodal_checkpoints_give_the_gradients_of_transformers() {
    on_ranks(&[1, 3], |world, _| assert_gradients_of_transformers(world, MULTIMODAL));
}

fn assert_gradients_of_transformers(world: &World, families: &[&str]) {
    let mut failures = Vec::new();
    for (name, is_plain) in families.iter().flat_map(|&name| [(name, true), (name, false)]) {
        let mut engine = engine(world, Precision::Fp32, !is_plain);
        let all = sequences(name);
        if !is_plain {
            // With so small a tile, the checkpointed layers run in several.
            engine.compute = Compute { device: engine.compute.device, tile_tokens: 16, ..Compute::PORTABLE };
            assert!(all.iter().any(|sequence| sequence.prompt.len() > 2 * engine.compute.tile_tokens));
        }
        let mut model =
            engine.add_trainable(&source(name), &sharded(if is_plain { 100 } else { 0 }, 0)).unwrap();
        let expected = own_share(world, &all).flat_map(|sequence| &sequence.logprobs);
        let ours = scores(&mut engine, &mut model, &own_pack(world, &all));
        let of_scores =
            ours.iter().zip(expected).map(|(ours, theirs)| (ours - theirs).abs()).max_by(f32::total_cmp);
        // Passes of two leave ranks idle, and experts without a token.
        for pass in all.chunks(if is_plain { all.len() } else { 2 }) {
            engine.forward_backward(&mut model, &own_pack(world, pass), with_balancing).unwrap();
        }
        let gradients = source(&format!("{name}-gradients"));
        let gradients = gradients.values();
        let (of_gradients, worst) =
            worst_gradient(&engine, &model, |param| gradients.read(param, 0..param.len()).unwrap());
        let errors = [f64::from(of_scores.unwrap()), of_gradients];
        if !errors.iter().all(|error| *error < 1e-4) {
            failures.push(format!("{name}, {is_plain}: {errors:?} in {worst}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn every_family_is_close_in_bf16() {
    on_ranks(&[1], |world, _| {
        let families = [LIKE_LLAMA, GEMMAS_AND_T5, MIXTURES, HYBRIDS, QWEN4_AND_NEMOTRON].concat();
        let mut failures = Vec::new();
        for (name, matmul_kind) in
            families.into_iter().flat_map(|name| [(name, tch::Kind::Float), (name, tch::Kind::BFloat16)])
        {
            let mut engine = engine(world, Precision::Bf16, false);
            let all = sequences(name);
            engine.compute.matmul_kind = matmul_kind;
            let mut model = engine.add_trainable(&source(name), &sharded(100, 0)).unwrap();
            let ours = scores(&mut engine, &mut model, &own_pack(world, &all));
            let mut gaps: Vec<f32> = ours
                .iter()
                .zip(all.iter().flat_map(|sequence| &sequence.logprobs))
                .map(|(ours, theirs)| (ours - theirs).abs())
                .collect();
            gaps.sort_by(f32::total_cmp);
            let errors = [gaps.iter().sum::<f32>() / gaps.len() as f32, gaps[(gaps.len() - 1) / 2]];
            let of_transformers: [f32; 2] = read_json(&fixture(&format!("{name}-bf16.json"))).unwrap();
            engine.forward_backward(&mut model, &own_pack(world, &all), with_balancing).unwrap();
            let gradients = source(&format!("{name}-gradients"));
            let values = gradients.values();
            let squares =
                gradients.spec.unfrozen().map(|param| values.read(param, 0..param.len()).unwrap().square());
            let norm = squares.map(|squares| squares.sum(None).double_value(&[])).sum::<f64>().sqrt();
            let norm_ratio = engine.step(&mut model, &AdamW::new(0.01)).unwrap() / norm;
            if !(errors.iter().zip(of_transformers).all(|(ours, theirs)| *ours < 1.5 * theirs)
                && (norm_ratio - 1.0).abs() < 0.1)
            {
                failures.push(format!(
                    "{name}, {matmul_kind:?}: {errors:?}, where transformers has {of_transformers:?}; norm times {norm_ratio}"
                ));
            }
        }
        assert!(failures.is_empty(), "{failures:#?}");
    });
}

#[test]
fn any_range_of_a_quantised_file_has_the_values_that_its_own_library_gives() {
    for name in ["fp8", "fp8-experts", "fp8-aligned", "fp8-per-tensor", "mxfp4", "nf4", "nf4-nested"] {
        let quantized = source(name);
        let dequantized = source(&format!("{name}-dequantized"));
        let [ours, theirs] = [&quantized, &dequantized].map(ModelSource::values);
        for param in &quantized.spec.params {
            let len = param.len();
            for range in [0..len, len / 3..len / 3 + 1, len / 7..len - len / 5, len..len] {
                let [ours, theirs] = [&ours, &theirs]
                    .map(|values| values.read(param, range.clone()).unwrap().to_kind(tch::Kind::Float));
                assert!(ours.equal(&theirs), "{name}: {range:?} of {}", param.name);
            }
        }
    }
}
