//! Matmuls of a few rows with a weight matrix, as in generation.
//!
//! Packing the weights would cost more than using them, so the operands swap roles: the rows are packed, the
//! weights are read once in place, and the result is transposed. Each sum runs in the same order as in a larger
//! matmul, so a row's result does not depend on the batch size.

use tch::{Device, Kind, Tensor};

use super::panels::{LeftOperand, MatmulSize, transposed};
use super::{Cpu, SharedOutput};
use crate::error::Result;
use crate::torch::{floats_mut, for_each_with_scratch};

pub(super) const FEW_ROWS: usize = 128;
const COLUMNS_IN_A_BLOCK: usize = 48;

impl Cpu {
    /// Computes `out = rows @ weights.T`. Each operand comes with its row stride, and the inner dimension is
    /// summed in parts of `depth`.
    pub(super) fn matmul_of_few_rows(
        self,
        out: &mut [f32],
        size: MatmulSize,
        depth: usize,
        (rows, row_stride): (&[f32], usize),
        (weights, weight_stride): (&[f32], usize),
    ) -> Result<()> {
        let cpu = self.fitting(size.rows);
        let out = SharedOutput::new(out);
        let width = cpu.padded(size.rows);
        let mut packed = Tensor::f_empty([(width * size.depth) as i64], (Kind::Float, Device::Cpu))?;
        let parts =
            floats_mut::<f32>(&mut packed)?.chunks_mut(width * depth).enumerate().map(|(index, packed)| {
                let first = index * depth;
                let depth = packed.len() / width;
                (
                    first,
                    depth,
                    cpu.pack_columns(packed, depth, size.rows, |row| &rows[row * row_stride + first..]),
                )
            });
        let parts: Vec<_> = parts.collect();

        let blocks = (0..size.columns).step_by(COLUMNS_IN_A_BLOCK);
        for_each_with_scratch(blocks, COLUMNS_IN_A_BLOCK * width, |column, sums| {
            let count = COLUMNS_IN_A_BLOCK.min(size.columns - column);
            for &(first, depth, panels) in &parts {
                let left = LeftOperand {
                    streams: true,
                    ..LeftOperand::rows(&weights[column * weight_stride + first..], weight_stride)
                };
                cpu.multiply(
                    MatmulSize { rows: count, columns: width, depth },
                    left,
                    panels,
                    sums,
                    width,
                    first > 0,
                );
            }
            cpu.vectorized(
                #[inline(always)]
                || {
                    write_transposed(sums, width, size.rows, count, |row| {
                        // SAFETY: each block of columns is given to one thread.
                        unsafe { out.part(row * size.columns + column, count) }
                    })
                },
            );
        })
    }
}

/// Writes `sums`, of shape `[columns, width]`, to the first `rows` rows of the output, in blocks of eight by eight.
#[inline(always)]
fn write_transposed<'out>(
    sums: &[f32],
    width: usize,
    rows: usize,
    columns: usize,
    out_row: impl Fn(usize) -> &'out mut [f32],
) {
    let whole = columns - columns % 8;
    for first_row in (0..rows).step_by(8) {
        for column in (0..whole).step_by(8) {
            let mut block = [[0.0; 8]; 8];
            for (index, part) in block.iter_mut().enumerate() {
                part.copy_from_slice(&sums[(column + index) * width + first_row..][..8]);
            }
            for (row, values) in (first_row..rows).zip(transposed(block)) {
                out_row(row)[column..][..8].copy_from_slice(&values);
            }
        }
    }
    for column in whole..columns {
        for row in 0..rows {
            out_row(row)[column] = sums[column * width + row];
        }
    }
}
