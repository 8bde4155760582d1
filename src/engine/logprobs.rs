//! The result of a pass, which is all that a loss sees of a model.

use tch::{Kind, Tensor};

use crate::error::{Result, bad_input};
use crate::ops::HeadValues;
use crate::pack::Pack;
use crate::torch::upload;

/// The fp32 log-probs of a pack's scored tokens. A reward model gives one score for each sequence in their place.
pub struct LogProbs {
    tokens: Tensor,
    counts: Vec<usize>,
    /// The load-balancing loss of each sequence, if the model is a mixture of experts.
    pub(crate) aux_loss: Option<Tensor>,
    /// `log(sum(p^2))` over the vocabulary at each scored token, if the pack asked for it.
    pub(crate) log_sum_squared_probs: Option<Tensor>,
    /// The reverse KL from a teacher at each scored token, if the pack asked for a divergence.
    pub(crate) reverse_kl: Option<Tensor>,
}

impl LogProbs {
    pub(crate) fn new(tokens: Tensor, pack: &Pack) -> Self {
        Self {
            tokens,
            counts: pack.target_counts.clone(),
            aux_loss: None,
            log_sum_squared_probs: None,
            reverse_kl: None,
        }
    }

    pub(super) fn from_head(head: HeadValues<Tensor>, pack: &Pack) -> Self {
        let HeadValues { per_target, aux_loss, log_sum_squared_probs, reverse_kl, .. } = head;
        Self { aux_loss, log_sum_squared_probs, reverse_kl, ..Self::new(per_target, pack) }
    }

    /// Returns the log-prob of each scored token, sequence after sequence in the order in which they were pushed.
    pub fn tokens(&self) -> &Tensor {
        &self.tokens
    }

    /// Returns the sum of each sequence's log-probs.
    pub fn sums(&self) -> Result<Tensor> {
        self.sum_by_sequence(&self.tokens)
    }

    /// Returns the number of scored tokens in each sequence.
    pub(crate) fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// Returns each sequence's number of scored tokens as a tensor to divide by. None is below 1.
    pub(crate) fn lengths(&self) -> Result<Tensor> {
        self.constants(self.counts.iter().map(|&count| count.max(1) as f32))
    }

    /// Makes a tensor with a value for each scored token, from its sequence's index and its own index in that sequence.
    pub(crate) fn per_token(&self, value: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
        let places = self
            .counts
            .iter()
            .enumerate()
            .flat_map(|(sequence, &count)| (0..count).map(move |index| (sequence, index)));
        self.constants(places.map(|(sequence, index)| value(sequence, index)))
    }

    /// Uploads `values` to the device of the log-probs.
    pub(crate) fn constants(&self, values: impl IntoIterator<Item = f32>) -> Result<Tensor> {
        upload(&values.into_iter().collect::<Vec<_>>(), self.tokens.device())
    }

    /// Sums `values`, which has an entry for each scored token, over each sequence.
    pub(crate) fn sum_by_sequence(&self, values: &Tensor) -> Result<Tensor> {
        // Padded rows sum in a fixed order on every device, which a scatter would not.
        Ok(self.by_sequence(values)?.f_sum_dim_intlist(1, false, Kind::Float)?)
    }

    /// Lays out `values`, which has an entry for each scored token, with a row for each sequence. Zeros pad the rows.
    pub(crate) fn by_sequence(&self, values: &Tensor) -> Result<Tensor> {
        let longest = self.counts.iter().copied().max().unwrap_or(0);
        let padding = self.tokens.numel();
        let mut next = 0;
        let mut cells = Vec::with_capacity(self.counts.len() * longest);
        for &count in &self.counts {
            cells.extend((0..longest).map(|index| if index < count { next + index } else { padding } as i64));
            next += count;
        }
        let cells = upload(&cells, self.tokens.device())?;
        let rows = values.f_constant_pad_nd([0, 1])?.f_index_select(0, &cells)?;
        Ok(rows.f_view([self.counts.len() as i64, longest as i64])?)
    }

    /// Gives each scored token its sequence's entry of `values`. No gradient flows through the result.
    pub(crate) fn spread_over_tokens(&self, values: &Tensor) -> Result<Tensor> {
        let sequences = self.per_token(|sequence, _| sequence as f32)?.f_to_kind(Kind::Int64)?;
        Ok(values.f_detach()?.f_index_select(0, &sequences)?)
    }

    /// Returns the same log-probs, through which no gradient flows.
    pub(crate) fn detached(&self) -> Result<Self> {
        Ok(Self {
            tokens: self.tokens.f_detach()?,
            counts: self.counts.clone(),
            aux_loss: None,
            log_sum_squared_probs: None,
            reverse_kl: None,
        })
    }

    /// Returns the value of `loss`, and its gradients with respect to the head's outputs.
    pub(super) fn differentiate(
        self,
        loss: impl FnOnce(&Self) -> Result<Tensor>,
    ) -> Result<(Tensor, HeadValues<Option<Tensor>>)> {
        let as_leaf = |values: &Tensor| values.f_detach()?.f_requires_grad_(true);
        let leaf = Self {
            tokens: as_leaf(&self.tokens)?,
            aux_loss: self.aux_loss.as_ref().map(as_leaf).transpose()?,
            ..self
        };
        let loss = tch::with_grad(|| loss(&leaf))?;
        if loss.numel() != 1 || !loss.requires_grad() {
            bad_input!("a loss must be one number that is computed from the log-probs");
        }
        loss.f_backward()?;
        let gradient = |leaf: &Tensor| {
            leaf.f_grad().and_then(|own| own.defined().then(|| own.f_contiguous()).transpose())
        };
        let gradients = HeadValues {
            aux_loss: leaf.aux_loss.as_ref().map(gradient).transpose()?,
            ..HeadValues::new(gradient(&leaf.tokens)?)
        };
        Ok((loss.f_detach()?.f_reshape([])?, gradients))
    }
}
