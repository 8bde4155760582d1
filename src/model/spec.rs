//! A model without its weights: all that the engine knows of an architecture.

use std::collections::HashMap;
use std::rc::Rc;

use crate::data::{Pack, PackLayout};
use crate::error::{Result, bad_input};
use crate::ops::check::Widths;
use crate::ops::{Compute, Graph, Linear, LoraUpdate, ParamId, StageOutputs, Value, logits_bytes};
use crate::recipe::{Patterns, SCORE_HEAD};

pub(super) const HEAD: &str = "lm_head.weight";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParamRole {
    /// A row for each token of the vocabulary.
    Table,
    /// The matrix of a linear layer, which may be adapted or quantised.
    Linear,
    /// One that may only be quantised.
    Expert,
    /// One that stays as it is.
    Router,
    /// The one row of a reward model's head. Beside an adapter it is trained, and saved with that.
    Score,
    Bias,
    /// A norm's factors.
    Gain,
    /// The two halves of an adapter's update.
    Down,
    Up,
}

#[derive(Clone)]
pub(crate) struct Param {
    /// As in a Hugging Face checkpoint.
    pub name: String,
    pub shape: Vec<i64>,
    pub role: ParamRole,
    /// The first stage that reads it.
    pub stage: usize,
    /// It stays as it is even when its model is trained.
    pub frozen: bool,
    pub quantized: bool,
}

impl Param {
    pub fn len(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    pub fn decays(&self) -> bool {
        !matches!(self.role, ParamRole::Bias | ParamRole::Gain)
    }

    pub fn is_matrix_of_a_block(&self) -> bool {
        matches!(self.role, ParamRole::Linear | ParamRole::Expert)
    }

    /// A head that is saved with an adapter has another name there.
    pub fn in_whole_model(&self) -> Self {
        Self {
            name: if self.role == ParamRole::Score { SCORE_HEAD } else { &self.name }.into(),
            ..self.clone()
        }
    }

    pub fn is_adapter(&self) -> bool {
        matches!(self.role, ParamRole::Down | ParamRole::Up)
            || (self.role == ParamRole::Score && self.name != SCORE_HEAD)
    }
}

/// A part of a model that runs while its parameters are gathered. The first stage has no inputs, and the last one
/// returns `StageOutputs::Head`.
pub(crate) trait Stage {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>>;

    /// For a pack of `tokens`, all of them scored, whose longest sequence has `longest`.
    fn footprint(&self, compute: Compute, tokens: usize, longest: usize) -> Footprint;

    /// If not, its units need not be gathered again for the backward pass.
    fn backward_reads_weights(&self) -> bool {
        true
    }
}

/// The bytes of a stage's activations.
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    /// Of the inputs that it does not hand on unchanged.
    pub inputs: usize,
    /// Of its tape, with those inputs.
    pub kept: usize,
    /// The most that it holds beside these, in each direction.
    pub forward: usize,
    pub backward: usize,
}

impl Footprint {
    pub(super) fn of_embedding(tokens: usize, width: usize) -> Self {
        Self { forward: 8 * tokens * width, backward: 8 * tokens * width, ..Self::default() }
    }

    pub(super) fn of_head(compute: Compute, tokens: usize, width: usize, vocabulary: usize) -> Self {
        let (stream, (kept, working)) = (4 * tokens * width, logits_bytes(compute, tokens, vocabulary));
        Self {
            inputs: stream,
            kept: 2 * stream + kept,
            forward: 2 * stream + working,
            backward: 2 * stream + working,
        }
    }
}

/// Of a reward model, which gives one score for each sequence in place of log-probs.
#[derive(Clone, Copy)]
pub(crate) struct Classifier {
    /// A sequence is scored at its last token that is not this.
    pub padding: Option<u32>,
    /// The files are a language model's, and have no such head.
    pub is_new: bool,
}

#[derive(Clone, Default)]
pub(crate) struct ModelSpec {
    /// An adapter's come last, so the base's have the same ids with any adapter.
    pub params: Vec<Param>,
    /// Each with the parameters that it reads.
    pub stages: Vec<(Rc<dyn Stage>, Vec<ParamId>)>,
    /// The stages that users count as layers.
    pub layers: Vec<usize>,
    /// The adapter's update of each weight that has one.
    pub lora: Rc<HashMap<ParamId, LoraUpdate>>,
    pub vocabulary: usize,
    /// The sizes at which `zrl doctor --model` checks the kernels.
    pub widths: Option<Widths>,
    pub arrangement: PackLayout,
    pub classifier: Option<Classifier>,
    /// The numbers that generation keeps of each token.
    pub cached_width: usize,
    /// It is never trained, and yet moves towards another model.
    pub follows: bool,
    pub has_experts: bool,
    pub has_dropout: bool,
    /// A key of the config that asks for a kind of dropout that the model lacks.
    pub unimplemented_dropout: Option<&'static str>,
    /// Tensors that a file may also hold: copies of parameters, and one that nothing reads.
    pub(super) copies: Vec<(String, &'static str)>,
    pub(super) unused: Option<&'static str>,
    /// Read by the stage that is being described.
    pending: Vec<ParamId>,
}

impl ModelSpec {
    /// Declares that the next stage reads this parameter. A table that was named before is the same one.
    pub(super) fn param(&mut self, name: &str, shape: &[i64], role: ParamRole) -> ParamId {
        let known = (role == ParamRole::Table)
            .then(|| self.params.iter().position(|param| param.name == name))
            .flatten()
            .map(ParamId);
        let id = known.unwrap_or_else(|| self.push(name.into(), shape, role, self.stages.len()));
        self.pending.push(id);
        id
    }

