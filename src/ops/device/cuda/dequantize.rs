//! Launches the dequantisation of weights.

use tch::{Kind, Tensor};

use super::{CudaKernels, THREADS, VECTOR, div_ceil};
use crate::error::Result;
use crate::ops::BlockFormat;
use crate::torch::Argument::Table;
use crate::torch::Grid;

/// A block first copies the levels to shared memory, which this many vectors for each thread repay.
const VECTORS_OF_A_THREAD: i64 = 8;

impl CudaKernels {
    /// Returns the first `elements` values that each row of the bytes in `blocks` encodes. `levels` are those of four-bit codes.
    pub(crate) fn dequantize(
        &self,
        format: BlockFormat,
        blocks: &Tensor,
        elements: i64,
        levels: [f32; 16],
    ) -> Result<Tensor> {
        let rows = blocks.size2()?.0;
        let output = self.empty(&[rows, elements], self.kind)?;
        let (kernel, kind) = match format {
            BlockFormat::Nf4 => ("dequantize_nf4", Kind::Int),
            BlockFormat::Mxfp4 => ("dequantize_mxfp4", Kind::Uint8),
            BlockFormat::Fp8 => ("dequantize_fp8", Kind::Int),
        };
        let words = blocks.f_view_dtype(kind)?;
        let grid = Grid {
            blocks: [div_ceil(elements, VECTORS_OF_A_THREAD * THREADS * VECTOR), rows],
            threads: THREADS,
        };
        // SAFETY: a row of `words` holds whole blocks for at least `elements` values.
        unsafe {
            self.launch(
                kernel,
                grid,
                &[self.matrix(&words, kind)?, Table(levels), self.activations(&output)?],
            )
        }?;
        Ok(output)
    }
}
