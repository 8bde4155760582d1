//! A single-threaded matmul, whose right operand is first packed into panels as wide as a tile.

use super::tile::{MAX_COLUMNS, Operands, ROWS};
use super::{Cpu, SharedOutput};
use crate::torch::Float;

/// A right operand packed as `[panels, depth, tile columns]` and padded with zeros. A matmul may use fewer
/// columns or less depth than were packed.
#[derive(Clone, Copy)]
pub(super) struct Panels<'packed> {
    values: &'packed [f32],
    depth: usize,
}

/// A left operand that is read in place. Element `[row, step]` is at `row / 6 * tile_step + row % 6 * row_step
/// + step * depth_step`.
#[derive(Clone, Copy)]
pub(super) struct LeftOperand<'values> {
    pub values: &'values [f32],
    pub tile_step: usize,
    pub row_step: usize,
    pub depth_step: usize,
    /// Whether the operand comes from main memory, so that each tile should prefetch the next one's rows.
    pub streams: bool,
}

/// The dimensions of a matmul. The result is `[rows, columns]`, and `depth` is the inner dimension.
#[derive(Clone, Copy)]
pub(super) struct MatmulSize {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl<'values> LeftOperand<'values> {
    /// Views a row-major matrix.
    pub fn rows(values: &'values [f32], stride: usize) -> Self {
        Self { values, tile_step: ROWS * stride, row_step: stride, depth_step: 1, streams: false }
    }

    /// Views a column-major matrix.
    pub fn transposed(values: &'values [f32], stride: usize) -> Self {
        Self { values, tile_step: ROWS, row_step: 1, depth_step: stride, streams: false }
    }

    /// Returns the offset of element `[row, step]`.
    pub fn offset_of(&self, row: usize, step: usize) -> usize {
        row / ROWS * self.tile_step + row % ROWS * self.row_step + step * self.depth_step
    }
}

impl Cpu {
    /// Rounds `columns` up to whole tiles.
    pub(super) fn padded(self, columns: usize) -> usize {
        columns.next_multiple_of(self.tile.columns)
    }

    /// Packs a right operand from its `depth` rows, each of which has at least `columns` elements.
    pub(super) fn pack_rows<'packed, 'source, T: Float>(
        self,
        buffer: &'packed mut [f32],
        depth: usize,
        columns: usize,
        row: impl Fn(usize) -> &'source [T],
    ) -> Panels<'packed> {
        let width = self.tile.columns;
        let values = &mut buffer[..depth * self.padded(columns)];
        let whole = columns - columns % 16;
        if columns < self.padded(columns) {
            values[columns / width * width * depth..].fill(0.0);
        }
        self.vectorized(
            #[inline(always)]
            || {
                for step in 0..depth {
                    prefetch(&row((step + 8).min(depth - 1))[..columns]);
                    // A tile's width is a power of two.
                    let offset_of = |column: usize| {
                        (column & !(width - 1)) * depth + step * width + (column & (width - 1))
                    };
                    let row = &row(step)[..columns];
                    for (index, part) in row.as_chunks::<16>().0.iter().enumerate() {
                        values[offset_of(16 * index)..][..16].copy_from_slice(&widened::<T, 16>(part));
                    }
                    for column in whole..columns {
                        values[offset_of(column)] = row[column].get();
                    }
                }
            },
        );
        Panels { values, depth }
    }

