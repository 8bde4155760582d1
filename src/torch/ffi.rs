//! The declarations of the C++ shim's functions and structs, and helpers for its strings and errors.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use torch_sys::C_tensor;

use crate::error::{Error, Result};

/// The result of a fallible shim function: null on success, or an error message that the caller must free.
pub(super) type Status = *mut c_char;
/// An opaque pointer to a C++ object: a store, a backend, a collective, a copy, an event or a graph.
pub(super) type Handle = *mut c_void;
type TensorPtr = *const C_tensor;

/// A GPU's memory statistics, in bytes. `shim/cuda.cpp` declares a struct with the same layout.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct GpuMemory {
    /// The memory that no process holds.
    pub free: u64,
    /// The memory in this process's tensors.
    pub allocated: u64,
    /// The memory that this process's caching allocator holds, tensors included.
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
}

/// The scalar arguments of flash attention. `shim/kernels.cpp` declares a struct with the same layout.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct FlashShape {
    pub(super) max_queries: i64,
    pub(super) max_keys: i64,
    /// The number of keys that a query sees before its own, or -1 for all of them.
    pub(super) window_size_left: i64,
    pub(super) is_causal: i64,
    pub(super) scale: f64,
}

/// All that one of cuDNN's graphs is built for. `shim/cudnn_attention.h` declares a struct with the same layout.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct CudnnShape {
    /// These three are upper bounds, and the last two are on all sequences together.
    pub(super) sequences: i64,
    pub(super) queries: i64,
    pub(super) keys: i64,
    pub(super) query_heads: i64,
    pub(super) key_heads: i64,
    pub(super) head_dim: i64,
    pub(super) is_causal: i64,
    pub(super) scale: f64,
}

