//! The process group, which runs asynchronous collectives over all ranks: with Gloo on CPUs, and NCCL on GPUs.

use std::cell::Cell;

use tch::{Device, Tensor};

use super::retired_groups::RetiredGroups;
use crate::activity::{self, Blocker, blocked_on};
use crate::error::Result;
use crate::torch::{Backend, BackendOptions, Store, Work, upload};

/// One engine's connection to all ranks. With a single rank, every collective returns its input at once.
pub(crate) struct ProcessGroup {
    /// A single rank needs no backend.
    backend: Option<Backend>,
    /// Only NCCL groups are retired, since a rank can close Gloo by itself.
    retirement: Option<Retirement>,
    pub rank: usize,
    pub size: usize,
    device: Device,
    /// The number of collectives that were started and have not been seen to succeed.
    unfinished: Cell<usize>,
}

/// The list that takes over an NCCL backend when its group is dropped, and the backend's name in that list.
struct Retirement {
    name: String,
    list: RetiredGroups,
}

/// A collective in flight. Only `wait` gives its result, so nothing can read a half-filled buffer.
#[must_use]
pub(crate) struct Collective<'group> {
    group: &'group ProcessGroup,
    work: Option<Work<'group>>,
    result: Tensor,
    /// The input is held so that its memory is not reused while the collective reads it.
    _source: Option<Tensor>,
}

impl ProcessGroup {
    /// Returns the group of a job with one rank.
    pub fn alone(device: Device) -> Self {
        Self { backend: None, retirement: None, rank: 0, size: 1, device, unfinished: Cell::new(0) }
    }

    /// Connects to the other ranks. An NCCL backend moves to `retired` when the group is dropped.
    pub(super) fn connect(store: &Store, options: BackendOptions, retired: &RetiredGroups) -> Result<Self> {
        let backend = Backend::connect(store, &options)?;
        let BackendOptions { name, rank, size, device, .. } = options;
        let retirement = device.is_cuda().then(|| Retirement { name, list: retired.clone() });
        Ok(Self { backend: Some(backend), retirement, rank, size, device, unfinished: Cell::new(0) })
    }

    /// Starts an all-gather, whose result is every rank's flat `shard`, concatenated in rank order.
    pub fn all_gather(&self, shard: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = &self.backend else { return Ok(self.completed(shard)) };
        let full = Tensor::f_empty([(shard.numel() * self.size) as i64], (shard.f_kind()?, self.device))?;
        self.start(full, shard, |full| backend.all_gather(full, shard))
    }

    /// Starts a reduce-scatter, whose result is this rank's shard of the sum of every rank's flat `full`.
    pub fn reduce_scatter(&self, full: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = &self.backend else { return Ok(self.completed(full)) };
        let shard = Tensor::f_empty([(full.numel() / self.size) as i64], (full.f_kind()?, self.device))?;
        self.start(shard, full, |shard| backend.reduce_scatter(shard, full))
    }

    /// Starts an all-reduce, which sums `values` over the ranks in place.
    pub fn all_reduce(&self, values: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = &self.backend else { return Ok(self.completed(values)) };
        self.start(values.shallow_clone(), values, |values| backend.all_reduce(values))
    }

    /// Returns the element-wise sums of every rank's `values`.
    pub fn sum(&self, values: &[f64]) -> Result<Vec<f64>> {
        if self.backend.is_none() {
            return Ok(values.into());
        }
        self.sum_tensor(&upload(values, self.device)?)
    }

    /// Sums the flat fp64 `values` over the ranks in place, waits for the device, and returns the sums.
    pub fn sum_tensor(&self, values: &Tensor) -> Result<Vec<f64>> {
        if values.numel() == 0 {
            return Ok(Vec::new());
        }
        let sums = self.all_reduce(values)?.wait()?;
        // On a GPU it is the download that waits for the other ranks.
        let _waiting = self.backend.as_ref().map(|_| blocked_on(Blocker::Peers));
        Ok(Vec::try_from(sums)?)
    }

    /// Returns, for each flag, whether any rank has set it.
    pub fn any<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let counts = self.sum(&flags.map(f64::from))?;
        Ok(std::array::from_fn(|index| counts[index] > 0.0))
    }

    /// Wraps a tensor that needs no communication as a collective that has already finished.
    pub fn completed(&self, result: &Tensor) -> Collective<'_> {
        Collective { group: self, work: None, result: result.shallow_clone(), _source: None }
    }

    /// Returns whether every collective so far has finished successfully.
    pub fn is_idle(&self) -> bool {
        self.unfinished.get() == 0
    }

    fn start<'group>(
        &'group self,
        result: Tensor,
        source: &Tensor,
        launch: impl FnOnce(&Tensor) -> Result<Work<'group>>,
    ) -> Result<Collective<'group>> {
        // The count goes up first, so that a collective that fails to start stays unfinished too.
        self.unfinished.set(self.unfinished.get() + 1);
        // NCCL connects the ranks in its first collective.
        let _waiting = blocked_on(Blocker::Peers);
        let work = launch(&result)?;
        Ok(Collective { group: self, work: Some(work), result, _source: Some(source.shallow_clone()) })
    }
}

impl Collective<'_> {
    /// Waits for the collective, and returns its result.
    pub fn wait(self) -> Result<Tensor> {
        if let Some(work) = &self.work {
            let _waiting = blocked_on(Blocker::Peers);
            work.wait()?;
            activity::advance();
            self.group.unfinished.set(self.group.unfinished.get() - 1);
        }
        Ok(self.result.shallow_clone())
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let Some(backend) = self.backend.take() else { return };
        match self.retirement.take() {
            Some(Retirement { name, list }) => list.add(name, backend, self.is_idle()),
            None if self.is_idle() => backend.shut_down(),
            // Closing Gloo waits for unfinished collectives, which may never end, so such a backend is left open.
            None => {}
        }
    }
}
