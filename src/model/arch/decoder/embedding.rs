//! A decoder's first stage, which embeds the tokens and prepares the RoPE angles and attention's indices for all layers.

use super::config::DecoderConfig;
use super::scope::Builder;
use super::state::DecoderState;
use crate::error::Result;
use crate::model::spec::EMBEDDING;
use crate::model::{Footprint, ParamRole, Stage};
use crate::ops::{Compute, Graph, KernelCounter, ParamId, Rope, Rotation, RouterLoad, StageOutputs, Value};
use crate::pack::{HeadOutput, Pack, PackBound};

pub(super) struct Embedding {
    width: usize,
    table: ParamId,
    padding_token: Option<i64>,
    scale: f64,
    ropes: Vec<Rope>,
    /// The number of experts, if the model has a load-balancing loss.
    experts: Option<i64>,
}

impl Embedding {
    pub fn add_to(builder: &mut Builder, decoder: &DecoderConfig, experts: Option<i64>) {
        let stage = Self {
            width: decoder.width as usize,
            table: builder.root().param(EMBEDDING, &[decoder.vocabulary, decoder.width], ParamRole::Table),
            padding_token: decoder.padding_token,
            scale: decoder.embedding_scale,
            ropes: builder.ropes.clone(),
            experts,
        };
        builder.model.stage(stage);
    }
}

impl Stage for Embedding {
    fn forward(&self, graph: &mut Graph, pack: &Pack, _: &[Value]) -> Result<StageOutputs<Value>> {
        let compute = graph.compute;
        let rows =
            graph.embed(compute.indices(pack.tokens.iter().copied())?, self.table, self.padding_token)?;
        // transformers rounds the factor to the weights' dtype, and the model was trained that way.
        let stream = graph.scale(&rows, compute.rounded(self.scale))?;

        let mut angles = Vec::new();
        for rope in &self.ropes {
            let Rotation { cos, sin } = Rotation::new(compute, pack, rope)?;
            angles.extend([cos, sin].map(Value::constant));
        }
        let experts = self.experts.filter(|_| pack.head_output != HeadOutput::Logits);
        let state = DecoderState {
            stream,
            angles,
            per_layer_inputs: Vec::new(),
            shared_keys: Vec::new(),
            router_load: experts.map(|experts| RouterLoad::new(compute, pack, experts)).transpose()?,
            attention_indices: Value::constant(graph.upload_attention_indices(pack)?),
        };
        Ok(state.into_outputs())
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        counter.embedding(self.width as i64);
    }

    fn footprint(&self, _: Compute, PackBound { tokens, .. }: PackBound) -> Footprint {
        Footprint::of_embedding(tokens, self.width)
    }

    fn backward_reads_weights(&self) -> bool {
        false
    }
}
