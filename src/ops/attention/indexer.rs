//! Qwen4's indexer, which picks the keys that each query of sparse attention reads.
//!
//! A sequence falls into groups of a few consecutive tokens. A group's key is the normalised mean of its tokens' index keys, rotated to
//! its first position. A query takes the complete groups with the highest `sum over heads of relu(q . k)`, and the incomplete group
//! that it is in. Scores of zero are common, so of equal scores the earlier group wins, whatever the pack. No gradient flows here.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{Graph, Heads, RmsNorm, Rope, Rotation, Value};
use crate::pack::{PAGE_TOKENS, Pack, PackBound, Upload, index_tensor, of_kind};

/// Queries are scored in blocks that have about this many scores over all heads.
const SCORES_IN_A_BLOCK: usize = 1 << 25;

#[derive(Clone)]
pub(crate) struct Indexer {
    pub shape: IndexerShape,
    pub query_norm: RmsNorm,
    pub key_norm: RmsNorm,
    pub rope: Rope,
}

#[derive(Clone, Copy)]
pub(crate) struct IndexerShape {
    /// The number of query heads, which share one key.
    pub heads: i64,
    pub head_dim: i64,
    /// The number of tokens in a group.
    pub group: i64,
    /// The most tokens of complete groups that a query attends to.
    pub budget: i64,
}

impl IndexerShape {
    /// Returns the heads under which the KV cache holds the index keys, with one half of each as a key and the other as a value.
    pub fn cached_heads(self) -> Heads {
        Heads::new(1, 1, self.head_dim / 2)
    }

    /// Returns whether a sequence of this length has more groups than the budget, so that attention is not dense.
    pub fn selects_among(self, tokens: usize) -> bool {
        tokens as i64 >= self.budget + self.group
    }

    /// Returns whether any query of the pack may have to select. A decoding step goes by its shape, which a CUDA graph keeps.
    pub(super) fn selects_in(self, pack: &Pack) -> bool {
        match pack.decode() {
            Some(step) => of_kind(&step.tables, self.cached_heads().page_kind())
                .is_ok_and(|tables| self.selects_among(tables.width * PAGE_TOKENS)),
            None => pack.segments.iter().any(|segment| self.selects_among(segment.keys.len())),
        }
    }

    /// Returns the bytes of a pack's selection, and the peak temporary bytes of making it.
    pub fn bytes(self, PackBound { tokens, longest, .. }: PackBound) -> [usize; 2] {
        let groups = longest / self.group as usize + 1;
        let scores = SCORES_IN_A_BLOCK.min(tokens * self.heads as usize * groups);
        let inputs = tokens * ((self.heads + 1) * self.head_dim) as usize;
        [tokens * groups.div_ceil(8), 16 * inputs + 4 * scores + 32 * scores / self.heads as usize]
    }

    /// Returns the upload of `Pack::keys` and of each token's position.
    pub(super) fn upload(pack: &Pack) -> Upload<'_> {
        Upload::new("the indexer's keys and positions", (), || {
            Ok(vec![index_tensor(pack.keys.iter().copied())?, index_tensor(pack.positions.iter().copied())?])
        })
    }
}

impl Indexer {
    /// Returns the upload of the M-RoPE axes, and of the positions on them of the groups in each segment's sequence. Without
    /// images there is none, since a group's position then follows from its index.
    pub fn group_positions<'pass>(&'pass self, pack: &'pass Pack) -> Option<Upload<'pass>> {
        let build = move || {
            let step = self.shape.group as usize;
            let of_segment = |index| {
                Vec::from_iter(pack.positions_on_axes(index).step_by(step).map(|own| own.map(|at| at as f32)))
            };
            let mut all: Vec<_> = (0..pack.segments.len()).map(of_segment).collect();
            let groups = all.iter().map(Vec::len).max().unwrap_or(0);
            all.iter_mut().for_each(|own| own.resize(groups, [0.0; 3]));
            let positions =
                Tensor::f_from_slice(all.concat().as_flattened())?.f_view([-1, groups as i64, 3])?;
            Ok(vec![index_tensor(self.rope.axes.iter().copied())?, positions])
        };
        (self.shape.selects_in(pack) && self.rope.has_axes_in(pack))
            .then(|| Upload::new("the positions of the indexer's groups", (), build))
    }
}

