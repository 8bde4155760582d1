//! One layer of a decoder: a token mixer and a feed-forward, each with its norms and its residual connection.

use std::rc::Rc;

use super::config::{DecoderConfig, NormPlacement};
use super::parts::{FeedForward, PartBytes, TokenMixer};
use super::per_layer::PerLayerGate;
use super::scope::{Builder, Scope};
use super::state::{DecoderState, StateShape};
use crate::error::Result;
use crate::model::spec::{Rows, StageWork};
use crate::model::{Fill, Footprint, ParamRole, Stage};
use crate::ops::{
    Compute, Graph, KernelCounter, Linear, ParamId, RmsNorm, RouterLoad, StageOutputs, TiledInputs, Value,
    attention_uploads,
};
use crate::pack::{Pack, PackBound, Upload};

pub(super) struct DecoderBlock {
    inputs: StateShape,
    hidden_size: usize,
    /// Whether this is the last block, which needs to pass on only the scored positions.
    drops_unscored: bool,
    mixer: Box<dyn TokenMixer>,
    tail: Rc<BlockTail>,
}

/// All of a block that comes after the tokens have been mixed. Each token passes through it alone, so it can run in tiles.
struct BlockTail {
    /// The output projection of the token mixer.
    mixer_output: (Residual, Linear),
    feed_forward: (Residual, Box<dyn FeedForward>),
    per_layer_gate: Option<(Residual, PerLayerGate)>,
    layer_scalar: Option<ParamId>,
}

/// The way from the residual stream into one part, and back.
#[derive(Clone, Copy)]
struct Residual {
    input_norm: Option<RmsNorm>,
    output_norm: Option<RmsNorm>,
    scale: f64,
}

impl DecoderBlock {
    pub fn add_to(builder: &mut Builder, decoder: &DecoderConfig, index: usize) {
        let inputs = builder.state;
        let layer = &decoder.layers[index];
        let mut root = builder.root();
        let scope = &mut root.child(&format!("layers.{index}"));

        let [of_mixer, of_feed_forward] = match decoder.norm_placement {
            NormPlacement::Input => [(Some("input"), None), (Some("post_attention"), None)],
            NormPlacement::InputAndOutput => {
                [(Some("input"), Some("post_attention")), (Some("pre_feedforward"), Some("post_feedforward"))]
            }
            NormPlacement::Output => [(None, Some("post_attention")), (None, Some("post_feedforward"))],
        }
        .map(|norms| Residual::new(scope, norms, decoder));
        let mixer = layer.mixer.declare(scope);
        let feed_forward = layer.feed_forward.declare(scope);
        let per_layer_gate = decoder.per_layer_embeddings.map(|config| {
            let output_norm = Some(scope.norm("post_per_layer_input_norm", decoder.hidden_size));
            (Residual { input_norm: None, output_norm, scale: 1.0 }, config.declare_gate(scope))
        });
        let layer_scalar = decoder
            .has_layer_scalars
            .then(|| scope.param("layer_scalar", &[1], ParamRole::Buffer(Fill::Ones)));

        // The load-balancing loss and the per-layer inputs have a row for every token.
        let needs_all_rows = layer.feed_forward.balanced_experts().is_some() || per_layer_gate.is_some();
        builder.model.layer(Self {
            inputs,
            hidden_size: decoder.hidden_size as usize,
            drops_unscored: index + 1 == decoder.layers.len() && !needs_all_rows,
            tail: Rc::new(BlockTail {
                mixer_output: (of_mixer, mixer.output()),
                feed_forward: (of_feed_forward, feed_forward),
                per_layer_gate,
                layer_scalar,
            }),
            mixer,
        });
    }

    /// Returns the token mixer's result before its output projection.
    fn mix(&self, graph: &mut Graph, pack: &Pack, state: &mut DecoderState) -> Result<Value> {
        let input = self.tail.mixer_output.0.enter(graph, state, None)?;
        self.mixer.mix(graph, pack, &input, state)
    }

    /// Returns the bytes of the fp32 residual stream, and of an activation of the hidden size.
    fn stream_and_row_bytes(&self, compute: Compute, tokens: usize) -> (usize, usize) {
        (4 * tokens * self.hidden_size, compute.kind.elt_size_in_bytes() * tokens * self.hidden_size)
    }

