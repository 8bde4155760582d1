//! The description of a model without its weights, which is all that the engine knows of an architecture.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::images::input::ImageInput;
use super::ngram_table::NgramTable;
use super::param::{Param, ParamRole};
use crate::error::{Result, bad_input};
use crate::ops::check::ModelSizes;
use crate::ops::{
    Compute, DeltaHeads, Graph, Heads, KernelCounter, Linear, LmHead, LogitBytes, LoraUpdate, ParamId,
    StageOutputs, TokenRows, Value,
};
use crate::pack::{Pack, PackBound, PackLayout, Upload, image_number, text_or};
use crate::recipe::Patterns;

pub(super) const HEAD: &str = "lm_head.weight";
/// The name of a decoder's embedding, after one of the prefixes below.
pub(super) const EMBEDDING: &str = "embed_tokens.weight";
pub(super) const TEXT_PREFIX: &str = "model.";
pub(super) const MULTIMODAL_PREFIX: &str = "model.language_model.";
pub(super) const IDEFICS_PREFIX: &str = "model.text_model.";

/// A part of a model that runs while its parameters are all-gathered, like a module that FSDP wraps. The first
/// stage has no inputs, and the last one returns `StageOutputs::Head`.
pub(crate) trait Stage {
    /// Lists the tensors that `forward` needs of the pack. They are uploaded before the pass begins.
    fn uploads<'pass>(&'pass self, _compute: Compute, _pack: &'pass Pack) -> Vec<Upload<'pass>> {
        Vec::new()
    }

    /// Lists where `forward` applies dropout: each site's parameter, and the most columns that a mask has there.
    fn dropout_sites(&self, _pack: &Pack) -> Vec<(ParamId, i64)> {
        Vec::new()
    }

    /// Computes the stage with the operations of `graph`, which also records the backward pass.
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>>;

    /// Estimates the activation memory for a pack whose tokens are all scored.
    fn footprint(&self, compute: Compute, pack: PackBound) -> Footprint;

    /// Does what `footprint` does, for a pass in which the stage may use `Graph::tiled`.
    fn tiled_footprint(&self, compute: Compute, pack: PackBound) -> Footprint {
        self.footprint(compute, pack)
    }

    /// Describes the stage's matmuls, for MFU and for estimates of time. The default is that of a stage without any.
    fn work(&self) -> StageWork {
        StageWork::default()
    }

    /// Tells `counter` of the operations of `forward`, for estimates of a GPU's time.
    fn count_kernels(&self, _counter: &mut KernelCounter) {}

    /// Returns false if the stage's units need not be all-gathered again for the backward pass.
    fn backward_reads_weights(&self) -> bool {
        true
    }
}

/// What a stage's matmuls depend on, beside the shapes of its parameters.
#[derive(Clone, Copy, Default)]
pub(crate) struct StageWork {
    /// The tokens that each of the stage's matrices multiplies.
    pub rows: Rows,
    pub experts: ExpertWork,
    pub attention: Option<Heads>,
    pub recurrence: Option<DeltaHeads>,
    /// The channels of a short convolution.
    pub convolved_channels: i64,
}

/// The work of a stage's experts, which is none by default.
#[derive(Clone, Copy, Default)]
pub(crate) struct ExpertWork {
    /// The share of the tokens that one expert gets.
    pub share: f64,
    /// The elements of one token's rows, over all the experts that it chooses.
    pub routed_elements: usize,
}

/// A choice of a pack's tokens.
#[derive(Clone, Copy, Default)]
pub(crate) enum Rows {
    #[default]
    None,
    All,
    Scored,
    Unscored,
}

/// The activation memory of one stage, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    /// The bytes of the inputs that the stage does not pass on unchanged.
    pub inputs: usize,
    /// The bytes of the stage's tape, including `inputs`.
    pub kept: usize,
    /// The peak temporary bytes of the forward pass, on top of `kept`.
    pub forward: usize,
    /// The peak temporary bytes of the backward pass, on top of `kept`.
    pub backward: usize,
    /// The further bytes that the backward pass needs if the stage's embedding matrix or LM head is trained.
    pub vocab_matrix_gradient: usize,
}

impl Footprint {
    pub(super) fn of_embedding(tokens: usize, width: usize) -> Self {
        Self { forward: 8 * tokens * width, backward: 8 * tokens * width, ..Self::default() }
    }

    pub(super) fn of_head(compute: Compute, pack: PackBound, width: usize, vocabulary: usize) -> Self {
        let stream = 4 * pack.tokens * width;
        let logits = LogitBytes::new(compute, pack, width, vocabulary);
        Self {
            inputs: stream,
            kept: 2 * stream + logits.kept,
            forward: 2 * stream + logits.forward,
            backward: 2 * stream + logits.backward,
            vocab_matrix_gradient: logits.vocab_matrix_gradient,
        }
    }
}