    /// Packs a right operand from its `columns` columns, each of which has at least `depth` elements.
    pub(super) fn pack_columns<'packed, 'source, T: Float>(
        self,
        buffer: &'packed mut [f32],
        depth: usize,
        columns: usize,
        column: impl Fn(usize) -> &'source [T],
    ) -> Panels<'packed> {
        let width = self.tile.columns;
        let values = &mut buffer[..depth * self.padded(columns)];
        if columns < self.padded(columns) {
            values[columns / width * width * depth..].fill(0.0);
        }
        self.vectorized(
            #[inline(always)]
            || {
                for first in (0..columns).step_by(8) {
                    // The last column is repeated to fill a group of eight. The results of the repeats are
                    // never read.
                    let eight = |first: usize| -> [_; 8] {
                        std::array::from_fn(|index| &column((first + index).min(columns - 1))[..depth])
                    };
                    let sources = eight(first);
                    let next = eight(first + 8);
                    let panel = &mut values[first / width * width * depth + first % width..];
                    for step in (0..depth - depth % 8).step_by(8) {
                        let mut block = [[0.0; 8]; 8];
                        for index in 0..8 {
                            block[index] = widened(&sources[index][step..]);
                            prefetch(&next[index][step..step + 1]);
                        }
                        for (offset, row) in transposed(block).iter().enumerate() {
                            panel[(step + offset) * width..][..8].copy_from_slice(row);
                        }
                    }
                    for step in depth - depth % 8..depth {
                        for index in 0..8 {
                            panel[step * width + index] = sources[index][step].get();
                        }
                    }
                }
            },
        );
        Panels { values, depth }
    }

    /// Computes `out = left @ right`, or `out += left @ right` if `accumulate` is set.
    pub(super) fn multiply(
        self,
        size: MatmulSize,
        left: LeftOperand,
        right: Panels,
        out: &mut [f32],
        out_stride: usize,
        accumulate: bool,
    ) {
        // SAFETY: `out` is borrowed exclusively, so nothing else uses any block of it.
        unsafe { self.multiply_into(size, left, right, (SharedOutput::new(out), 0, out_stride), accumulate) }
    }

    /// Computes `multiply` into a block of a shared matrix, which is given by its first element and its row
    /// stride.
    ///
    /// # Safety
    /// Nothing else may use that block during the call.
    pub(super) unsafe fn multiply_into(
        self,
        size: MatmulSize,
        left: LeftOperand,
        right: Panels,
        (out, first, out_stride): (SharedOutput<f32>, usize, usize),
        accumulate: bool,
    ) {
        let MatmulSize { rows, columns, depth } = size;
        let width = self.tile.columns;
        assert!(
            rows > 0
                && (1..=right.depth).contains(&depth)
                && self.padded(columns) * right.depth <= right.values.len()
        );
        assert!(
            left.offset_of(rows - 1, depth - 1) < left.values.len()
                && first + (rows - 1) * out_stride + columns <= out.len
        );

        for row in (0..rows).step_by(ROWS) {
            // The last row is repeated to fill a partial tile.
            let starts = std::array::from_fn(|offset| {
                left.values[left.offset_of((row + offset).min(rows - 1), 0)..].as_ptr()
            });
            for column in (0..columns).step_by(width) {
                let corner = first + row * out_stride + column;
                let right = right.values[column * right.depth..].as_ptr();
                let whole = Operands {
                    depth,
                    left: starts,
                    left_step: left.depth_step,
                    ahead: left.tile_step,
                    right,
                    out: out.start.wrapping_add(corner),
                    out_stride,
                    accumulate,
                };
                if row + ROWS <= rows && column + width <= columns {
                    let multiply =
                        if left.streams && column == 0 { self.tile.streaming } else { self.tile.multiply };
                    // SAFETY: the assertions above keep all three operands in bounds.
                    unsafe { multiply(&whole) };
                    continue;
                }

                // A partial tile is computed into a temporary, from which only its valid part is copied.
                let mut edge = [0.0; ROWS * MAX_COLUMNS];
                // SAFETY: the assertions above keep both inputs in bounds, and `edge` holds a whole tile.
                unsafe {
                    (self.tile.multiply)(&Operands {
                        out: edge.as_mut_ptr(),
                        out_stride: width,
                        accumulate: false,
                        ..whole
                    })
                };
                for (offset, sums) in edge.chunks(width).take(ROWS.min(rows - row)).enumerate() {
                    // SAFETY: this row lies in the block that the caller has exclusive use of.
                    let part = unsafe { out.part(corner + offset * out_stride, width.min(columns - column)) };
                    for (out, sum) in part.iter_mut().zip(sums) {
                        *out = if accumulate { *out + sum } else { *sum };
                    }
                }
            }
        }
    }
}

/// Upcasts the first `N` values into a local array, which the compiler knows to alias nothing.
#[inline(always)]
fn widened<T: Float, const N: usize>(values: &[T]) -> [f32; N] {
    let mut wide = [0.0; N];
    for (wide, value) in wide.iter_mut().zip(&values[..N]) {
        *wide = value.get();
    }
    wide
}

#[inline(always)]
pub(super) fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..size_of_val(values).div_ceil(64) {
        // SAFETY: a prefetch reads nothing, and every x86-64 processor has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(
                values.as_ptr().cast::<i8>().wrapping_add(64 * line),
            )
        }
    }
}

/// Transposes an 8 by 8 block. This function may only be called within `Cpu::vectorized`.
#[inline(always)]
pub(super) fn transposed(block: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a `Cpu` exists, so the processor has AVX2, and a vector has the layout of eight numbers.
    unsafe {
        use std::arch::x86_64::*;
        let mut rows: [__m256; 8] = std::mem::transmute(block);
        // Interleaving twice transposes each quarter, and the two off the diagonal then change places.
        for half in [0, 4] {
            for _ in 0..2 {
                let [one, two, three, four] = [rows[half], rows[half + 1], rows[half + 2], rows[half + 3]];
                (rows[half], rows[half + 1]) =
                    (_mm256_unpacklo_ps(one, three), _mm256_unpackhi_ps(one, three));
                (rows[half + 2], rows[half + 3]) =
                    (_mm256_unpacklo_ps(two, four), _mm256_unpackhi_ps(two, four));
            }
        }
        for row in 0..4 {
            let upper = rows[row];
            let lower = rows[row + 4];
            (rows[row], rows[row + 4]) =
                (_mm256_permute2f128_ps::<0x20>(upper, lower), _mm256_permute2f128_ps::<0x31>(upper, lower));
        }
        std::mem::transmute::<[__m256; 8], [[f32; 8]; 8]>(rows)
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::array::from_fn(|row| block.map(|column| column[row]))
}
