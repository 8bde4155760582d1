//! The operations that are checked forward and backward, each with the shapes of its inputs and parameters.

use std::collections::HashMap;
use std::rc::Rc;

use tch::{Kind, Tensor};

use super::inputs::{draw, sample_pack};
use super::{Scope, Widths};
use crate::data::{Pack, PackLayout};
use crate::error::Result;
use crate::ops::{
    AttentionKind, Compute, DropoutSite, DropoutState, Graph, Heads, Linear, LoraUpdate, ParamId,
    RelativeAttention, RmsNorm, Rope, Rotation, StageOutputs, Stored, Value, Weights, nf4,
};

const FIRST: ParamId = ParamId(0);
const EXPERTS: usize = 6;
const CHOSEN_EXPERTS: i64 = 2;

type Operation = Box<dyn Fn(&mut Graph, &Pack, &[Value]) -> Result<Value>>;

/// One operation to check, with a description of the random inputs and parameters that it runs on.
pub(super) struct Case {
    pub name: String,
    operation: Operation,
    widths: Widths,
    /// The widths of the inputs, which have a row for each token.
    inputs: Vec<i64>,
    /// Whether the first input is in fp32, as the residual stream is.
    reads_stream: bool,
    /// The shape of each parameter.
    params: Vec<Vec<i64>>,
    /// Whether the first parameter is stored in NF4.
    quantized: bool,
    lora: Option<LoraUpdate>,
    layout: PackLayout,
}

/// Returns the cases that `scope` covers.
pub(super) fn in_scope(scope: Scope, widths: Widths) -> Vec<Case> {
    let mut cases =
        vec![linear(widths), qlora(widths), embedding(widths), norm(widths), swiglu(widths), head(widths)];

    let shapes: &[_] = match scope {
        Scope::StartUp => &[(4, 2, 64, Some(20)), (4, 1, 128, None)],
        Scope::Thorough => &[
            (9, 3, 64, None),
            (8, 2, 128, None),
            (2, 2, 96, Some(150)),
            (2, 1, 256, Some(5)),
            (3, 1, 10, None),
        ],
        Scope::Model(_) => &[],
    };
    for &(query, key_value, width, window) in shapes {
        cases.push(attention(widths, Heads { window, scale: 0.1, ..Heads::new(query, key_value, width) }));
    }

    if let Scope::Model(Widths { heads, .. }) = scope {
        cases.extend([attention(widths, heads), rotary(widths, heads.query, heads.width, heads.width / 2)]);
    } else {
        cases.push(rotary(widths, 3, 50, 22));
    }

    if let Scope::Thorough = scope {
        cases.push(experts(widths));
        let kinds = [
            (AttentionKind::Encoder, "encoder"),
            (AttentionKind::Decoder, "decoder"),
            (AttentionKind::Cross, "cross"),
        ];
        cases.extend(kinds.map(|(kind, name)| t5_attention(widths, kind, name)));
    }
    cases
}

fn linear(widths: Widths) -> Case {
    let Widths { hidden, mlp, .. } = widths;
    let case = Case::new("linear", widths, |graph, _, inputs| {
        graph.linear(&inputs[0], Linear { weight: FIRST, bias: Some(ParamId(1)) })
    });
    Case {
        inputs: vec![hidden],
        params: vec![vec![mlp, hidden], vec![mlp], vec![8, hidden], vec![mlp, 8]],
        ..case
    }
}

fn qlora(widths: Widths) -> Case {
    let lora = Some(LoraUpdate { down: ParamId(2), up: ParamId(3), scale: 0.5, dropout: 0.25 });
    Case { name: "linear, nf4 and LoRA".into(), quantized: true, lora, ..linear(widths) }
}

fn embedding(widths: Widths) -> Case {
    let case = Case::new("embedding", widths, |graph, pack, _| {
        graph.embed(graph.compute.indices(pack.tokens.iter().copied())?, FIRST, Some(7))
    });
    Case { params: vec![vec![widths.vocabulary, widths.hidden]], ..case }
}

fn norm(widths: Widths) -> Case {
    let case = Case::new("norm", widths, |graph, _, inputs| {
        graph.rms_norm(&inputs[0], RmsNorm { weight: FIRST, epsilon: 1e-2, offset: 0.5 })
    });
    Case { inputs: vec![widths.hidden], reads_stream: true, params: vec![vec![widths.hidden]], ..case }
}

fn rotary(widths: Widths, heads: i64, head_width: i64, rotated_pairs: i64) -> Case {
    let case = Case::new("rotary", widths, move |graph, pack, inputs| {
        let frequencies = (0..rotated_pairs as i32).map(|index| 0.7_f32.powi(index + 4)).collect();
        graph.rotate(&inputs[0], &Rotation::new(graph.compute, pack, &Rope::plain(frequencies))?, head_width)
    });
    Case { inputs: vec![heads * head_width], ..case }
}

fn swiglu(widths: Widths) -> Case {
    let case = Case::new("SwiGLU", widths, |graph, _, inputs| graph.swiglu(&inputs[0], &inputs[1]));
    Case { inputs: vec![widths.mlp; 2], ..case }
}

