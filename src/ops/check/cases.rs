//! The operations that are checked forward and backward, each with the shapes of its inputs and parameters.

use super::case::Case;
use super::comparison::Tolerance;
use super::inputs::deviation_of_heads;
use super::{ModelSizes, Scope, recurrent};
use crate::error::Result;
use crate::ops::attention::flash;
use crate::ops::attention::spans::KeySelection;
use crate::ops::lm_head::limits::LogitLimits;
use crate::ops::{
    Activation, AttentionKind, BlockFormat, ClampedGate, DropoutSite, Graph, GroupedChoice, HeadValues,
    Heads, Linear, LmHead, LoraUpdate, ParamId, Projected, RelativeAttention, RmsNorm, Rope, RotaryAttention,
    Rotation, Value, random,
};
use crate::pack::{HeadOutput, Pack, PackLayout};
use crate::torch::upload;

const FIRST: ParamId = ParamId(0);
const EXPERTS: usize = 6;
const CHOSEN_EXPERTS: i64 = 2;

/// Returns the cases that `scope` covers.
pub(super) fn in_scope(scope: Scope, widths: ModelSizes) -> Vec<Case> {
    let mut cases = vec![norm(widths), residual_norms(widths), gate(widths, Activation::Silu, "SwiGLU")];
    if let Scope::Fused(ModelSizes { heads, .. }) | Scope::Model(ModelSizes { heads, .. }) = scope {
        let pairs = heads.head_dim / 2;
        cases.extend([attention(widths, heads, pairs, false), prepared_heads(widths, pairs, true)]);
        cases.extend(widths.experts.map(|experts| routing(widths, experts.count, experts.top_k)));
        if widths.experts.is_some_and(|experts| experts.have_biases) {
            cases.push(biased_experts(widths));
        }
        if widths.streams > 1 {
            cases.extend([hyper_connection(widths), grouped_norms(widths, widths.hidden)]);
        }
        if widths.selects_keys {
            cases.push(selected_attention(widths));
        }
        if heads.soft_cap.is_some() || heads.head_dim > flash::WIDEST_HEAD {
            // A model's own cap is too high to change these scores.
            let small = Heads {
                query: 2,
                key_value: 1,
                soft_cap: Some(2.0),
                window: Some(20),
                sinks: Some(ParamId(2)),
                ..heads
            };
            cases.push(
                attention(widths, small, pairs, false).named("attention with a soft cap, a window and sinks"),
            );
        }
    }
    cases.extend(recurrent::in_scope(scope, widths));
    if let Scope::Fused(_) = scope {
        return cases;
    }

    cases.extend([linear(widths), qlora(widths), joined_linears(widths), embedding(widths), head(widths)]);
    if let Scope::Model(_) = scope {
        return cases;
    }

    cases.extend([
        joined_lora(widths),
        grouped_norms(widths, 24),
        published_formats(widths),
        capped_head(widths),
        gate(widths, Activation::GeluTanh, "GeGLU"),
        experts(widths, 40, false),
    ]);
    let shapes: &[_] = match scope {
        Scope::StartUp => &[(4, 2, 64, Some(20), 22, false), (4, 1, 128, None, 64, true)],
        _ => &[
            (9, 3, 64, None, 32, false),
            (8, 2, 128, None, 64, true),
            (2, 2, 96, Some(150), 22, true),
            (2, 1, 256, Some(5), 64, false),
            (3, 1, 10, None, 5, true),
        ],
    };
    for &(query, key_value, width, window, rotated_pairs, has_norms) in shapes {
        let heads = Heads { window, scale: 0.1, ..Heads::new(query, key_value, width) };
        cases.push(attention(widths, heads, rotated_pairs, has_norms));
    }
    cases.push(attention_of_a_long_pack(widths));

    if let Scope::Thorough = scope {
        cases.extend([
            gate(widths, Activation::Gelu, "GeGLU with erf"),
            gate(widths, Activation::Relu, "ReGLU"),
            gate(widths, Activation::Sigmoid, "sigmoid gate"),
            norm(ModelSizes { hidden: 1029, ..widths }).named("norm of an odd width"),
            routing(widths, 67, 5),
            experts(widths, 43, false).named("experts of an odd width"),
            experts(widths, 40, true).named("experts in nf4"),
            adapted_experts(widths),
            grouped_routing(widths),
            biased_experts(widths),
            hyper_connection(ModelSizes { streams: 3, ..widths }),
            selected_attention(widths),
        ]);
        let heads = Heads { window: Some(150), ..Heads::new(4, 2, 64) };
        cases.extend([
            attention(widths, Heads { sinks: Some(ParamId(2)), ..heads }, 32, false)
                .named("attention with sinks"),
            attention(widths, Heads { soft_cap: Some(2.0), ..heads }, 32, false)
                .named("attention with a soft cap"),
            attention(widths, Heads::new(2, 1, 512), 256, true),
        ]);
        let kinds = [
            (AttentionKind::Encoder, "encoder"),
            (AttentionKind::Decoder, "decoder"),
            (AttentionKind::Cross, "cross"),
        ];
        cases.extend(kinds.map(|(kind, name)| t5_attention(widths, kind, name)));
    }
    cases
}

