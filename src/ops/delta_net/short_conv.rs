//! The short causal convolution of Gated DeltaNet, Mamba-2 and LFM, which reads each token's real predecessors in the pack's trie.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::cache::recurrent::{After, Lineage, RecurrentStates, SavedStates, advancing_rows_upload};
use crate::ops::device::compute::fp32;
use crate::ops::device::cuda::Filter;
use crate::ops::head_share::HeadShare;
use crate::ops::linear::projected::try_map;
use crate::ops::{Activation, Compute, CudaKernels, FastPath, Graph, OpKind, ParamId, Value, Weights};
use crate::pack::{Pack, Upload, index_tensor};

/// The kernels' number for no activation.
const IDENTITY: i32 = -1;
/// Ranks that share a pack divide the channels in blocks of this many, which keeps the kernels' widest loads aligned.
const CHANNEL_BLOCK: i64 = 8;

/// A depthwise convolution along each sequence.
#[derive(Clone, Copy)]
pub(crate) struct ShortConv {
    pub shape: ConvShape,
    /// The weights, of shape `[channels, 1, taps]`.
    pub filter: ParamId,
    pub bias: Option<ParamId>,
    pub activation: Option<Activation>,
    /// The index in the layer of the first channel, if these are one rank's share of its channels.
    pub first_channel: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConvShape {
    pub channels: i64,
    /// The length of the filter, which is at least 2.
    pub taps: i64,
    /// The distance between the tokens that neighbouring taps read.
    pub dilation: i64,
}

/// The order of the rows that the convolution reads: the pack's tokens, a row of zeros, and then the latest inputs of each
/// saved state, newest first.
struct InputRows {
    tokens: usize,
    /// The number of inputs in a saved state.
    history: usize,
    /// The row that precedes each row in its sequence.
    previous: Vec<u32>,
}

impl ConvShape {
    /// Returns the number of earlier inputs that a sequence's state holds.
    pub fn history(self) -> i64 {
        (self.taps - 1) * self.dilation
    }

    pub fn takes_kernels(self, compute: Compute) -> bool {
        compute.takes(FastPath::Recurrence) && self.taps <= CudaKernels::MOST_TAPS
    }

    /// Returns the bytes of the temporaries of the forward pass and of the backward pass.
    pub fn working_bytes(self, compute: Compute, tokens: usize) -> [usize; 2] {
        let elements = tokens * self.channels as usize;
        if self.takes_kernels(compute) {
            return [0, 3 * elements * compute.kind.elt_size_in_bytes()];
        }
        // The portable definition works in fp32, and its backward keeps the gathered input of every tap.
        [16 * elements, 4 * (self.taps as usize + 5) * elements]
    }

    /// Outside a decoding step, the upload has the rows that each earlier tap reads, of shape `[taps - 1, tokens]`, and the rows
    /// that a prefill saves. For the kernels, two more lists invert the first.
    pub fn upload(self, compute: Compute, pack: &Pack) -> Upload<'_> {
        if let Some(step) = pack.decode() {
            return advancing_rows_upload(pack, step);
        }
        Upload::new("the convolution's rows", (self.taps, self.dilation), move || {
            let lineage = Lineage::new(pack);
            let rows = InputRows::new(&lineage, self.history() as usize);
            let (dilation, earlier_taps) = (self.dilation as usize, self.taps as usize - 1);
            let read_at = |&after| rows.history_at(after).skip(dilation - 1).step_by(dilation);
            let read: Vec<_> = lineage.predecessors.iter().flat_map(read_at).collect();
            let mut lists = vec![
                index_tensor(read.iter().copied())?
                    .f_view([rows.tokens as i64, earlier_taps as i64])?
                    .f_tr()?
                    .f_contiguous()?,
                index_tensor(lineage.continued.iter().flat_map(|&(_, after)| rows.history_at(after)))?,
            ];
            if self.takes_kernels(compute) && pack.prefill().is_none() {
                let mut order: Vec<_> = (0..read.len()).collect();
                order.sort_by_key(|&index| read[index]);
                let first_reader = |token| order.partition_point(|&index| read[index] < token) as i32;
                let starts: Vec<_> = (0..=rows.tokens as u32).map(first_reader).collect();
                let reader = |index| {
                    (index / earlier_taps * CudaKernels::MOST_TAPS as usize + index % earlier_taps + 1) as i32
                };
                let readers: Vec<_> = order.into_iter().map(reader).collect();
                lists.extend([Tensor::f_from_slice(&starts)?, Tensor::f_from_slice(&readers)?]);
            }
            Ok(lists)
        })
    }

