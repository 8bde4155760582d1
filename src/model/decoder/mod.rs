//! The decoder-only architecture that all families share: an embedding, blocks and a head.

mod block;
mod config;
mod families;
mod state;

use block::Block;
use config::DecoderConfig;
pub(super) use families::FAMILIES;
use state::{Flow, scoring_places};

use super::spec::HEAD;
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
fn spec(shape: &DecoderConfig, classifies: bool) -> ModelSpec {
    let mut model = ModelSpec::default();
    let width = shape.width as usize;
    let sparse_layers = shape.layers.iter().filter(|layer| layer.has_experts).count();
    let table = model.param(EMBEDDING, &[shape.vocabulary, shape.width], ParamRole::Table);
    model.stage(Embedding {
        width,
        table,
        padding_token: shape.padding_token,
        is_scaled: shape.scales_embedding,
        ropes: shape.ropes.clone(),
        experts: shape.experts.filter(|_| sparse_layers > 0).map(|experts| experts.count),
    });

    for index in 0..shape.layers.len() {
        let block = Block::new(&mut model, shape, index);
        model.layer(block);
    }

    let norm = shape.norm(&mut model, "model.norm", shape.width);
    let table = if classifies {
        let padding = shape.padding_token.and_then(|token| token.try_into().ok());
        model.classifier = Some(Classifier { padding, is_new: false });
        model.unused = Some(HEAD);
        model.vocabulary = shape.vocabulary as usize;
        model.param(SCORE_HEAD, &[1, shape.width], ParamRole::Score)
    } else {
        model.head(shape.tied.then_some(EMBEDDING), shape.vocabulary, shape.width)
    };
    model.stage(Head {
        norm,
        table,
        width,
        vocabulary: (!classifies).then_some(model.vocabulary),
        ropes: shape.ropes.len(),
        sparse_layers,
    });

    model.cached_width = shape.layers.len() * (2 * shape.heads.key_value * shape.heads.width) as usize;
    let mlp = shape.experts.map_or(shape.mlp_width, |experts| experts.width);
    model.widths =
        Some(Widths { hidden: shape.width, mlp, vocabulary: shape.vocabulary, heads: shape.heads });
    model.has_experts = sparse_layers > 0;
    model.unimplemented_dropout = shape.unimplemented_dropout.first().copied();
    model.arrangement = shape.ropes[0]
        .long
        .as_ref()
        .map_or(PackLayout::Causal, |(threshold, _)| PackLayout::SplitAt(*threshold));
    model
}

/// The first stage, which embeds the tokens and computes the RoPE angles for all layers.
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
        let balance = experts.map(|experts| RouterLoad::new(compute, pack, experts)).transpose()?;
        Ok(StageOutputs::Hidden(Flow { stream, angles, balance }.into_values()))
    }

    fn footprint(&self, _: Compute, tokens: usize, _: usize) -> Footprint {
        Footprint::of_embedding(tokens, self.width)
    }

    fn backward_reads_weights(&self) -> bool {
        false
    }
}

/// The last stage, which applies the final norm and the LM head or score head.
struct Head {
    width: usize,
    /// The vocabulary's size, or `None` for a reward model, whose head has one row.
    vocabulary: Option<usize>,
    norm: RmsNorm,
    table: ParamId,
    ropes: usize,
    sparse_layers: usize,
}

impl Stage for Head {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let Flow { stream, balance, .. } = Flow::from_values(inputs, self.ropes);
        let positions = scoring_places(pack);
        let row_of = |position| positions.partition_point(|&other| other < position) as u32;
        let targets: Vec<_> =
            pack.targets.iter().map(|target| Target { after: row_of(target.after), ..*target }).collect();

        // The last block has usually dropped the unscored rows already.
        let is_narrowed = stream.tensor.size2()?.0 as usize == positions.len();
        let scored = if is_narrowed {
            stream
        } else {
            graph.select_rows(&stream, graph.compute.indices(positions)?)?
        };

        let normed = graph.rms_norm(&scored, self.norm)?;
        let values = match self.vocabulary {
            Some(_) => graph.lm_head(&normed, self.table, &targets, pack.head_output)?,
            None => HeadValues::new(graph.target_scores(&normed, self.table, &targets)?),
        };
        let aux_loss = balance.map(|balance| balance.losses(graph, self.sparse_layers)).transpose()?;
        Ok(StageOutputs::Head(HeadValues { aux_loss, ..values }))
    }

    fn footprint(&self, compute: Compute, tokens: usize, _: usize) -> Footprint {
        Footprint::of_head(compute, tokens, self.width, self.vocabulary.unwrap_or(1))
    }
}