fn linear(widths: ModelSizes) -> Case {
    let ModelSizes { hidden, mlp, .. } = widths;
    let case = Case::new("linear", widths, |graph, _, inputs| {
        graph.linear(&inputs[0], Linear { weight: FIRST, bias: Some(ParamId(1)) })
    });
    Case {
        inputs: vec![hidden],
        params: vec![vec![mlp, hidden], vec![mlp], vec![8, hidden], vec![mlp, 8]],
        tolerance: Tolerance::MATMUL,
        ..case
    }
}

fn qlora(widths: ModelSizes) -> Case {
    let lora = vec![LoraUpdate { down: ParamId(2), up: ParamId(3), scale: 0.5, dropout: 0.25 }];
    Case { name: "linear, nf4 and LoRA".into(), quantized: 1, lora, ..linear(widths) }
}

fn joined_lora(widths: ModelSizes) -> Case {
    let case = Case::with_outputs("joined linear layers with LoRA", widths, |graph, _, inputs| {
        let projected = graph
            .project(&inputs[0], [0, 1, 2].map(|index| Linear { weight: ParamId(index), bias: None }))?;
        Ok(graph.separate(projected)?.into())
    });
    let (outputs, rank) = ([48, 24, 16], 8);
    let shapes = [
        outputs.map(|rows| vec![rows, widths.hidden]),
        outputs.map(|_| vec![rank, widths.hidden]),
        outputs.map(|rows| vec![rows, rank]),
    ];
    let update = |layer: usize| LoraUpdate {
        down: ParamId(3 + layer),
        up: ParamId(6 + layer),
        scale: 2.0,
        dropout: 0.0,
    };
    Case {
        inputs: vec![widths.hidden],
        params: shapes.concat(),
        lora: (0..3).map(update).collect(),
        tolerance: Tolerance::MATMUL,
        ..case
    }
}

fn embedding(widths: ModelSizes) -> Case {
    let case = Case::new("embedding", widths, |graph, pack, _| {
        graph.embed(graph.uploaded_tensor(pack.token_ids(0))?, FIRST, Some(7))
    });
    Case { params: vec![vec![widths.vocabulary, widths.hidden]], tolerance: Tolerance::LOOKUP, ..case }
}

pub(super) fn norm(widths: ModelSizes) -> Case {
    let case = Case::new("norm", widths, |graph, _, inputs| {
        graph.rms_norm(&inputs[0], RmsNorm { weight: FIRST, epsilon: 1e-2, offset: 0.5 })
    });
    Case { inputs: vec![widths.hidden], reads_stream: true, params: vec![vec![widths.hidden]], ..case }
}

/// Checks the norms of a block: on the stream alone, on a sublayer's output, and after the residual addition.
pub(super) fn residual_norms(widths: ModelSizes) -> Case {
    let case = Case::with_outputs("residual addition and norms", widths, |graph, _, inputs| {
        let norm = |index| RmsNorm { weight: ParamId(index), epsilon: 1e-5, offset: 1.0 };
        let [stream, first] = graph.add_and_norm(&inputs[0], None, norm(0))?;
        let update = graph.rms_norm(&inputs[1], norm(1))?;
        let [stream, second] = graph.add_and_norm(&stream, Some(&update), norm(2))?;
        Ok(vec![stream, first, second])
    });
    Case { inputs: vec![widths.hidden; 2], reads_stream: true, params: vec![vec![widths.hidden]; 3], ..case }
}

