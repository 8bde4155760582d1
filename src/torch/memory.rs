//! The tensor allocator's controls, and peaks of memory.

use tch::Device;

use super::ffi;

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

/// The most that libtorch has reserved on a GPU.
pub(crate) fn peak_device_bytes(device: Device) -> Option<u64> {
    let Device::Cuda(index) = device else { return None };
    let mut bytes = 0;
    // SAFETY: the shim only writes to the reference.
    unsafe { ffi::check(ffi::zrl_cuda_peak_bytes(index as i32, &mut bytes)) }.ok().map(|()| bytes)
}

/// The most memory that this process has had resident.
pub(crate) fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
}
