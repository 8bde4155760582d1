//! One layer of a decoder: a token mixer and a feed-forward, each with its norms and its residual connection.

use super::config::{DecoderConfig, NormPlacement};
use super::parts::{FeedForward, TokenMixer};
use super::per_layer::PerLayerGate;
use super::scope::{Builder, Scope};
use super::state::{DecoderState, StateShape};
use crate::error::Result;
use crate::model::spec::{Rows, StageWork};
use crate::model::{Fill, Footprint, ParamRole, Stage};
use crate::ops::{Compute, Graph, KernelCounter, ParamId, RmsNorm, StageOutputs, Value};
use crate::pack::{Pack, PackBound, Upload};

pub(super) struct DecoderBlock {
    inputs: StateShape,
    hidden_size: usize,
    /// Whether this is the last block, which needs to pass on only the scored positions.
    drops_unscored: bool,
    mixer: (Residual, Box<dyn TokenMixer>),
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
        .map(|norms| Residual::new(scope, norms, decoder.residual_scale));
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
            mixer: (of_mixer, mixer),
            feed_forward: (of_feed_forward, feed_forward),
            per_layer_gate,
            layer_scalar,
        });
    }

    /// Runs the token mixer, and returns what it adds to the residual stream.
    fn mixer_update(&self, graph: &mut Graph, pack: &Pack, state: &mut DecoderState) -> Result<Value> {
        let (residual, mixer) = &self.mixer;
        let input = residual.enter(graph, state, None)?;
        let mut mixed = mixer.mix(graph, pack, &input, state)?;
        if self.drops_unscored && !graph.has_dropout() && !pack.is_decoding() {
            let positions = graph.uploaded_tensor(pack.scored_rows())?;
            mixed = graph.select_rows(&mixed, positions.shallow_clone())?;
            state.stream = graph.select_rows(&state.stream, positions)?;
        }
        let output = graph.linear(&mixed, mixer.output())?;
        residual.leave(graph, output)
    }
}

impl Stage for DecoderBlock {
    fn uploads<'pass>(&'pass self, _: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let mut uploads = self.mixer.1.uploads(pack);
        if self.drops_unscored {
            uploads.push(pack.scored_rows());
        }
        uploads
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut state = DecoderState::from_values(inputs, self.inputs);
        let mut update = self.mixer_update(graph, pack, &mut state)?;

        let (residual, feed_forward) = &self.feed_forward;
        update = residual.around(graph, &mut state, update, |graph, input, state| {
            feed_forward.forward(graph, input, state)
        })?;
        if let Some((residual, gate)) = &self.per_layer_gate {
            update = residual
                .around(graph, &mut state, update, |graph, input, state| gate.forward(graph, input, state))?;
        }

        state.stream = graph.add_residual(&state.stream, &update)?;
        if let Some(scalar) = self.layer_scalar {
            let scalar = graph.parameter(scalar)?.tensor;
            state.stream = graph.scale_by(&state.stream, scalar)?;
        }
        Ok(state.into_outputs())
    }

    fn work(&self) -> StageWork {
        StageWork { rows: Rows::All, expert_share: self.feed_forward.1.expert_share(), ..self.mixer.1.work() }
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        let hidden = self.hidden_size as i64;
        self.mixer.1.count_kernels(counter, hidden);
        counter.linear(1, hidden);
        self.feed_forward.1.count_kernels(counter, hidden);
        let mut residuals = vec![self.mixer.0, self.feed_forward.0];
        if let Some((residual, gate)) = &self.per_layer_gate {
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
        let tokens = pack.tokens;
        let stream = 4 * tokens * self.hidden_size;
        let row = compute.kind.elt_size_in_bytes() * tokens * self.hidden_size;
        let mut parts = vec![
            (self.mixer.0, self.mixer.1.bytes(compute, pack)),
            (self.feed_forward.0, self.feed_forward.1.bytes(compute, tokens)),
        ];
        parts.extend(
            self.per_layer_gate.iter().map(|(residual, gate)| (*residual, gate.bytes(compute, tokens))),
        );

        let mut footprint = Footprint { inputs: stream, ..Footprint::default() };
        for (residual, bytes) in parts {
            footprint.kept += stream + row + residual.output_norm.map_or(0, |_| row) + bytes.kept;
            footprint.forward = footprint.forward.max(3 * stream + bytes.forward);
            footprint.backward = footprint.backward.max(3 * stream + bytes.backward);
        }
        footprint
    }
}

impl Residual {
    /// Declares the norms of a part's input and output, whose names end in `_layernorm`.
    fn new(scope: &mut Scope, (input, output): (Option<&str>, Option<&str>), scale: f64) -> Self {
        let mut norm = |name: &str| scope.norm(&format!("{name}_layernorm"), scope.hidden_size());
        Self { input_norm: input.map(&mut norm), output_norm: output.map(&mut norm), scale }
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