    /// Returns the memory of these parts, each with its norms.
    fn footprint_of(&self, compute: Compute, tokens: usize, parts: Vec<(Residual, PartBytes)>) -> Footprint {
        let (stream, row) = self.stream_and_row_bytes(compute, tokens);
        let mut footprint = Footprint { inputs: stream, ..Footprint::default() };
        for (residual, bytes) in parts {
            footprint.kept += stream + row + residual.output_norm.map_or(0, |_| row) + bytes.kept;
            footprint.forward = footprint.forward.max(3 * stream + bytes.forward);
            footprint.backward = footprint.backward.max(3 * stream + bytes.backward);
        }
        footprint
    }
}

impl BlockTail {
    /// Adds the projection of `mixed` and the updates of all further parts to the residual stream.
    fn forward(&self, graph: &mut Graph, mixed: Value, state: &mut DecoderState) -> Result<()> {
        let (residual, projection) = self.mixer_output;
        let mut update = graph.linear(&mixed, projection)?;
        drop(mixed);
        update = residual.leave(graph, update)?;

        let (residual, feed_forward) = &self.feed_forward;
        update = residual
            .around(graph, state, update, |graph, input, state| feed_forward.forward(graph, input, state))?;
        if let Some((residual, gate)) = &self.per_layer_gate {
            update = residual
                .around(graph, state, update, |graph, input, state| gate.forward(graph, input, state))?;
        }

        state.stream = graph.add_residual(&state.stream, &update)?;
        if let Some(scalar) = self.layer_scalar {
            let scalar = graph.parameter(scalar)?.tensor;
            state.stream = graph.scale_by(&state.stream, scalar)?;
        }
        Ok(())
    }

    /// Does what `forward` does, one tile of tokens at a time.
    fn forward_in_tiles(
        self: Rc<Self>,
        graph: &mut Graph,
        mixed: Value,
        state: &mut DecoderState,
    ) -> Result<()> {
        let per_layer_inputs = usize::from(self.per_layer_gate.is_some());
        let mut rows = vec![mixed, state.stream.shallow_clone()];
        rows.extend(state.per_layer_inputs.drain(..per_layer_inputs));
        let sums = state.router_load.take().into_iter().flat_map(RouterLoad::into_values).collect();

        let outputs = graph.tiled(TiledInputs { rows, sums, ends_stage: true }, move |graph, inputs| {
            let mut state = DecoderState::from_values(
                &inputs[1..],
                StateShape { per_layer_inputs, ..StateShape::default() },
            );
            self.forward(graph, inputs[0].shallow_clone(), &mut state)?;
            state.into_outputs().into_hidden()
        })?;
        DecoderState { stream: state.stream, router_load: state.router_load, .. } =
            DecoderState::from_values(&outputs, StateShape::default());
        Ok(())
    }

    fn part_bytes(&self, compute: Compute, tokens: usize) -> Vec<(Residual, PartBytes)> {
        let mut parts = vec![(self.feed_forward.0, self.feed_forward.1.bytes(compute, tokens))];
        parts.extend(
            self.per_layer_gate.iter().map(|(residual, gate)| (*residual, gate.bytes(compute, tokens))),
        );
        parts
    }
}

impl Stage for DecoderBlock {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let mut uploads = self.mixer.uploads(compute, pack);
        if let Some(heads) = self.mixer.work().attention {
            uploads.extend(attention_uploads(compute, pack, heads));
        }
        if self.drops_unscored {
            uploads.push(pack.scored_rows());
        }
        uploads
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut state = DecoderState::from_values(inputs, self.inputs);
        let mut mixed = self.mix(graph, pack, &mut state)?;
        if graph.should_tile(&mixed) {
            self.tail.clone().forward_in_tiles(graph, mixed, &mut state)?;
            return Ok(state.into_outputs());
        }

