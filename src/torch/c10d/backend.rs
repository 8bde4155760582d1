//! Safe wrappers of `c10d::Backend` and `c10d::Work`. The backend is Gloo on CPUs and NCCL on GPUs.

use std::marker::PhantomData;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::time::Duration;

use tch::{Device, Tensor};

use crate::error::{Error, Result};
use crate::torch::ffi::{Handle, Status, c_string};
use crate::torch::{Store, ffi};

/// The settings with which one rank connects to a backend.
pub(crate) struct BackendOptions {
    /// The prefix of the backend's keys in the store. It is the same on every rank, and is used only once.
    pub name: String,
    pub rank: usize,
    pub size: usize,
    pub device: Device,
    /// The address that Gloo listens on. Without one, Gloo follows `GLOO_SOCKET_IFNAME` or the host's name.
    pub address: Option<IpAddr>,
    /// The longest that a collective may take.
    pub timeout: Duration,
}

/// A `c10d::Backend`. Dropping one leaves it open, because closing it can block for ever: its owner must choose
/// between [`Backend::shut_down`] and [`Backend::abort`].
pub(crate) struct Backend {
    handle: Handle,
    ranks: usize,
}

// SAFETY: c10d's backends may be used and closed from any thread, as NCCL's own watchdog does.
unsafe impl Send for Backend {}

/// A `c10d::Work`, the handle of a collective that has been started. It cannot outlive its backend.
pub(crate) struct Work<'backend> {
    handle: Handle,
    _backend: PhantomData<&'backend Backend>,
}

impl Backend {
    /// Connects to the other ranks, which must all make the same call.
    pub fn connect(store: &Store, options: &BackendOptions) -> Result<Self> {
        let prefix = c_string(&options.name);
        let address = c_string(&options.address.map(|ip| ip.to_string()).unwrap_or_default());
        let mut handle = null_mut();
        // SAFETY: the store is live, and both strings outlive the call.
        unsafe {
            let status = ffi::zrl_group_new(
                store.0,
                prefix.as_ptr(),
                options.rank as i32,
                options.size as i32,
                options.device.is_cuda(),
                address.as_ptr(),
                options.timeout.as_millis() as i64,
                &mut handle,
            );
            ffi::check_as(status, |reason| {
                Error::Link(format!("cannot connect to the other ranks: {reason}"))
            })?;
        }
        Ok(Self { handle, ranks: options.size })
    }

    /// Starts to all-gather every rank's `shard` into `full`.
    pub fn all_gather(&self, full: &Tensor, shard: &Tensor) -> Result<Work<'_>> {
        // SAFETY: the backend and both tensors are live, and c10d takes its own references to the tensors.
        self.start(|work| unsafe { ffi::zrl_all_gather(self.handle, full.as_ptr(), shard.as_ptr(), work) })
    }

    /// Starts to reduce-scatter the sum of every rank's `full` into `shard`.
    pub fn reduce_scatter(&self, shard: &Tensor, full: &Tensor) -> Result<Work<'_>> {
        // SAFETY: the backend and both tensors are live, and c10d takes its own references to the tensors.
        self.start(|work| unsafe {
            ffi::zrl_reduce_scatter(self.handle, shard.as_ptr(), full.as_ptr(), work)
        })
    }

    /// Starts to sum `values` over the ranks, in place.
    pub fn all_reduce(&self, values: &Tensor) -> Result<Work<'_>> {
        // SAFETY: the backend and the tensor are live, and c10d takes its own reference to the tensor.
        self.start(|work| unsafe { ffi::zrl_all_reduce(self.handle, values.as_ptr(), work) })
    }

    /// Starts an all-to-all of flat tensors. `sent` and `received` have the number of elements for each rank, in order.
    pub fn all_to_all(
        &self,
        output: &Tensor,
        received: &[i64],
        input: &Tensor,
        sent: &[i64],
    ) -> Result<Work<'_>> {
        if received.len() != self.ranks || sent.len() != self.ranks {
            return Err(Error::Failure(
                "an all-to-all lacks a size for some rank, which is a bug in zrl".into(),
            ));
        }
        // SAFETY: the backend and both tensors are live, both lists have an entry for each rank, and the shim copies them.
        self.start(|work| unsafe {
            ffi::zrl_all_to_all(
                self.handle,
                output.as_ptr(),
                received.as_ptr(),
                input.as_ptr(),
                sent.as_ptr(),
                work,
            )
        })
    }

    /// Starts to send `values` to the rank `peer`. The messages between two ranks arrive in the order of their calls.
    pub fn send(&self, values: &Tensor, peer: usize) -> Result<Work<'_>> {
        // SAFETY: the backend and the tensor are live, and c10d takes its own reference to the tensor.
        self.start(|work| unsafe { ffi::zrl_send(self.handle, values.as_ptr(), peer as i32, work) })
    }

    /// Starts to fill `values` with the next message of the rank `peer`.
    pub fn receive(&self, values: &Tensor, peer: usize) -> Result<Work<'_>> {
        // SAFETY: the backend and the tensor are live, and c10d takes its own reference to the tensor.
        self.start(|work| unsafe { ffi::zrl_receive(self.handle, values.as_ptr(), peer as i32, work) })
    }

    /// Closes the backend once its collectives have finished. With NCCL, every rank must make this call.
    pub fn shut_down(self) {
        // SAFETY: this value owns the handle and is consumed, so no `Work` still borrows it.
        unsafe { ffi::zrl_group_free(self.handle, false) }
    }

    /// Closes the backend without waiting for the other ranks.
    pub fn abort(self) {
        // SAFETY: this value owns the handle and is consumed, so no `Work` still borrows it.
        unsafe { ffi::zrl_group_free(self.handle, true) }
    }

    fn start(&self, launch: impl FnOnce(&mut Handle) -> Status) -> Result<Work<'_>> {
        let mut handle = null_mut();
        // SAFETY: `launch` returns the status of a call to the shim.
        unsafe { ffi::check_as(launch(&mut handle), lost_contact) }?;
        Ok(Work { handle, _backend: PhantomData })
    }
}

impl Work<'_> {
    /// Waits for the collective. Gloo blocks the host, while NCCL makes the current stream wait.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live until `self` drops.
        unsafe { ffi::check_as(ffi::zrl_work_wait(self.handle), lost_contact) }
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. A backend that is still working holds its own references.
        unsafe { ffi::zrl_work_free(self.handle) }
    }
}

fn lost_contact(reason: String) -> Error {
    let first_sentence = reason.split(". ").next().unwrap_or(&reason);
    Error::Link(format!("lost contact with another rank: {first_sentence}"))
}
