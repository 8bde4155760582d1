//! Launches the attention of a decoding step.

use tch::{Kind, Tensor};

use super::Parameter::{self, Float, Int, Null};
use super::{TritonKernels, VECTOR, tensors};
use crate::error::Result;
use crate::ops::Heads;
use crate::pack::PAGE_TOKENS;

/// These three are constants of the kernels too.
const QUERY_HEADS_IN_A_BLOCK: usize = 16;
const MOST_SPLITS: usize = 32;
const MERGED_COLUMNS: usize = 128;
const WIDEST_HEAD: i64 = 512;
/// Sequences are split until the grid has this many blocks, which is a few for each multiprocessor of a large GPU.
const WANTED_BLOCKS: usize = 512;
/// They are also split so that no block reads more tokens than this, or one long sequence would hold up a whole step.
const LONGEST_SPLIT: usize = 2048;

impl TritonKernels {
    pub(in crate::ops) fn has_paged_attention(heads: Heads) -> bool {
        heads.head_dim % VECTOR == 0 && heads.head_dim <= WIDEST_HEAD
    }

    /// `keys` and `values` are a layer's whole cache. The last three tensors are those of its `PageTables`.
    pub(in crate::ops) fn paged_attention(
        &self,
        [query, keys, values]: [&Tensor; 3],
        heads: Heads,
        sinks: Option<&Tensor>,
        [pages, starts, ends]: [&Tensor; 3],
    ) -> Result<Tensor> {
        let (sequences, table_width) = pages.size2()?;
        let group = heads.query / heads.key_value;
        let blocks =
            (sequences * heads.key_value) as usize * (group as usize).div_ceil(QUERY_HEADS_IN_A_BLOCK);
        let for_length = (table_width as usize * PAGE_TOKENS).div_ceil(LONGEST_SPLIT);
        let splits = WANTED_BLOCKS.div_ceil(blocks).max(for_length).min(MOST_SPLITS) as i64;

        let query = query.f_contiguous()?;
        let output = query.f_empty_like()?;
        let split_log_sums =
            Tensor::f_empty([sequences, heads.query, splits], (Kind::Float, query.device()))?;
        let split_outputs =
            Tensor::f_empty([sequences, heads.query, splits, heads.head_dim], (Kind::Float, query.device()))?;
        let of_splits = [
            ("split_outputs", Parameter::Tensor(&split_outputs)),
            ("split_log_sums", Parameter::Tensor(&split_log_sums)),
        ];
        let head_vectors = ("head_vectors", Int(heads.head_dim / VECTOR));

        let inputs = [
            ("query", &query),
            ("keys", keys),
            ("values", values),
            ("pages", pages),
            ("starts", starts),
            ("ends", ends),
        ];
        let settings = [
            ("table_width", Int(table_width)),
            ("key_heads", Int(heads.key_value)),
            ("group", Int(group)),
            head_vectors,
            ("scale", Float(heads.scale)),
            ("soft_cap", Float(heads.soft_cap.unwrap_or(0.0))),
        ];
        let arguments = [&tensors(inputs)[..], &of_splits, &settings].concat();
        let widths: &[i64] = if self.kind == Kind::Float { &[128] } else { &[64, 128, 256] };
        let columns =
            widths.iter().copied().find(|&columns| columns >= heads.head_dim).unwrap_or(WIDEST_HEAD);
        // SAFETY: the tables name pages of this cache, and no sequence reaches beyond its table.
        unsafe { self.launch(&format!("paged_attention_{columns}"), [blocks as i64, splits], &arguments) }?;

        // A view of fp32 weights need not be aligned.
        let sinks =
            sinks.map(|sinks| sinks.f_to_dtype(Kind::Float, false, self.kind == Kind::Float)).transpose()?;
        let others = [
            ("sinks", sinks.as_ref().map_or(Null, Parameter::Tensor)),
            ("output", Parameter::Tensor(&output)),
            ("splits", Int(splits)),
            head_vectors,
            ("sink_count", Int(if sinks.is_some() { heads.query } else { 0 })),
        ];
        let grid = [sequences * heads.query, (heads.head_dim as usize).div_ceil(MERGED_COLUMNS) as i64];
        // SAFETY: the output has the shape of the query, and there is a sink for each query head or none.
        unsafe { self.launch("merge_splits", grid, &[&of_splits[..], &others].concat()) }?;
        Ok(output)
    }
}
