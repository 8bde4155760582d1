//! The checks of generation: attention over a KV cache, and sampling.

use std::cell::RefCell;

use tch::{Device, Tensor};

use super::inputs::{draw, sample_pack};
use crate::data::Pack;
use crate::error::Result;
use crate::ops::{
    AttentionIndices, Compute, Graph, Heads, KvCache, StageOutputs, Weights, pick_tokens, random,
};

const DECODED_TOKENS: usize = 3;
const SAMPLED_ROWS: usize = 128;

/// Returns attention's outputs for a prefill, and for each of a few steps that add one token to every sequence.
pub(super) fn attend_with_cache(compute: Compute, heads: Heads) -> Result<Vec<Tensor>> {
    let prefill = sample_pack(1, 1000)?;
    let mut paths: Vec<Vec<u32>> = prefill.paths().map(Vec::from).collect();
    let mut used = prefill.tokens.len();
    let cache = KvCache::new(used + DECODED_TOKENS * paths.len());
    let weights = Weights { cache: Some(RefCell::new(cache)), ..Weights::default() };

    let mut packs = vec![prefill];
    for _ in 0..DECODED_TOKENS {
        let mut step = Pack::of_logits();
        for path in &mut paths {
            path.push(used as u32);
            used += 1;
            step.push_continuation(&[0], path, 0);
        }
        packs.push(step);
    }

    let mut outputs = Vec::new();
    for (index, pack) in packs.iter().enumerate() {
        let mut inputs = Vec::new();
        for count in [heads.query, heads.key_value, heads.key_value] {
            let shape = [pack.tokens.len() as i64, count * heads.width];
            inputs.push(draw(3 * index + inputs.len(), &shape, 1.0, compute.kind, compute.device)?);
        }
        let (output, _) = Graph::run(compute, &weights, &inputs, false, |graph, inputs| {
            let indices = graph.upload_attention_indices(pack)?;
            let indices = AttentionIndices::new(pack, &indices);
            let [key, value] = graph.visible_keys([&inputs[1], &inputs[2]], heads, indices)?;
            Ok(StageOutputs::Hidden(vec![graph.attend([&inputs[0], &key, &value], heads, indices)?]))
        })?;
        outputs.extend(output.into_hidden()?);
    }
    Ok(outputs)
}

/// Returns the share of tokens that differ from the CPU's, over greedy, plain and nucleus sampling.
pub(super) fn sampling_error(device: Device, vocabulary: i64) -> Result<f64> {
    // The logits are not rounded to bf16, which would make ties of them.
    let logits = random::normal(0, 0..SAMPLED_ROWS * vocabulary as usize, 4.0)?.f_view([-1, vocabulary])?;
    let on_device = logits.f_to_device(device)?;
    let uniforms: Vec<_> = (0..SAMPLED_ROWS as u64).map(|row| random::uniform(1, row)).collect();

    let settings = [(0.0, 1.0), (1.0, 1.0), (0.7, 0.9)];
    let mut differing = 0;
    for (temperature, top_p) in settings {
        let actual = pick_tokens(&on_device, temperature, top_p, &uniforms)?;
        let expected = pick_tokens(&logits, temperature, top_p, &uniforms)?;
        differing += actual.iter().zip(&expected).filter(|(actual, expected)| actual != expected).count();
    }
    Ok(differing as f64 / (settings.len() * SAMPLED_ROWS) as f64)
}
