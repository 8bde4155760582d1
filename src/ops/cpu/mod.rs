//! Kernels for x86 processors with AVX2 or AVX-512. Each stands in for a portable definition, against which
//! `ops::check` tests it. Their results do not depend on the number of threads.
#![allow(unsafe_code)]

mod adamw;
mod attention;
mod few_rows;
mod math;
mod matmul;
mod panels;
mod rows;
mod tile;

pub(super) use attention::Attention;
use tile::Tile;

/// Proof that the processor has the instructions of some kernels.
#[derive(Clone, Copy)]
pub(crate) struct Cpu {
    has_avx512: bool,
    tile: Tile,
}

impl Cpu {
    pub fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            let has_avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
            return Some(Self { has_avx512, tile: if has_avx512 { Tile::AVX512 } else { Tile::AVX2 } });
        }
        None
    }

    /// AVX-512's layout of products on AVX2's instructions, so that any processor tests it.
    #[cfg(all(test, target_arch = "x86_64"))]
    pub fn with_wide_tiles(self) -> Self {
        Self { tile: Tile::WIDE_ON_AVX2, ..self }
    }

    /// With tiles that so many columns do not leave half empty.
    fn fitting(self, columns: usize) -> Self {
        #[cfg(target_arch = "x86_64")]
        if 2 * columns <= self.tile.columns {
            return Self { tile: Tile::AVX2, ..self };
        }
        self
    }

    pub fn name(self) -> &'static str {
        if self.has_avx512 { "AVX-512" } else { "AVX2" }
    }

    /// Compiles `work` for the processor's vectors. It and all that it calls must be `#[inline(always)]`.
    #[inline(always)]
    fn vectorized<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,fma")]
            fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            #[target_feature(enable = "avx512f,avx512bw,fma")]
            fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `detect` has found these features.
            unsafe { if self.has_avx512 { with_avx512(work) } else { with_avx2(work) } }
        }
        #[cfg(not(target_arch = "x86_64"))]
        work()
    }
}

impl std::fmt::Debug for Cpu {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(self.name())
    }
}

/// Calls a function that is generic over `Float`, for the type of a tensor.
macro_rules! for_kind {
    ($kind:expr, $($function:ident).+($($argument:expr),* $(,)?)) => {
        match $kind {
            tch::Kind::BFloat16 => $($function).+::<half::bf16>($($argument),*),
            _ => $($function).+::<f32>($($argument),*),
        }
    };
}
use for_kind;

/// An output whose parts several threads write.
#[derive(Clone, Copy)]
struct Shared<'output, T> {
    start: *mut T,
    len: usize,
    _borrowed: std::marker::PhantomData<&'output mut [T]>,
}

// SAFETY: it gives access only through unsafe functions, whose callers keep to parts of their own.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'output, T> Shared<'output, T> {
    fn new(values: &'output mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), _borrowed: std::marker::PhantomData }
    }

    /// # Safety
    /// Nothing else uses this part while the slice lasts.
    #[inline(always)]
    unsafe fn part(self, first: usize, len: usize) -> &'output mut [T] {
        assert!(first + len <= self.len);
        // SAFETY: it lies within the output, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) }
    }
}
