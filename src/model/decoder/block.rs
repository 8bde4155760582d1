//! One layer of a decoder: attention, followed by an MLP or a mixture of experts.

use super::config::{DecoderConfig, Experts};
use super::state::{Flow, scoring_places};
use crate::data::Pack;
use crate::error::Result;
use crate::model::{Footprint, ModelSpec, ParamRole, Stage};
use crate::ops::{Activation, Compute, Graph, Heads, Linear, ParamId, RmsNorm, StageOutputs, Value};

/// A transformer layer with pre-norms and two residual connections.
pub(super) struct Block {
    width: usize,
    /// The number of RoPEs whose angles pass through the block.
    ropes: usize,
    /// Whether this is the last block, which needs to pass on only the scored positions.
    narrows: bool,
    /// The norms on the inputs of attention and of the MLP.
    norms: SublayerNorms,
    /// The norms on the outputs of attention and of the MLP, which only some families have.
    update_norms: Option<SublayerNorms>,
    attention: Attention,
    activation: Activation,
    mlp: Mlp,
}

/// A norm for each of a block's two sublayers.
#[derive(Clone, Copy)]
struct SublayerNorms {
    attention: RmsNorm,
    mlp: RmsNorm,
}

/// The parameters and settings of a block's attention.
struct Attention {
    heads: Heads,
    /// The index of the layer's RoPE in `DecoderConfig::ropes`.
    rope: usize,
    /// The query, key and value projections.
    inputs: Projections<3>,
    /// The per-head norms of the query and of the key.
    head_norms: Option<[RmsNorm; 2]>,
    output: Linear,
}

/// A block's gated MLP, or the mixture of experts that replaces it.
enum Mlp {
    Dense { gate_up: Projections<2>, down: Linear, width: i64 },
    Sparse { router: Linear, weights: Vec<ExpertWeights>, experts: Experts },
}

/// The three projections of one expert.
struct ExpertWeights {
    gate: ParamId,
    up: ParamId,
    down: ParamId,
}

/// Several linear layers on one input, which a checkpoint stores either separately or as one fused matrix.
enum Projections<const N: usize> {
    Separate([Linear; N]),
    /// The fused layer, with the output width of each part.
    Fused(Linear, [i64; N]),
}

impl Block {
    /// Declares the parameters of layer `index` in `model`.
    pub fn new(model: &mut ModelSpec, shape: &DecoderConfig, index: usize) -> Self {
        let width = shape.width;
        let mlp_width = shape.mlp_width;
        let layer = shape.layers[index];
        let heads = Heads { window: layer.window, ..shape.heads };
        let named = |part: &str| format!("model.layers.{index}.{part}");

        let mut norm = |part: &str, width| shape.norm(model, &named(part), width);
        let mlp_norm =
            if shape.norms_updates { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let norms = SublayerNorms { attention: norm("input_layernorm", width), mlp: norm(mlp_norm, width) };
        let update_norms = shape.norms_updates.then(|| SublayerNorms {
            attention: norm("post_attention_layernorm", width),
            mlp: norm("post_feedforward_layernorm", width),
        });
        let head_norms = shape
            .norms_heads
            .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(|part| norm(part, heads.width)));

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
                let gate_up =
                    Projections::new(model, shape, &named("mlp"), parts, "gate_up_proj", shape.mlp_bias);
                let down = model.linear(&named("mlp.down_proj"), width, mlp_width, shape.mlp_bias);
                Mlp::Dense { gate_up, down, width: mlp_width }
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

    /// Runs the attention sublayer, and adds its output to the residual stream.
    fn add_attention(&self, graph: &mut Graph, pack: &Pack, flow: &mut Flow) -> Result<()> {
        let normed = graph.rms_norm(&flow.stream, self.norms.attention)?;
        let mut update = {
            let mut context = self.attention.attend(graph, pack, &normed, flow)?;
            if self.narrows && !graph.has_dropout() {
                let positions = graph.compute.indices(scoring_places(pack))?;
                context = graph.select_rows(&context, positions.shallow_clone())?;
                flow.stream = graph.select_rows(&flow.stream, positions)?;
            }
            graph.linear(&context, self.attention.output)?
        };
        if let Some(norms) = self.update_norms {
            update = graph.rms_norm(&update, norms.attention)?;
        }
        flow.stream = graph.add_residual(&flow.stream, &update)?;
        Ok(())
    }

    /// Runs the MLP sublayer, and adds its output to the residual stream.
    fn add_mlp(&self, graph: &mut Graph, flow: &mut Flow) -> Result<()> {
        let normed = graph.rms_norm(&flow.stream, self.norms.mlp)?;
        let mut update = self.mlp.forward(graph, self.activation, &normed, flow)?;
        if let Some(norms) = self.update_norms {
            update = graph.rms_norm(&update, norms.mlp)?;
        }
        flow.stream = graph.add_residual(&flow.stream, &update)?;
        Ok(())
    }
}

impl Stage for Block {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut flow = Flow::from_values(inputs, self.ropes);
        self.add_attention(graph, pack, &mut flow)?;
        self.add_mlp(graph, &mut flow)?;
        Ok(StageOutputs::Hidden(flow.into_values()))
    }

