//! The outputs of a stage. The same types hold values, tensors, gradient slots or gradients.

use crate::error::{Error, Result};

/// The outputs of one stage, or their gradients.
pub(crate) enum StageOutputs<T> {
    /// The inputs of the next stage. Only the model's own stages know what each one means.
    Hidden(Vec<T>),
    /// The results of the last stage.
    Head(HeadValues<T>),
}

/// The results of a model's head.
pub(crate) struct HeadValues<T> {
    /// One entry for each target: a log-prob, a reward model's score, a divergence or a row of values, as the pack asks.
    pub per_target: T,
    /// The load-balancing loss of each sequence. Only a mixture of experts has it.
    pub aux_loss: Option<T>,
    /// `log(sum(p^2))` over the vocabulary at each target, if the pack asks for it. It has no gradient.
    pub log_sum_squared_probs: Option<T>,
    /// The entropy of the softmax at each target, if the pack asks for it. It has no gradient.
    pub entropy: Option<T>,
    /// `KL(student || teacher)` at each target, if the pack asks for a divergence. It has no gradient.
    pub reverse_kl: Option<T>,
}

impl<T> HeadValues<T> {
    /// Makes the results of a head that has no further output.
    pub fn new(per_target: T) -> Self {
        Self { per_target, aux_loss: None, log_sum_squared_probs: None, entropy: None, reverse_kl: None }
    }
}

impl<T> StageOutputs<T> {
    pub fn into_hidden(self) -> Result<Vec<T>> {
        match self {
            Self::Hidden(values) => Ok(values),
            Self::Head(_) => Err(Error::Failure("a stage before the last returned a head's outputs".into())),
        }
    }

    pub fn into_head(self) -> Result<HeadValues<T>> {
        match self {
            Self::Head(values) => Ok(values),
            Self::Hidden(_) => Err(Error::Failure("the last stage returned no head's outputs".into())),
        }
    }

    pub(in crate::ops) fn map<U>(&self, convert: impl Fn(&T) -> U) -> StageOutputs<U> {
        match self {
            Self::Hidden(values) => StageOutputs::Hidden(values.iter().map(convert).collect()),
            Self::Head(head) => StageOutputs::Head(HeadValues {
                per_target: convert(&head.per_target),
                aux_loss: head.aux_loss.as_ref().map(&convert),
                log_sum_squared_probs: head.log_sum_squared_probs.as_ref().map(&convert),
                entropy: head.entropy.as_ref().map(&convert),
                reverse_kl: head.reverse_kl.as_ref().map(&convert),
            }),
        }
    }

    /// Pairs each differentiable output with its gradient.
    pub(super) fn with_gradients<U>(self, gradients: StageOutputs<U>) -> Result<Vec<(T, U)>> {
        match self {
            Self::Hidden(values) => Ok(values.into_iter().zip(gradients.into_hidden()?).collect()),
            Self::Head(head) => {
                let gradients = gradients.into_head()?;
                let mut pairs = vec![(head.per_target, gradients.per_target)];
                pairs.extend(head.aux_loss.zip(gradients.aux_loss));
                Ok(pairs)
            }
        }
    }
}
