//! CUDA events, which time a GPU's work without making the host wait for it.

use std::ptr::null_mut;
use std::time::Duration;

use crate::error::Result;
use crate::torch::ffi;
use crate::torch::ffi::Handle;

/// A point in the work of a GPU's compute stream.
pub(crate) struct Event(Handle);

impl Event {
    /// Marks the end of all that is queued so far on the GPU with this index.
    pub fn record(gpu: usize) -> Result<Self> {
        let mut event = null_mut();
        // SAFETY: the status comes straight from the shim, which on success has written a new event.
        unsafe { ffi::check(ffi::zrl_event_record(gpu as i32, &mut event)) }?;
        Ok(Self(event))
    }

    /// Returns the time from `earlier` to this event. The host must have waited for both.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live.
        unsafe { ffi::check(ffi::zrl_event_elapsed(earlier.0, self.0, &mut milliseconds)) }?;
        Ok(Duration::try_from_secs_f64(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and is not used again.
        unsafe { ffi::zrl_event_free(self.0) };
    }
}
