//! One layer of a decoder: a token mixer and a feed-forward, or one of the two, each with its norms and its residual connection.

use std::rc::Rc;

use super::config::{DecoderConfig, NormPlacement};
use super::parts::{FeedForward, PartBytes, TokenMixer};
use super::per_layer::PerLayerGate;
use super::residual::{Branch, Residual};
use super::scope::Builder;
use super::state::{DecoderState, StateShape};
use crate::error::Result;
use crate::model::images::input::ImageInput;
use crate::model::spec::{Rows, StageWork};
use crate::model::{Fill, Footprint, ParamRole, Stage};
use crate::ops::{
    Compute, Graph, KernelCounter, Linear, ParamId, RouterLoad, StageOutputs, TiledInputs, Value,
    attention_uploads,
};
use crate::pack::{Pack, PackBound, Upload};

pub(super) struct DecoderBlock {
    inputs: StateShape,
    hidden_size: usize,
    /// The number of residual streams.
    streams: usize,
    /// Whether this is the last block, which needs to pass on only the scored positions.
    drops_unscored: bool,
    /// The images whose features for the layer before, which has this index, are added to this block's input.
    image_features: Option<(Rc<ImageInput>, usize)>,
    mixer: Option<(Residual, Box<dyn TokenMixer>)>,
    tail: Rc<BlockTail>,
}

/// All of a block that comes after the tokens have been mixed. Each token passes through it alone, so it can run in tiles.
struct BlockTail {
    /// The output projection of the token mixer.
    mixer_output: Option<(Residual, Linear)>,
    feed_forward: Option<(Residual, Box<dyn FeedForward>)>,
    per_layer_gate: Option<(Residual, PerLayerGate)>,
    layer_scalar: Option<ParamId>,
}

impl DecoderBlock {
    pub fn add_to(builder: &mut Builder, decoder: &DecoderConfig, index: usize) {
        let inputs = builder.state;
        let layer = &decoder.layers[index];
        let mut root = builder.root();
        let scope = &mut root.child(&format!("layers.{index}"));

        let mut plain = |norms| Residual::plain(scope, norms, decoder);
        let [of_mixer, of_feed_forward] = match decoder.norm_placement {
            NormPlacement::Input => [(Some("input"), None), (Some("post_attention"), None)].map(plain),
            NormPlacement::InputAndOutput => {
                [(Some("input"), Some("post_attention")), (Some("pre_feedforward"), Some("post_feedforward"))]
                    .map(plain)
            }
            NormPlacement::Output => {
                [(None, Some("post_attention")), (None, Some("post_feedforward"))].map(plain)
            }
            NormPlacement::OnlyPart => [plain((Some("input"), None)); 2],
            NormPlacement::Hyper(shape) => ["attn_hyper_connection", "mlp_hyper_connection"]
                .map(|name| Residual::hyper(scope, name, shape)),
        };
        let mixer = layer.mixer.as_ref().map(|part| part.declare(scope));
        let feed_forward = layer.feed_forward.as_ref().map(|part| part.declare(scope));
        let per_layer_gate = decoder.per_layer_embeddings.map(|config| {
            let output_norm = Some(scope.norm("post_per_layer_input_norm", decoder.hidden_size));
            (Residual::Plain { input_norm: None, output_norm, scale: 1.0 }, config.declare_gate(scope))
        });
        let layer_scalar = decoder
            .has_layer_scalars
            .then(|| scope.param("layer_scalar", &[1], ParamRole::Buffer(Fill::Ones)));

        // The load-balancing loss and the per-layer inputs have a row for every token.
        let needs_all_rows =
            layer.feed_forward.as_ref().is_some_and(|part| part.balanced_experts().is_some())
                || per_layer_gate.is_some();
        let images = builder.model.images.clone();
        builder.model.layer(Self {
            image_features: images
                .zip(index.checked_sub(1))
                .filter(|(images, layer)| *layer < images.feature_layers),
            inputs,
            hidden_size: decoder.hidden_size as usize,
            streams: decoder.streams() as usize,
            drops_unscored: index + 1 == decoder.layers.len() && !needs_all_rows,
            tail: Rc::new(BlockTail {
                mixer_output: mixer.as_ref().map(|mixer| (of_mixer, mixer.output())),
                feed_forward: feed_forward.map(|part| (of_feed_forward, part)),
                per_layer_gate,
                layer_scalar,
            }),
            mixer: mixer.map(|mixer| (of_mixer, mixer)),
        });
    }

