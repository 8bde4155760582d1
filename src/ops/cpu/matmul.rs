//! Matrix products in fp32, on all threads. The right operand may be bf16, and is widened as it is packed.

use tch::{Device, Kind, Tensor};

use super::few_rows::FEW_ROWS;
use super::panels::{Left, Size, prefetch};
use super::tile::ROWS;
use super::{Cpu, Shared, for_kind};
use crate::error::{Error, Result};
use crate::torch::{Float, floats, floats_mut, for_each, for_each_with_scratch, span};

/// Six rows of this depth stay in the first cache, and a packed block in the second.
const DEEPEST: usize = 576;
const COLUMNS_IN_A_BLOCK: usize = 48;
/// Of a transposed left operand that is packed at once: three cache lines.
const TILES_IN_A_STRIP: usize = 8;

struct Matrix<'tensor, T> {
    values: &'tensor [T],
    /// Between rows, or between columns if it is transposed.
    stride: usize,
    is_transposed: bool,
}

impl<'tensor, T: Float> Matrix<'tensor, T> {
    fn of(tensor: &'tensor Tensor) -> Result<Self> {
        let (stride, is_transposed) = match (tensor.size2()?, &tensor.stride()[..]) {
            (_, &[stride, 1]) | ((_, 1), &[stride, _]) => (stride, false),
            (_, &[1, stride]) | ((1, _), &[_, stride]) => (stride, true),
            _ => {
                return Err(Error::Failure(
                    "a product was given a matrix with gaps in both directions".into(),
                ));
            }
        };
        Ok(Self { values: span(tensor)?, stride: stride as usize, is_transposed })
    }
}

impl Cpu {
    /// `out = left @ right`, or `+=` if it `adds`. `out` and `left` are fp32.
    pub(in crate::ops) fn matmul(
        self,
        out: &mut Tensor,
        left: &Tensor,
        right: &Tensor,
        adds: bool,
    ) -> Result<()> {
        let ((rows, depth), (inner, columns)) = (left.size2()?, right.size2()?);
        if inner != depth || out.size2()? != (rows, columns) || left.numel() * right.numel() == 0 {
            return Err(Error::Failure("a product was given matrices whose sizes do not agree".into()));
        }
        let size = Size { rows: rows as usize, columns: columns as usize, depth: depth as usize };
        let (left, packed) = (Matrix::of(left)?, &mut None);
        if size.rows <= FEW_ROWS
            && !adds
            && !left.is_transposed
            && right.f_kind()? == Kind::Float
            && let Matrix { values, stride, is_transposed: true } = Matrix::of(right)?
        {
            let (out, depth) = (floats_mut(out)?, part_of_depth(size));
            return self.matmul_of_few_rows(out, size, depth, (left.values, left.stride), (values, stride));
        }
        let left = match left.is_transposed {
            true => {
                let values = floats(packed.insert(self.pack_left(&left, size)?))?;
                Left { values, tile_step: ROWS * size.depth, row_step: 1, depth_step: ROWS, streams: false }
            }
            false => Left::rows(left.values, left.stride),
        };
        for_kind!(right.f_kind()?, self.by_blocks(floats_mut(out)?, size, left, right, adds))
    }

    fn by_blocks<T: Float>(
        self,
        out: &mut [f32],
        size: Size,
        left: Left,
        right: &Tensor,
        adds: bool,
    ) -> Result<()> {
        let (out, right, threads) =
            (Shared::new(out), Matrix::<T>::of(right)?, tch::get_num_threads() as usize);
        let (width, depth) = (self.padded(COLUMNS_IN_A_BLOCK), part_of_depth(size));
        // Where the columns alone would leave threads idle, the rows are split too, and each part packs anew.
        let across = size.columns.div_ceil(width);
        let down = (1..=threads)
            .find(|down| (across * down) % threads == 0 || across * down >= 6 * threads)
            .unwrap_or(1);
        let height = size.rows.div_ceil(down).next_multiple_of(ROWS);
        let blocks = (0..across * size.rows.div_ceil(height))
            .map(|block| (block / across * height, block % across * width));
        for_each_with_scratch(blocks, width * depth, |(row, column), scratch| {
            for step in (0..size.depth).step_by(depth) {
                let part = Size {
                    rows: height.min(size.rows - row),
                    columns: width.min(size.columns - column),
                    depth: depth.min(size.depth - step),
                };
                let panels = match right.is_transposed {
                    true => self.pack_columns(scratch, part.depth, part.columns, |index| {
                        &right.values[(column + index) * right.stride + step..]
                    }),
                    false => self.pack_rows(scratch, part.depth, part.columns, |index| {
                        &right.values[(step + index) * right.stride + column..]
                    }),
                };
                let left = Left { values: &left.values[left.place(row, step)..], ..left };
                // SAFETY: each block is given to one thread, and no two overlap.
                unsafe {
                    self.multiply_into(
                        part,
                        left,
                        panels,
                        (out, row * size.columns + column, size.columns),
                        adds || step > 0,
                    )
                }
            }
        })
    }

    /// `[tiles, depth, 6]`. Read where it lies, each step of a transposed operand would cost a cache line.
    fn pack_left(self, left: &Matrix<f32>, Size { rows, depth, .. }: Size) -> Result<Tensor> {
        let mut packed =
            Tensor::f_empty([(rows.next_multiple_of(ROWS) * depth) as i64], (Kind::Float, Device::Cpu))?;
        let height = TILES_IN_A_STRIP * ROWS;
        for_each(
            floats_mut::<f32>(&mut packed)?.chunks_mut(height * depth).enumerate(),
            |(strip, packed)| {
                let (first, packed) = (strip * height, packed.as_chunks_mut::<ROWS>().0);
                let source =
                    |step: usize| &left.values[step * left.stride + first..][..height.min(rows - first)];
                for step in 0..depth {
                    prefetch(source((step + 8).min(depth - 1)));
                    let (tiles, rest) = source(step).as_chunks::<ROWS>();
                    tiles.iter().enumerate().for_each(|(tile, values)| packed[tile * depth + step] = *values);
                    if !rest.is_empty() {
                        packed[tiles.len() * depth + step][..rest.len()].copy_from_slice(rest);
                    }
                }
            },
        )?;
        Ok(packed)
    }
}

fn part_of_depth(size: Size) -> usize {
    size.depth.div_ceil(size.depth.div_ceil(DEEPEST))
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::ops::random;

    #[test]
    fn every_size_and_layout_gives_libtorchs_product() {
        let Some(cpu) = Cpu::detect() else { return };
        let matrix = |key, rows: i64, columns: i64, is_transposed: bool| {
            // It is a part of a larger one, so its stride is not its width.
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
                let [left_flips, right_flips, adds, is_bf16] = [1, 2, 4, 8].map(|bit| layout & bit > 0);
                let (left, right) =
                    (matrix(1, rows, depth, left_flips), matrix(2, depth, columns, right_flips));
                let right = if is_bf16 { right.to_kind(Kind::BFloat16) } else { right };
                let mut ours = matrix(3, rows, columns, false).contiguous();
                let theirs = left.mm(&right.to_kind(Kind::Float)) + &ours * f64::from(adds);
                cpu.matmul(&mut ours, &left, &right, adds).unwrap();
                assert!(
                    ours.allclose(&theirs, 1e-5, 2e-4, false),
                    "{rows} x {depth} x {columns}, layout {layout}"
                );
            }
        }
    }
}
