//! Multithreaded matmul in fp32. The right operand may be bf16, and is upcast as it is packed.

use tch::{Device, Kind, Tensor};

use super::few_rows::FEW_ROWS;
use super::panels::{LeftOperand, MatmulSize, prefetch};
use super::tile::ROWS;
use super::{Cpu, SharedOutput, for_kind};
use crate::error::{Error, Result};
use crate::torch::{Float, floats, floats_mut, for_each, for_each_with_scratch, span};

/// The most of the inner dimension that is summed at once. Six rows of this depth fit in the L1 cache, and a
/// packed block in L2.
const MAX_DEPTH: usize = 576;
const COLUMNS_IN_A_BLOCK: usize = 48;
/// A transposed left operand is packed this many tiles at a time, which span three cache lines.
const TILES_IN_A_STRIP: usize = 8;

/// A view of a row-major or column-major matrix.
struct Matrix<'tensor, T> {
    values: &'tensor [T],
    /// The stride between rows, or between columns if the matrix is transposed.
    stride: usize,
    is_transposed: bool,
}

impl<'tensor, T: Float> Matrix<'tensor, T> {
    fn of(tensor: &'tensor Tensor) -> Result<Self> {
        let (stride, is_transposed) = match (tensor.size2()?, &tensor.stride()[..]) {
            (_, &[stride, 1]) | ((_, 1), &[stride, _]) => (stride, false),
            (_, &[1, stride]) | ((1, _), &[_, stride]) => (stride, true),
            _ => {
                return Err(Error::Failure("a matmul operand is contiguous in neither dimension".into()));
            }
        };
        Ok(Self { values: span(tensor)?, stride: stride as usize, is_transposed })
    }
}

impl Cpu {
    /// Computes `out = left @ right`, or `out += left @ right` if `accumulate` is set. `out` and `left` must be fp32.
    pub(in crate::ops) fn matmul(
        self,
        out: &mut Tensor,
        left: &Tensor,
        right: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let (rows, depth) = left.size2()?;
        let (inner, columns) = right.size2()?;
        if inner != depth || out.size2()? != (rows, columns) || left.numel() * right.numel() == 0 {
            return Err(Error::Failure("a matmul's operands are empty or have mismatched shapes".into()));
        }
        let size = MatmulSize { rows: rows as usize, columns: columns as usize, depth: depth as usize };
        let left = Matrix::of(left)?;
        let mut packed = None;

        if size.rows <= FEW_ROWS
            && !accumulate
            && !left.is_transposed
            && right.f_kind()? == Kind::Float
            && let Matrix { values, stride, is_transposed: true } = Matrix::of(right)?
        {
            let out = floats_mut(out)?;
            let depth = part_of_depth(size);
            return self.matmul_of_few_rows(out, size, depth, (left.values, left.stride), (values, stride));
        }

        let left = if left.is_transposed {
            let values = floats(packed.insert(self.pack_left(&left, size)?))?;
            LeftOperand {
                values,
                tile_step: ROWS * size.depth,
                row_step: 1,
                depth_step: ROWS,
                streams: false,
            }
        } else {
            LeftOperand::rows(left.values, left.stride)
        };
        for_kind!(right.f_kind()?, self.by_blocks(floats_mut(out)?, size, left, right, accumulate))
    }

    /// Splits the output into blocks, and computes each block on one thread.
    fn by_blocks<T: Float>(
        self,
        out: &mut [f32],
        size: MatmulSize,
        left: LeftOperand,
        right: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let out = SharedOutput::new(out);
        let right = Matrix::<T>::of(right)?;
        let threads = tch::get_num_threads() as usize;
        let width = self.padded(COLUMNS_IN_A_BLOCK);
        let depth = part_of_depth(size);
        // If the columns alone would leave threads idle, the rows are split too, and each part packs its
        // columns again.
        let across = size.columns.div_ceil(width);
        let down = (1..=threads)
            .find(|down| (across * down).is_multiple_of(threads) || across * down >= 6 * threads)
            .unwrap_or(1);
        let height = size.rows.div_ceil(down).next_multiple_of(ROWS);
        let blocks = (0..across * size.rows.div_ceil(height))
            .map(|block| (block / across * height, block % across * width));

        for_each_with_scratch(blocks, width * depth, |(row, column), scratch| {
            for step in (0..size.depth).step_by(depth) {
                let part = MatmulSize {
                    rows: height.min(size.rows - row),
                    columns: width.min(size.columns - column),
                    depth: depth.min(size.depth - step),
                };
                let panels = if right.is_transposed {
                    self.pack_columns(scratch, part.depth, part.columns, |index| {
                        &right.values[(column + index) * right.stride + step..]
                    })
                } else {
                    self.pack_rows(scratch, part.depth, part.columns, |index| {
                        &right.values[(step + index) * right.stride + column..]
                    })
                };
                let left = LeftOperand { values: &left.values[left.offset_of(row, step)..], ..left };
                // SAFETY: each block is given to one thread, and no two overlap.
                unsafe {
                    self.multiply_into(
                        part,
                        left,
                        panels,
                        (out, row * size.columns + column, size.columns),
                        accumulate || step > 0,
                    )
                }
            }
        })
    }