pub(super) fn gate(widths: ModelSizes, activation: Activation, name: &str) -> Case {
    let case = Case::new(name, widths, move |graph, _, inputs| {
        graph.gate(activation, Projected::Joined(inputs[0].shallow_clone(), [widths.mlp; 2]))
    });
    Case { inputs: vec![2 * widths.mlp], ..case }
}

fn joined_linears(widths: ModelSizes) -> Case {
    let case = Case::with_outputs("linear layers on one input", widths, |graph, _, inputs| {
        let layers = [0, 1].map(|index| Linear { weight: ParamId(index), bias: None });
        let projected = graph.project(&inputs[0], layers)?;
        Ok(graph.separate(projected)?.into())
    });
    Case {
        inputs: vec![widths.hidden],
        params: vec![vec![64, widths.hidden], vec![24, widths.hidden]],
        tolerance: Tolerance::MATMUL,
        ..case
    }
}

/// Checks the head in three chunks, of which the first is kept for the backward pass and the others are recomputed.
pub(super) fn head(widths: ModelSizes) -> Case {
    let case = Case::with_outputs("head", widths, move |graph, pack, inputs| {
        let rows = pack.tokens.len() as i64;
        let per_chunk = rows.max(widths.hidden) * widths.vocabulary / 2;
        let limits = LogitLimits { per_chunk, kept: rows * widths.vocabulary / 2 };
        let mut head =
            |wanted| graph.chunked_logprobs(&inputs[0], LmHead::plain(FIRST), &pack.targets, limits, wanted);
        let HeadValues { per_target, entropy, .. } = head(HeadOutput::WithEntropy)?;
        let squares = head(HeadOutput::WithSquaredProbs)?.log_sum_squared_probs;
        Ok([per_target].into_iter().chain(entropy).chain(squares).collect())
    });
    Case {
        inputs: vec![widths.hidden],
        params: vec![vec![widths.vocabulary, widths.hidden]],
        tolerance: Tolerance::SOFTMAX,
        ..case
    }
}

fn attention(widths: ModelSizes, heads: Heads, rotated_pairs: i64, has_norms: bool) -> Case {
    let name = format!(
        "attention, {} {}heads of {}",
        heads.query,
        if has_norms { "normed " } else { "" },
        heads.head_dim
    );
    let case = on_projected_heads(
        &name,
        ModelSizes { heads, ..widths },
        rotated_pairs,
        has_norms,
        |graph, projected, attention, pack| Ok(vec![graph.rotary_attention(projected, attention, pack)?]),
    );
    Case { deviation: deviation_of_heads(heads), tolerance: Tolerance::SOFTMAX, ..case }
}

/// Checks attention with tiles so small that prefixes are read in place and heads attend in groups. The sinks take part in the merge.
fn attention_of_a_long_pack(widths: ModelSizes) -> Case {
    let case = attention(widths, Heads { sinks: Some(ParamId(2)), ..Heads::new(4, 2, 64) }, 32, false);
    let attend = case.operation;
    let operation = Box::new(move |graph: &mut Graph, pack: &Pack, inputs: &[Value]| {
        graph.compute.tile_tokens = pack.tokens.len() / 9;
        attend(graph, pack, inputs)
    });
    Case { name: "attention of a long pack".into(), operation, ..case }
}

/// Checks all that comes between the projections and flash attention.
pub(super) fn prepared_heads(widths: ModelSizes, rotated_pairs: i64, has_norms: bool) -> Case {
    let name = if has_norms { "head norms, RoPE and gathering" } else { "RoPE and gathering" };
    on_projected_heads(name, widths, rotated_pairs, has_norms, |graph, projected, attention, pack| {
        Ok(graph.prepare_heads(projected, attention, Some(pack))?.into())
    })
}

