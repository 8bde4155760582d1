//! One layer of a decoder: attention, followed by an MLP or a mixture of experts.

use super::config::{DecoderConfig, MoeConfig};
use super::state::{DecoderState, scored_positions};
use crate::data::Pack;
use crate::error::Result;
use crate::model::spec::{Rows, StageWork};
use crate::model::{Footprint, ModelSpec, ParamRole, Stage};
use crate::ops::{
    Activation, AttentionIndices, Compute, Graph, Heads, Linear, ParamId, Projected, RmsNorm,
    RotaryAttention, StageOutputs, Value,
};

/// A transformer layer with pre-norms and two residual connections.
pub(super) struct DecoderBlock {
    width: usize,
    /// The number of RoPEs whose angles pass through the block.
    ropes: usize,
    /// Whether this is the last block, which needs to pass on only the scored positions.
    drops_unscored: bool,
    /// The norms on the inputs of attention and of the MLP.
    norms: SublayerNorms,
    /// The norms on the outputs of attention and of the MLP, which only some families have.
    output_norms: Option<SublayerNorms>,
    attention: SelfAttention,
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
struct SelfAttention {
    heads: Heads,
    /// The index of the layer's RoPE in `DecoderConfig::ropes`.
    rope: usize,
    /// The query, key and value projections.
    inputs: Projections<3>,
    /// The per-head norms of the query and of the key.
    qk_norms: Option<[RmsNorm; 2]>,
    output: Linear,
}

/// A block's gated MLP, or the mixture of experts that replaces it.
enum Mlp {
    Dense { gate_up: Projections<2>, down: Linear, width: i64 },
    Sparse { router: Linear, weights: Vec<ExpertWeights>, experts: MoeConfig },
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

impl DecoderBlock {
    /// Declares the parameters of layer `index` in `model`.
    pub fn new(model: &mut ModelSpec, decoder: &DecoderConfig, index: usize) -> Self {
        let width = decoder.width;
        let mlp_width = decoder.mlp_width;
        let layer = decoder.layers[index];
        let heads = Heads { window: layer.window, ..decoder.heads };
        let named = |part: &str| format!("model.layers.{index}.{part}");

        let mut norm = |part: &str, width| decoder.norm(model, &named(part), width);
        let mlp_norm =
            if decoder.has_output_norms { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let norms = SublayerNorms { attention: norm("input_layernorm", width), mlp: norm(mlp_norm, width) };
        let output_norms = decoder.has_output_norms.then(|| SublayerNorms {
            attention: norm("post_attention_layernorm", width),
            mlp: norm("post_feedforward_layernorm", width),
        });
        let qk_norms = decoder
            .has_qk_norm
            .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(|part| norm(part, heads.width)));

        let [queries, keys] = [heads.query, heads.key_value].map(|count| count * heads.width);
        let parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        let attention = SelfAttention {
            heads,
            rope: if layer.window.is_some() { decoder.ropes.len() - 1 } else { 0 },
            inputs: Projections::new(
                model,
                decoder,
                &named("self_attn"),
                parts,
                "qkv_proj",
                decoder.qkv_bias,
            ),
            qk_norms,
            output: model.linear(&named("self_attn.o_proj"), width, queries, decoder.output_bias),
        };

        let mlp = match decoder.experts.filter(|_| layer.has_experts) {
            Some(experts) => Mlp::sparse(model, &named(experts.names.module), width, experts),
            None => {
                let parts = [("gate_proj", mlp_width), ("up_proj", mlp_width)];
                let gate_up =
                    Projections::new(model, decoder, &named("mlp"), parts, "gate_up_proj", decoder.mlp_bias);
                let down = model.linear(&named("mlp.down_proj"), width, mlp_width, decoder.mlp_bias);
                Mlp::Dense { gate_up, down, width: mlp_width }
            }
        };
        Self {
            width: width as usize,
            ropes: decoder.ropes.len(),
            drops_unscored: index + 1 == decoder.layers.len() && !layer.has_experts,
            norms,
            output_norms,
            attention,
            activation: decoder.activation,
            mlp,
        }
    }

    /// Runs the attention sublayer, and returns what it adds to the residual stream.
    fn attention_update(&self, graph: &mut Graph, pack: &Pack, state: &mut DecoderState) -> Result<Value> {
        let [stream, normed] = graph.add_and_norm(&state.stream, None, self.norms.attention)?;
        state.stream = stream;
        let mut context = self.attention.attend(graph, pack, &normed, state)?;
        if self.drops_unscored && !graph.has_dropout() {
            let positions = graph.compute.indices(scored_positions(pack))?;
            context = graph.select_rows(&context, positions.shallow_clone())?;
            state.stream = graph.select_rows(&state.stream, positions)?;
        }
        let update = graph.linear(&context, self.attention.output)?;
        match self.output_norms {
            Some(norms) => graph.rms_norm(&update, norms.attention),
            None => Ok(update),
        }
    }