    /// Packs a transposed left operand as `[tiles, depth, ROWS]`. If it were read in place, each step of the
    /// inner dimension would cost a cache line.
    fn pack_left(self, left: &Matrix<f32>, MatmulSize { rows, depth, .. }: MatmulSize) -> Result<Tensor> {
        let mut packed =
            Tensor::f_empty([(rows.next_multiple_of(ROWS) * depth) as i64], (Kind::Float, Device::Cpu))?;
        let height = TILES_IN_A_STRIP * ROWS;
        for_each(
            floats_mut::<f32>(&mut packed)?.chunks_mut(height * depth).enumerate(),
            |(strip, packed)| {
                let first = strip * height;
                let packed = packed.as_chunks_mut::<ROWS>().0;
                let source =
                    |step: usize| &left.values[step * left.stride + first..][..height.min(rows - first)];
                for step in 0..depth {
                    prefetch(source((step + 8).min(depth - 1)));
                    let (tiles, rest) = source(step).as_chunks::<ROWS>();
                    for (tile, values) in tiles.iter().enumerate() {
                        packed[tile * depth + step] = *values;
                    }
                    if !rest.is_empty() {
                        packed[tiles.len() * depth + step][..rest.len()].copy_from_slice(rest);
                    }
                }
            },
        )?;
        Ok(packed)
    }
}

/// Returns the length of the equal parts, of at most `MAX_DEPTH`, into which the inner dimension is split.
fn part_of_depth(size: MatmulSize) -> usize {
    size.depth.div_ceil(size.depth.div_ceil(MAX_DEPTH))
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::ops::random;

    #[test]
    fn every_size_and_layout_matches_libtorchs_matmul() {
        let Some(cpu) = Cpu::detect() else { return };
        let matrix = |key, rows: i64, columns: i64, is_transposed: bool| {
            // The matrix is a slice of a larger one, so its stride differs from its width.
            let (major, minor) = if is_transposed { (columns, rows) } else { (rows, columns) };
            let part = random::normal(key, 0..(major * (minor + 3)) as usize, 1.0)
                .unwrap()
                .view([major, -1])
                .narrow(1, 2, minor);
            if is_transposed { part.tr() } else { part }
        };
        for (rows, depth, columns) in [
            (1, 1, 1),
            (6, 8, 16),
            (5, 1, 9),
            (1, 33, 1),
            (49, 1201, 70),
            (100, 17, 401),
            (7, 600, 3),
            (131, 40, 50),
        ] {
            for (cpu, layout) in [cpu, cpu.with_wide_tiles()]
                .into_iter()
                .flat_map(|cpu| (0..16).map(move |layout| (cpu, layout)))
            {
                let [left_flips, right_flips, accumulate, is_bf16] = [1, 2, 4, 8].map(|bit| layout & bit > 0);
                let left = matrix(1, rows, depth, left_flips);
                let right = matrix(2, depth, columns, right_flips);
                let right = if is_bf16 { right.to_kind(Kind::BFloat16) } else { right };
                let mut actual = matrix(3, rows, columns, false).contiguous();
                let expected = left.mm(&right.to_kind(Kind::Float)) + &actual * f64::from(accumulate);
                cpu.matmul(&mut actual, &left, &right, accumulate).unwrap();
                assert!(
                    actual.allclose(&expected, 1e-5, 2e-4, false),
                    "{rows} x {depth} x {columns}, layout {layout}"
                );
            }
        }
    }
}