fn on_projected_heads(
    name: &str,
    widths: ModelSizes,
    rotated_pairs: i64,
    has_norms: bool,
    operation: fn(&mut Graph, Projected<3>, RotaryAttention, &Pack) -> Result<Vec<Value>>,
) -> Case {
    let heads = widths.heads;
    let parts = [heads.query, heads.key_value, heads.key_value].map(|count| count * heads.head_dim);
    let case = Case::with_outputs(name, widths, move |graph, pack, inputs| {
        let frequencies = (0..rotated_pairs as i32).map(|index| 0.9_f32.powi(index + 4)).collect();
        let norm = |index| RmsNorm { weight: ParamId(index), epsilon: 1e-2, offset: 1.0 };
        let attention = RotaryAttention {
            heads,
            qk_norms: has_norms.then(|| [norm(0), norm(1)]),
            rotation: Rotation::new(graph, pack, &Rope::plain(frequencies))?,
        };
        let projected = Projected::Joined(inputs[0].shallow_clone(), parts);
        operation(graph, projected, attention, pack)
    });
    let mut params = vec![vec![heads.head_dim]; 2];
    params.extend(heads.sinks.map(|_| vec![heads.query]));
    Case { inputs: vec![parts.iter().sum()], params, ..case }
}

fn experts(widths: ModelSizes, inner: i64, quantized: bool) -> Case {
    let case = Case::with_outputs("experts", widths, |graph, _, inputs| {
        let logits = without_ties(graph, &inputs[0])?;
        let routing = graph.route(&logits, CHOSEN_EXPERTS, true)?;
        let rows = graph.dispatch(&inputs[1], &routing)?;
        let matrices: Vec<_> =
            (0..EXPERTS).map(|expert| vec![ParamId(2 * expert), ParamId(2 * expert + 1)]).collect();
        let outputs = graph.grouped_linear(&rows, &matrices, &routing.by_expert)?;
        Ok(vec![graph.combine(&outputs, &routing)?, routing.probabilities])
    });
    Case {
        inputs: vec![EXPERTS as i64, widths.hidden],
        reads_stream: true,
        params: vec![vec![inner, widths.hidden]; 2 * EXPERTS],
        tolerance: Tolerance::MATMUL,
        quantized: if quantized { 2 * EXPERTS } else { 0 },
        ..case
    }
}

/// Checks all of a mixture of experts but its matmuls, with weights that are not normalised.
pub(super) fn routing(widths: ModelSizes, experts: i64, top_k: i64) -> Case {
    let case = Case::with_outputs("routing, dispatch and combine", widths, move |graph, _, inputs| {
        let logits = without_ties(graph, &inputs[0])?;
        let routing = graph.route(&logits, top_k, false)?;
        let rows = graph.dispatch(&inputs[1], &routing)?;
        Ok(vec![graph.combine(&rows, &routing)?])
    });
    Case { inputs: vec![experts, widths.hidden], reads_stream: true, tolerance: Tolerance::MATMUL, ..case }
}

fn adapted_experts(widths: ModelSizes) -> Case {
    let mut case = experts(widths, 40, false).named("experts with LoRA");
    case.params.extend([vec![8 * EXPERTS as i64, widths.hidden], vec![80, 8 * EXPERTS as i64]]);
    let lora = vec![LoraUpdate {
        down: ParamId(2 * EXPERTS),
        up: ParamId(2 * EXPERTS + 1),
        scale: 0.5,
        dropout: 0.0,
    }];
    Case { lora, ..case }
}

/// Checks DeepSeek's router, with a scale and a bias for each expert.
fn grouped_routing(widths: ModelSizes) -> Case {
    let case = Case::new("routing by group", widths, |graph, _, inputs| {
        let logits = without_ties(graph, &inputs[0])?;
        let bias = graph.parameter(FIRST)?.tensor;
        let choice = GroupedChoice {
            groups: 4,
            chosen_groups: 2,
            top_k: 3,
            normalizes: true,
            epsilon: 1e-20,
            scale: 2.5,
        };
        let routing = graph.route_by_group(&logits, &bias, choice)?;
        let routing = graph.scale_by_expert(routing, ParamId(1))?;
        let rows = graph.dispatch(&inputs[1], &routing)?;
        let rows = graph.add_expert_biases(rows, ParamId(2), &routing.by_expert)?;
        graph.combine(&rows, &routing)
    });
    let params = vec![vec![12], vec![12], vec![12, widths.hidden]];
    Case { inputs: vec![12, widths.hidden], reads_stream: true, params, tolerance: Tolerance::MATMUL, ..case }
}