    /// Adds attention's update to the residual stream, runs the MLP sublayer, and returns what that adds.
    fn mlp_update(
        &self,
        graph: &mut Graph,
        attention_update: Value,
        state: &mut DecoderState,
    ) -> Result<Value> {
        let [stream, normed] = graph.add_and_norm(&state.stream, Some(&attention_update), self.norms.mlp)?;
        drop(attention_update);
        state.stream = stream;
        let update = self.mlp.forward(graph, self.activation, &normed, state)?;
        match self.output_norms {
            Some(norms) => graph.rms_norm(&update, norms.mlp),
            None => Ok(update),
        }
    }
}

impl Stage for DecoderBlock {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut state = DecoderState::from_values(inputs, self.ropes);
        let update = self.attention_update(graph, pack, &mut state)?;
        let update = self.mlp_update(graph, update, &mut state)?;
        state.stream = graph.add_residual(&state.stream, &update)?;
        Ok(StageOutputs::Hidden(state.into_values()))
    }

    fn work(&self) -> StageWork {
        let expert_share = match &self.mlp {
            Mlp::Dense { .. } => 0.0,
            Mlp::Sparse { experts, .. } => experts.top_k as f64 / experts.count as f64,
        };
        StageWork { rows: Rows::All, expert_share, attention: Some(self.attention.heads) }
    }

    fn footprint(&self, compute: Compute, tokens: usize, longest: usize) -> Footprint {
        let column = tokens * compute.kind.elt_size_in_bytes();
        let heads = self.attention.heads;
        let stream = 4 * tokens * self.width;
        let row = column * self.width;
        let (mlp, routed_bytes) = match &self.mlp {
            Mlp::Dense { width, .. } => (column * *width as usize, 0),
            Mlp::Sparse { experts, .. } => {
                (column * (experts.top_k * experts.width) as usize, 2 * row * experts.top_k as usize)
            }
        };
        let head_bytes = column * ((heads.query + heads.key_value) * heads.width) as usize;
        let norm_bytes =
            self.attention.qk_norms.map_or(0, |_| head_bytes) + self.output_norms.map_or(0, |_| 2 * row);
        let kept_mlp_bytes = if self.activation == Activation::Silu { 2 * mlp } else { 3 * mlp };
        let (attending, kept_keys) = heads.working_bytes(compute, tokens, longest);
        Footprint {
            inputs: stream,
            kept: 2 * (stream + row + head_bytes) + kept_keys + norm_bytes + kept_mlp_bytes + routed_bytes,
            forward: 3 * stream + attending.max(2 * mlp + routed_bytes),
            backward: 3 * stream + attending.max(kept_mlp_bytes + mlp + 2 * routed_bytes),
            table_gradient: 0,
        }
    }
}

impl SelfAttention {
    /// Returns the attention output before the output projection.
    fn attend(&self, graph: &mut Graph, pack: &Pack, normed: &Value, state: &DecoderState) -> Result<Value> {
        let projected = self.inputs.forward(graph, normed)?;
        let attention = RotaryAttention {
            heads: self.heads,
            qk_norms: self.qk_norms,
            rotation: state.rotation(self.rope),
        };
        graph.rotary_attention(
            projected,
            attention,
            AttentionIndices::new(pack, &state.attention_indices.tensor),
        )
    }
}

impl Mlp {
    /// Declares a router and its experts in `model`.
    fn sparse(model: &mut ModelSpec, module: &str, width: i64, experts: MoeConfig) -> Self {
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
        state: &mut DecoderState,
    ) -> Result<Value> {
        match self {
            Self::Dense { gate_up, down, .. } => {
                let gate_up = gate_up.forward(graph, normed)?;
                let gated = graph.gate(activation, gate_up)?;
                graph.linear(&gated, *down)
            }
            Self::Sparse { router, weights, experts } => {
                let logits = graph.linear(normed, *router)?;
                let routing = graph.route(&logits, experts.top_k, experts.normalizes)?;
                if let Some(router_load) = &mut state.router_load {
                    router_load.add(graph, &routing)?;
                }

                let rows = graph.dispatch(normed, &routing)?;
                let matrices: Vec<_> = weights.iter().map(|expert| [expert.gate, expert.up]).collect();
                let gate_up = graph.project_by_expert(&rows, &matrices, &routing)?;
                let gated = graph.gate(activation, gate_up)?;
                let matrices = weights.iter().map(|expert| vec![expert.down]).collect();
                let outputs = graph.grouped_linear(&gated, matrices, &routing)?;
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
        decoder: &DecoderConfig,
        module: &str,
        parts: [(&str, i64); N],
        fused: &str,
        has_bias: bool,
    ) -> Self {
        let mut linear =
            |name: &str, outputs| model.linear(&format!("{module}.{name}"), outputs, decoder.width, has_bias);
        let widths = parts.map(|(_, width)| width);
        if decoder.is_fused {
            Self::Fused(linear(fused, widths.iter().sum()), widths)
        } else {
            Self::Separate(parts.map(|(name, width)| linear(name, width)))
        }
    }

    fn forward(&self, graph: &mut Graph, input: &Value) -> Result<Projected<N>> {
        match self {
            Self::Fused(linear, widths) => Ok(Projected::Joined(graph.linear(input, *linear)?, *widths)),
            Self::Separate(linears) => graph.project(input, *linears),
        }
    }
}
