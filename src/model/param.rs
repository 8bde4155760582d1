//! The description of one parameter, without its values.

use std::rc::Rc;

use tch::Kind;

use crate::ops::{BlockFormat, ParamId};
use crate::pack::even_part_of;
use crate::recipe::SCORE_HEAD;

/// The role of a parameter, which decides its initialisation, weight decay, and whether LoRA and quantisation
/// apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParamRole {
    /// An embedding or LM head, with a row for each token of the vocabulary.
    VocabMatrix,
    /// The weight of a linear layer, which may be adapted or quantised.
    Linear,
    /// An expert's weight, which may be quantised. LoRA adapts all experts of a layer together.
    Expert,
    /// A router's weight, which is never quantised.
    Router,
    /// The single row of a reward model's head. With LoRA it is trained too, and saved with the adapter.
    Score,
    /// A parameter that starts at zero and has no weight decay.
    Bias,
    /// A norm's weight, which starts at one and has no weight decay.
    Gain,
    /// The `lora_A` matrix of a LoRA update.
    Down,
    /// The `lora_B` matrix of a LoRA update.
    Up,
    /// The rows of an embedding matrix or LM head that an adapter trains for some tokens.
    TokenRows,
    /// Any other trained tensor, which has weight decay and is neither adapted nor quantised.
    Plain(Fill),
    /// A stored tensor that is never trained, like a PyTorch buffer. It stays in fp32.
    Buffer(Fill),
}

/// The values that a tensor starts with in a randomly initialised model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fill {
    Zeros,
    Ones,
    Normal,
    /// The log of a number that is uniform between 0.01 and 16.
    LogRate,
}

/// The tensor in which transformers holds one projection of all experts of a layer.
pub(crate) struct FusedExperts {
    pub name: String,
    /// The numbers of experts, of outputs and of inputs.
    pub shape: [i64; 3],
    /// The parameter that the tensor begins with, under which the tensor's LoRA update is filed.
    pub first: ParamId,
    /// Whether files hold each expert's matrix as `[inputs, outputs]`.
    pub is_transposed: bool,
    /// Whether an export holds this tensor, and not a tensor for each expert.
    pub is_exported: bool,
    /// Whether PEFT takes the names of one expert's linear layers to mean this tensor.
    pub has_former_layers: bool,
}

/// The place of an expert's matrix in its fused tensor.
#[derive(Clone)]
pub(crate) struct ExpertSlice {
    pub fused: Rc<FusedExperts>,
    pub expert: i64,
    pub first_row: i64,
}

impl FusedExperts {
    /// Returns the tensor's shape in an unquantised file.
    pub fn stored_shape(&self) -> Vec<i64> {
        let [experts, outputs, inputs] = self.shape;
        if self.is_transposed { vec![experts, inputs, outputs] } else { self.shape.into() }
    }
}

impl ExpertSlice {
    /// Returns the index of the matrix's first element in the flattened tensor.
    pub fn offset(&self) -> usize {
        let [_, outputs, inputs] = self.fused.shape;
        ((self.expert * outputs + self.first_row) * inputs) as usize
    }
}

#[derive(Clone)]
pub(crate) struct Param {
    /// The tensor's name in transformers. Files may spell it differently.
    pub name: String,
    pub shape: Vec<i64>,
    pub role: ParamRole,
    /// The first stage that reads the parameter.
    pub stage: usize,
    /// Whether the parameter stays unchanged even when its model is trained.
    pub frozen: bool,
    /// The format in which the parameter stays quantised in memory, if it does.
    pub quantized: Option<BlockFormat>,
    /// The base's parameter that an adapter's token rows or saved module start as a copy of.
    pub copy_of: Option<ParamId>,
    /// Only an expert's weight has a slice.
    pub slice: Option<ExpertSlice>,
}

impl Param {
    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    /// Returns the format of a parameter that stays as its checkpoint has published it.
    pub fn published_format(&self) -> Option<BlockFormat> {
        self.quantized.filter(|&format| format != BlockFormat::Nf4)
    }

    /// Returns which of `expert_ranks` ranks owns this expert's weight. Every other parameter has the owner 0.
    pub fn owner(&self, expert_ranks: usize) -> usize {
        let owner = |slice: &ExpertSlice| {
            even_part_of(slice.fused.shape[0] as usize, expert_ranks, slice.expert as usize)
        };
        self.slice.as_ref().map_or(0, owner)
    }

    pub fn is_buffer(&self) -> bool {
        matches!(self.role, ParamRole::Buffer(_))
    }

    /// Returns the tensor's dtype in an export whose weights are of `kind`.
    pub fn exported_kind(&self, kind: Kind) -> Kind {
        if self.is_buffer() { Kind::Float } else { kind }
    }

    /// Returns whether weight decay applies by default.
    pub fn decays(&self) -> bool {
        !matches!(self.role, ParamRole::Bias | ParamRole::Gain)
    }

    /// Returns whether this is a linear layer's or an expert's weight, which `model.quantize` applies to.
    pub fn is_matrix_of_a_block(&self) -> bool {
        matches!(self.role, ParamRole::Linear | ParamRole::Expert)
    }

    /// Returns the parameter under its name in a full model. Only a score head has another name inside an
    /// adapter.
    pub fn in_whole_model(&self) -> Self {
        Self {
            name: if self.role == ParamRole::Score { SCORE_HEAD } else { &self.name }.into(),
            ..self.clone()
        }
    }

    /// Returns whether the parameter is saved in an adapter's file.
    pub fn is_adapter(&self) -> bool {
        matches!(self.role, ParamRole::Down | ParamRole::Up)
            || self.copy_of.is_some()
            || (self.role == ParamRole::Score && self.name != SCORE_HEAD)
    }
}
