//! The checks of the recurrent token mixers: the convolution, the gates and the delta rule, in training and in generation.

use std::cell::RefCell;

use super::case::Case;
use super::comparison::{NamedTensors, Tolerance};
use super::inputs::draw;
use super::{ModelSizes, Scope};
use crate::error::Result;
use crate::ops::{
    Activation, Compute, ConvShape, DecayGates, DeltaHeads, Graph, ParamId, RmsNorm, ShortConv, StageCache,
    StageOutputs, Stored, Value, Weights,
};
use crate::pack::{
    CacheSize, CachedSequence, DecodingShape, Pack, PackLayout, PageAllocator, PrefilledSequence,
};

const FIRST: ParamId = ParamId(0);
const DECODED_TOKENS: usize = 2;

/// Returns the shapes that `scope` covers. A model's recurrence keeps its head sizes, and has few heads so that the check is quick.
fn shapes(scope: Scope, widths: ModelSizes) -> (Vec<ConvShape>, Vec<DeltaHeads>) {
    let heads = |key_head_dim, value_head_dim, erases| DeltaHeads {
        key: 2,
        value: 4,
        key_head_dim,
        value_head_dim,
        erases,
    };
    match scope {
        Scope::StartUp => Default::default(),
        Scope::Thorough => (
            [(4, 1), (3, 2), (6, 1)]
                .map(|(taps, dilation)| ConvShape { channels: widths.mlp, taps, dilation })
                .into(),
            vec![heads(27, 41, true), heads(128, 128, true), heads(24, 40, true), heads(128, 80, false)],
        ),
        Scope::Model(_) | Scope::Fused(_) => (
            Vec::from_iter(widths.convolution),
            Vec::from_iter(
                widths.recurrence.map(|own| heads(own.key_head_dim, own.value_head_dim, own.erases)),
            ),
        ),
    }
}

pub(super) fn in_scope(scope: Scope, widths: ModelSizes) -> Vec<Case> {
    let (convolutions, recurrences) = shapes(scope, widths);
    let of_rules =
        recurrences.into_iter().flat_map(|heads| [gates(widths, heads), delta_rule(widths, heads)]);
    convolutions.into_iter().map(|shape| short_conv(widths, shape)).chain(of_rules).collect()
}

pub(super) fn short_conv(widths: ModelSizes, shape: ConvShape) -> Case {
    let case = Case::new(
        &format!("short convolution of {} taps", shape.taps),
        widths,
        move |graph, pack, inputs| graph.short_conv(&inputs[0], convolution(shape), pack),
    );
    Case {
        inputs: vec![shape.channels],
        params: vec![vec![shape.channels, 1, shape.taps], vec![shape.channels]],
        ..case
    }
}

/// Checks the decays and the betas, and the gated norm.
pub(super) fn gates(widths: ModelSizes, heads: DeltaHeads) -> Case {
    let case =
        Case::with_outputs(&format!("gates of {}", name_of(heads)), widths, move |graph, _, inputs| {
            let gates = DecayGates { log_rate: FIRST, step_bias: ParamId(1), step_limits: [0.2, 2.0] };
            let [log_decay, beta] = graph.decay_gates(&inputs[0], inputs.get(3), gates)?;
            let norm = RmsNorm { weight: ParamId(2), epsilon: 1e-2, offset: 0.0 };
            Ok(vec![log_decay, beta, graph.gated_norm(&inputs[1], &inputs[2], norm, Activation::Silu)?])
        });
    let values = heads.widths()[2];
    let mut inputs = vec![heads.value, values, values];
    inputs.extend(heads.erases.then_some(heads.value));
    Case { inputs, params: vec![vec![heads.value], vec![heads.value], vec![heads.value_head_dim]], ..case }
}

fn delta_rule(widths: ModelSizes, heads: DeltaHeads) -> Case {
    let case = Case::new(&name_of(heads), widths, move |graph, pack, inputs| {
        apply_rule(graph, &inputs[0], &inputs[1], heads, pack)
    });
    Case {
        inputs: vec![2 * heads.value, heads.channels()],
        params: vec![vec![heads.value]],
        reads_stream: true,
        tolerance: Tolerance::MATMUL,
        ..case
    }
}

/// The decays are slow, so that a chunk's state matters to the chunks after it.
fn apply_rule(
    graph: &mut Graph,
    logits: &Value,
    projected: &Value,
    heads: DeltaHeads,
    pack: &Pack,
) -> Result<Value> {
    let [decay, beta] = graph.split(logits, 1, [heads.value; 2])?;
    let log_decay = graph.derived([&decay], |[decay]| Ok(decay.f_softplus()?.f_mul_scalar(-0.02)?))?;
    let beta = graph.derived([&beta], |[beta]| Ok(beta.f_sigmoid()?))?;
    graph.delta_rule([projected, &log_decay, &beta], heads, (!heads.erases).then_some(FIRST), pack)
}