    pub(super) fn linear(&mut self, module: &str, outputs: i64, inputs: i64, has_bias: bool) -> Linear {
        Linear {
            weight: self.param(&format!("{module}.weight"), &[outputs, inputs], ParamRole::Linear),
            bias: has_bias.then(|| self.param(&format!("{module}.bias"), &[outputs], ParamRole::Bias)),
        }
    }

    /// The head's table, which is the embedding's if it is tied to that.
    pub(super) fn head(&mut self, tied_to: Option<&'static str>, vocabulary: i64, width: i64) -> ParamId {
        self.vocabulary = vocabulary as usize;
        self.copies.extend(tied_to.map(|embedding| (HEAD.into(), embedding)));
        self.param(tied_to.unwrap_or(HEAD), &[vocabulary, width], ParamRole::Table)
    }

    pub(super) fn stage(&mut self, stage: impl Stage + 'static) {
        self.stages.push((Rc::new(stage), std::mem::take(&mut self.pending)));
    }

    pub(super) fn layer(&mut self, stage: impl Stage + 'static) {
        self.layers.push(self.stages.len());
        self.stage(stage);
    }

    /// Adds a parameter to a stage that has been described.
    pub(super) fn attach(&mut self, name: String, shape: &[i64], role: ParamRole, stage: usize) -> ParamId {
        let id = self.push(name, shape, role, stage);
        self.stages[stage].1.push(id);
        id
    }

    fn push(&mut self, name: String, shape: &[i64], role: ParamRole, stage: usize) -> ParamId {
        self.params.push(Param { name, shape: shape.into(), role, stage, frozen: false, quantized: false });
        ParamId(self.params.len() - 1)
    }

    pub fn parameters(&self) -> usize {
        self.params.iter().map(Param::len).sum()
    }

    /// The pack as this model needs it, or `None` if it suits as it is.
    pub fn arranged(&self, pack: &Pack) -> Option<Pack> {
        match self.classifier {
            Some(classifier) => Some(pack.scored_at_ends(classifier.padding, self.arrangement)),
            None => pack.arranged(self.arrangement),
        }
    }

    /// Whether its values are drawn, since no file of the base holds them.
    pub(super) fn is_new(&self, param: &Param) -> bool {
        param.role == ParamRole::Score && self.classifier.is_some_and(|classifier| classifier.is_new)
    }

    /// The bytes of all tapes of a pass.
    pub fn kept_bytes(&self, compute: Compute, tokens: usize) -> usize {
        self.stages.iter().map(|(stage, _)| stage.footprint(compute, tokens, tokens).kept).sum()
    }

    /// Those that training changes.
    pub fn unfrozen(&self) -> impl Iterator<Item = &Param> {
        self.params.iter().filter(|param| !param.frozen)
    }

    pub fn has_encoder(&self) -> bool {
        matches!(self.arrangement, PackLayout::EncoderDecoder { .. })
    }

    pub fn has_adapter(&self) -> bool {
        !self.lora.is_empty()
    }

    /// The adapter's parameters if there is one, and otherwise all.
    pub fn exported(&self) -> impl Iterator<Item = &Param> {
        self.params.iter().filter(|param| param.is_adapter() == self.has_adapter())
    }

    /// The first stage that is trained when only the `last` layers are.
    pub(super) fn first_of_last_layers(&self, last: Option<usize>) -> Result<usize> {
        match last.map(|last| self.layers.len().checked_sub(last)) {
            None => Ok(0),
            Some(Some(first)) => Ok(self.layers[first]),
            Some(None) => {
                bad_input!("train.last_layers is more than the model's {} layers", self.layers.len())
            }
        }
    }

    pub(super) fn freeze(&mut self, patterns: &Patterns, before_stage: usize) -> Result<()> {
        let names: Vec<_> = self.params.iter().map(|param| param.name.as_str()).collect();
        patterns.require_used("train.freeze", "parameter", &names)?;
        for param in &mut self.params {
            param.frozen |= param.stage < before_stage || patterns.matches(&param.name);
        }
        if self.unfrozen().next().is_none() {
            bad_input!("train.freeze and train.last_layers leave nothing to train");
        }
        Ok(())
    }
}
