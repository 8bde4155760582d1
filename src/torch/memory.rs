//! The tensor allocator's controls, and peaks of memory.

use tch::Device;

use super::ffi;
use crate::error::Result;

/// Makes libtorch cut CPU tensors from cached segments. Calling it again changes nothing.
pub(crate) fn use_caching_allocator() {
    ffi::zrl_allocator_install();
}

/// Returns cached segments that hold no tensor to the system.
pub(crate) fn trim() {
    ffi::zrl_allocator_trim();
}

#[cfg(test)]
pub(crate) fn live_tensor_bytes() -> usize {
    ffi::zrl_allocator_live()
}

/// The most bytes that CPU tensors held since the last call.
#[cfg(test)]
pub(crate) fn take_peak_tensor_bytes() -> usize {
    ffi::zrl_allocator_take_peak()
}

/// A GPU's memory in bytes. The shim has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct GpuMemory {
    /// Memory that no process holds.
    pub free: u64,
    /// Memory in this process's tensors.
    pub allocated: u64,
    /// Memory that this process's caching allocator holds, tensors included.
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
}

/// Returns `None` for the CPU.
pub(crate) fn gpu_memory(device: Device) -> Result<Option<GpuMemory>> {
    let Device::Cuda(index) = device else { return Ok(None) };
    let mut memory = GpuMemory::default();
    // SAFETY: the shim only writes to the reference.
    unsafe { ffi::check(ffi::zrl_cuda_memory(index as i32, &mut memory)) }?;
    Ok(Some(memory))
}

/// Empties a GPU's cache of free blocks, and starts its peaks anew.
pub(crate) fn reset_gpu_peak(device: Device) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    // SAFETY: the status comes straight from the shim.
    unsafe { ffi::check(ffi::zrl_cuda_reset_peak(index as i32)) }
}

/// The most memory that this process has had resident.
pub(crate) fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
}
