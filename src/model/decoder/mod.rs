//! The decoder-only architecture that all families share: an embedding, blocks and a head.

mod block;
mod config;
mod families;
mod state;

use block::DecoderBlock;
use config::DecoderConfig;
pub(super) use families::FAMILIES;
use state::{DecoderState, scored_positions};

use super::spec::{HEAD, Rows, StageWork};
use super::{Classifier, Footprint, ModelSpec, ParamRole, Stage};
use crate::data::{HeadOutput, Pack, PackLayout, Target};
use crate::error::Result;
use crate::ops::check::Widths;
use crate::ops::{
    Compute, Graph, HeadValues, ParamId, RmsNorm, Rope, Rotation, RouterLoad, StageOutputs, Value,
};
use crate::recipe::SCORE_HEAD;

const EMBEDDING: &str = "model.embed_tokens.weight";

/// Builds a decoder's stages. If `classifies` is set, its head is a reward model's.
fn spec(decoder: &DecoderConfig, classifies: bool) -> ModelSpec {
    let mut model = ModelSpec::default();
    let width = decoder.width as usize;
    let sparse_layers = decoder.layers.iter().filter(|layer| layer.has_experts).count();
    let table = model.param(EMBEDDING, &[decoder.vocabulary, decoder.width], ParamRole::Table);
    model.stage(Embedding {
        width,
        table,
        padding_token: decoder.padding_token,
        is_scaled: decoder.scales_embedding,
        ropes: decoder.ropes.clone(),
        experts: decoder.experts.filter(|_| sparse_layers > 0).map(|experts| experts.count),
    });

    for index in 0..decoder.layers.len() {
        let block = DecoderBlock::new(&mut model, decoder, index);
        model.layer(block);
    }

    let norm = decoder.norm(&mut model, "model.norm", decoder.width);
    let table = if classifies {
        let padding = decoder.padding_token.and_then(|token| token.try_into().ok());
        model.classifier = Some(Classifier { padding, is_new: false });
        model.unused = Some(HEAD);
        model.vocabulary = decoder.vocabulary as usize;
        model.param(SCORE_HEAD, &[1, decoder.width], ParamRole::Score)
    } else {
        model.head(decoder.tied.then_some(EMBEDDING), decoder.vocabulary, decoder.width)
    };
    model.stage(DecoderHead {
        norm,
        table,
        width,
        vocabulary: (!classifies).then_some(model.vocabulary),
        ropes: decoder.ropes.len(),
        sparse_layers,
    });

    model.cached_width = decoder.layers.len() * (2 * decoder.heads.key_value * decoder.heads.width) as usize;
    let mlp = decoder.experts.map_or(decoder.mlp_width, |experts| experts.width);
    model.widths =
        Some(Widths { hidden: decoder.width, mlp, vocabulary: decoder.vocabulary, heads: decoder.heads });
    model.has_experts = sparse_layers > 0;
    model.unimplemented_dropout = decoder.unimplemented_dropout.first().copied();
    model.arrangement = decoder.ropes[0]
        .long
        .as_ref()
        .map_or(PackLayout::Causal, |(threshold, _)| PackLayout::SplitAt(*threshold));
    model
}

/// The first stage, which embeds the tokens and prepares the RoPE angles and attention's indices for all layers.
struct Embedding {
    width: usize,
    table: ParamId,
    padding_token: Option<i64>,
    is_scaled: bool,
    ropes: Vec<Rope>,
    /// The number of experts, if any layer has them.
    experts: Option<i64>,
}

impl Stage for Embedding {
    fn forward(&self, graph: &mut Graph, pack: &Pack, _: &[Value]) -> Result<StageOutputs<Value>> {
        let compute = graph.compute;
        let mut stream =
            graph.embed(compute.indices(pack.tokens.iter().copied())?, self.table, self.padding_token)?;
        if self.is_scaled {
            // transformers rounds the factor to the weights' dtype, and the model was trained that way.
            stream = graph.scale(&stream, compute.rounded((self.width as f64).sqrt()))?;
        }

        let mut angles = Vec::new();
        for rope in &self.ropes {
            let Rotation { cos, sin } = Rotation::new(compute, pack, rope)?;
            angles.extend([cos, sin].map(Value::constant));
        }
        let experts = self.experts.filter(|_| pack.head_output != HeadOutput::Logits);
        let router_load = experts.map(|experts| RouterLoad::new(compute, pack, experts)).transpose()?;
        let attention_indices = Value::constant(graph.upload_attention_indices(pack)?);
        Ok(StageOutputs::Hidden(
            DecoderState { stream, attention_indices, angles, router_load }.into_values(),
        ))
    }

    fn footprint(&self, _: Compute, tokens: usize, _: usize) -> Footprint {
        Footprint::of_embedding(tokens, self.width)
    }

    fn backward_reads_weights(&self) -> bool {
        false
    }
}

/// The last stage, which applies the final norm and the LM head or score head.
struct DecoderHead {
    width: usize,
    /// The vocabulary's size, or `None` for a reward model, whose head has one row.
    vocabulary: Option<usize>,
    norm: RmsNorm,
    table: ParamId,
    ropes: usize,
    sparse_layers: usize,
}

impl Stage for DecoderHead {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let DecoderState { stream, router_load, .. } = DecoderState::from_values(inputs, self.ropes);
        let positions = scored_positions(pack);
        let row_of = |position| positions.partition_point(|&other| other < position) as u32;
        let targets: Vec<_> =
            pack.targets.iter().map(|target| Target { after: row_of(target.after), ..*target }).collect();

        // The last block has usually dropped the unscored rows already.
        let is_selected = stream.tensor.size2()?.0 as usize == positions.len();
        let scored = if is_selected {
            stream
        } else {
            graph.select_rows(&stream, graph.compute.indices(positions)?)?
        };

        let normed = graph.rms_norm(&scored, self.norm)?;
        let values = match self.vocabulary {
            Some(_) => graph.lm_head(&normed, self.table, &targets, pack.head_output)?,
            None => HeadValues::new(graph.target_scores(&normed, self.table, &targets)?),
        };
        let aux_loss =
            router_load.map(|router_load| router_load.losses(graph, self.sparse_layers)).transpose()?;
        Ok(StageOutputs::Head(HeadValues { aux_loss, ..values }))
    }

    fn work(&self) -> StageWork {
        StageWork { rows: Rows::Scored, ..StageWork::default() }
    }

    fn footprint(&self, compute: Compute, tokens: usize, _: usize) -> Footprint {
        Footprint::of_head(compute, tokens, self.width, self.vocabulary.unwrap_or(1))
    }
}
