//! The all-to-all between a rank's own tokens and its own heads. Each direction is the backward of the other.

use std::ops::Range;
use std::rc::Rc;

use tch::Tensor;

use crate::distributed::ProcessGroup;
use crate::error::{Error, Result};
use crate::ops::head_share::HeadShare;
use crate::ops::{Graph, OpKind, Value};
use crate::pack::{Pack, even_part};

/// One division of a tensor's columns among the ranks that share a pack.
pub(in crate::ops) struct HeadExchange {
    group: Rc<ProcessGroup>,
    /// The number of each rank's tokens.
    tokens: Vec<i64>,
    /// The columns of each rank. They cover all columns, and some may belong to several ranks.
    columns: Vec<Vec<Range<i64>>>,
}

/// The shares of all ranks in one layer's heads, from which its exchanges are made.
pub(in crate::ops) struct SharedHeads {
    group: Rc<ProcessGroup>,
    tokens: Vec<i64>,
    shares: Vec<HeadShare>,
}

/// Returns the columns of these heads, in a part of a row that begins at the column `start`.
pub(in crate::ops) fn columns_of(heads: &Range<i64>, head_dim: i64, start: i64) -> Range<i64> {
    start + heads.start * head_dim..start + heads.end * head_dim
}

impl SharedHeads {
    /// Returns the exchange in which each rank has the columns that `columns` gives for its share.
    pub fn exchange(&self, columns: impl Fn(&HeadShare) -> Vec<Range<i64>>) -> HeadExchange {
        let columns = self.shares.iter().map(columns).collect();
        HeadExchange { group: self.group.clone(), tokens: self.tokens.clone(), columns }
    }

    /// Returns the exchange of an input that has `head_dim` columns for each head.
    pub fn of_heads(&self, head_dim: i64) -> HeadExchange {
        self.exchange(|share| vec![columns_of(&share.heads, head_dim, 0)])
    }

    /// Returns the exchange of an output that has `head_dim` columns for each head, to which a spare rank adds nothing.
    pub fn of_results(&self, head_dim: i64) -> HeadExchange {
        self.exchange(
            |share| if share.is_spare { Vec::new() } else { vec![columns_of(&share.heads, head_dim, 0)] },
        )
    }
}

impl HeadExchange {
    fn width_of(&self, rank: usize) -> i64 {
        self.columns[rank].iter().map(|range| range.end - range.start).sum()
    }

    /// Returns the elements that go to each rank in `collect`, and those that come from each.
    fn sizes(&self) -> [Vec<i64>; 2] {
        let own = self.group.rank;
        [
            (0..self.group.size).map(|rank| self.tokens[own] * self.width_of(rank)).collect(),
            self.tokens.iter().map(|tokens| tokens * self.width_of(own)).collect(),
        ]
    }

    /// Pairs each range of columns in `rows`, which has this rank's tokens, with its place in the `flat` message for all ranks.
    fn pieces(&self, rows: &Tensor, flat: &Tensor) -> Result<Vec<[Tensor; 2]>> {
        let tokens = self.tokens[self.group.rank];
        let mut pieces = Vec::new();
        let mut start = 0;
        for (rank, ranges) in self.columns.iter().enumerate() {
            let width = self.width_of(rank);
            let message = flat.f_narrow(0, start, tokens * width)?.f_view([tokens, width])?;
            start += tokens * width;
            let mut column = 0;
            for range in ranges {
                let len = range.end - range.start;
                pieces.push([rows.f_narrow(1, range.start, len)?, message.f_narrow(1, column, len)?]);
                column += len;
            }
        }
        Ok(pieces)
    }

