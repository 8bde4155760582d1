//! Slice views of CPU tensors, for the kernels that are written in Rust.

use half::bf16;
use tch::{Device, Kind, Tensor};

use crate::error::{Error, Result};

/// An element type of activations and weights: fp32 or bf16. Kernels always do their arithmetic in fp32.
pub(crate) trait Float: Copy + Send + Sync + 'static {
    const KIND: Kind;
    /// Converts this value to fp32.
    fn get(self) -> f32;
    /// Converts an fp32 value to this type.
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

// The `half` crate has these conversions too, but with branches that keep a loop from being vectorised.
impl Float for bf16 {
    const KIND: Kind = Kind::BFloat16;

    #[inline(always)]
    fn get(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// Rounds to the nearest bf16, with ties to even.
    #[inline(always)]
    fn of(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        Self::from_bits(if value.is_nan() { 0x7fc0 } else { rounded as u16 })
    }
}

/// Returns the storage from a tensor's first element to its last, including any elements that its strides skip.
/// Nothing may write to the tensor while the slice is in use.
pub(crate) fn span<T: Float>(tensor: &Tensor) -> Result<&[T]> {
    let (start, len) = locate(tensor)?;
    // SAFETY: a tensor's storage holds all that its strides reach, and lives as long as the tensor.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// Returns the elements of a contiguous tensor.
pub(crate) fn floats<T: Float>(tensor: &Tensor) -> Result<&[T]> {
    require(tensor.is_contiguous())?;
    span(tensor)
}

/// Returns the elements of a contiguous tensor for writing. No other slice may overlap them while this is in use.
pub(crate) fn floats_mut<T: Float>(tensor: &mut Tensor) -> Result<&mut [T]> {
    require(tensor.is_contiguous())?;
    let (start, len) = locate(tensor)?;
    // SAFETY: the tensor's storage holds the whole range, and lives as long as the tensor. Every bit pattern is a
    // valid float, so a tensor that has not been written yet is valid too.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
}

/// Returns the address of a CPU tensor's first element, and the number of elements from there to its last.
fn locate<T: Float>(tensor: &Tensor) -> Result<(*mut T, usize)> {
    require(tensor.f_kind()? == T::KIND && tensor.device() == Device::Cpu)?;
    if tensor.numel() == 0 {
        return Ok((std::ptr::dangling_mut(), 0));
    }
    let last: i64 = tensor.size().iter().zip(tensor.stride()).map(|(size, stride)| (size - 1) * stride).sum();
    Ok((tensor.data_ptr().cast(), last as usize + 1))
}

fn require(is_valid: bool) -> Result<()> {
    if !is_valid {
        return Err(Error::Failure("a kernel was given a tensor of another type or layout".into()));
    }
    Ok(())
}