impl Graph<'_> {
    /// Returns a bit for each query of a pack and each group of its sequence, in bytes. `keys` are the rows that `Pack::keys` names.
    pub(super) fn select_in_pack(
        &mut self,
        indexer: &Indexer,
        queries: &Tensor,
        keys: &Tensor,
        pack: &Pack,
    ) -> Result<Tensor> {
        let (shape, device) = (indexer.shape, self.compute.device);
        let lists = self.uploaded(IndexerShape::upload(pack))?;
        let longest = pack.segments.iter().map(|segment| segment.keys.len()).max().unwrap_or(0);
        let bytes = (longest / shape.group as usize + 1).div_ceil(8) as i64;
        let selection = Tensor::f_full([pack.tokens.len() as i64, bytes], 255, (Kind::Uint8, device))?;
        let bit_values = bit_values(&selection)?;

        for (index, segment) in
            (0..).zip(&pack.segments).filter(|(_, own)| shape.selects_among(own.keys.len()))
        {
            let groups = segment.keys.len() as i64 / shape.group;
            let rows = lists[0].f_narrow(0, segment.keys.start as i64, groups * shape.group)?;
            let pooled =
                self.group_keys(indexer, &keys.f_index_select(0, &rows)?.f_unsqueeze(0)?, pack, index)?;
            let block = (SCORES_IN_A_BLOCK / (shape.heads * groups) as usize).max(1);
            let selecting = segment
                .tokens
                .clone()
                .skip_while(|&token| !shape.selects_among(pack.positions[token] as usize + 1));
            for first in selecting.step_by(block) {
                let own = |all: &Tensor| {
                    all.f_narrow(0, first as i64, block.min(segment.tokens.end - first) as i64)
                };
                let complete =
                    own(&lists[1])?.f_add_scalar(1)?.f_floor_divide_scalar(shape.group)?.f_unsqueeze(1)?;
                let scores = self
                    .index_scores(&own(queries)?.f_view([-1, shape.head_dim])?, &pooled.f_squeeze_dim(0)?)?;
                let best = best_groups(shape, &scores.f_view([-1, shape.heads, groups])?, &complete)?;
                // A chosen group that is not complete is the query's own, or lies in its future, which attention masks.
                let mut is_chosen = Tensor::f_zeros([best.size2()?.0, 8 * bytes], (Kind::Uint8, device))?;
                let _ = is_chosen.f_scatter_value_(1, &Tensor::f_cat(&[best, complete], 1)?, 1)?;
                let packed = is_chosen.f_view([-1, bytes, 8])?.f_mul_(&bit_values)?.f_sum_dim_intlist(
                    2,
                    false,
                    Kind::Uint8,
                )?;
                own(&selection)?.f_copy_(&packed)?;
            }
        }
        Ok(selection)
    }

    /// Returns the positions that each sequence's new query attends to, and -1 for the places that it leaves unused. `keys` has the
    /// shape `[sequences, positions, head_dim]`, and `lengths` is a column with the number of each sequence's tokens.
    pub(super) fn select_in_step(
        &mut self,
        indexer: &Indexer,
        queries: &Tensor,
        keys: &Tensor,
        lengths: &Tensor,
        (pack, first_row): (&Pack, i64),
    ) -> Result<Tensor> {
        let shape = indexer.shape;
        let pooled = self.group_keys(
            indexer,
            &keys.f_narrow(1, 0, keys.size3()?.1 / shape.group * shape.group)?,
            pack,
            first_row,
        )?;
        let scores = fp32(queries)?.f_unflatten(1, [shape.heads, -1])?.f_bmm(&fp32(&pooled)?.f_mt()?)?;
        let complete = lengths.f_floor_divide_scalar(shape.group)?;
        let best = best_groups(shape, &scores, &complete)?;
        let groups = Tensor::f_cat(&[best.f_masked_fill(&best.f_ge_tensor(&complete)?, -1)?, complete], 1)?;
        let offsets = Tensor::f_arange(shape.group, (Kind::Int64, self.compute.device))?;
        let positions = groups.f_mul_scalar(shape.group)?.f_unsqueeze(2)?.f_add(&offsets)?.f_flatten(1, 2)?;
        Ok(positions.f_masked_fill(&positions.f_ge_tensor(lengths)?, -1)?.f_clamp_min(-1)?)
    }

    /// Turns index keys of shape `[sequences, groups * tokens of a group, head_dim]` into the keys of their groups. The sequences
    /// are those of the pack's segments from `first` on.
    fn group_keys(&mut self, indexer: &Indexer, keys: &Tensor, pack: &Pack, first: i64) -> Result<Tensor> {
        let IndexerShape { head_dim, group, .. } = indexer.shape;
        let means = keys.f_unflatten(1, [-1, group])?.f_mean_dim(2, false, Kind::Float)?;
        let (sequences, groups, _) = means.size3()?;
        // With the sequences as its heads, a row has one position.
        let by_position =
            self.compute.activation(&means)?.f_transpose(0, 1)?.f_contiguous()?.f_flatten(1, 2)?;
        let mut normed = self.rms_norm(&Value::constant(by_position), indexer.key_norm)?;
        let mut positions =
            Tensor::f_arange(groups, (Kind::Float, self.compute.device))?.f_mul_scalar_(group)?;
        if let Some(upload) = indexer.group_positions(pack) {
            // Images give each sequence other positions, so each group of each sequence becomes a row.
            let lists = self.uploaded(upload)?;
            let own = lists[1].f_narrow(0, first, sequences)?;
            let own = own.f_constant_pad_nd([0, 0, 0, groups - own.size3()?.1])?;
            positions = own.f_transpose(0, 1)?.f_flatten(0, 1)?.f_index_select(1, &lists[0])?;
            normed = Value::constant(normed.tensor.f_view([-1, head_dim])?);
        }
        let frequencies = &self.uploaded(indexer.rope.upload(pack))?[1];
        let rotation = Rotation::at(self.compute, &positions, frequencies, indexer.rope.amplitude)?;
        Ok(self
            .rotate(&normed, &rotation, head_dim)?
            .tensor
            .f_view([groups, sequences, head_dim])?
            .f_transpose(0, 1)?)
    }

    /// The model was trained with fp32 scores, and rounding them would change its choices.
    fn index_scores(&self, queries: &Tensor, keys: &Tensor) -> Result<Tensor> {
        if self.compute.has_cuda_kernels() {
            self.compute.fp32_matmul(queries, &keys.f_tr()?)
        } else {
            Ok(fp32(queries)?.f_mm(&fp32(keys)?.f_tr()?)?)
        }
    }
}

/// Returns each query's best groups, from `scores` of shape `[queries, heads, groups]`. Those from `complete` on come last.
fn best_groups(shape: IndexerShape, scores: &Tensor, complete: &Tensor) -> Result<Tensor> {
    let mut sums = scores.shallow_clone().f_relu_()?.f_sum_dim_intlist(1, false, None)?;
    let groups = Tensor::f_arange(sums.size2()?.1, (Kind::Int64, sums.device()))?;
    let (_, order) = sums
        .f_masked_fill_(&groups.f_ge_tensor(complete)?, f64::NEG_INFINITY)?
        .f_sort_stable(true, 1, true)?;
    Ok(order.f_narrow(1, 0, shape.budget / shape.group)?)
}

/// Returns the value of each bit of a byte, on the device of `like`.
pub(super) fn bit_values(like: &Tensor) -> Result<Tensor> {
    let shifts = Tensor::f_arange(8, (Kind::Uint8, like.device()))?;
    Ok(shifts.f_ones_like()?.f_bitwise_left_shift(&shifts)?)
}
