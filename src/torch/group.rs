//! Collectives over all ranks: Gloo on CPUs and NCCL on GPUs, both as a `c10d::Backend`.

use std::cell::Cell;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::time::Duration;

use tch::{Device, Tensor};

use super::ffi::{self, Handle, Status, c_text};
use super::{RetiredGroups, Store};
use crate::error::{Error, Result};

pub(crate) struct ProcessGroup {
    /// A rank that is alone has nobody to talk to.
    backend: Option<Handle>,
    /// An NCCL group's name, and where it goes when it is dropped.
    retirement: Option<(String, RetiredGroups)>,
    pub rank: usize,
    pub size: usize,
    device: Device,
    /// Transfers that were started and not seen to succeed.
    unfinished: Cell<usize>,
}

/// A collective under way. Only `wait` gives its result, so nothing can read a half-filled buffer.
#[must_use]
pub(crate) struct Collective<'group> {
    group: &'group ProcessGroup,
    work: Option<Handle>,
    result: Tensor,
    _source: Option<Tensor>,
}

impl ProcessGroup {
    pub fn alone(device: Device) -> Self {
        Self { backend: None, retirement: None, rank: 0, size: 1, device, unfinished: Cell::new(0) }
    }

    pub fn connect(
        store: &Store,
        prefix: &str,
        [rank, size]: [usize; 2],
        device: Device,
        address: Option<IpAddr>,
        timeout: Duration,
        retired: &RetiredGroups,
    ) -> Result<Self> {
        let retirement = device.is_cuda().then(|| (prefix.to_owned(), retired.clone()));
        let (prefix, address) =
            (c_text(prefix), c_text(&address.map(|ip| ip.to_string()).unwrap_or_default()));
        let mut handle = null_mut();
        // SAFETY: the store is live, and both strings outlive the call.
        unsafe {
            let status = ffi::zrl_group_new(
                store.0,
                prefix.as_ptr(),
                rank as i32,
                size as i32,
                device.is_cuda(),
                address.as_ptr(),
                timeout.as_millis() as i64,
                &mut handle,
            );
            ffi::check_as(status, |reason| {
                Error::Link(format!("cannot connect to the other ranks: {reason}"))
            })?;
        }
        Ok(Self { backend: Some(handle), retirement, rank, size, device, unfinished: Cell::new(0) })
    }

    /// Every rank's flat `shard`, end to end.
    pub fn all_gather(&self, shard: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = self.backend else { return Ok(self.completed(shard)) };
        let whole = Tensor::f_empty([(shard.numel() * self.size) as i64], (shard.f_kind()?, self.device))?;
        // SAFETY: the backend and both tensors are live, and the transfer keeps the tensors so.
        self.start(whole, shard, |whole, work| unsafe {
            ffi::zrl_all_gather(backend, whole.as_ptr(), shard.as_ptr(), work)
        })
    }

    /// This rank's shard of the sum of every rank's flat `whole`.
    pub fn reduce_scatter(&self, whole: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = self.backend else { return Ok(self.completed(whole)) };
        let shard = Tensor::f_empty([(whole.numel() / self.size) as i64], (whole.f_kind()?, self.device))?;
        // SAFETY: as in `all_gather`.
        self.start(shard, whole, |shard, work| unsafe {
            ffi::zrl_reduce_scatter(backend, shard.as_ptr(), whole.as_ptr(), work)
        })
    }

    /// Sums `values` over the ranks, in place.
    pub fn all_reduce(&self, values: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = self.backend else { return Ok(self.completed(values)) };
        // SAFETY: as in `all_gather`.
        self.start(values.shallow_clone(), values, |values, work| unsafe {
            ffi::zrl_all_reduce(backend, values.as_ptr(), work)
        })
    }

    /// The element-wise sums of every rank's `values`.
    pub fn sum(&self, values: &[f64]) -> Result<Vec<f64>> {
        if values.is_empty() {
            return Ok(Vec::new());
        }
        let values = Tensor::f_from_slice(values)?.f_to_device(self.device)?;
        Ok(Vec::try_from(self.all_reduce(&values)?.wait()?)?)
    }

    /// For each flag, whether any rank has raised it.
    pub fn any<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let counts = self.sum(&flags.map(f64::from))?;
        Ok(std::array::from_fn(|index| counts[index] > 0.0))
    }

    /// A transfer of something that is here already.
    pub fn completed(&self, result: &Tensor) -> Collective<'_> {
        Collective { group: self, work: None, result: result.shallow_clone(), _source: None }
    }

    fn start(
        &self,
        result: Tensor,
        source: &Tensor,
        launch: impl FnOnce(&Tensor, &mut Handle) -> Status,
    ) -> Result<Collective<'_>> {
        let mut work = null_mut();
        self.unfinished.set(self.unfinished.get() + 1);
        // SAFETY: `launch` returns the status of a call to the shim.
        unsafe { ffi::check_as(launch(&result, &mut work), lost) }?;
        Ok(Collective { group: self, work: Some(work), result, _source: Some(source.shallow_clone()) })
    }

    /// Whether every transfer so far has ended well.
    pub fn is_idle(&self) -> bool {
        self.unfinished.get() == 0
    }
}

impl Collective<'_> {
    pub fn wait(self) -> Result<Tensor> {
        if let Some(work) = self.work {
            // SAFETY: the work is live until `self` drops.
            unsafe { ffi::check_as(ffi::zrl_work_wait(work), lost) }?;
            self.group.unfinished.set(self.group.unfinished.get() - 1);
        }
        Ok(self.result.shallow_clone())
    }
}

fn lost(reason: String) -> Error {
    let first_sentence = reason.split(". ").next().unwrap_or(&reason);
    Error::Link(format!("lost contact with another rank: {first_sentence}"))
}

impl Drop for Collective<'_> {
    fn drop(&mut self) {
        if let Some(work) = self.work {
            // SAFETY: not used again. A backend that is still working holds its own references.
            unsafe { ffi::zrl_work_free(work) }
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let Some(backend) = self.backend else { return };
        match self.retirement.take() {
            // SAFETY: transfers borrow the group, so none is left, and the handle is not used again.
            Some((name, retired)) => unsafe { retired.add(name, backend, self.is_idle()) },
            // SAFETY: as above.
            None if self.is_idle() => unsafe { ffi::zrl_group_free(backend, false) },
            // Closing Gloo waits for unfinished transfers, which may never end, so such a group is left open.
            None => {}
        }
    }
}