/// Checks all of gpt-oss's experts but their matmuls. Many inputs are clamped, and none lies within a rounding of the limit.
pub(super) fn biased_experts(widths: ModelSizes) -> Case {
    let case = Case::with_outputs("experts' biases and clamped activation", widths, |graph, _, inputs| {
        let logits = without_ties(graph, &inputs[0])?;
        let routing = graph.route(&logits, CHOSEN_EXPERTS, true)?;
        let stepped = graph.derived([&inputs[1]], |[input]| {
            Ok(input.f_sub(&input.f_detach()?)?.f_add(&input.f_detach()?.f_round()?.f_mul_scalar(2.0)?)?)
        })?;
        let rows = graph.dispatch(&stepped, &routing)?;
        let gated =
            graph.clamped_gate(rows, FIRST, ClampedGate { alpha: 1.702, limit: 3.0 }, &routing.by_expert)?;
        let biased = graph.add_expert_biases(gated, ParamId(1), &routing.by_expert)?;
        Ok(vec![biased, routing.probabilities])
    });
    let (experts, width) = (EXPERTS as i64, widths.mlp);
    let params = vec![vec![experts, 2 * width], vec![experts, width]];
    // The parameters' deviation follows from the hidden size, and this one keeps the biases far below the distance to the limit.
    let widths = ModelSizes { hidden: 256, ..widths };
    Case {
        inputs: vec![experts, 2 * width],
        reads_stream: true,
        params,
        widths,
        tolerance: Tolerance::MATMUL,
        ..case
    }
}

/// Checks the norms of three groups of `width` elements, with one weight across them and with none.
pub(super) fn grouped_norms(widths: ModelSizes, width: i64) -> Case {
    let case = Case::with_outputs("norms of groups", widths, move |graph, _, inputs| {
        let norm = RmsNorm { weight: FIRST, epsilon: 1e-2, offset: 0.5 };
        Ok(vec![
            graph.grouped_rms_norm(&inputs[0], norm, width)?,
            graph.weightless_rms_norm(&inputs[1], width, 1e-2)?,
        ])
    });
    Case { inputs: vec![3 * width; 2], params: vec![vec![3 * width]], ..case }
}

pub(super) fn hyper_connection(widths: ModelSizes) -> Case {
    let ModelSizes { hidden, streams, .. } = widths;
    let case = Case::with_outputs("hyper-connection", widths, move |graph, _, inputs| {
        Ok(vec![
            graph.inject_into_streams(&inputs[0], &inputs[1], &inputs[2])?,
            graph.mix_streams(&inputs[3], &inputs[4], hidden)?,
        ])
    });
    Case {
        inputs: vec![streams * hidden, hidden, streams, streams * hidden, streams * hidden],
        reads_stream: true,
        ..case
    }
}

/// Checks attention to a random half of the groups of four keys, of which the first is always one.
fn selected_attention(widths: ModelSizes) -> Case {
    let heads = Heads { query: 2, key_value: 1, ..widths.heads };
    let case = Case::new("attention to selected keys", widths, move |graph, pack, inputs| {
        let bytes = pack.tokens.len().div_ceil(32);
        let drawn: Vec<_> =
            (0..pack.tokens.len() * bytes).map(|index| random::bits(0, index as u64) as u8 | 1).collect();
        let bits = upload(&drawn, graph.compute.device)?.f_view([-1, bytes as i64])?;
        graph.attend_in_place(
            [&inputs[0], &inputs[1], &inputs[2]],
            heads,
            Some(KeySelection { bits, step: 4 }),
            pack,
        )
    });
    let inputs = vec![2 * heads.head_dim, heads.head_dim, heads.head_dim];
    Case { inputs, deviation: deviation_of_heads(heads), tolerance: Tolerance::SOFTMAX, ..case }
}

