//! The matmul microkernel. It computes a tile of six rows by a few vectors, whose sums stay in registers.

pub(super) const ROWS: usize = 6;
pub(super) const MAX_COLUMNS: usize = 64;

/// The arguments of one call of the microkernel.
pub(super) struct Operands {
    pub depth: usize,
    /// The first element of each row of the left operand.
    pub left: [*const f32; ROWS],
    /// The stride between consecutive elements of a row.
    pub left_step: usize,
    /// The offset from these rows to the ones that `streaming` prefetches.
    pub ahead: usize,
    /// A packed panel of shape `[depth, columns]`.
    pub right: *const f32,
    pub out: *mut f32,
    pub out_stride: usize,
    /// Whether the result is added to `out` instead of overwriting it.
    pub accumulate: bool,
}

/// The microkernel for one instruction set.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub columns: usize,
    /// Computes one tile. The processor must have the tile's instructions, and all operands must be in bounds.
    pub multiply: unsafe fn(&Operands),
    /// Computes one tile as `multiply` does, and prefetches a left operand that is not in cache.
    pub streaming: unsafe fn(&Operands),
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Operands, ROWS, Tile};

    macro_rules! tile {
        ($features:literal, $vectors:literal of $lanes:literal, $splat:ident, $load:ident, $store:ident, $fma:ident, $add:ident) => {{
            #[target_feature(enable = $features)]
            unsafe fn multiply<const STREAMS: bool>(
                &Operands { depth, left, left_step, ahead, right, out, out_stride, accumulate }: &Operands,
            ) {
                // SAFETY: the caller guarantees that every address read or written here is in bounds.
                unsafe {
                    for row in 0..ROWS {
                        for line in 0..usize::div_ceil($vectors * $lanes, 16) {
                            _mm_prefetch::<_MM_HINT_T0>(out.add(row * out_stride + 16 * line).cast());
                        }
                    }
                    let mut sums = [[$splat(0.0); $vectors]; ROWS];
                    for step in 0..depth {
                        if STREAMS && step % 16 == 0 {
                            for row in left {
                                _mm_prefetch::<_MM_HINT_T1>(row.wrapping_add(ahead + step).cast());
                            }
                        }
                        let mut vectors = [$splat(0.0); $vectors];
                        for (index, vector) in vectors.iter_mut().enumerate() {
                            *vector = $load(right.add((step * $vectors + index) * $lanes));
                        }
                        for row in 0..ROWS {
                            let factor = $splat(*left[row].add(step * left_step));
                            for index in 0..$vectors {
                                sums[row][index] = $fma(factor, vectors[index], sums[row][index]);
                            }
                        }
                    }
                    for row in 0..ROWS {
                        for index in 0..$vectors {
                            let target = out.add(row * out_stride + index * $lanes);
                            let sum = sums[row][index];
                            $store(target, if accumulate { $add($load(target), sum) } else { sum });
                        }
                    }
                }
            }
            Tile { columns: $vectors * $lanes, multiply: multiply::<false>, streaming: multiply::<true> }
        }};
    }

    impl Tile {
        pub const AVX2: Self = tile!("avx2,fma", 2 of 8, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps, _mm256_add_ps);
        pub const NARROW: Self = tile!("avx2,fma", 1 of 8, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps, _mm256_add_ps);
        pub const AVX512: Self = tile!("avx512f", 4 of 16, _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_fmadd_ps, _mm512_add_ps);
        #[cfg(test)]
        pub const WIDE_ON_AVX2: Self = tile!("avx2,fma", 8 of 8, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps, _mm256_add_ps);
    }
}