/// The settings of a reward model, which gives one score for each sequence instead of log-probs.
#[derive(Clone, Copy)]
pub(crate) struct Classifier {
    /// A sequence is scored at its last token that is not this padding token.
    pub padding: Option<u32>,
    /// Whether the head must be initialised, because the files are a language model's and have none.
    pub is_new: bool,
}

/// The rows of the embedding and the head that belong to added tokens, and so are in no file of the base.
#[derive(Clone)]
pub(crate) struct NewRows {
    pub tokens: Range<usize>,
    /// The number of rows that the files have. It exceeds `tokens.start` if the embedding matrix and LM head were padded with spare rows.
    pub stored: usize,
}

/// An attention layer that has keys and values of its own in the KV cache.
#[derive(Clone, Copy)]
pub(crate) struct CachedLayer {
    pub stage: usize,
    pub heads: Heads,
    /// Whether the keys are those of an indexer, to which nothing attends.
    pub is_indexer: bool,
}

/// A model's parameters and stages. An architecture builds it by declaring each stage's parameters and then
/// adding the stage.
#[derive(Clone, Default)]
pub(crate) struct ModelSpec {
    /// An adapter's parameters come last, so the base's have the same ids with any adapter.
    pub params: Vec<Param>,
    /// The stages in order, each with the parameters that it reads.
    pub stages: Vec<(Rc<dyn Stage>, Vec<ParamId>)>,
    /// The indices of the stages that users count as layers.
    pub layers: Vec<usize>,
    /// The stages that belong to the layer which follows them, as Qwen4's n-gram embeddings do.
    pub(super) layer_prologues: Vec<usize>,
    /// The LoRA update of each adapted weight.
    pub lora: Rc<HashMap<ParamId, LoraUpdate>>,
    /// The trained rows of each embedding matrix or LM head that has some.
    pub token_rows: Rc<HashMap<ParamId, TokenRows>>,
    pub vocabulary: usize,
    /// The output layer, unless the model is a classifier.
    pub lm_head: Option<LmHead>,
    pub new_rows: Option<NewRows>,
    /// The sizes at which the kernels are checked, one for each shape of attention that the model has.
    pub widths: Vec<ModelSizes>,
    /// The way in which the model needs its packs laid out.
    pub arrangement: PackLayout,
    pub classifier: Option<Classifier>,
    /// Only a model whose vision tower zrl can use has this.
    pub images: Option<Rc<ImageInput>>,
    pub cached_layers: Vec<CachedLayer>,
    /// The number of fp32 elements that the recurrent layers keep for each sequence during generation.
    pub recurrent_state_len: usize,
    /// Whether the model is a reference that is synced towards the policy, and so changes without being
    /// trained.
    pub is_synced_with_policy: bool,
    /// Whether the model has experts for which transformers defines a load-balancing loss.
    pub has_balancing_loss: bool,
    pub has_dropout: bool,
    /// A key of the config that asks for a kind of dropout that the model lacks.
    pub unimplemented_dropout: Option<&'static str>,
    /// Tensors that a file may hold as duplicates, each with the name of the parameter that it must equal.
    pub(super) copies: Vec<(String, String)>,
    /// A tensor that a file may hold although nothing reads it.
    pub(super) unused: Option<&'static str>,
    /// The start of the names of a decoder's modules, other than its head.
    pub(super) prefix: &'static str,
    /// Modules that the files may hold beside the language model. An export gets their tensors unchanged.
    pub(super) carried_modules: Vec<String>,
    /// A part of some modules' names, and the way in which files may spell it.
    pub(super) respelled_module: Option<(&'static str, &'static str)>,
    /// The quantisation of the published files, which is undone as trained weights are read.
    pub(super) stored_as: Option<Quantization>,
    /// The tables that stay in the files, from which each pass reads a few rows.
    pub(super) ngram_tables: Vec<Rc<NgramTable>>,
    /// The name of the linear layers that PEFT refuses to adapt in this family.
    pub(super) layer_without_lora: Option<&'static str>,
    /// The parameters declared so far for the stage that is added next.
    pending: Vec<ParamId>,
}

impl ModelSpec {
    /// Declares that the next stage reads this parameter. Declaring the embedding matrix again as the LM head ties the two uses.
    pub(super) fn param(&mut self, name: &str, shape: &[i64], role: ParamRole) -> ParamId {
        let known = match role {
            ParamRole::VocabMatrix => self.params.iter().position(|param| param.name == name).map(ParamId),
            _ => None,
        };
        let id = known.unwrap_or_else(|| self.push(name.into(), shape, role, self.stages.len()));
        self.pending.push(id);
        id
    }