    /// Returns the rows after the input's last: one of zeros, and then the saved states. A prefill stores its own in `states`.
    fn exchange_states(
        self,
        compute: Compute,
        input: &Tensor,
        pack: &Pack,
        lists: &[Tensor],
        states: Option<&mut RecurrentStates>,
    ) -> Result<Tensor> {
        let mut earlier = Tensor::f_zeros([1, self.channels], (Kind::Float, compute.device))?;
        let Some((prefill, states)) = pack.prefill().zip(states) else { return Ok(earlier) };
        if let Some(values) = states.before(compute, prefill)?.values {
            earlier = Tensor::f_cat(&[earlier, values.f_flatten(0, 1)?], 0)?;
        }
        let latest = Tensor::f_cat(&[&fp32(input)?, &earlier], 0)?.f_index_select(0, &lists[1])?;
        let keys = Lineage::new(pack).continued.iter().map(|&(key, _)| key).collect();
        let values = Some(latest.f_view([-1, self.history(), self.channels])?);
        states.store(compute, prefill, SavedStates { keys, values })?;
        Ok(earlier)
    }
}

impl ShortConv {
    /// Returns the rows of a parameter or a gradient that belong to this convolution's channels.
    fn own_rows(self, of_all_channels: &Tensor) -> Result<Tensor> {
        Ok(of_all_channels.f_narrow(0, self.first_channel, self.shape.channels)?)
    }

    fn for_kernels(self, weights: &Weights) -> Result<Filter> {
        Ok(Filter {
            weights: self.own_rows(&weights.value(self.filter)?)?.f_view([-1, self.shape.taps])?,
            biases: self.bias.map(|bias| self.own_rows(&weights.value(bias)?)).transpose()?,
            function: self.activation.map_or(IDENTITY, |activation| activation as i32),
        })
    }
}

