//! How many logits the LM head holds at once, and the memory that they take.

use tch::Kind;

use crate::ops::{Compute, FastPath};
use crate::pack::PackBound;

/// A chunk is small enough for a CPU's cache, and on a GPU large enough to keep the device busy.
const LOGITS_IN_A_CHUNK_ON_CPU: i64 = 1 << 21;
const LOGITS_IN_A_CHUNK_ON_GPU: i64 = 1 << 26;
/// A chunk is a multiple of this many tokens, which splits evenly into the blocks of a matmul.
const CHUNK_UNIT: i64 = 384;
/// Chunks are kept for the backward pass up to this many logits of a pack, however many ranks share it. The rest are recomputed.
const LOGITS_KEPT: i64 = 1 << 26;

/// The limits on how many logits exist at once.
#[derive(Clone, Copy)]
pub(in crate::ops) struct LogitLimits {
    pub per_chunk: i64,
    /// The most logits that are kept for the backward pass.
    pub kept: i64,
}

impl LogitLimits {
    /// Returns the number of the vocabulary's tokens in a chunk. With fewer rows than the hidden size, the chunk's part of the
    /// matrix's gradient is larger than its logits, and sets the limit.
    pub fn chunk_size(self, rows: i64, hidden_size: i64) -> i64 {
        (self.per_chunk / rows.max(hidden_size) / CHUNK_UNIT).max(1) * CHUNK_UNIT
    }

    pub fn new(compute: Compute) -> Self {
        Self { per_chunk: logits_in_a_chunk(compute), kept: LOGITS_KEPT }
    }

    pub fn shared_by(self, context_ranks: usize) -> Self {
        Self { kept: self.kept / context_ranks as i64, ..self }
    }
}

pub(in crate::ops) fn logits_in_a_chunk(compute: Compute) -> i64 {
    if compute.device.is_cuda() { LOGITS_IN_A_CHUNK_ON_GPU } else { LOGITS_IN_A_CHUNK_ON_CPU }
}

/// The memory that the head needs for its logits, in bytes.
pub(crate) struct LogitBytes {
    /// The logits that are kept for the backward pass.
    pub kept: usize,
    /// The most that the forward pass holds beside those.
    pub forward: usize,
    /// The most that the backward pass holds beside those, which in bf16 may include a rounded copy of a chunk's gradient.
    pub backward: usize,
    /// The fp32 temporary in which bf16 matmuls compute a chunk of the LM head's gradient.
    pub vocab_matrix_gradient: usize,
    /// The logits of one chunk.
    pub chunk: usize,
}

impl LogitBytes {
    /// Returns the share of this many logits that the backward pass computes again.
    pub fn recomputed_share(logits: f64) -> f64 {
        1.0 - LOGITS_KEPT as f64 / logits.max(LOGITS_KEPT as f64)
    }

    pub fn new(compute: Compute, pack: PackBound, width: usize, vocabulary: usize) -> Self {
        let rows = pack.tokens;
        let per_chunk = logits_in_a_chunk(compute) as usize;
        let all = rows * vocabulary;
        let kept = all.min(LOGITS_KEPT as usize / pack.context_ranks);
        let chunk = all.min(per_chunk.max(rows * CHUNK_UNIT as usize));
        // Each chunk leaves three fp32 statistics for each row.
        let summaries = 3 * 4 * rows * all.div_ceil(chunk.max(1));
        let needs_copy = |path| usize::from(compute.kind == Kind::BFloat16 && !compute.takes(path));
        Self {
            chunk: 4 * chunk,
            kept: 4 * kept,
            forward: 4 * chunk.min(all - kept) + summaries,
            backward: needs_copy(FastPath::Head) * 2 * chunk,
            vocab_matrix_gradient: needs_copy(FastPath::Matmuls)
                * 4
                * width
                * vocabulary.min(per_chunk / rows.max(width)),
        }
    }
}