fn convolution(shape: ConvShape) -> ShortConv {
    ShortConv {
        shape,
        filter: FIRST,
        bias: Some(ParamId(1)),
        activation: Some(Activation::Silu),
        first_channel: 0,
    }
}

fn name_of(heads: DeltaHeads) -> String {
    let rule = if heads.erases { "the gated delta rule" } else { "Mamba-2's scan" };
    format!("{rule} with heads of {} by {}", heads.key_head_dim, heads.value_head_dim)
}

/// One operation that keeps a state during generation.
#[derive(Clone, Copy)]
pub(super) enum Stateful {
    Convolution(ConvShape),
    Rule(DeltaHeads),
}

pub(super) fn decoding_cases(scope: Scope, widths: ModelSizes) -> Vec<(String, Stateful)> {
    let (convolutions, recurrences) = shapes(scope, widths);
    let of_convolution = |shape: ConvShape| {
        (format!("decoding with a convolution of {} taps", shape.taps), Stateful::Convolution(shape))
    };
    let of_rule = |heads| (format!("decoding with {}", name_of(heads)), Stateful::Rule(heads));
    convolutions.into_iter().map(of_convolution).chain(recurrences.into_iter().map(of_rule)).collect()
}

/// Returns the outputs of a prefill of three sequences, and of each of a few steps that add one token to every sequence.
pub(super) fn decode(compute: Compute, operation: Stateful) -> Result<NamedTensors> {
    let shape = DecodingShape { rows: 4, longest: 128 };
    let size = CacheSize { pages: Vec::new(), states: shape.rows };
    let allocator = PageAllocator::new(&size);
    let parameter = |index: usize, shape: &[i64]| -> Result<_> {
        Ok((ParamId(index), Stored::Dense(draw(index, shape, 0.5, compute.kind, compute.device)?)))
    };
    let (values, channels) = match operation {
        Stateful::Convolution(ConvShape { channels, taps, .. }) => {
            ([parameter(0, &[channels, 1, taps])?, parameter(1, &[channels])?].into(), channels)
        }
        Stateful::Rule(heads) => ([parameter(0, &[heads.value])?].into(), heads.channels()),
    };
    let weights = Weights {
        values,
        cache: Some(RefCell::new(StageCache::new(Vec::new(), size.states))),
        ..Weights::default()
    };
    let run = |pack: &Pack, key| -> Result<_> {
        let input = |key, width, kind| {
            draw(key, &[pack.tokens.len() as i64, width], 1.0, kind, compute.device).map(Value::constant)
        };
        let (outputs, _) = Graph::run(compute, &weights, &[], false, |graph, _| {
            let projected = input(key, channels, compute.kind)?;
            Ok(StageOutputs::Hidden(vec![match operation {
                Stateful::Convolution(shape) => graph.short_conv(&projected, convolution(shape), pack)?,
                Stateful::Rule(heads) => apply_rule(
                    graph,
                    &input(key + 10, 2 * heads.value, tch::Kind::Float)?,
                    &projected,
                    heads,
                    pack,
                )?,
            }]))
        })?;
        Ok(outputs.into_hidden()?.remove(0))
    };

    // The last prompt continues the one before it.
    let prompts = [vec![1; 2], vec![2; 16], vec![2; 90]];
    let mut sequences = prompts.each_ref().map(|tokens| {
        let mut cache = CachedSequence::default();
        allocator.reserve(&mut cache, tokens.len(), 0);
        PrefilledSequence { tokens, past: CachedSequence::default(), cache }
    });
    let mut outputs = vec![(
        "the prefill's output".into(),
        run(&Pack::for_prefill(&sequences, &allocator, PackLayout::Causal), 2)?,
    )];
    for step in 1..=DECODED_TOKENS {
        for sequence in &mut sequences {
            allocator.reserve(&mut sequence.cache, sequence.tokens.len() + step, 0);
        }
        let newest = sequences.each_ref().map(|sequence| (sequence.tokens, &sequence.cache));
        let output = run(&Pack::for_decoding(&newest, shape, &allocator, PackLayout::Causal), 2 + step)?;
        // A row of padding has an output that nothing reads.
        outputs.push((format!("the output of step {step}"), output.f_narrow(0, 0, prompts.len() as i64)?));
    }
    Ok(outputs)
}