    /// Declares the weight and the optional bias of a linear layer of the next stage.
    pub(super) fn linear(&mut self, module: &str, outputs: i64, inputs: i64, has_bias: bool) -> Linear {
        Linear {
            weight: self.param(&format!("{module}.weight"), &[outputs, inputs], ParamRole::Linear),
            bias: has_bias.then(|| self.param(&format!("{module}.bias"), &[outputs], ParamRole::Bias)),
        }
    }

    /// Declares the LM head's weight, which is the embedding `tied_to` if that is given.
    pub(super) fn head(
        &mut self,
        tied_to: Option<&str>,
        vocabulary: i64,
        width: i64,
        soft_cap: Option<f64>,
    ) -> ParamId {
        self.vocabulary = vocabulary as usize;
        self.copies.extend(tied_to.map(|embedding| (HEAD.into(), embedding.into())));
        let vocab_matrix = self.param(tied_to.unwrap_or(HEAD), &[vocabulary, width], ParamRole::VocabMatrix);
        self.lm_head = Some(LmHead { vocab_matrix, soft_cap });
        vocab_matrix
    }

    /// Adds a stage, which reads the parameters declared since the previous one.
    pub(super) fn stage(&mut self, stage: impl Stage + 'static) {
        self.stages.push((Rc::new(stage), std::mem::take(&mut self.pending)));
    }

    /// Adds a stage that counts as a layer for `train.last_layers`.
    pub(super) fn layer(&mut self, stage: impl Stage + 'static) {
        self.layers.push(self.stages.len());
        self.stage(stage);
    }

    /// Adds a parameter to an existing stage.
    pub(super) fn attach(&mut self, name: String, shape: &[i64], role: ParamRole, stage: usize) -> ParamId {
        let id = self.push(name, shape, role, stage);
        self.stages[stage].1.push(id);
        id
    }

    fn push(&mut self, name: String, shape: &[i64], role: ParamRole, stage: usize) -> ParamId {
        self.params.push(Param {
            name,
            shape: shape.into(),
            role,
            stage,
            frozen: matches!(role, ParamRole::Buffer(_)),
            quantized: None,
            copy_of: None,
            slice: None,
        });
        ParamId(self.params.len() - 1)
    }

    /// Returns the id by which stages read a parameter. A module that an adapter saves stands in for the base's own.
    pub fn read_as(&self, id: ParamId) -> ParamId {
        let param = &self.params[id.0];
        param.copy_of.filter(|_| param.role != ParamRole::TokenRows).unwrap_or(id)
    }

    /// Yields the embedding and the head, which are one parameter if they are tied.
    pub fn vocab_matrices(&self) -> impl Iterator<Item = (ParamId, &Param)> {
        let is_read = |id: &ParamId| self.stages.iter().any(|(_, read)| read.contains(id));
        let vocab_matrices =
            (0..).map(ParamId).zip(&self.params).filter(|(_, param)| param.role == ParamRole::VocabMatrix);
        vocab_matrices.filter(move |(id, _)| is_read(id))
    }

    /// Returns whether training changes a token's row in both the embedding and the head.
    pub fn trains_token(&self, token: u32) -> bool {
        let has_row = |id| {
            self.token_rows
                .get(&id)
                .is_some_and(|rows| rows.tokens.contains(&token) && !self.params[rows.rows.0].frozen)
        };
        self.vocab_matrices().all(|(id, vocab_matrix)| !vocab_matrix.frozen || has_row(id))
    }

    /// Returns the shape that a parameter has in the base's files.
    pub(super) fn stored_shape(&self, param: &Param) -> Vec<i64> {
        match self.new_rows.as_ref().filter(|_| param.role == ParamRole::VocabMatrix) {
            Some(new_rows) => vec![new_rows.stored as i64, param.shape[1]],
            None => param.shape.clone(),
        }
    }

    /// Returns the number of elements in all parameters, without buffers.
    pub fn parameters(&self) -> usize {
        self.params.iter().filter(|param| !param.is_buffer()).map(Param::len).sum()
    }

    /// Returns whether an export of the whole model may need the base's files, for tensors that are no parameters or for a spelling.
    pub(super) fn may_carry_tensors(&self) -> bool {
        !self.carried_modules.is_empty() || self.respelled_module.is_some()
    }

    /// Returns the size of this policy's checkpoint. It holds an fp32 master weight and two moments for each trained
    /// parameter, and all weights of each frozen model that is synced with the policy.
    pub fn checkpoint_bytes(&self, synced_models: usize) -> u64 {
        let trained: usize = self.unfrozen().map(Param::len).sum();
        4 * (3 * trained + synced_models * self.parameters()) as u64
    }

