//! The definition of one value of `dpo.loss`.

use tch::Tensor;

use super::pairs::Pairs;
use crate::error::Result;
use crate::recipe::DpoSettings;

pub(super) struct PairLoss {
    /// The name in a recipe. It is TRL's, where TRL has the loss.
    pub name: &'static str,
    /// Computes one loss for each pair of a micro-batch. The batch's loss is the mean over its pairs.
    pub compute: fn(&Pairs) -> Result<Tensor>,
    pub reference: ReferenceUse,
    pub scope: LossScope,
    /// Whether `dpo.label_smoothing` changes this loss. If it changes none of a run's losses, the user is warned.
    pub uses_label_smoothing: bool,
    /// Whether a decoder must score each prompt's tokens too.
    pub scores_prompt: bool,
    /// Refuses settings that this loss cannot work with.
    pub check: fn(&DpoSettings) -> Result<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReferenceUse {
    Required,
    /// The loss reads no reference, and can be mixed with losses that do. One is loaded unless another loss forbids it.
    Unused,
    /// A run with this loss loads no reference.
    Forbidden,
}

/// What a pair's loss depends on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LossScope {
    /// The loss depends on that pair alone.
    Pair,
    /// The loss is divided by the whole batch's count of tokens.
    BatchTokens,
    /// The loss depends on the log-probs of the whole batch, which are computed first without gradients.
    SortedBatch,
}

impl PairLoss {
    /// Defines a loss that needs the reference and depends on one pair alone.
    pub const fn new(name: &'static str, compute: fn(&Pairs) -> Result<Tensor>) -> Self {
        Self {
            name,
            compute,
            reference: ReferenceUse::Required,
            scope: LossScope::Pair,
            uses_label_smoothing: false,
            scores_prompt: false,
            check: |_| Ok(()),
        }
    }
}

/// Returns the logistic loss of a margin, where a share `flipped` of the labels is taken to be wrong.
pub(super) fn logistic(margin: &Tensor, flipped: f64) -> Tensor {
    -margin.log_sigmoid() * (1.0 - flipped) - (-margin).log_sigmoid() * flipped
}
