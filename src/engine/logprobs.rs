//! What a pass yields, and all that a loss sees of a model.

use tch::{Kind, Tensor};

use crate::data::Pack;
use crate::error::{Result, bad_input};
use crate::ops::HeadValues;
use crate::torch::upload;

/// The fp32 log-probs of a pack's scored tokens. A reward model gives one score for each sequence in their place.
pub struct LogProbs {
    tokens: Tensor,
    counts: Vec<usize>,
    /// The balancing loss of each sequence, from a mixture of experts.
    pub(crate) aux_loss: Option<Tensor>,
    /// If the pack asked for them.
    pub(crate) log_sum_squared_probs: Option<Tensor>,
}

impl LogProbs {
    pub(crate) fn new(tokens: Tensor, pack: &Pack) -> Self {
        Self { tokens, counts: pack.target_counts.clone(), aux_loss: None, log_sum_squared_probs: None }
    }

    pub(super) fn from_head(head: HeadValues<Tensor>, pack: &Pack) -> Self {
        let HeadValues { per_target, aux_loss, log_sum_squared_probs } = head;
        Self { aux_loss, log_sum_squared_probs, ..Self::new(per_target, pack) }
    }

    /// One for each scored token, sequence after sequence in the order in which they were pushed.
    pub fn tokens(&self) -> &Tensor {
        &self.tokens
    }

    /// One sum for each sequence.
    pub fn sums(&self) -> Result<Tensor> {
        self.sums_of(&self.tokens)
    }

    /// The number of scored tokens in each sequence.
    pub(crate) fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// The same on the device, and never below one, to divide by.
    pub(crate) fn lengths(&self) -> Result<Tensor> {
        self.constants(self.counts.iter().map(|&count| count.max(1) as f32))
    }

    /// A number for each token, from the index of its sequence and its own index in that.
    pub(crate) fn for_each_token(&self, value: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
        let places = self
            .counts
            .iter()
            .enumerate()
            .flat_map(|(sequence, &count)| (0..count).map(move |index| (sequence, index)));
        self.constants(places.map(|(sequence, index)| value(sequence, index)))
    }

    pub(crate) fn constants(&self, values: impl IntoIterator<Item = f32>) -> Result<Tensor> {
        upload(&values.into_iter().collect::<Vec<_>>(), self.tokens.device())
    }

    /// For each sequence, the sum of `values`, which has one for each token.
    pub(crate) fn sums_of(&self, values: &Tensor) -> Result<Tensor> {
        // Padded rows sum in a fixed order on every device, which a scatter would not.
        let longest = self.counts.iter().copied().max().unwrap_or(0);
        let (padding, mut next) = (self.tokens.numel(), 0);
        let mut cells = Vec::with_capacity(self.counts.len() * longest);
        for &count in &self.counts {
            cells.extend((0..longest).map(|index| if index < count { next + index } else { padding } as i64));
            next += count;
        }
        let cells = upload(&cells, self.tokens.device())?;
        let rows = values.f_constant_pad_nd([0, 1])?.f_index_select(0, &cells)?;
        Ok(rows.f_view([self.counts.len() as i64, longest as i64])?.f_sum_dim_intlist(
            1,
            false,
            Kind::Float,
        )?)
    }

    /// The same values, through which no gradient flows.
    pub(crate) fn detached(&self) -> Result<Self> {
        Ok(Self {
            tokens: self.tokens.f_detach()?,
            counts: self.counts.clone(),
            aux_loss: None,
            log_sum_squared_probs: None,
        })
    }

    /// The value of `loss` and its gradients with respect to the last stage's outputs.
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
            per_target: gradient(&leaf.tokens)?,
            aux_loss: leaf.aux_loss.as_ref().map(gradient).transpose()?,
            log_sum_squared_probs: None,
        };
        Ok((loss.f_detach()?.f_reshape([])?, gradients))
    }
}