    /// Returns the pack in the layout that this model needs, or `None` if it already has that layout.
    pub fn arranged(&self, pack: &Pack) -> Option<Pack> {
        match self.classifier {
            Some(classifier) => Some(pack.scored_at_ends(classifier.padding, self.arrangement)),
            None => pack.arranged(self.arrangement),
        }
    }

    /// Returns whether `param` must be initialised randomly, because no file of the base holds it.
    pub(super) fn is_new(&self, param: &Param) -> bool {
        param.role == ParamRole::Score && self.classifier.is_some_and(|classifier| classifier.is_new)
    }

    /// Returns the bytes of all tapes of a pass.
    #[cfg(test)]
    pub fn kept_bytes(&self, compute: Compute, tokens: usize) -> usize {
        self.stages
            .iter()
            .map(|(stage, _)| stage.footprint(compute, PackBound::of_one_sequence(tokens)).kept)
            .sum()
    }

    /// Returns the trainable parameters.
    pub fn unfrozen(&self) -> impl Iterator<Item = &Param> {
        self.params.iter().filter(|param| !param.frozen)
    }

    /// Returns whether the model is the decoder of a checkpoint that has towers too.
    pub(super) fn is_multimodal(&self) -> bool {
        [MULTIMODAL_PREFIX, IDEFICS_PREFIX].contains(&self.prefix)
    }

    /// Returns whether the model has been given images, whose tokens may then be in its packs.
    pub fn reads_images(&self) -> bool {
        self.images.as_ref().is_some_and(|input| input.is_open())
    }

    /// Returns `tokens` as transformers has them, with the same placeholder for every image.
    pub fn with_placeholders(&self, tokens: &[u32]) -> Vec<u32> {
        let placeholder = self.images.as_ref().map_or(0, |input| input.placeholder);
        tokens.iter().map(|&token| text_or(token, placeholder)).collect()
    }

    /// Returns the largest of `tokens` that is neither in the vocabulary nor an image's.
    pub fn unknown_token(&self, tokens: impl Iterator<Item = u32>) -> Option<u32> {
        let reads_images = self.reads_images();
        let text = tokens.filter(|&token| !reads_images || image_number(token).is_none());
        text.max().filter(|&token| token as usize >= self.vocabulary)
    }

    /// Returns the number of experts in a layer, if the model has any.
    pub fn experts(&self) -> Option<usize> {
        self.widths.iter().find_map(|sizes| sizes.experts).map(|experts| experts.count as usize)
    }

    pub fn has_encoder(&self) -> bool {
        matches!(self.arrangement, PackLayout::EncoderDecoder { .. })
    }

    pub fn has_adapter(&self) -> bool {
        !self.lora.is_empty()
    }

    /// Returns the parameters that an export holds: the adapter's if there is one, and otherwise all.
    pub fn exported(&self) -> impl Iterator<Item = &Param> {
        self.params.iter().filter(|param| param.is_adapter() == self.has_adapter())
    }

    /// Returns the first trained stage when only the `last` layers are trained.
    pub(super) fn first_of_last_layers(&self, last: Option<usize>) -> Result<usize> {
        match last.map(|last| self.layers.len().checked_sub(last)) {
            None => Ok(0),
            Some(Some(first)) => {
                let block = self.layers[first];
                Ok(self.layer_prologues.iter().copied().find(|stage| stage + 1 == block).unwrap_or(block))
            }
            Some(None) => {
                bad_input!("train.last_layers is more than the model's {} layers", self.layers.len())
            }
        }
    }

    /// Freezes the parameters that match `patterns`, and those of all stages before `before_stage`. An
    /// adapter's token rows and saved modules are trained in any stage.
    pub(super) fn freeze(&mut self, patterns: &Patterns, before_stage: usize) -> Result<()> {
        let names: Vec<_> = self.params.iter().map(|param| param.name.as_str()).collect();
        patterns.require_used("train.freeze", "parameter", &names)?;
        for param in &mut self.params {
            param.frozen |=
                (param.stage < before_stage && param.copy_of.is_none()) || patterns.matches(&param.name);
        }
        if self.unfrozen().next().is_none() {
            bad_input!("train.freeze, train.last_layers and lora.targets leave nothing to train");
        }
        Ok(())
    }
}

/// The format that a config.json's `quantization_config` names.
#[derive(Clone, Copy)]
pub(super) enum Quantization {
    /// A scale covers a block of so many rows and columns, or without a `block` a whole matrix.
    Fp8 {
        block: Option<[usize; 2]>,
    },
    Mxfp4,
    Nf4,
}
