//! A decoder's first stage, which embeds the tokens and prepares the RoPE angles for all layers.

use std::rc::Rc;

use tch::Kind;

use super::config::DecoderConfig;
use super::scope::Builder;
use super::state::DecoderState;
use crate::error::Result;
use crate::model::images::input::ImageInput;
use crate::model::spec::EMBEDDING;
use crate::model::{Footprint, ParamRole, Stage};
use crate::ops::{Compute, Graph, KernelCounter, ParamId, Rope, Rotation, RouterLoad, StageOutputs, Value};
use crate::pack::{HeadOutput, Pack, PackBound, Upload};

pub(super) struct Embedding {
    hidden_size: usize,
    /// The number of residual streams, each of which starts as the embedding.
    streams: i64,
    vocab_matrix: ParamId,
    padding_token: Option<i64>,
    scale: f64,
    /// The epsilon of the RMSNorm that the embeddings pass through, if they do.
    norm_epsilon: Option<f64>,
    ropes: Vec<Rope>,
    /// The number of experts, if the model has a load-balancing loss.
    experts: Option<i64>,
    images: Option<Rc<ImageInput>>,
}

impl Embedding {
    pub fn add_to(builder: &mut Builder, decoder: &DecoderConfig, experts: Option<i64>) {
        let stage = Self {
            hidden_size: decoder.hidden_size as usize,
            streams: decoder.streams(),
            vocab_matrix: builder.root().param(
                EMBEDDING,
                &[decoder.vocabulary, decoder.hidden_size],
                ParamRole::VocabMatrix,
            ),
            padding_token: decoder.padding_token,
            scale: decoder.embedding_scale,
            norm_epsilon: decoder.normalizes_embeddings.then_some(decoder.norm.epsilon),
            ropes: builder.ropes.clone(),
            experts,
            images: builder.model.images.clone(),
        };
        builder.model.stage(stage);
    }

    /// An image's tokens are looked up as padding, which is what Gemma 4's per-layer embeddings need of the same upload.
    fn token_ids<'pass>(&self, pack: &'pass Pack) -> Upload<'pass> {
        let padding = self.padding_token.filter(|_| self.images.is_some());
        pack.token_ids(padding.unwrap_or(0) as u32)
    }

    /// Generation has no load-balancing loss.
    fn balanced_experts(&self, pack: &Pack) -> Option<i64> {
        if pack.head_output == HeadOutput::Logits { None } else { self.experts }
    }
}

impl Stage for Embedding {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let mut uploads = vec![self.token_ids(pack)];
        uploads.extend(self.images.as_ref().and_then(|images| images.upload(compute, pack)));
        uploads.extend(self.ropes.iter().map(|rope| rope.upload(pack)));
        uploads.extend(self.balanced_experts(pack).map(|_| RouterLoad::upload(pack)));
        uploads
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, _: &[Value]) -> Result<StageOutputs<Value>> {
        let compute = graph.compute;
        let rows = graph.embed(
            graph.uploaded_tensor(self.token_ids(pack))?,
            self.vocab_matrix,
            self.padding_token,
        )?;
        // transformers rounds the factor to the weights' dtype, and the model was trained that way.
        let mut stream = graph.scale(&rows, compute.rounded(self.scale))?;
        if let Some(epsilon) = self.norm_epsilon {
            let normed = graph.weightless_rms_norm(&stream, self.hidden_size as i64, epsilon)?;
            stream = graph.derived([&normed], |[normed]| Ok(normed.f_to_kind(Kind::Float)?))?;
        }
        if let Some(images) = &self.images {
            stream = images.scatter(graph, pack, stream)?;
        }
        let streams = self.streams;
        if streams > 1 {
            stream = graph.derived([&stream], move |[stream]| Ok(stream.f_repeat([1, streams])?))?;
        }

        let mut angles = Vec::new();
        for rope in &self.ropes {
            let Rotation { cos, sin } = Rotation::new(graph, pack, rope)?;
            angles.extend([cos, sin].map(Value::constant));
        }
        let experts = self.balanced_experts(pack);
        let state = DecoderState {
            stream,
            angles,
            per_layer_inputs: Vec::new(),
            shared_keys: Vec::new(),
            router_load: experts.map(|experts| RouterLoad::new(graph, pack, experts)).transpose()?,
        };
        Ok(state.into_outputs())
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        counter.embedding(self.hidden_size as i64);
    }

    fn footprint(&self, compute: Compute, PackBound { tokens, has_images, .. }: PackBound) -> Footprint {
        let lookup = Footprint::of_embedding(tokens, self.streams as usize * self.hidden_size);
        // The norm keeps its input and its output, and its backward has several fp32 temporaries.
        let stream = self.norm_epsilon.map_or(0, |_| 4 * tokens * self.hidden_size);
        let layers_of_images =
            self.images.as_ref().filter(|_| has_images).map_or(0, |own| 1 + own.feature_layers);
        Footprint {
            kept: 2 * stream
                + layers_of_images * tokens * self.hidden_size * compute.kind.elt_size_in_bytes(),
            forward: lookup.forward + stream,
            backward: lookup.backward + 4 * stream,
            ..lookup
        }
    }

    fn backward_reads_weights(&self) -> bool {
        false
    }
}
