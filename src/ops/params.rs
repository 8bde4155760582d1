//! The handles by which operations name parameters without holding them.

use crate::pack::{Upload, index_tensor};

/// A parameter's index in its model's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ParamId(pub usize);

/// The parameters of a linear layer.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    /// The weight has the shape `[outputs, inputs]`.
    pub weight: ParamId,
    pub bias: Option<ParamId>,
}

/// The output layer of a language model.
#[derive(Clone, Copy)]
pub(crate) struct LmHead {
    /// An embedding matrix or LM head has the shape `[vocab_size, hidden_size]`.
    pub vocab_matrix: ParamId,
    /// With a soft cap, a logit `x` becomes `cap * tanh(x / cap)`.
    pub soft_cap: Option<f64>,
}

impl LmHead {
    pub fn plain(vocab_matrix: ParamId) -> Self {
        Self { vocab_matrix, soft_cap: None }
    }
}

/// The LoRA update of one weight, which is `scale * up @ down`.
#[derive(Clone, Copy)]
pub(crate) struct LoraUpdate {
    /// The `[rank, inputs]` matrix, which PEFT calls `lora_A`.
    pub down: ParamId,
    /// The `[outputs, rank]` matrix, which PEFT calls `lora_B`.
    pub up: ParamId,
    pub scale: f64,
    /// The dropout rate on the update's input.
    pub dropout: f64,
}

/// Rows of an embedding or a head that an adapter replaces with trained ones, as PEFT's trainable tokens do.
#[derive(Clone)]
pub(crate) struct TokenRows {
    /// The `[tokens, width]` matrix of the trained rows.
    pub rows: ParamId,
    /// The token of each row.
    pub tokens: Vec<u32>,
}

impl TokenRows {
    /// Returns the upload of `tokens`, of their indices in ascending order of token, and of the tokens in that order.
    pub fn upload(&self) -> Upload<'_> {
        Upload::new("the trained tokens", self.rows, || {
            let mut sorted: Vec<_> = self.tokens.iter().copied().zip(0..).collect();
            sorted.sort_unstable();
            let (sorted_tokens, order): (Vec<u32>, Vec<u32>) = sorted.into_iter().unzip();
            [self.tokens.clone(), order, sorted_tokens].into_iter().map(index_tensor).collect()
        })
    }
}
