//! A CPU tensor's numbers as a slice, for kernels that are written in Rust.

use half::bf16;
use tch::{Device, Kind, Tensor};

use crate::error::{Error, Result};

/// A type in which a pass holds its numbers. Arithmetic is always in fp32.
pub(crate) trait Float: Copy + Send + Sync + 'static {
    const KIND: Kind;
    fn get(self) -> f32;
    fn of(value: f32) -> Self;
}

impl Float for f32 {
    const KIND: Kind = Kind::Float;

    #[inline(always)]
    fn get(self) -> f32 {
        self
    }

    #[inline(always)]
    fn of(value: f32) -> Self {
        value
    }
}

// `half` has these conversions too, but with branches that keep a loop from being vectorised.
impl Float for bf16 {
    const KIND: Kind = Kind::BFloat16;

    #[inline(always)]
    fn get(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// To the nearest, and to the even one of two.
    #[inline(always)]
    fn of(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        Self::from_bits(if value.is_nan() { 0x7fc0 } else { rounded as u16 })
    }
}

/// From its first element to its last, with whatever its strides pass over. Nothing may write to it meanwhile.
pub(crate) fn span<T: Float>(tensor: &Tensor) -> Result<&[T]> {
    let (start, len) = locate(tensor)?;
    // SAFETY: a tensor's storage holds all that its strides reach, and lives as long as the tensor.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// Of a contiguous tensor.
pub(crate) fn floats<T: Float>(tensor: &Tensor) -> Result<&[T]> {
    require(tensor.is_contiguous()).and_then(|()| span(tensor))
}

/// Of a contiguous tensor that no other slice overlaps meanwhile.
pub(crate) fn floats_mut<T: Float>(tensor: &mut Tensor) -> Result<&mut [T]> {
    let (start, len) = require(tensor.is_contiguous()).and_then(|()| locate(tensor))?;
    // SAFETY: as in `span`. Any bits are a number, so those of a new tensor are too.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
}

fn locate<T: Float>(tensor: &Tensor) -> Result<(*mut T, usize)> {
    require(tensor.f_kind()? == T::KIND && tensor.device() == Device::Cpu)?;
    if tensor.numel() == 0 {
        return Ok((std::ptr::dangling_mut(), 0));
    }
    let last: i64 = tensor.size().iter().zip(tensor.stride()).map(|(size, stride)| (size - 1) * stride).sum();
    Ok((tensor.data_ptr().cast(), last as usize + 1))
}

fn require(is_valid: bool) -> Result<()> {
    is_valid
        .then_some(())
        .ok_or_else(|| Error::Failure("a kernel was given a tensor of another type or layout".into()))
}
