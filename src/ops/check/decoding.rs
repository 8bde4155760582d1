//! The checks of generation: attention over a KV cache, and sampling.

use std::cell::RefCell;

use tch::{Device, Tensor};

use super::Scope;
use super::comparison::NamedTensors;
use super::inputs::{deviation_of_heads, draw};
use crate::error::Result;
use crate::ops::{
    Compute, FastPath, Graph, Heads, KvPool, ParamId, Projected, Rope, RotaryAttention, Rotation,
    SampledRows, StageCache, StageOutputs, Stored, TokenSampler, Weights, cache_uploads, random,
};
use crate::pack::{
    CacheSize, CachedSequence, DecodingShape, Pack, PackLayout, PageAllocator, PrefilledSequence,
    PreparedPack,
};
use crate::torch::CudaGraph;

const SHORT_PROMPT: usize = 21;
/// With a prompt of this length, paged attention splits the keys over several blocks, and merges their results.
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

/// Returns attention's outputs for a prefill, and for each of a few steps that add one token to every sequence. Where the device
/// has CUDA graphs, the steps after the first are replays of that one.
pub(super) fn attend_with_cache(compute: Compute, heads: Heads, longest: usize) -> Result<NamedTensors> {
    let shape = DecodingShape { rows: 4, longest: 4 * longest };
    let size = CacheSize {
        pages: vec![(heads.page_kind(), heads.page_kind().most_pages(shape.longest) + 8)],
        states: 0,
    };
    let allocator = PageAllocator::new(&size);
    let (_, views) = KvPool::new(compute, &size, &[heads])?;
    let sinks = draw(0, &[heads.query], 1.0, compute.kind, compute.device)?;
    let weights = Weights {
        values: [(SINKS, Stored::Dense(sinks))].into(),
        cache: Some(RefCell::new(StageCache::new(views, 0))),
        ..Weights::default()
    };
    let layer =
        CheckedLayer { compute, heads, weights, rope: Rope::plain(vec![0.3; heads.head_dim as usize / 2]) };

    // The second sequence goes on in a page that lies after all others.
    let prompts = [9, 16, longest].map(|length| vec![length as u32; length]);
    let mut sequences = prompts.each_ref().map(|tokens| {
        let mut cache = CachedSequence::default();
        allocator.reserve(&mut cache, tokens.len(), 0);
        PrefilledSequence { tokens, past: CachedSequence::default(), cache }
    });
    let prefill = Pack::for_prefill(&sequences, &allocator, PackLayout::Causal);
    let mut outputs =
        vec![("the prefill's output".into(), layer.attend(&prefill, &layer.input(&prefill, 1)?)?)];

    let replays = compute.takes(FastPath::Graphs) && compute.takes_paged_attention(heads);
    let mut captured: Option<(Tensor, (CudaGraph, Tensor))> = None;
    for step in 1..=DECODED_TOKENS {
        for sequence in &mut sequences {
            allocator.reserve(&mut sequence.cache, sequence.tokens.len() + step, 0);
        }
        let newest = sequences.each_ref().map(|sequence| (sequence.tokens, &sequence.cache));
        let pack = Pack::for_decoding(&newest, shape, &allocator, PackLayout::Causal);
        let mut uploads = cache_uploads(compute, &pack, heads);
        uploads.push(layer.rope.upload(&pack));
        let input = layer.input(&pack, 1 + step)?;

        let output = if let Some((fixed_input, (graph, output))) = &mut captured {
            layer.weights.prepared.borrow().refill(uploads)?;
            fixed_input.f_copy_(&input)?;
            graph.replay()?;
            output.f_to_device(Device::Cpu)?
        } else {
            layer.weights.prepared.replace(PreparedPack::new(uploads, compute.device)?);
            let output = layer.attend(&pack, &input)?;
            if replays {
                captured = Some((
                    input.shallow_clone(),
                    CudaGraph::capture(compute.device, None, || layer.attend(&pack, &input))?,
                ));
            }
            output
        };
        outputs.push((format!("the output of step {step}"), output));
    }
    Ok(outputs)
}

/// One attention layer with its cache.
struct CheckedLayer {
    compute: Compute,
    heads: Heads,
    weights: Weights,
    rope: Rope,
}

impl CheckedLayer {
    fn widths(&self) -> [i64; 3] {
        [self.heads.query, self.heads.key_value, self.heads.key_value]
            .map(|count| count * self.heads.head_dim)
    }

    fn input(&self, pack: &Pack, key: usize) -> Result<Tensor> {
        let shape = [pack.tokens.len() as i64, self.widths().iter().sum()];
        draw(key, &shape, deviation_of_heads(self.heads), self.compute.kind, self.compute.device)
    }

    fn attend(&self, pack: &Pack, input: &Tensor) -> Result<Tensor> {
        let Self { compute, heads, .. } = *self;
        let (outputs, _) =
            Graph::run(compute, &self.weights, &[input.shallow_clone()], false, |graph, inputs| {
                let attention = RotaryAttention {
                    heads,
                    qk_norms: None,
                    rotation: Rotation::new(graph, pack, &self.rope)?,
                };
                let projected = Projected::Joined(inputs[0].shallow_clone(), self.widths());
                Ok(StageOutputs::Hidden(vec![graph.rotary_attention(projected, attention, pack)?]))
            })?;
        Ok(outputs.into_hidden()?.remove(0))
    }
}

/// Returns the share of tokens that differ from the CPU's, over greedy sampling, plain sampling and all filters.
pub(super) fn sampling_error(device: Device, vocabulary: i64) -> Result<f64> {
    // The logits are not rounded to bf16, which would make ties of them.
    let logits = random::normal(0, 0..SAMPLED_ROWS * vocabulary as usize, 4.0)?.f_view([-1, vocabulary])?;
    let on_device = logits.f_to_device(device)?;
    let uniforms: Vec<_> = (0..SAMPLED_ROWS as u64).map(|row| random::uniform(1, row)).collect();
    let history: Vec<_> = (0..vocabulary as u32).step_by(3).take(500).collect();
    let rows = SampledRows { uniforms, histories: vec![&history; SAMPLED_ROWS], longest: history.len() };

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
        let actual = sampler.sample(&on_device, &rows)?;
        let expected = sampler.sample(&logits, &rows)?;
        differing +=
            actual.iter().zip(&expected).filter(|(actual, expected)| actual.token != expected.token).count();
    }
    Ok(differing as f64 / (samplers.len() * SAMPLED_ROWS) as f64)
}
