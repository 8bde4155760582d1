//! A decoder's layer: attention, and then an MLP or a mixture of experts.

use super::config::{DecoderConfig, Experts};
use super::state::{Flow, scoring_places};
use crate::data::Pack;
use crate::error::Result;
use crate::model::{Footprint, ModelSpec, ParamRole, Stage};
use crate::ops::{Activation, Compute, Graph, Heads, Linear, ParamId, RmsNorm, StageOutputs, Value};

pub(super) struct Block {
    width: usize,
    ropes: usize,
    /// It is the last, and so needs to hand on only the places that are scored.
    narrows: bool,
    /// Before attention and before the MLP, and after each.
    norms: [RmsNorm; 2],
    update_norms: Option<[RmsNorm; 2]>,
    attention: Attention,
    activation: Activation,
    mlp: Mlp,
}

struct Attention {
    heads: Heads,
    rope: usize,
    /// Query, key and value.
    inputs: Projections<3>,
    /// Of query and key.
    head_norms: Option<[RmsNorm; 2]>,
    output: Linear,
}

enum Mlp {
    /// Gate and up, then down.
    Dense(Projections<2>, Linear, i64),
    /// The router, and each expert's gate, up and down.
    Sparse(Linear, Vec<[ParamId; 3]>, Experts),
}

/// Several products with one input.
enum Projections<const N: usize> {
    Apart([Linear; N]),
    Fused(Linear, [i64; N]),
}

impl Block {
    pub fn new(model: &mut ModelSpec, shape: &DecoderConfig, index: usize) -> Self {
        let (width, mlp_width, layer) = (shape.width, shape.mlp_width, shape.layers[index]);
        let heads = Heads { window: layer.window, ..shape.heads };
        let named = |part: &str| format!("model.layers.{index}.{part}");
        let mut pair = |parts: [&str; 2], width| parts.map(|part| shape.norm(model, &named(part), width));
        let norms = pair(
            [
                "input_layernorm",
                if shape.norms_updates { "pre_feedforward_layernorm" } else { "post_attention_layernorm" },
            ],
            width,
        );
        let update_norms = shape
            .norms_updates
            .then(|| pair(["post_attention_layernorm", "post_feedforward_layernorm"], width));
        let head_norms =
            shape.norms_heads.then(|| pair(["self_attn.q_norm", "self_attn.k_norm"], heads.width));

        let [queries, keys] = [heads.query, heads.key_value].map(|count| count * heads.width);
        let parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        let attention = Attention {
            heads,
            rope: if layer.window.is_some() { shape.ropes.len() - 1 } else { 0 },
            inputs: Projections::new(model, shape, &named("self_attn"), parts, "qkv_proj", shape.input_bias),
            head_norms,
            output: model.linear(&named("self_attn.o_proj"), width, queries, shape.output_bias),
        };
        let mlp = match shape.experts.filter(|_| layer.has_experts) {
            Some(experts) => Mlp::sparse(model, &named(experts.names.module), width, experts),
            None => {
                let parts = [("gate_proj", mlp_width), ("up_proj", mlp_width)];
                let inputs =
                    Projections::new(model, shape, &named("mlp"), parts, "gate_up_proj", shape.mlp_bias);
                Mlp::Dense(
                    inputs,
                    model.linear(&named("mlp.down_proj"), width, mlp_width, shape.mlp_bias),
                    mlp_width,
                )
            }
        };
        Self {
            width: width as usize,
            ropes: shape.ropes.len(),
            narrows: index + 1 == shape.layers.len() && !layer.has_experts,
            norms,
            update_norms,
            attention,
            activation: shape.activation,
            mlp,
        }
    }
}

impl Stage for Block {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut flow = Flow::from_values(inputs, self.ropes);
        for half in [0, 1] {
            let normed = graph.rms_norm(&flow.stream, self.norms[half])?;
            let mut update = match half {
                0 => {
                    let mut mixed = self.attention.mix(graph, pack, &normed, &flow)?;
                    if self.narrows && !graph.has_dropout() {
                        let places = graph.compute.indices(scoring_places(pack))?;
                        mixed = graph.select_rows(&mixed, places.shallow_clone())?;
                        flow.stream = graph.select_rows(&flow.stream, places)?;
                    }
                    graph.linear(&mixed, self.attention.output)?
                }
                _ => self.mlp.forward(graph, self.activation, &normed, &mut flow)?,
            };
            if let Some(norms) = self.update_norms {
                update = graph.rms_norm(&update, norms[half])?;
            }
            flow.stream = graph.add_residual(&flow.stream, &update)?;
        }
        Ok(StageOutputs::Hidden(flow.into_values()))
    }

    fn footprint(&self, compute: Compute, tokens: usize, longest: usize) -> Footprint {
        let (column, heads) = (tokens * compute.kind.elt_size_in_bytes(), self.attention.heads);
        let (stream, row) = (4 * tokens * self.width, column * self.width);
        let (mlp, of_rows) = match &self.mlp {
            Mlp::Dense(.., width) => (column * *width as usize, 0),
            Mlp::Sparse(.., experts) => {
                (column * (experts.chosen * experts.width) as usize, 2 * row * experts.chosen as usize)
            }
        };
        let of_heads = column * ((heads.query + heads.key_value) * heads.width) as usize;
        let of_norms =
            self.attention.head_norms.map_or(0, |_| of_heads) + self.update_norms.map_or(0, |_| 2 * row);
        let of_mlp = if self.activation == Activation::Silu { 2 * mlp } else { 3 * mlp };
        let (attending, kept_keys) = heads.working_bytes(compute, tokens, longest);
        Footprint {
            inputs: stream,
            kept: 2 * (stream + row + of_heads) + kept_keys + of_norms + of_mlp + of_rows,
            forward: 3 * stream + attending.max(2 * mlp + of_rows),
            backward: 3 * stream + attending.max(of_mlp + mlp + 2 * of_rows),
        }
    }
}