        if self.drops_unscored && !graph.has_dropout() && !pack.is_decoding() {
            let positions = graph.uploaded_tensor(pack.scored_rows())?;
            mixed = graph.select_rows(&mixed, positions.shallow_clone())?;
            state.stream = graph.select_rows(&state.stream, positions)?;
        }
        self.tail.forward(graph, mixed, &mut state)?;
        Ok(state.into_outputs())
    }

    fn work(&self) -> StageWork {
        StageWork {
            rows: Rows::All,
            expert_share: self.tail.feed_forward.1.expert_share(),
            ..self.mixer.work()
        }
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        let hidden = self.hidden_size as i64;
        self.mixer.count_kernels(counter, hidden);
        counter.linear(1, hidden);
        self.tail.feed_forward.1.count_kernels(counter, hidden);
        let mut residuals = vec![self.tail.mixer_output.0, self.tail.feed_forward.0];
        if let Some((residual, gate)) = &self.tail.per_layer_gate {
            gate.count_kernels(counter, hidden);
            residuals.push(*residual);
        }
        for residual in residuals {
            counter.residual_and_norm(hidden);
            if residual.output_norm.is_some() {
                counter.norm(hidden);
            }
        }
        counter.residual(hidden);
    }

    fn footprint(&self, compute: Compute, pack: PackBound) -> Footprint {
        let mut parts = self.tail.part_bytes(compute, pack.tokens);
        parts.push((self.tail.mixer_output.0, self.mixer.bytes(compute, pack)));
        self.footprint_of(compute, pack.tokens, parts)
    }

    fn tiled_footprint(&self, compute: Compute, pack: PackBound) -> Footprint {
        let (stream, row) = self.stream_and_row_bytes(compute, pack.tokens);
        let tile_tokens = pack.tokens.div_ceil(pack.tokens.div_ceil(compute.tile_tokens));
        let tile = self.footprint_of(compute, tile_tokens, self.tail.part_bytes(compute, tile_tokens));
        let mixer = self.mixer.bytes(compute, pack);
        // The backward pass peaks in the tail, which holds the gradients of its output and of both its inputs, or else in the mixer.
        let in_tail = 2 * stream + row + tile.kept + tile.backward;
        let in_mixer = stream + row + mixer.kept * 2 / 3 + mixer.backward;
        Footprint {
            inputs: stream,
            kept: stream + row + mixer.kept,
            forward: (row + mixer.kept + mixer.forward).max(stream + row + tile.forward),
            backward: in_tail.max(in_mixer),
            vocab_matrix_gradient: 0,
        }
    }
}

impl Residual {
    /// Declares the norms of a part's input and output, whose names end in `_layernorm`.
    fn new(
        scope: &mut Scope,
        (input, output): (Option<&str>, Option<&str>),
        decoder: &DecoderConfig,
    ) -> Self {
        let mut norm =
            |name: &str, config| scope.norm_with(&format!("{name}_layernorm"), decoder.hidden_size, config);
        Self {
            input_norm: input.map(|name| norm(name, decoder.norm)),
            output_norm: output.map(|name| norm(name, decoder.output_norm.unwrap_or(decoder.norm))),
            scale: decoder.residual_scale,
        }
    }

    /// Adds the `update` of the part before to the residual stream, and returns this part's input.
    fn enter(&self, graph: &mut Graph, state: &mut DecoderState, update: Option<Value>) -> Result<Value> {
        if let Some(norm) = self.input_norm {
            let [stream, normed] = graph.add_and_norm(&state.stream, update.as_ref(), norm)?;
            state.stream = stream;
            return Ok(normed);
        }
        if let Some(update) = update {
            state.stream = graph.add_residual(&state.stream, &update)?;
        }
        graph.cast_stream(&state.stream)
    }

    /// Turns the part's output into its update of the residual stream.
    fn leave(&self, graph: &mut Graph, mut output: Value) -> Result<Value> {
        if let Some(norm) = self.output_norm {
            output = graph.rms_norm(&output, norm)?;
        }
        graph.scale(&output, self.scale)
    }

    /// Runs `part` between `enter` and `leave`.
    fn around(
        &self,
        graph: &mut Graph,
        state: &mut DecoderState,
        update: Value,
        part: impl FnOnce(&mut Graph, &Value, &mut DecoderState) -> Result<Value>,
    ) -> Result<Value> {
        let input = self.enter(graph, state, Some(update))?;
        let output = part(graph, &input, state)?;
        self.leave(graph, output)
    }
}
