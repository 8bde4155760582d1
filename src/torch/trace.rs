//! Records a Chrome trace of operators and GPU kernels, with the profiler behind `torch.profiler`.

use std::path::{Path, PathBuf};

use tch::Device;

use super::{ffi, synchronize};
use crate::activity::{Blocker, blocked_on};
use crate::error::{AtPath, Result};
use crate::storage::WatchedFile;

/// A running profiler. libtorch allows one at a time, on the thread that started it.
pub(crate) struct Trace {
    path: PathBuf,
    device: Device,
}

impl Trace {
    pub fn start(path: &Path, device: Device) -> Result<Self> {
        // The file is created now to catch a bad path, since the profiler would only log that it cannot write.
        WatchedFile::create(path).writing(path)?;
        synchronize(device)?;
        // SAFETY: the status comes straight from the shim.
        unsafe { ffi::check(ffi::zrl_trace_start(device.is_cuda())) }?;
        Ok(Self { path: path.into(), device })
    }

    /// Stops the profiler, and writes the trace.
    pub fn save(self) -> Result<()> {
        synchronize(self.device)?;
        let path = ffi::c_string(&self.path.to_string_lossy());
        // Writing a large trace shows no progress.
        let _writing = blocked_on(Blocker::Unwatched);
        // SAFETY: `path` outlives the call.
        unsafe { ffi::check(ffi::zrl_trace_save(path.as_ptr())) }
    }
}
