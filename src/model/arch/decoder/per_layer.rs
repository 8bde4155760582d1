//! Gemma 4's per-layer embeddings: each layer gets a small input of its own, which gates a third update of the stream.

use super::parts::PartBytes;
use super::scope::{Builder, Scope};
use super::state::{DecoderState, StateShape};
use crate::error::Result;
use crate::model::spec::{Rows, StageWork};
use crate::model::{Fill, Footprint, ParamRole, Stage};
use crate::ops::{
    Activation, Compute, Graph, KernelCounter, Linear, ParamId, Projected, RmsNorm, StageOutputs, Value,
};
use crate::pack::{Pack, PackBound, Upload};

#[derive(Clone, Copy)]
pub(super) struct PerLayerConfig {
    pub vocabulary: i64,
    /// The width of one layer's input.
    pub width: i64,
    pub activation: Activation,
}

/// The stage that looks up all layers' embeddings. It is apart from the projection, so that the backward pass need not
/// all-gather the embedding matrix, which is the largest parameter of the model.
struct Lookup {
    inputs: StateShape,
    config: PerLayerConfig,
    layers: usize,
    vocab_matrix: ParamId,
    padding_token: Option<i64>,
}

/// The stage that adds a projection of the token's embedding to what `Lookup` found, and splits the sum by layer.
struct Projection {
    inputs: StateShape,
    config: PerLayerConfig,
    layers: usize,
    hidden_size: usize,
    linear: Linear,
    norm: RmsNorm,
}

/// The part of a block that reads its per-layer input.
pub(super) struct PerLayerGate {
    config: PerLayerConfig,
    /// The number of per-layer inputs that are alive during this block.
    live_inputs: usize,
    gate: Linear,
    output: Linear,
}

impl PerLayerConfig {
    pub fn add_stages(self, builder: &mut Builder, layers: usize, padding_token: Option<i64>) {
        let all = layers as i64 * self.width;
        let role = ParamRole::Plain(Fill::Normal);
        let vocab_matrix =
            builder.root().param("embed_tokens_per_layer.weight", &[self.vocabulary, all], role);
        builder.model.stage(Lookup {
            inputs: builder.state,
            config: self,
            layers,
            vocab_matrix,
            padding_token,
        });
        builder.state.per_layer_inputs = 1;

        let width = builder.hidden_size;
        let projection = Projection {
            inputs: builder.state,
            config: self,
            layers,
            hidden_size: width as usize,
            linear: builder.root().linear("per_layer_model_projection", all, width, false),
            norm: builder.root().norm("per_layer_projection_norm", self.width),
        };
        builder.model.stage(projection);
        builder.state.per_layer_inputs = layers;
    }

    pub fn declare_gate(self, scope: &mut Scope) -> PerLayerGate {
        let live_inputs = scope.builder.state.per_layer_inputs;
        scope.builder.state.per_layer_inputs -= 1;
        PerLayerGate {
            config: self,
            live_inputs,
            gate: scope.linear("per_layer_input_gate", self.width, scope.hidden_size(), false),
            output: scope.linear("per_layer_projection", scope.hidden_size(), self.width, false),
        }
    }
}

impl Stage for Lookup {
    fn uploads<'pass>(&'pass self, _: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        vec![pack.token_ids(self.padding_token.unwrap_or(0) as u32)]
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let compute = graph.compute;
        let mut state = DecoderState::from_values(inputs, self.inputs);
        let rows = graph.embed(
            graph.uploaded_tensor(pack.token_ids(self.padding_token.unwrap_or(0) as u32))?,
            self.vocab_matrix,
            self.padding_token,
        )?;
        state.per_layer_inputs.push(graph.scale(&rows, compute.rounded((self.config.width as f64).sqrt()))?);
        Ok(state.into_outputs())
    }

    fn footprint(&self, _: Compute, PackBound { tokens, .. }: PackBound) -> Footprint {
        Footprint::of_embedding(tokens, self.layers * self.config.width as usize)
    }

    fn backward_reads_weights(&self) -> bool {
        false
    }
}

impl Stage for Projection {
    fn forward(&self, graph: &mut Graph, _: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut state = DecoderState::from_values(inputs, self.inputs);
        let embedded = graph.cast_stream(&state.stream)?;
        let projected = graph.linear(&embedded, self.linear)?;
        let projected = graph.scale(&projected, (self.hidden_size as f64).sqrt().recip())?;
        let normed = graph.rms_norm(&projected, self.norm)?;

        let sum = graph.add_residual(&state.per_layer_inputs[0], &normed)?;
        let sum = graph.scale(&sum, std::f64::consts::FRAC_1_SQRT_2)?;
        let sum = graph.cast_stream(&sum)?;
        state.per_layer_inputs = graph.split_list(&sum, 1, vec![self.config.width; self.layers])?;
        Ok(state.into_outputs())
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        let all = self.layers as i64 * self.config.width;
        counter.linear(1, self.hidden_size as i64);
        counter.norm(all);
        counter.residual(all);
        counter.split(self.layers, all);
    }

    fn work(&self) -> StageWork {
        StageWork { rows: Rows::All, ..StageWork::default() }
    }

    fn footprint(&self, compute: Compute, PackBound { tokens, .. }: PackBound) -> Footprint {
        let column = tokens * compute.kind.elt_size_in_bytes();
        let all = self.layers * self.config.width as usize;
        let in_fp32 = 4 * tokens * all;
        let kept = in_fp32 + column * (self.hidden_size + all);
        Footprint {
            inputs: in_fp32,
            kept,
            forward: 4 * in_fp32,
            backward: 4 * in_fp32,
            vocab_matrix_gradient: 0,
        }
    }
}

impl PerLayerGate {
    pub fn forward(&self, graph: &mut Graph, input: &Value, state: &mut DecoderState) -> Result<Value> {
        let gate = graph.linear(input, self.gate)?;
        let own = state.per_layer_inputs.remove(0);
        let gated = graph.gate(self.config.activation, Projected::Separate([gate, own]))?;
        graph.linear(&gated, self.output)
    }

    pub fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        counter.linear(1, hidden);
        counter.gate(self.config.width);
        counter.linear(1, self.config.width);
    }

    pub fn bytes(&self, compute: Compute, tokens: usize) -> PartBytes {
        let one = tokens * compute.kind.elt_size_in_bytes() * self.config.width as usize;
        PartBytes { kept: 3 * one, forward: self.live_inputs * one, backward: 2 * self.live_inputs * one }
    }
}