impl Attention {
    fn mix(&self, graph: &mut Graph, pack: &Pack, normed: &Value, flow: &Flow) -> Result<Value> {
        let ([mut query, mut key, value], rotation) =
            (self.inputs.forward(graph, normed)?, flow.rotation(self.rope));
        for (which, heads) in [&mut query, &mut key].into_iter().enumerate() {
            if let Some(norms) = self.head_norms {
                *heads = graph.rms_norm(heads, norms[which])?;
            }
            *heads = graph.rotate(heads, &rotation, self.heads.width)?;
        }
        graph.attend([&query, &key, &value], self.heads, pack)
    }
}

impl Mlp {
    fn sparse(model: &mut ModelSpec, module: &str, width: i64, experts: Experts) -> Self {
        let router = Linear {
            weight: model.param(&format!("{module}.gate.weight"), &[experts.count, width], ParamRole::Router),
            bias: None,
        };
        let (names, inner) = (experts.names, experts.width);
        let of_expert = |index| {
            [(names.gate, [inner, width]), (names.up, [inner, width]), (names.down, [width, inner])].map(
                |(part, size)| {
                    model.param(&format!("{module}.experts.{index}.{part}.weight"), &size, ParamRole::Expert)
                },
            )
        };
        Self::Sparse(router, (0..experts.count).map(of_expert).collect(), experts)
    }

    fn forward(
        &self,
        graph: &mut Graph,
        activation: Activation,
        normed: &Value,
        flow: &mut Flow,
    ) -> Result<Value> {
        match self {
            Self::Dense(inputs, down, _) => {
                let [gate, up] = inputs.forward(graph, normed)?;
                let gated = graph.activate(activation, &gate, Some(&up))?;
                graph.linear(&gated, *down)
            }
            Self::Sparse(router, matrices, experts) => {
                let logits = graph.linear(normed, *router)?;
                let routing = graph.route(&logits, experts.chosen, experts.normalizes)?;
                flow.balance.iter_mut().try_for_each(|balance| balance.add(graph, &routing))?;
                let all = |part: usize| matrices.iter().map(move |expert| expert[part]);
                let rows = graph.dispatch(normed, &routing)?;
                let (gate, up) = (
                    graph.grouped_linear(&rows, all(0), &routing)?,
                    graph.grouped_linear(&rows, all(1), &routing)?,
                );
                let gated = graph.activate(activation, &gate, Some(&up))?;
                let outputs = graph.grouped_linear(&gated, all(2), &routing)?;
                graph.combine(&outputs, &routing)
            }
        }
    }
}

impl<const N: usize> Projections<N> {
    /// Each part has a name and a width.
    fn new(
        model: &mut ModelSpec,
        shape: &DecoderConfig,
        module: &str,
        parts: [(&str, i64); N],
        fused: &str,
        has_bias: bool,
    ) -> Self {
        let mut linear =
            |name: &str, outputs| model.linear(&format!("{module}.{name}"), outputs, shape.width, has_bias);
        let widths = parts.map(|(_, width)| width);
        match shape.is_fused {
            true => Self::Fused(linear(fused, widths.iter().sum()), widths),
            false => Self::Apart(parts.map(|(name, width)| linear(name, width))),
        }
    }

    fn forward(&self, graph: &mut Graph, input: &Value) -> Result<[Value; N]> {
        match self {
            Self::Fused(linear, widths) => {
                graph.linear(input, *linear).and_then(|fused| graph.split(&fused, *widths))
            }
            Self::Apart(linears) => {
                let mut outputs = linears.map(|_| input.share());
                for (output, linear) in outputs.iter_mut().zip(linears) {
                    *output = graph.linear(input, *linear)?;
                }
                Ok(outputs)
            }
        }
    }
}
