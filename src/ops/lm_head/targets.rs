//! A pack's targets, in the forms in which the LM head reads them on the device.

use std::borrow::Cow;

use tch::Tensor;

use super::limits::LogitLimits;
use crate::ops::device::cuda::SortedTargets;
use crate::ops::{Compute, FastPath};
use crate::pack::{HeadOutput, Target, Upload, index_tensor};

/// The shape of the LM head's matmul in one pass.
#[derive(Clone, Copy)]
pub(crate) struct LogitsShape {
    pub rows: i64,
    pub hidden_size: i64,
    pub vocabulary: i64,
}

/// Returns the uploads that `Graph::lm_head` reads.
pub(crate) fn lm_head_uploads<'pass>(
    compute: Compute,
    targets: Cow<'pass, [Target]>,
    shape: LogitsShape,
    head_output: HeadOutput,
) -> Vec<Upload<'pass>> {
    let mut uploads = vec![target_rows(targets.clone())];
    if !matches!(head_output, HeadOutput::Logits | HeadOutput::Hidden | HeadOutput::Divergence(_)) {
        uploads.push(match compute.fused(FastPath::Head) {
            Some(_) => targets_by_row(targets, shape.rows),
            None => {
                let chunk_size = LogitLimits::new(compute).chunk_size(shape.rows, shape.hidden_size);
                targets_by_chunk(targets, chunk_size, shape.vocabulary)
            }
        });
    }
    uploads
}

/// Returns the upload of the row of hidden states that predicts each target.
pub(crate) fn target_rows(targets: Cow<'_, [Target]>) -> Upload<'_> {
    Upload::of_indices("the targets' rows", move || {
        targets.iter().map(|target| target.after).collect::<Vec<_>>()
    })
}

/// Returns the upload of the tensor that `SortedTargets::new` takes.
pub(super) fn targets_by_row(targets: Cow<'_, [Target]>, rows: i64) -> Upload<'_> {
    Upload::new("the targets by row", rows, move || {
        Ok(vec![Tensor::f_from_slice(&SortedTargets::lists(&targets, rows))?])
    })
}

/// Returns the upload of two lists for each chunk of the vocabulary: the indices of the targets whose tokens lie in it, and
/// their positions in its flattened logits.
pub(super) fn targets_by_chunk(targets: Cow<'_, [Target]>, chunk_size: i64, vocabulary: i64) -> Upload<'_> {
    Upload::new("the targets by chunk", chunk_size, move || {
        let (chunk_size, vocabulary) = (chunk_size as u32, vocabulary as u32);
        let mut lists = vec![[Vec::new(), Vec::new()]; vocabulary.div_ceil(chunk_size) as usize];
        for (index, target) in (0..).zip(targets.iter()) {
            let first = target.token / chunk_size * chunk_size;
            let [indices, cells] = &mut lists[(first / chunk_size) as usize];
            indices.push(index);
            cells.push(target.after * chunk_size.min(vocabulary - first) + target.token - first);
        }
        lists.into_iter().flatten().map(index_tensor).collect()
    })
}