    /// Returns the token mixer's result before its output projection, as the values of a `Branch`. They are none without a mixer.
    fn mix(&self, graph: &mut Graph, pack: &Pack, state: &mut DecoderState) -> Result<Vec<Value>> {
        let Some((residual, mixer)) = &self.mixer else { return Ok(Vec::new()) };
        let input = residual.enter(graph, state, None)?;
        Ok(Branch { value: mixer.mix(graph, pack, &input.value, state)?, injection: input.injection }
            .into_values())
    }

    /// Returns the bytes of the fp32 residual stream, and of an activation of the hidden size.
    fn stream_and_row_bytes(&self, compute: Compute, tokens: usize) -> (usize, usize) {
        (
            4 * tokens * self.streams * self.hidden_size,
            compute.kind.elt_size_in_bytes() * tokens * self.hidden_size,
        )
    }

    /// Returns the memory of these parts, each with its norms.
    fn footprint_of(&self, compute: Compute, tokens: usize, parts: Vec<(Residual, PartBytes)>) -> Footprint {
        let (stream, _) = self.stream_and_row_bytes(compute, tokens);
        let mut footprint = Footprint { inputs: stream, ..Footprint::default() };
        for (residual, bytes) in parts {
            footprint.kept += residual.kept_bytes(compute, tokens, self.hidden_size) + bytes.kept;
            footprint.forward = footprint.forward.max(3 * stream + bytes.forward);
            footprint.backward = footprint.backward.max(3 * stream + bytes.backward);
        }
        footprint
    }
}

impl BlockTail {
    /// Adds the projection of `mixed` and the updates of all further parts to the residual stream.
    fn forward(&self, graph: &mut Graph, mixed: Vec<Value>, state: &mut DecoderState) -> Result<()> {
        let mut update = Branch::from_values(&mixed);
        drop(mixed);
        if let (Some((residual, projection)), Some(mut mixed)) = (self.mixer_output, update.take()) {
            mixed.value = graph.linear(&mixed.value, projection)?;
            update = Some(residual.leave(graph, mixed)?);
        }
        if let Some((residual, part)) = &self.feed_forward {
            update = Some(
                residual
                    .around(graph, state, update, |graph, input, state| part.forward(graph, input, state))?,
            );
        }
        if let Some((residual, gate)) = &self.per_layer_gate {
            update = Some(
                residual
                    .around(graph, state, update, |graph, input, state| gate.forward(graph, input, state))?,
            );
        }

        if let Some(update) = update {
            update.add_to(graph, state)?;
        }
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
        mut rows: Vec<Value>,
        state: &mut DecoderState,
    ) -> Result<()> {
        let per_layer_inputs = usize::from(self.per_layer_gate.is_some());
        let of_mixer = rows.len();
        rows.push(state.stream.shallow_clone());
        rows.extend(state.per_layer_inputs.drain(..per_layer_inputs));
        let sums = state.router_load.take().into_iter().flat_map(RouterLoad::into_values).collect();

        let outputs = graph.tiled(TiledInputs { rows, sums, ends_stage: true }, move |graph, inputs| {
            let mut state = DecoderState::from_values(
                &inputs[of_mixer..],
                StateShape { per_layer_inputs, ..StateShape::default() },
            );
            self.forward(graph, inputs[..of_mixer].iter().map(Value::shallow_clone).collect(), &mut state)?;
            state.into_outputs().into_hidden()
        })?;
        DecoderState { stream: state.stream, router_load: state.router_load, .. } =
            DecoderState::from_values(&outputs, StateShape::default());
        Ok(())
    }