fn head(widths: Widths) -> Case {
    let case = Case::new("head", widths, |graph, pack, inputs| {
        graph.target_logprobs(&inputs[0], FIRST, &pack.targets)
    });
    Case { inputs: vec![widths.hidden], params: vec![vec![widths.vocabulary, widths.hidden]], ..case }
}

fn attention(widths: Widths, heads: Heads) -> Case {
    let name = format!("attention, {} heads of {}", heads.query, heads.width);
    let case = Case::new(&name, widths, move |graph, pack, inputs| {
        graph.attend([&inputs[0], &inputs[1], &inputs[2]], heads, pack)
    });
    Case {
        inputs: [heads.query, heads.key_value, heads.key_value].map(|count| count * heads.width).into(),
        ..case
    }
}

fn experts(widths: Widths) -> Case {
    let case = Case::new("experts", widths, |graph, _, inputs| {
        // Devices break ties between equal logits differently, so no two may be equal.
        let logits = graph.derived([&inputs[0]], |[logits]| {
            let offsets = Tensor::f_arange(EXPERTS as i64, (Kind::Float, logits.device()))?;
            Ok(logits.f_add(&offsets.f_mul_scalar(1.3e-5)?)?)
        })?;
        let routing = graph.route(&logits, CHOSEN_EXPERTS, true)?;
        let rows = graph.dispatch(&inputs[1], &routing)?;
        let outputs = graph.grouped_linear(&rows, (0..EXPERTS).map(ParamId), &routing)?;
        graph.combine(&outputs, &routing)
    });
    Case {
        inputs: vec![EXPERTS as i64, widths.hidden],
        reads_stream: true,
        params: vec![vec![widths.mlp, widths.hidden]; EXPERTS],
        ..case
    }
}

fn t5_attention(widths: Widths, kind: AttentionKind, name: &str) -> Case {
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
        layout: PackLayout::EncoderDecoder { start: 0 },
        ..case
    }
}

impl Case {
    fn new(
        name: &str,
        widths: Widths,
        operation: impl Fn(&mut Graph, &Pack, &[Value]) -> Result<Value> + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            operation: Box::new(operation),
            widths,
            inputs: Vec::new(),
            reads_stream: false,
            params: Vec::new(),
            quantized: false,
            lora: None,
            layout: PackLayout::Causal,
        }
    }

    /// Returns the output, and the gradients of the inputs and of the parameters.
    pub fn run(&self, compute: Compute, scope: Scope) -> Result<Vec<Tensor>> {
        let pack = sample_pack(if let Scope::Thorough = scope { 5 } else { 1 }, self.widths.vocabulary)?;
        let pack = pack.arranged(self.layout).unwrap_or(pack);
        let mut inputs = Vec::new();
        for (index, &width) in self.inputs.iter().enumerate() {
            let kind = if self.reads_stream && index == 0 { Kind::Float } else { compute.kind };
            inputs.push(draw(index, &[pack.all_tokens() as i64, width], 1.0, kind, compute.device)?);
        }
        let weights = self.weights(compute, &pack)?;

        let (outputs, tape) = Graph::run(compute, &weights, &inputs, true, |graph, inputs| {
            Ok(StageOutputs::Hidden(vec![(self.operation)(graph, &pack, inputs)?]))
        })?;
        let mut results = outputs.into_hidden()?;
        let grad_output = draw(30, &results[0].size(), 1.0, results[0].f_kind()?, compute.device)?;
        if let Some(tape) = tape {
            results.extend(
                tape.backward(StageOutputs::Hidden(vec![Some(grad_output)]), &weights)?.into_iter().flatten(),
            );
        }
        results.extend((0..self.params.len()).filter_map(|index| weights.gradient(ParamId(index))));
        Ok(results)
    }

    fn weights(&self, compute: Compute, pack: &Pack) -> Result<Weights> {
        let mut weights = Weights {
            lora: Rc::new(HashMap::from_iter(self.lora.map(|update| (FIRST, update)))),
            dropout_state: Some(Rc::new(DropoutState::new(1, pack, compute.device)?)),
            ..Weights::default()
        };
        // This deviation gives a matmul's results the same magnitude at any width.
        let deviation = 2.33 / (self.widths.hidden as f32).sqrt();
        for (index, shape) in self.params.iter().enumerate() {
            let values = draw(10 + index, shape, deviation, compute.kind, compute.device)?;
            let stored = if self.quantized && index == 0 {
                let blocks = nf4::quantize(&values.f_view([-1])?)?;
                Stored::Nf4 { blocks, shape: shape.clone(), kind: compute.kind }
            } else {
                // The gradient buffer starts nonzero, to check that the operation accumulates into it.
                weights
                    .gradients
                    .insert(ParamId(index), draw(20 + index, shape, 1.0, Kind::Float, compute.device)?);
                Stored::Dense(values)
            };
            weights.values.insert(ParamId(index), stored);
        }
        Ok(weights)
    }
}
