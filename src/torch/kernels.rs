//! libtorch's fused CUDA kernels that tch does not bind.

use std::ptr::null_mut;

use tch::Tensor;
use torch_sys::C_tensor;

use super::ffi::{self, Status};
use crate::error::Result;

/// Causal attention over sequences laid end to end, each with its own numbers of queries and keys. The mask is
/// aligned at the end: the last query sees every key.
pub(crate) struct FlashAttention {
    /// Query, key and value as `[tokens, heads, width]`, and where each sequence's queries and keys start, in int32.
    inputs: [Tensor; 5],
    shape: FlashShape,
    outputs: [Tensor; 4],
}

/// The shim has the same struct.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct FlashShape {
    max_queries: i64,
    max_keys: i64,
    /// The keys that a query sees before its own, or -1 for all.
    window_size_left: i64,
    scale: f64,
}

impl FlashShape {
    pub fn new(max_queries: usize, max_keys: usize, scale: f64, window: Option<usize>) -> Self {
        // With a single query the kernel takes a path for decoding, whose log-sum-exp the backward cannot read.
        let (max_queries, max_keys) = (max_queries.max(2) as i64, max_keys.max(2) as i64);
        Self { max_queries, max_keys, window_size_left: window.map_or(-1, |window| window as i64 - 1), scale }
    }
}

impl FlashAttention {
    pub fn forward(inputs: [Tensor; 5], shape: FlashShape) -> Result<Self> {
        // SAFETY: the shim reads five tensors and writes four.
        let outputs =
            unsafe { call(inputs.iter(), |inputs, out| ffi::zrl_flash_forward(inputs, &shape, out)) }?;
        Ok(Self { inputs, shape, outputs })
    }

    pub fn output(&self) -> &Tensor {
        &self.outputs[0]
    }

    /// The gradients of query, key and value.
    pub fn backward(&self, grad_output: &Tensor) -> Result<[Tensor; 3]> {
        let inputs = self.inputs.iter().chain(&self.outputs).chain([grad_output]);
        // SAFETY: the shim reads ten tensors and writes three.
        unsafe { call(inputs, |inputs, out| ffi::zrl_flash_backward(inputs, &self.shape, out)) }
    }
}

/// The gradients of the input and the gain. All are of one type, and `scale` is the forward kernel's.
pub(crate) fn rms_norm_backward(
    grad_output: &Tensor,
    input: &Tensor,
    scale: &Tensor,
    weight: &Tensor,
) -> Result<[Tensor; 2]> {
    // SAFETY: the shim reads four tensors and writes two.
    unsafe {
        call([grad_output, input, scale, weight].into_iter(), |inputs, out| {
            ffi::zrl_rms_norm_backward(inputs, out)
        })
    }
}

/// # Safety
/// `kernel` reads no more pointers than there are `inputs`, and on success has written `N` new tensors.
unsafe fn call<'input, const N: usize>(
    inputs: impl Iterator<Item = &'input Tensor>,
    kernel: impl FnOnce(*const *const C_tensor, *mut *mut C_tensor) -> Status,
) -> Result<[Tensor; N]> {
    let (inputs, mut outputs) = (inputs.map(Tensor::as_ptr).collect::<Vec<_>>(), [null_mut(); N]);
    // SAFETY: passed on from the caller.
    unsafe {
        ffi::check(kernel(inputs.as_ptr(), outputs.as_mut_ptr()))?;
        Ok(outputs.map(|output| Tensor::from_ptr(output)))
    }
}