    fn footprint(&self, compute: Compute, tokens: usize, longest: usize) -> Footprint {
        let column = tokens * compute.kind.elt_size_in_bytes();
        let heads = self.attention.heads;
        let stream = 4 * tokens * self.width;
        let row = column * self.width;
        let (mlp, of_rows) = match &self.mlp {
            Mlp::Dense { width, .. } => (column * *width as usize, 0),
            Mlp::Sparse { experts, .. } => {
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
    /// Returns the attention output before the output projection.
    fn attend(&self, graph: &mut Graph, pack: &Pack, normed: &Value, flow: &Flow) -> Result<Value> {
        let [mut query, mut key, value] = self.inputs.forward(graph, normed)?;
        let rotation = flow.rotation(self.rope);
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
    /// Declares a router and its experts in `model`.
    fn sparse(model: &mut ModelSpec, module: &str, width: i64, experts: Experts) -> Self {
        let router = Linear {
            weight: model.param(&format!("{module}.gate.weight"), &[experts.count, width], ParamRole::Router),
            bias: None,
        };
        let names = experts.names;
        let inner = experts.width;
        let mut weights = Vec::new();
        for index in 0..experts.count {
            let mut declare = |part: &str, size: [i64; 2]| {
                model.param(&format!("{module}.experts.{index}.{part}.weight"), &size, ParamRole::Expert)
            };
            weights.push(ExpertWeights {
                gate: declare(names.gate, [inner, width]),
                up: declare(names.up, [inner, width]),
                down: declare(names.down, [width, inner]),
            });
        }
        Self::Sparse { router, weights, experts }
    }

    fn forward(
        &self,
        graph: &mut Graph,
        activation: Activation,
        normed: &Value,
        flow: &mut Flow,
    ) -> Result<Value> {
        match self {
            Self::Dense { gate_up, down, .. } => {
                let [gate, up] = gate_up.forward(graph, normed)?;
                let gated = graph.activate(activation, &gate, Some(&up))?;
                graph.linear(&gated, *down)
            }
            Self::Sparse { router, weights, experts } => {
                let logits = graph.linear(normed, *router)?;
                let routing = graph.route(&logits, experts.chosen, experts.normalizes)?;
                if let Some(balance) = &mut flow.balance {
                    balance.add(graph, &routing)?;
                }

                let rows = graph.dispatch(normed, &routing)?;
                let gate = graph.grouped_linear(&rows, weights.iter().map(|expert| expert.gate), &routing)?;
                let up = graph.grouped_linear(&rows, weights.iter().map(|expert| expert.up), &routing)?;
                let gated = graph.activate(activation, &gate, Some(&up))?;
                let outputs =
                    graph.grouped_linear(&gated, weights.iter().map(|expert| expert.down), &routing)?;
                graph.combine(&outputs, &routing)
            }
        }
    }
}

impl<const N: usize> Projections<N> {
    /// Declares the `parts`, each a name and an output width, or one matrix named `fused` if the family fuses
    /// them.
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
        if shape.is_fused {
            Self::Fused(linear(fused, widths.iter().sum()), widths)
        } else {
            Self::Separate(parts.map(|(name, width)| linear(name, width)))
        }
    }

    fn forward(&self, graph: &mut Graph, input: &Value) -> Result<[Value; N]> {
        match self {
            Self::Fused(linear, widths) => {
                graph.linear(input, *linear).and_then(|fused| graph.split(&fused, *widths))
            }
            Self::Separate(linears) => {
                let mut outputs = linears.map(|_| input.shallow_clone());
                for (output, linear) in outputs.iter_mut().zip(linears) {
                    *output = graph.linear(input, *linear)?;
                }
                Ok(outputs)
            }
        }
    }
}
