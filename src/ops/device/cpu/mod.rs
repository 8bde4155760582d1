//! Kernels for x86 processors with AVX2 or AVX-512. Each replaces a portable definition, against which
//! `ops::check` tests it. Their results do not depend on the number of threads.
#![allow(unsafe_code)]

mod adamw;
mod attention;
mod cached_attention;
mod eight_rows;
mod few_rows;
mod math;
mod matmul;
mod panels;
mod rows;
mod tile;

pub(in crate::ops) use attention::CpuAttention;
use tile::Tile;

/// The entry point of the CPU kernels. A value of this type proves that the processor has their instructions.
#[derive(Clone, Copy)]
pub(crate) struct Cpu {
    has_avx512: bool,
    tile: Tile,
}

impl Cpu {
    /// Returns `None` if the processor lacks AVX2 or FMA.
    pub fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            let has_avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
            return Some(Self { has_avx512, tile: if has_avx512 { Tile::AVX512 } else { Tile::AVX2 } });
        }
        None
    }

    /// Uses AVX-512's tile width with AVX2's instructions, so that any processor can test that layout.
    #[cfg(all(test, target_arch = "x86_64"))]
    pub fn with_wide_tiles(self) -> Self {
        Self { tile: Tile::WIDE_ON_AVX2, ..self }
    }

    /// Switches to narrower tiles if `columns` would leave a tile at least half empty.
    fn fitting(self, columns: usize) -> Self {
        #[cfg(target_arch = "x86_64")]
        if columns <= Tile::NARROW.columns {
            return Self { tile: Tile::NARROW, ..self };
        } else if 2 * columns <= self.tile.columns {
            return Self { tile: Tile::AVX2, ..self };
        }
        self
    }

    pub fn name(self) -> &'static str {
        if self.has_avx512 { "AVX-512" } else { "AVX2" }
    }

    /// Runs `work` compiled for the processor's vector instructions. `work` and everything that it calls must
    /// be `#[inline(always)]`.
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

/// Calls a function that is generic over `Float`, with the element type that matches a tensor's dtype.
macro_rules! for_kind {
    ($kind:expr, $($function:ident).+($($argument:expr),* $(,)?)) => {
        match $kind {
            tch::Kind::BFloat16 => $($function).+::<half::bf16>($($argument),*),
            _ => $($function).+::<f32>($($argument),*),
        }
    };
}
use for_kind;

/// An output buffer of which several threads write disjoint parts.
#[derive(Clone, Copy)]
struct SharedOutput<'output, T> {
    start: *mut T,
    len: usize,
    _borrowed: std::marker::PhantomData<&'output mut [T]>,
}

// SAFETY: `SharedOutput` gives access only through unsafe functions, whose callers keep to disjoint parts.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'output, T> SharedOutput<'output, T> {
    fn new(values: &'output mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), _borrowed: std::marker::PhantomData }
    }

    /// Returns `len` elements from index `first` on.
    ///
    /// # Safety
    /// Nothing else may use this part while the slice lives.
    #[inline(always)]
    unsafe fn part(self, first: usize, len: usize) -> &'output mut [T] {
        assert!(first + len <= self.len);
        // SAFETY: the assertion keeps the part within the buffer, and the caller has exclusive use of it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) }
    }
}
