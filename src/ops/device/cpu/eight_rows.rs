//! The two inner loops of decoding attention, on eight rows of keys or values at once. The compiler does not vectorise
//! them well by itself. Every row's length is a multiple of eight.

use super::Cpu;

pub(super) const EIGHT: usize = 8;

/// Eight rows that start `stride` elements apart.
#[derive(Clone, Copy)]
pub(super) struct EightRows<'values> {
    pub values: &'values [f32],
    pub stride: usize,
}

impl EightRows<'_> {
    #[inline(always)]
    fn require(self, len: usize) {
        assert!(len.is_multiple_of(EIGHT) && (EIGHT - 1) * self.stride + len <= self.values.len());
    }
}

#[cfg(target_arch = "x86_64")]
impl Cpu {
    /// Returns the dot product of `query` with each row.
    #[inline(always)]
    pub(super) fn dots(self, query: &[f32], rows: EightRows) -> [f32; EIGHT] {
        use std::arch::x86_64::*;
        rows.require(query.len());
        // SAFETY: a `Cpu` has AVX2 and FMA, and `require` keeps every load in bounds.
        unsafe {
            let mut sums = [_mm256_setzero_ps(); EIGHT];
            for column in (0..query.len()).step_by(EIGHT) {
                let factors = _mm256_loadu_ps(query.as_ptr().add(column));
                for (row, sum) in sums.iter_mut().enumerate() {
                    *sum = _mm256_fmadd_ps(
                        factors,
                        _mm256_loadu_ps(rows.values.as_ptr().add(row * rows.stride + column)),
                        *sum,
                    );
                }
            }
            // Each half of these two vectors holds a partial sum of four rows.
            let first = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
            let last = _mm256_hadd_ps(_mm256_hadd_ps(sums[4], sums[5]), _mm256_hadd_ps(sums[6], sums[7]));
            let low = _mm256_permute2f128_ps::<0x20>(first, last);
            let high = _mm256_permute2f128_ps::<0x31>(first, last);
            std::mem::transmute(_mm256_add_ps(low, high))
        }
    }

    /// Adds each row, times its weight, to `sums`.
    #[inline(always)]
    pub(super) fn add_weighted(self, sums: &mut [f32], weights: &[f32; EIGHT], rows: EightRows) {
        use std::arch::x86_64::*;
        rows.require(sums.len());
        // SAFETY: a `Cpu` has AVX2 and FMA, and `require` keeps every load and store in bounds.
        unsafe {
            for column in (0..sums.len()).step_by(EIGHT) {
                let mut sum = _mm256_loadu_ps(sums.as_ptr().add(column));
                for (row, &weight) in weights.iter().enumerate() {
                    let values = _mm256_loadu_ps(rows.values.as_ptr().add(row * rows.stride + column));
                    sum = _mm256_fmadd_ps(_mm256_set1_ps(weight), values, sum);
                }
                _mm256_storeu_ps(sums.as_mut_ptr().add(column), sum);
            }
        }
    }
}

/// Other processors have no `Cpu`, so these only let the callers compile.
#[cfg(not(target_arch = "x86_64"))]
impl Cpu {
    pub(super) fn dots(self, query: &[f32], rows: EightRows) -> [f32; EIGHT] {
        rows.require(query.len());
        std::array::from_fn(|row| super::math::dot(query, &rows.values[row * rows.stride..][..query.len()]))
    }

    pub(super) fn add_weighted(self, sums: &mut [f32], weights: &[f32; EIGHT], rows: EightRows) {
        for (row, weight) in weights.iter().enumerate() {
            for (sum, value) in sums.iter_mut().zip(&rows.values[row * rows.stride..]) {
                *sum += weight * value;
            }
        }
    }
}