    fn part_bytes(&self, compute: Compute, pack: PackBound) -> Vec<(Residual, PartBytes)> {
        let mut parts = Vec::from_iter(
            self.feed_forward.as_ref().map(|(residual, part)| (*residual, part.bytes(compute, pack))),
        );
        parts.extend(
            self.per_layer_gate.iter().map(|(residual, gate)| (*residual, gate.bytes(compute, pack.tokens))),
        );
        parts
    }
}

impl Stage for DecoderBlock {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let mut uploads =
            self.mixer.as_ref().map(|(_, mixer)| mixer.uploads(compute, pack)).unwrap_or_default();
        if let Some(heads) = self.work().attention {
            uploads.extend(attention_uploads(compute, pack, heads));
        }
        if self.drops_unscored {
            uploads.push(pack.scored_rows());
        }
        uploads
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut state = DecoderState::from_values(inputs, self.inputs);
        if let Some((images, layer)) = &self.image_features {
            state.stream = images.add_features(graph, pack, *layer, state.stream)?;
        }
        let mut mixed = self.mix(graph, pack, &mut state)?;
        if graph.should_tile(&state.stream) {
            self.tail.clone().forward_in_tiles(graph, mixed, &mut state)?;
            return Ok(state.into_outputs());
        }

        if self.drops_unscored && !graph.has_dropout() && !pack.is_decoding() {
            let positions = graph.uploaded_tensor(pack.scored_rows())?;
            for rows in mixed.iter_mut().chain([&mut state.stream]) {
                *rows = graph.select_rows(rows, positions.shallow_clone())?;
            }
        }
        self.tail.forward(graph, mixed, &mut state)?;
        Ok(state.into_outputs())
    }

    fn work(&self) -> StageWork {
        StageWork {
            rows: Rows::All,
            experts: self.tail.feed_forward.as_ref().map(|(_, part)| part.expert_work()).unwrap_or_default(),
            ..self.mixer.as_ref().map(|(_, mixer)| mixer.work()).unwrap_or_default()
        }
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        let hidden = self.hidden_size as i64;
        if let Some((residual, mixer)) = &self.mixer {
            residual.count_kernels(counter, hidden);
            mixer.count_kernels(counter, hidden);
            counter.linear(1, hidden);
        }
        if let Some((residual, part)) = &self.tail.feed_forward {
            residual.count_kernels(counter, hidden);
            part.count_kernels(counter, hidden);
        }
        if let Some((residual, gate)) = &self.tail.per_layer_gate {
            residual.count_kernels(counter, hidden);
            gate.count_kernels(counter, hidden);
        }
        counter.residual(hidden);
    }

    fn footprint(&self, compute: Compute, pack: PackBound) -> Footprint {
        let mut parts = self.tail.part_bytes(compute, pack);
        parts.extend(self.mixer.as_ref().map(|(residual, mixer)| (*residual, mixer.bytes(compute, pack))));
        self.footprint_of(compute, pack.tokens, parts)
    }

    fn tiled_footprint(&self, compute: Compute, pack: PackBound) -> Footprint {
        let (stream, row) = self.stream_and_row_bytes(compute, pack.tokens);
        let tile_tokens = pack.tokens.div_ceil(pack.tokens.div_ceil(compute.tile_tokens));
        let tile = self.footprint_of(
            compute,
            tile_tokens,
            self.tail.part_bytes(compute, PackBound { tokens: tile_tokens, ..pack }),
        );
        let mut mixer = self.mixer.as_ref().map(|(_, mixer)| mixer.bytes(compute, pack)).unwrap_or_default();
        if let Some((Residual::Hyper { mixer: of_streams, .. }, _)) = &self.mixer {
            mixer.kept += of_streams.kept_bytes(compute, pack.tokens) - stream;
        }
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
