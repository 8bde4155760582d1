//! The checks of generation: attention over a KV cache, and sampling.

use std::cell::RefCell;

use tch::Device;

use super::Scope;
use super::comparison::NamedTensors;
use super::inputs::{deviation_of_heads, draw};
use crate::error::Result;
use crate::ops::{
    AttentionIndices, CacheSize, Compute, Graph, Heads, ParamId, Projected, Rope, RotaryAttention, Rotation,
    StageCache, StageOutputs, Stored, TokenSampler, Weights, random,
};
use crate::pack::{CommonPrefix, Pack, PackLayout};

const SHORT_PROMPT: usize = 21;
/// With a prompt of this length, FlashAttention splits a slot's keys over several blocks, and merges their results.
const LONG_PROMPT: usize = 270;
const DECODED_TOKENS: usize = 2;
const SAMPLED_ROWS: usize = 128;
/// The parameter that `Heads::sinks` must name, if it names one.
const SINKS: ParamId = ParamId(0);

/// Returns the name, the heads and the longest prompt of each case of decoding in `scope`.
pub(super) fn cases(scope: Scope, heads: Heads) -> Vec<(&'static str, Heads, usize)> {
    let with_sinks = ("decoding with a KV cache", Heads { sinks: Some(SINKS), ..heads }, LONG_PROMPT);
    match scope {
        Scope::Model(_) | Scope::Fused(_) => vec![("decoding with a KV cache", heads, SHORT_PROMPT)],
        Scope::StartUp => vec![with_sinks],
        Scope::Thorough => vec![
            with_sinks,
            ("decoding with a window", Heads { window: Some(10), ..heads }, SHORT_PROMPT),
            ("decoding with a soft cap", Heads { soft_cap: Some(2.0), ..heads }, SHORT_PROMPT),
            ("decoding with heads of an odd width", Heads::new(3, 3, 10), SHORT_PROMPT),
        ],
    }
}

/// Returns attention's outputs for a prefill, and for each of a few steps that add one token to every sequence.
pub(super) fn attend_with_cache(compute: Compute, heads: Heads, longest: usize) -> Result<NamedTensors> {
    let lengths = [9, 2, longest];
    let size = CacheSize { slots: lengths.len() + 1, tokens: 4 * longest };
    let sinks = draw(0, &[heads.query], 1.0, compute.kind, compute.device)?;
    let weights = Weights {
        values: [(SINKS, Stored::Dense(sinks))].into(),
        cache: Some(RefCell::new(StageCache::new(size))),
        ..Weights::default()
    };

    let prompts = lengths.map(|length| vec![length as u32; length]);
    let prompts: Vec<_> = prompts.iter().map(Vec::as_slice).enumerate().collect();
    let mut packs = vec![Pack::for_prefill(&prompts, CommonPrefix::None, PackLayout::Causal)];
    for step in 0..DECODED_TOKENS {
        let newest = lengths.into_iter().map(|length| (0, length + step));
        packs.push(Pack::for_decoding(newest, vec![size.slot_length(heads)], PackLayout::Causal));
    }

    let widths = [heads.query, heads.key_value, heads.key_value].map(|count| count * heads.head_dim);
    let rope = Rope::plain(vec![0.3; heads.head_dim as usize / 2]);
    let mut outputs = Vec::new();
    for (key, pack) in (1..).zip(&packs) {
        let input = draw(
            key,
            &[pack.tokens.len() as i64, widths.iter().sum()],
            deviation_of_heads(heads),
            compute.kind,
            compute.device,
        )?;
        let (output, _) = Graph::run(compute, &weights, &[input], false, |graph, inputs| {
            let indices = graph.uploaded_tensor(AttentionIndices::upload(compute, pack))?;
            let attention =
                RotaryAttention { heads, qk_norms: None, rotation: Rotation::new(graph, pack, &rope)? };
            let projected = Projected::Joined(inputs[0].shallow_clone(), widths);
            let output =
                graph.rotary_attention(projected, attention, AttentionIndices::new(pack, &indices))?;
            Ok(StageOutputs::Hidden(vec![output]))
        })?;
        outputs.extend(
            output.into_hidden()?.into_iter().map(|output| (format!("the output of pass {key}"), output)),
        );
    }
    Ok(outputs)
}

/// Returns the share of tokens that differ from the CPU's, over greedy sampling, plain sampling and all filters.
pub(super) fn sampling_error(device: Device, vocabulary: i64) -> Result<f64> {
    // The logits are not rounded to bf16, which would make ties of them.
    let logits = random::normal(0, 0..SAMPLED_ROWS * vocabulary as usize, 4.0)?.f_view([-1, vocabulary])?;
    let on_device = logits.f_to_device(device)?;
    let uniforms: Vec<_> = (0..SAMPLED_ROWS as u64).map(|row| random::uniform(1, row)).collect();
    let history: Vec<_> = (0..vocabulary as u32).step_by(3).take(500).collect();
    let histories = [history.as_slice(); SAMPLED_ROWS];

    let plain = TokenSampler { temperature: 1.0, ..TokenSampler::GREEDY };
    let samplers = [
        TokenSampler::GREEDY,
        plain,
        TokenSampler { temperature: 0.7, top_p: 0.9, ..plain },
        TokenSampler { top_p: 0.9, ..plain }.for_training(true),
        TokenSampler { repetition_penalty: 1.3, top_k: 20, min_p: 0.05, ..plain },
    ];
    let mut differing = 0;
    for sampler in samplers {
        let actual = sampler.sample(&on_device, &uniforms, &histories)?;
        let expected = sampler.sample(&logits, &uniforms, &histories)?;
        differing +=
            actual.iter().zip(&expected).filter(|(actual, expected)| actual.token != expected.token).count();
    }
    Ok(differing as f64 / (samplers.len() * SAMPLED_ROWS) as f64)
}
