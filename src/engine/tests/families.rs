//! Every family's log-probs and gradients, against transformers.

use super::numbers::gradient_error;
use super::*;

const FAMILIES: [&str; 12] = [
    "qwen2",
    "qwen2-older",
    "qwen3",
    "mistral",
    "gemma3",
    "gemma3-older",
    "phi3",
    "phi3-older",
    "mixtral",
    "qwen3-moe",
    "t5",
    "flan-t5",
];

/// The loss whose gradients the fixtures hold.
fn with_balancing(logprobs: &LogProbs) -> Result<Tensor> {
    Ok(logprobs.aux_loss.iter().fold(loss(logprobs)?, |sum, aux_loss| sum + aux_loss.sum(None) * 7.0))
}

#[test]
fn every_family_gives_the_gradients_of_transformers() {
    on_ranks(&[1, 3], |world, _| {
        let mut failures = Vec::new();
        for (name, is_plain) in FAMILIES.into_iter().flat_map(|name| [(name, true), (name, false)]) {
            let mut engine = engine(world, Precision::Fp32, !is_plain);
            let all = sequences(name);
            if !is_plain {
                engine.compute = Compute { device: engine.compute.device, ..Compute::PORTABLE };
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
            let errors = [f64::from(of_scores.unwrap()), gradient_error(&engine, &model, name)];
            failures.extend(
                (!errors.iter().all(|error| *error < 1e-4))
                    .then(|| format!("{name}, {is_plain}: {errors:?}")),
            );
        }
        assert!(failures.is_empty(), "{failures:#?}");
    });
}

#[test]
fn every_family_is_close_in_bf16() {
    on_ranks(&[1], |world, _| {
        for (name, matmul_kind) in FAMILIES.into_iter().zip([tch::Kind::Float, tch::Kind::BFloat16].repeat(6))
        {
            let mut engine = engine(world, Precision::Bf16, false);
            let all = sequences(name);
            engine.compute.matmul_kind = matmul_kind;
            let mut model = engine.add_trainable(&source(name), &sharded(100, 0)).unwrap();
            let ours = scores(&mut engine, &mut model, &own_pack(world, &all));
            let gaps = ours
                .iter()
                .zip(all.iter().flat_map(|sequence| &sequence.logprobs))
                .map(|(ours, theirs)| (ours - theirs).abs());
            let (error, of_transformers): (_, f32) = (
                gaps.sum::<f32>() / ours.len() as f32,
                read_json(&fixture(&format!("{name}-bf16.json"))).unwrap(),
            );
            assert!(
                error < 1.5 * of_transformers,
                "{name}: {error}, where transformers has {of_transformers}"
            );
            engine.forward_backward(&mut model, &own_pack(world, &all), with_balancing).unwrap();
            let theirs = Tensor::read_safetensors(fixture(&format!("{name}-gradients.safetensors"))).unwrap();
            let norm = theirs
                .iter()
                .map(|(_, gradient)| gradient.square().sum(None).double_value(&[]))
                .sum::<f64>()
                .sqrt();
            assert!((engine.step(&mut model, &AdamW::new(0.01)).unwrap() / norm - 1.0).abs() < 0.1, "{name}");
        }
    });
}
