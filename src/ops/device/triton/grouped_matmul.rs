//! Launches the matmuls of rows that are sorted by expert. `ends` has the row after each expert's last.

use tch::Tensor;

use super::Parameter::{self, Int, Strided};
use super::{TritonKernels, VECTOR};
use crate::error::Result;

/// This is a constant of the kernels too.
const TILE: usize = 128;

impl TritonKernels {
    /// Multiplies each expert's rows by its matrix. `matrices` has the shape `[experts, inputs, outputs]`, and may be a transposed view.
    pub(in crate::ops) fn grouped_matmul(
        &self,
        rows: &Tensor,
        matrices: &Tensor,
        ends: &Tensor,
    ) -> Result<Tensor> {
        let (experts, inputs, outputs) = matrices.size3()?;
        let is_transposed = matrices.stride()[2] != 1;
        let stored = if is_transposed { matrices.f_mt()? } else { matrices.shallow_clone() };
        let stored = stored.f_view([experts, -1])?;
        let (rows, count) = (rows.f_contiguous()?, rows.size2()?.0);
        let output = rows.f_new_empty([count, outputs], (self.kind, rows.device()))?;
        let arguments = [
            ("rows", Parameter::Tensor(&rows)),
            ("matrices", Strided(&stored)),
            ("ends", Parameter::Tensor(ends)),
            ("output", Parameter::Tensor(&output)),
            ("experts", Int(experts)),
            ("input_vectors", Int(inputs / VECTOR)),
            ("output_vectors", Int(outputs / VECTOR)),
            ("matrix_vectors", Int(stored.stride()[0] / VECTOR)),
        ];
        // Each expert that has rows may end in a partial tile.
        let row_tiles = count / TILE as i64 + experts.min(count);
        let kernel = if is_transposed { "grouped_matmul_transposed" } else { "grouped_matmul_plain" };
        // SAFETY: the last end is the number of rows, and there is a matrix for each end.
        unsafe { self.launch(kernel, [row_tiles * tiles(outputs), 1], &arguments) }?;
        Ok(output)
    }

    /// Adds `left.T @ right` over each expert's rows to its matrix in the fp32 `sums`.
    pub(in crate::ops) fn add_outer_products(
        &self,
        sums: &Tensor,
        left: &Tensor,
        right: &Tensor,
        ends: &Tensor,
    ) -> Result<()> {
        let (experts, height, width) = sums.size3()?;
        let (sums, left, right) = (sums.f_view([experts, -1])?, left.f_contiguous()?, right.f_contiguous()?);
        let arguments = [
            ("left", Parameter::Tensor(&left)),
            ("right", Parameter::Tensor(&right)),
            ("ends", Parameter::Tensor(ends)),
            ("sums", Strided(&sums)),
            ("left_vectors", Int(height / VECTOR)),
            ("right_vectors", Int(width / VECTOR)),
            ("matrix_vectors", Int(sums.stride()[0] / VECTOR)),
        ];
        // SAFETY: the last end is the number of rows, and there is a sum for each end.
        unsafe { self.launch("grouped_outer_products", [tiles(height) * tiles(width), experts], &arguments) }
    }
}

fn tiles(size: i64) -> i64 {
    (size as usize).div_ceil(TILE) as i64
}
