//! Tensors as bytes, so that files are read into them and written from them without a copy.

use tch::{Device, Kind, Tensor};

use crate::error::Result;

/// A new flat CPU tensor whose bytes `fill` writes.
pub(crate) fn tensor_filled_by(
    len: usize,
    kind: Kind,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let tensor = Tensor::f_zeros([len as i64], (kind, Device::Cpu))?;
    if len > 0 {
        let size = len * kind.elt_size_in_bytes();
        // SAFETY: the tensor is new, contiguous and initialised, and nothing else refers to it yet.
        fill(unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), size) })?;
    }
    Ok(tensor)
}

/// Lends the tensor's bytes to `read`, which must not change the tensor.
pub(crate) fn bytes_of<T>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let tensor = tensor.f_to_device(Device::Cpu)?.f_contiguous()?;
    match tensor.numel() * tensor.f_kind()?.elt_size_in_bytes() {
        0 => read(&[]),
        // SAFETY: the tensor is contiguous, on the CPU, and held here until `read` returns.
        size => read(unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), size) }),
    }
}
