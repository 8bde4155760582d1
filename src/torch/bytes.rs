//! Byte views of tensors, so that files are read into tensors and written from them without a copy.

use tch::{Device, Kind, Tensor};

use crate::error::Result;

/// A new flat CPU tensor that waits to be filled. Nothing else refers to it, so any thread may fill it.
pub(crate) struct UninitTensor(Tensor);

impl UninitTensor {
    pub fn new(len: usize, kind: Kind) -> Result<Self> {
        Ok(Self(Tensor::f_zeros([len as i64], (kind, Device::Cpu))?))
    }

    /// Lets `fill` write the tensor's bytes, and returns the tensor.
    pub fn fill(self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Tensor> {
        let size = self.0.numel() * self.0.f_kind()?.elt_size_in_bytes();
        if size > 0 {
            // SAFETY: the tensor is contiguous and initialised, and nothing else refers to it yet.
            fill(unsafe { std::slice::from_raw_parts_mut(self.0.data_ptr().cast(), size) })?;
        }
        Ok(self.0)
    }
}

/// Passes the tensor's bytes to `read`, which must not change the tensor. A tensor that is on a GPU or is not
/// contiguous is copied first.
pub(crate) fn bytes_of<T>(tensor: &Tensor, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let tensor = tensor.f_to_device(Device::Cpu)?.f_contiguous()?;
    match tensor.numel() * tensor.f_kind()?.elt_size_in_bytes() {
        0 => read(&[]),
        // SAFETY: the tensor is contiguous, on the CPU, and held here until `read` returns.
        size => read(unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), size) }),
    }
}