unsafe extern "C" {
    fn zrl_text_free(text: *mut c_char);
    pub(super) safe fn zrl_torch_version() -> *const c_char;
    pub(super) safe fn zrl_quieten_logs();

    pub(super) safe fn zrl_allocator_install();
    pub(super) safe fn zrl_allocator_trim();
    #[cfg(test)]
    pub(super) safe fn zrl_allocator_live() -> usize;
    #[cfg(test)]
    pub(super) safe fn zrl_allocator_take_peak() -> usize;

    pub(super) fn zrl_cuda_load() -> Status;
    pub(super) fn zrl_cuda_select(device: c_int) -> Status;
    pub(super) fn zrl_cuda_synchronize(device: c_int) -> Status;
    pub(super) fn zrl_cuda_stream(device: c_int, out: &mut Handle) -> Status;
    pub(super) fn zrl_cuda_memory(device: c_int, memory: &mut GpuMemory) -> Status;
    pub(super) fn zrl_cuda_reset_peak(device: c_int) -> Status;
    pub(super) fn zrl_cuda_empty_cache() -> Status;

    pub(super) fn zrl_graph_begin(device: c_int, neighbour: Handle, out: &mut Handle) -> Status;
    pub(super) fn zrl_graph_end(graph: Handle) -> Status;
    pub(super) fn zrl_graph_replay(graph: Handle) -> Status;
    pub(super) fn zrl_graph_free(graph: Handle);

    pub(super) safe fn zrl_nvrtc_preload();

    pub(super) fn zrl_event_record(device: c_int, out: &mut Handle) -> Status;
    pub(super) fn zrl_event_elapsed(start: Handle, end: Handle, milliseconds: &mut f64) -> Status;
    pub(super) fn zrl_event_free(event: Handle);

    pub(super) fn zrl_trace_start(with_gpu: bool) -> Status;
    pub(super) fn zrl_trace_save(path: *const c_char) -> Status;

    pub(super) fn zrl_store_open(
        host: *const c_char,
        port: u16,
        listener: c_int,
        timeout_ms: i64,
        out: &mut Handle,
    ) -> Status;
    pub(super) fn zrl_store_set(store: Handle, key: *const c_char, value: *const c_char) -> Status;
    pub(super) fn zrl_store_get(store: Handle, key: *const c_char, value: &mut *mut c_char) -> Status;
    pub(super) fn zrl_store_remove(store: Handle, key: *const c_char, was_set: &mut bool) -> Status;
    pub(super) fn zrl_store_free(store: Handle);

    pub(super) fn zrl_group_new(
        store: Handle,
        prefix: *const c_char,
        rank: c_int,
        size: c_int,
        cuda: bool,
        address: *const c_char,
        timeout_ms: i64,
        out: &mut Handle,
    ) -> Status;
    pub(super) fn zrl_group_free(group: Handle, abort: bool);
    pub(super) fn zrl_all_gather(
        group: Handle,
        whole: TensorPtr,
        shard: TensorPtr,
        out: &mut Handle,
    ) -> Status;
    pub(super) fn zrl_reduce_scatter(
        group: Handle,
        shard: TensorPtr,
        whole: TensorPtr,
        out: &mut Handle,
    ) -> Status;
    pub(super) fn zrl_all_reduce(group: Handle, values: TensorPtr, out: &mut Handle) -> Status;
    pub(super) fn zrl_all_to_all(
        group: Handle,
        output: TensorPtr,
        received: *const i64,
        input: TensorPtr,
        sent: *const i64,
        out: &mut Handle,
    ) -> Status;
    pub(super) fn zrl_send(group: Handle, values: TensorPtr, peer: i32, out: &mut Handle) -> Status;
    pub(super) fn zrl_receive(group: Handle, values: TensorPtr, peer: i32, out: &mut Handle) -> Status;
    pub(super) fn zrl_work_wait(work: Handle) -> Status;
    pub(super) fn zrl_work_free(work: Handle);

    pub(super) fn zrl_pinned_like(values: TensorPtr, out: &mut *mut C_tensor) -> Status;
    pub(super) fn zrl_copy_without_waiting(to: TensorPtr, from: TensorPtr) -> Status;
    pub(super) fn zrl_copy_start(to: TensorPtr, from: TensorPtr, out: &mut Handle) -> Status;
    pub(super) fn zrl_copy_wait(copy: Handle) -> Status;
    pub(super) fn zrl_copy_free(copy: Handle);

    pub(super) fn zrl_flash_forward(
        inputs: *const TensorPtr,
        shape: &FlashShape,
        out: *mut *mut C_tensor,
    ) -> Status;
    pub(super) fn zrl_flash_backward(
        inputs: *const TensorPtr,
        shape: &FlashShape,
        out: *mut *mut C_tensor,
    ) -> Status;
    pub(super) fn zrl_cudnn_build(shape: &CudnnShape) -> Status;
    pub(super) fn zrl_cudnn_execute(
        shape: &CudnnShape,
        is_backward: bool,
        tensors: *const TensorPtr,
        count: usize,
    ) -> Status;
    pub(super) fn zrl_rms_norm_backward(inputs: *const TensorPtr, out: *mut *mut C_tensor) -> Status;
    pub(super) fn zrl_on_threads(
        threads: i64,
        work: extern "C" fn(*const c_void),
        context: *const c_void,
    ) -> Status;
    pub(super) fn zrl_fused_adamw(
        tensors: *const TensorPtr,
        count: usize,
        step: i64,
        lr: f64,
        beta1: f64,
        beta2: f64,
        epsilon: f64,
        weight_decay: f64,
        gradient_divisor: f64,
    ) -> Status;
}

/// Copies a string that the shim allocated, and frees the original.
///
/// # Safety
/// `text` is null, or a string that the shim returned and that nothing else owns.
pub(super) unsafe fn take_string(text: *mut c_char) -> Option<String> {
    if text.is_null() {
        return None;
    }
    // SAFETY: the shim's strings end in NUL, and this one is copied before it is freed.
    unsafe {
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        zrl_text_free(text);
        Some(copy)
    }
}

/// Converts a status into a `Result`.
///
/// # Safety
/// `status` was just returned by the shim.
pub(super) unsafe fn check(status: Status) -> Result<()> {
    // SAFETY: the caller guarantees that the status came from the shim.
    unsafe { check_as(status, Error::Failure) }
}

/// Converts a status into a `Result`, with `wrap` making the error from libtorch's message unless memory ran out.
///
/// # Safety
/// `status` was just returned by the shim.
pub(super) unsafe fn check_as(status: Status, wrap: impl FnOnce(String) -> Error) -> Result<()> {
    // SAFETY: the caller guarantees that the status came from the shim.
    match unsafe { take_string(status) } {
        Some(message) => Err(super::errors::from_message(&message, wrap)),
        None => Ok(()),
    }
}

/// Converts text for the shim. A NUL, which would end the C string early, becomes a space.
pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}