/// Checks two rows of blocks of MXFP4 and of FP8, with every code but FP8's NaN.
fn published_formats(widths: ModelSizes) -> Case {
    Case::with_outputs("MXFP4 and FP8 dequantisation", widths, |graph, _, _| {
        let mut outputs = Vec::new();
        for format in [BlockFormat::Mxfp4, BlockFormat::Fp8] {
            let (mut bytes, mut codes) = (Vec::new(), (0..=255_u8).cycle());
            for block in 0..16_u8 {
                if format == BlockFormat::Mxfp4 {
                    bytes.extend(codes.by_ref().take(16).chain([126 + block % 3]));
                } else {
                    bytes.extend(
                        codes
                            .by_ref()
                            .filter(|code| code & 127 != 127)
                            .take(128)
                            .chain((1.0 + f32::from(block) / 9.0).to_le_bytes()),
                    );
                }
            }
            let blocks = upload(&bytes, graph.compute.device)?.f_view([2, -1])?;
            outputs.push(Value::constant(graph.compute.dequantize(
                format,
                &blocks,
                8 * format.values() as i64,
            )?));
        }
        Ok(outputs)
    })
}

fn capped_head(widths: ModelSizes) -> Case {
    let case = Case::new("head with a soft cap", widths, |graph, pack, inputs| {
        let head = LmHead { vocab_matrix: FIRST, soft_cap: Some(3.0) };
        Ok(graph.lm_head(&inputs[0], head, &pack.targets, HeadOutput::LogProbs)?.per_target)
    });
    Case {
        inputs: vec![widths.hidden],
        params: vec![vec![widths.vocabulary, widths.hidden]],
        tolerance: Tolerance::SOFTMAX,
        ..case
    }
}

/// Devices break ties between equal logits differently, so no two may be equal. The third expert gets no rows.
fn without_ties(graph: &mut Graph, logits: &Value) -> Result<Value> {
    let offset = |expert| if expert == 2 { -20.0 } else { 1.3e-5 * expert as f32 };
    let offsets =
        upload(&(0..logits.tensor.size2()?.1).map(offset).collect::<Vec<_>>(), graph.compute.device)?;
    graph.derived([logits], move |[logits]| Ok(logits.f_add(&offsets)?))
}

pub(super) fn dequantization(widths: ModelSizes) -> Case {
    let case = Case::new("NF4 dequantisation", widths, |graph, _, _| {
        Ok(Value::constant(graph.weights.value(FIRST)?))
    });
    Case { params: vec![vec![widths.mlp, widths.hidden]], quantized: 1, ..case }
}

fn t5_attention(widths: ModelSizes, kind: AttentionKind, name: &str) -> Case {
    let settings = RelativeAttention {
        kind,
        heads: 3,
        max_distance: 128,
        dropout: DropoutSite { param: FIRST, rate: 0.1 },
    };
    let case = Case::new(&format!("T5's {name} attention"), widths, move |graph, pack, inputs| {
        let source_tokens = (pack.all_tokens() - pack.tokens.len()) as u32;
        let completion_tokens = pack.tokens.len() as u32;
        let queries = if kind == AttentionKind::Encoder { source_tokens } else { completion_tokens };
        let keys = if kind == AttentionKind::Decoder { completion_tokens } else { source_tokens };
        let mut first_rows = |input: &Value, rows| graph.select_rows(input, graph.compute.indices(0..rows)?);
        let query = first_rows(&inputs[0], queries)?;
        let key = first_rows(&inputs[1], keys)?;
        let value = first_rows(&inputs[2], keys)?;

        // T5 does not scale its scores, and expects queries that are small enough for that.
        let query = graph.scale(&query, 0.125)?;
        let biases = graph.parameter(FIRST)?;
        graph.on_encoder_tokens = kind == AttentionKind::Encoder;
        graph.relative_attention([&query, &key, &value], &biases, settings, pack)
    });
    Case {
        inputs: vec![settings.heads * 64; 3],
        params: vec![vec![32, settings.heads]],
        tolerance: Tolerance::SOFTMAX,
        layout: PackLayout::EncoderDecoder { start: 0 },
        ..case
    }
}