impl Graph<'_> {
    pub fn short_conv(&mut self, input: &Value, conv: ShortConv, pack: &Pack) -> Result<Value> {
        let block = if conv.shape.channels % CHANNEL_BLOCK == 0 { CHANNEL_BLOCK } else { 1 };
        let blocks = conv.shape.channels / block;
        let Some(shared) = self.shared_heads(blocks, blocks, pack)? else {
            return self.short_conv_of_channels(input, conv, pack);
        };
        let own = HeadShare::in_pack(blocks, blocks, pack);
        let shape = ConvShape { channels: block * own.head_count(), ..conv.shape };
        let input = self.tokens_to_heads(input, shared.of_heads(block))?;
        let output = self.short_conv_of_channels(
            &input,
            ShortConv { shape, first_channel: block * own.heads.start, ..conv },
            pack,
        )?;
        self.heads_to_tokens(&output, shared.of_results(block))
    }

    /// Does what `short_conv` does, for all of a pack's tokens.
    fn short_conv_of_channels(&mut self, input: &Value, conv: ShortConv, pack: &Pack) -> Result<Value> {
        let (compute, shape) = (self.compute, conv.shape);
        let lists = self.uploaded(shape.upload(compute, pack))?;
        if let Some(kernels) = compute.fused(FastPath::Recurrence)
            && shape.takes_kernels(compute)
        {
            return self.fused_short_conv(kernels, input, conv, pack, lists);
        }

        let filter = self.parameter(conv.filter)?;
        let bias = match conv.bias {
            Some(bias) => self.parameter(bias)?,
            None => Value::constant(Tensor::f_zeros([1], (Kind::Float, compute.device))?),
        };
        let finish = move |sum: Tensor| match conv.activation {
            Some(activation) => compute.activation(&activation.apply(&sum)?),
            None => compute.activation(&sum),
        };
        if pack.is_decoding() {
            let latest = self.weights.cache()?.convolution.first_slots(pack.tokens.len())?;
            let window = shift_in(&input.tensor, &lists[0], latest)?.f_slice(1, 0, None, shape.dilation)?;
            let taps = filter.tensor.f_flatten(0, 1)?.f_tr()?.f_flip(0)?;
            return Ok(Value::constant(finish(
                window.f_mul(&taps)?.f_sum_dim_intlist(1, false, None)?.f_add(&bias.tensor)?,
            )?));
        }

        let earlier = self.earlier_rows(shape, input, pack, &lists)?;
        self.derived([input, &filter, &bias], move |[input, filter, bias]| {
            let taps = conv.own_rows(filter)?.f_flatten(0, 1)?.f_tr()?.f_contiguous()?.f_unbind(0)?;
            let bias = if conv.bias.is_some() { &conv.own_rows(bias)? } else { bias };
            let all_rows = Tensor::f_cat(&[&fp32(input)?, &earlier], 0)?;
            let mut sum = bias.f_addcmul(input, &taps[taps.len() - 1])?;
            for (tap, rows) in taps.iter().rev().skip(1).zip(lists[0].f_unbind(0)?) {
                sum = sum.f_addcmul(&compute.gather_rows(&all_rows, &rows)?, tap)?;
            }
            finish(sum)
        })
    }

    fn earlier_rows(&self, shape: ConvShape, input: &Value, pack: &Pack, lists: &[Tensor]) -> Result<Tensor> {
        let mut cache = pack.prefill().map(|_| self.weights.cache()).transpose()?;
        shape.exchange_states(
            self.compute,
            &input.tensor,
            pack,
            lists,
            cache.as_mut().map(|cache| &mut cache.convolution),
        )
    }

    fn fused_short_conv(
        &mut self,
        kernels: CudaKernels,
        input: &Value,
        conv: ShortConv,
        pack: &Pack,
        lists: Rc<[Tensor]>,
    ) -> Result<Value> {
        let filter = conv.for_kernels(self.weights)?;
        if pack.is_decoding() {
            let latest = self.weights.cache()?.convolution.first_slots(pack.tokens.len())?;
            return Ok(Value::constant(kernels.short_conv_step(
                &input.tensor,
                &filter,
                &lists[0],
                &latest,
            )?));
        }
        let earlier =
            pack.prefill().map(|_| self.earlier_rows(conv.shape, input, pack, &lists)).transpose()?;
        let saved = input.tensor.shallow_clone();
        let output = kernels.short_conv(&saved, &filter, &lists[0], earlier.as_ref())?;
        Ok(self.record(OpKind::Elementwise, output, &[input], move |gradient, weights| {
            let sums = [weights.gradient(conv.filter), conv.bias.and_then(|bias| weights.gradient(bias))];
            let sums = try_map(sums, |sum| sum.map(|sum| conv.own_rows(&sum)).transpose())?;
            let lists = [&lists[0], &lists[2], &lists[3]];
            Ok(vec![kernels.short_conv_backward(
                &saved,
                &conv.for_kernels(weights)?,
                lists,
                gradient,
                sums,
            )?])
        }))
    }
}

/// Returns one new input of each sequence before its `latest` ones, which are newest first, and shifts it into those that advance.
fn shift_in(input: &Tensor, advances: &Tensor, mut latest: Tensor) -> Result<Tensor> {
    let window = Tensor::f_cat(&[&fp32(input)?.f_unsqueeze(1)?, &latest], 1)?;
    let shifted = window.f_narrow(1, 0, latest.size3()?.1)?;
    latest.f_copy_(&shifted.f_where_self(&advances.f_unsqueeze(2)?, &latest)?)?;
    Ok(window)
}

impl InputRows {
    fn new(lineage: &Lineage, history: usize) -> Self {
        let mut rows = Self { tokens: lineage.predecessors.len(), history, previous: Vec::new() };
        let zeros = rows.row(After::Nothing);
        let mut previous: Vec<_> = lineage.predecessors.iter().map(|&after| rows.row(after)).collect();
        previous.push(zeros);
        for newest in (0..lineage.saved_states).map(|index| rows.row(After::Saved(index))) {
            previous.extend((newest + 1..newest + history as u32).chain([zeros]));
        }
        rows.previous = previous;
        rows
    }

    fn row(&self, after: After) -> u32 {
        match after {
            After::Token(token) => token as u32,
            After::Nothing => self.tokens as u32,
            After::Saved(index) => (self.tokens + 1 + index * self.history) as u32,
        }
    }

    /// Yields the rows of the latest inputs at a point of a sequence, newest first.
    fn history_at(&self, after: After) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(self.row(after)), |&row| Some(self.previous[row as usize]))
            .take(self.history)
    }
}