    /// Collective. Turns all columns of this rank's tokens into its own columns of all tokens.
    pub fn collect(&self, rows: &Tensor) -> Result<Tensor> {
        let [sent, received] = self.sizes();
        let flat = Tensor::f_empty([sent.iter().sum::<i64>()], (rows.f_kind()?, rows.device()))?;
        for [of_rows, mut of_message] in self.pieces(rows, &flat)? {
            of_message.f_copy_(&of_rows)?;
        }
        let shape = [self.tokens.iter().sum(), self.width_of(self.group.rank)];
        Ok(self.group.all_to_all(&flat, &sent, &received)?.f_view(shape)?)
    }

    /// Collective. Returns the transpose of `collect` applied to `columns`, so a column that several ranks have gets their sum.
    fn spread(&self, columns: &Tensor) -> Result<Tensor> {
        let [received, sent] = self.sizes();
        let own = columns.f_narrow(1, 0, self.width_of(self.group.rank))?.f_flatten(0, 1)?;
        let flat = self.group.all_to_all(&own, &sent, &received)?;
        let width = self.columns.iter().flatten().map(|range| range.end).max().unwrap_or(0);
        let mut rows =
            Tensor::f_empty([self.tokens[self.group.rank], width], (flat.f_kind()?, flat.device()))?;
        let has_repeats = flat.numel() > rows.numel();
        if has_repeats {
            let _ = rows.f_zero_()?;
        }
        for [mut of_rows, of_message] in self.pieces(&rows, &flat)? {
            if has_repeats {
                let _ = of_rows.f_add_(&of_message)?;
            } else {
                of_rows.f_copy_(&of_message)?;
            }
        }
        Ok(rows)
    }
}

impl Graph<'_> {
    /// Returns how so many `heads` in so many `groups` are divided, or `None` if `pack` is this rank's alone.
    pub(in crate::ops) fn shared_heads(
        &self,
        heads: i64,
        groups: i64,
        pack: &Pack,
    ) -> Result<Option<SharedHeads>> {
        let Some(split) = &pack.split else { return Ok(None) };
        let no_group = || Error::Failure("a shared pack has no process group, which is a bug in zrl".into());
        let ranks = split.ranks();
        Ok(Some(SharedHeads {
            group: self.weights.context_group.clone().ok_or_else(no_group)?,
            tokens: (0..ranks).map(|rank| even_part(pack.tokens.len(), ranks, rank).len() as i64).collect(),
            shares: HeadShare::of_ranks(heads, groups, ranks).collect(),
        }))
    }

    /// Collective. Returns this rank's columns of all tokens, given all columns of its own tokens.
    pub(in crate::ops) fn tokens_to_heads(&mut self, input: &Value, exchange: HeadExchange) -> Result<Value> {
        let output = exchange.collect(&input.tensor)?;
        Ok(self.record(OpKind::Waiting, output, &[input], move |gradient, _| {
            Ok(vec![exchange.spread(gradient)?])
        }))
    }

    /// Collective. Undoes `tokens_to_heads`.
    pub(in crate::ops) fn heads_to_tokens(&mut self, input: &Value, exchange: HeadExchange) -> Result<Value> {
        let shape = input.tensor.size();
        let output = exchange.spread(&input.tensor)?;
        Ok(self.record(OpKind::Waiting, output, &[input], move |gradient, _| {
            let own = exchange.collect(gradient)?;
            let is_spare = own.numel() == 0;
            Ok(vec![if is_spare { Tensor::f_zeros(shape, (own.f_kind()?, own.device()))? } else { own }])
        }))
    }

    /// Collective. Returns the sum of `input` over the ranks that share the pack.
    pub(in crate::ops) fn sum_over_context(&mut self, input: &Value) -> Result<Value> {
        let Some(group) = self.weights.context_group.clone() else { return Ok(input.shallow_clone()) };
        let sum = move |values: &Tensor| {
            group.all_reduce(&values.f_to_dtype(values.f_kind()?, false, true)?)?.wait()
        };
        Ok(self.record(OpKind::Waiting, sum(&input.tensor)?, &[input], move |gradient, _| {
            Ok(vec![sum(&gradient.f_contiguous()?)?])
        }))
    }
}
