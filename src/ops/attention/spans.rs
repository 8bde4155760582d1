//! Attention with zrl's own Triton kernels, for what FlashAttention lacks: a soft cap, heads wider than 256, or a selection of keys.
//!
//! No key is copied. A span says which consecutive queries attend to which consecutive keys, and a block lists the spans that one
//! program of a kernel walks through.

use std::ops::Range;

use tch::Tensor;

use super::flash;
use super::key_layout::{owner_of, runs_of};
use crate::error::Result;
use crate::ops::device::triton::TrieAttention;
use crate::ops::linear::projected::try_map;
use crate::ops::{Compute, FastPath, Graph, Heads, OpKind, TritonKernels, Value};
use crate::pack::{Pack, Segment, Upload};

/// The queries of one segment, with one run of their keys.
#[derive(Clone)]
struct Span {
    queries: Range<usize>,
    keys: Range<usize>,
    /// The positions in their sequence of the first query and of the first key.
    positions: [usize; 2],
}

/// The keys that each query attends to, among those that the causal mask leaves it.
pub(in crate::ops) struct KeySelection {
    /// A row of bytes for each query, with a bit for each `step` positions of its sequence. The lowest bit comes first.
    pub bits: Tensor,
    pub step: i64,
}

/// The rows that a kernel's blocks are made of.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Queries,
    Keys,
}

/// Returns whether the kernels can attend with these heads.
pub(in crate::ops) fn is_supported(compute: Compute, heads: Heads) -> bool {
    compute.takes(FastPath::TrieAttention)
        && TritonKernels::has_trie_attention(heads)
        && !heads.sees_whole_images
}

/// Returns whether a layer that selects no keys attends with the kernels.
pub(crate) fn takes_trie_attention(compute: Compute, heads: Heads) -> bool {
    is_supported(compute, heads) && !flash::is_supported(compute, heads)
}

/// Returns the upload of `TrieAttention::tables`. A prefill has no backward pass, and so only the first two.
pub(super) fn spans_upload(kernels: TritonKernels, pack: &Pack, heads: Heads) -> Upload<'_> {
    Upload::new("attention's spans", heads.head_dim, move || {
        let [of_forward, of_queries, of_keys] = kernels.rows_of_attention(heads)?;
        let by_query: Vec<_> = pack.segments.iter().map(|segment| spans_of(pack, segment)).collect();
        let mut all = Vec::from(tables(pack, &by_query, Side::Queries, of_forward)?);
        if pack.prefill().is_none() {
            let mut by_key = vec![Vec::new(); pack.segments.len()];
            for span in by_query.iter().flatten() {
                let [first, last] =
                    [span.keys.start, span.keys.end - 1].map(|key| owner_of(&pack.segments, key));
                by_key[first..=last].iter_mut().for_each(|spans| spans.push(span.clone()));
            }
            all.extend(tables(pack, &by_query, Side::Queries, of_queries)?);
            all.extend(tables(pack, &by_key, Side::Keys, of_keys)?);
        }
        Ok(all)
    })
}

fn spans_of(pack: &Pack, segment: &Segment) -> Vec<Span> {
    let keys = &pack.keys[segment.keys.clone()];
    let (ancestors, own) = keys.split_at(keys.len() - segment.tokens.len());
    let mut position = 0;
    let span = |keys: Range<usize>| {
        let positions = [ancestors.len(), position];
        position += keys.len();
        Span { queries: segment.tokens.clone(), keys, positions }
    };
    [runs_of(ancestors), runs_of(own)].concat().into_iter().map(span).collect()
}

/// Returns the blocks of so many `rows` into which the segments fall, and the spans of all segments.
fn tables(pack: &Pack, by_segment: &[Vec<Span>], side: Side, rows: usize) -> Result<[Tensor; 2]> {
    let (mut blocks, mut spans) = (Vec::new(), Vec::new());
    for (Segment { tokens, .. }, own) in pack.segments.iter().zip(by_segment) {
        for first in tokens.clone().step_by(rows) {
            let block = [first, tokens.end.min(first + rows), spans.len(), spans.len() + own.len()];
            blocks.push(block.map(|index| index as i32));
        }
        for Span { queries, keys, positions } in own {
            let ranges = [queries.start, queries.end, keys.start, keys.end].map(|row| row as i32);
            spans.push(
                [&ranges[..], &[positions[0] as i32 - ranges[0], positions[1] as i32 - ranges[2]]].concat(),
            );
        }
    }
    // A GPU starts its programs in order, so those with the longest walk go first: late queries, and early keys.
    blocks.sort_by_key(|block| pack.positions[block[0] as usize]);
    if side == Side::Queries {
        blocks.reverse();
    }
    Ok([
        Tensor::f_from_slice(blocks.as_flattened())?.f_view([blocks.len() as i64, 4])?,
        Tensor::f_from_slice(&spans.concat())?,
    ])
}

impl Graph<'_> {
    pub(super) fn attend_by_spans(
        &mut self,
        kernels: TritonKernels,
        inputs: [&Value; 3],
        heads: Heads,
        selection: Option<KeySelection>,
        pack: &Pack,
    ) -> Result<Value> {
        let attention = TrieAttention {
            kernels,
            heads,
            inputs: try_map(inputs, |input| Ok(input.tensor.f_contiguous()?))?,
            tables: self.uploaded(spans_upload(kernels, pack, heads))?,
            selection: selection.map(|KeySelection { bits, step }| (bits, step)),
        };
        let sinks = heads.copy_of_sinks(self.weights)?;
        let results = attention.forward(sinks.as_ref())?;
        Ok(self.record(OpKind::Attention, results[0].shallow_clone(), &inputs, move |gradient, weights| {
            let (gradients, projections) = attention.backward(&results, gradient)?;
            if let Some((sinks, mut sum)) = sinks.zip(heads.gradient_of_sinks(weights)?) {
                let of_tokens = sinks.f_sub(&results[1])?.f_exp_()?.f_mul_(&projections)?;
                let _ = sum.f_sub_(&of_tokens.f_sum_dim_intlist(0, false, None)?)?;
            }
            Ok(gradients)
        }))
    }
}
