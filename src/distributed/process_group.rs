//! The process group, which runs asynchronous collectives over all ranks: with Gloo on CPUs, and NCCL on GPUs.
//!
//! Gloo's own all-gather works on a copy, and its reduce-scatter is a whole all-reduce. On CPUs the ranks therefore send
//! each other the shards directly, which moves half the bytes.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use tch::{Device, Kind, Tensor};

use super::retired_groups::RetiredGroups;
use crate::activity::{self, Blocker, blocked_on};
use crate::error::Result;
use crate::torch::{Backend, BackendOptions, Store, Work, download, upload};

/// One engine's connection to all ranks, or to some of them. With a single rank, every collective returns its input at once.
pub(crate) struct ProcessGroup {
    /// A single rank needs no backend.
    backend: Option<Backend>,
    /// Only NCCL groups are retired, since a rank can close Gloo by itself.
    retirement: Option<Retirement>,
    pub rank: usize,
    pub size: usize,
    pub device: Device,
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
    works: Vec<Work<'group>>,
    result: Tensor,
    /// The tensors that are added to `result` once they have arrived.
    addends: Vec<Tensor>,
    /// The input is held so that its memory is not reused while the collective reads it.
    _source: Option<Tensor>,
}

impl ProcessGroup {
    /// Returns the group of a job with one rank.
    pub fn alone(device: Device) -> Self {
        Self { backend: None, retirement: None, rank: 0, size: 1, device, unfinished: Cell::new(0) }
    }

    /// Connects to the other ranks. An NCCL backend moves to `retired` when the group is dropped, under a `name` that
    /// all groups of one split share.
    pub(super) fn connect(
        store: &Store,
        options: BackendOptions,
        name: String,
        retired: &RetiredGroups,
    ) -> Result<Self> {
        let backend = Backend::connect(store, &options)?;
        let BackendOptions { rank, size, device, .. } = options;
        let retirement = device.is_cuda().then(|| Retirement { name, list: retired.clone() });
        Ok(Self { backend: Some(backend), retirement, rank, size, device, unfinished: Cell::new(0) })
    }

    /// Starts an all-gather, whose result is every rank's flat `shard`, concatenated in rank order.
    pub fn all_gather(&self, shard: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = &self.backend else { return Ok(self.completed(shard)) };
        let full = Tensor::f_empty([(shard.numel() * self.size) as i64], (shard.f_kind()?, self.device))?;
        if self.device.is_cuda() {
            return self.start(full, shard, |full| Ok(vec![backend.all_gather(full, shard)?]));
        }
        let shards = self.shards_of(&full)?;
        shards[self.rank].shallow_clone().f_copy_(shard)?;
        self.start(full, shard, |_| self.exchange(backend, |_| shard, |peer| &shards[peer]))
    }

    /// Starts a reduce-scatter, whose result is this rank's shard of the sum of every rank's flat `full`.
    pub fn reduce_scatter(&self, full: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = &self.backend else { return Ok(self.completed(full)) };
        let new_shard =
            || Tensor::f_empty([(full.numel() / self.size) as i64], (full.f_kind()?, self.device));
        if self.device.is_cuda() {
            return self.start(new_shard()?, full, |shard| Ok(vec![backend.reduce_scatter(shard, full)?]));
        }
        let shards = self.shards_of(full)?;
        let term =
            |rank: usize| if rank == self.rank { Ok(shards[rank].shallow_clone()) } else { new_shard() };
        let mut terms = (0..self.size).map(term).collect::<Result<Vec<_>, _>>()?;
        // The sum is made in a buffer that was received, so that `full` stays as it is.
        let first = (self.rank + 1) % self.size;
        let exchange = |_: &Tensor| self.exchange(backend, |peer| &shards[peer], |peer| &terms[peer]);
        let mut collective = self.start(terms[first].shallow_clone(), full, exchange)?;
        drop(terms.remove(first));
        collective.addends = terms;
        Ok(collective)
    }

    /// Runs an all-to-all along the first dimension. Each rank in turn gets as many of `rows` as `sent` says, and the result has as
    /// many from each as `received` says.
    pub fn all_to_all(&self, rows: &Tensor, sent: &[i64], received: &[i64]) -> Result<Tensor> {
        let Some(backend) = &self.backend else { return Ok(rows.shallow_clone()) };
        let mut shape = rows.size();
        let row_len: i64 = shape[1..].iter().product();
        shape[0] = received.iter().sum();
        let [sent, received] =
            [sent, received].map(|counts| Vec::from_iter(counts.iter().map(|count| count * row_len)));
        let input = rows.f_contiguous()?.f_view([rows.numel() as i64])?;
        let output = Tensor::f_empty([shape[0] * row_len], (rows.f_kind()?, self.device))?;
        let launch = |output: &Tensor| Ok(vec![backend.all_to_all(output, &received, &input, &sent)?]);
        Ok(self.start(output, &input, launch)?.wait()?.f_view(&shape[..])?)
    }

    /// Runs `work`, which has collectives of this group between other operations. If it fails anywhere, the group is no longer idle,
    /// since the other ranks are waiting in a collective that this one has left out.
    pub fn in_lockstep<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.unfinished.update(|count| count + 1);
        let result = work()?;
        self.unfinished.update(|count| count - 1);
        Ok(result)
    }

    /// Returns every rank's flat `values`, which are whole numbers, in rank order. The host waits for the device.
    pub fn all_gather_counts(&self, values: &Tensor) -> Result<Vec<i64>> {
        let table = Tensor::f_zeros([self.size as i64, values.numel() as i64], (Kind::Double, self.device))?;
        table.f_select(0, self.rank as i64)?.f_copy_(values)?;
        Ok(self.sum_tensor(&table.f_view([-1])?)?.into_iter().map(|count| count as i64).collect())
    }

    /// Returns the largest of every rank's `count`.
    pub fn max(&self, count: usize) -> Result<usize> {
        let all = self.all_gather_counts(&upload(&[count as f64], self.device)?)?;
        Ok(all.into_iter().max().unwrap_or(0) as usize)
    }

    /// Returns the bytes of every rank of a group on the CPU, given their `lengths`.
    pub(super) fn all_gather_bytes(&self, own: &[u8], lengths: &[usize]) -> Result<Vec<Tensor>> {
        let new_buffer = |(rank, &length): (usize, &usize)| match rank == self.rank {
            true => Tensor::f_from_slice(own),
            false => Tensor::f_empty([length as i64], (Kind::Uint8, Device::Cpu)),
        };
        let all = lengths.iter().enumerate().map(new_buffer).collect::<Result<Vec<_>, _>>()?;
        if let Some(backend) = &self.backend {
            let own = &all[self.rank];
            let exchange = |_: &Tensor| self.exchange(backend, |_| own, |peer| &all[peer]);
            let _ = self.start(own.shallow_clone(), own, exchange)?.wait()?;
        }
        Ok(all)
    }

    fn shards_of(&self, full: &Tensor) -> Result<Vec<Tensor>> {
        Ok(full.f_view([self.size as i64, -1])?.f_unbind(0)?)
    }

    /// Starts to send one tensor to each other rank, and to receive one from it.
    fn exchange<'group, 'tensors>(
        &self,
        backend: &'group Backend,
        sent_to: impl Fn(usize) -> &'tensors Tensor,
        received_from: impl Fn(usize) -> &'tensors Tensor,
    ) -> Result<Vec<Work<'group>>> {
        // After a failure the transfers that have begun must stay open, for the reason that `Collective::drop` gives.
        let mut works = ManuallyDrop::new(Vec::new());
        for peer in (1..self.size).map(|distance| (self.rank + distance) % self.size) {
            works.push(backend.receive(received_from(peer), peer)?);
            works.push(backend.send(sent_to(peer), peer)?);
        }
        Ok(ManuallyDrop::into_inner(works))
    }

    /// Starts an all-reduce, which sums `values` over the ranks in place.
    pub fn all_reduce(&self, values: &Tensor) -> Result<Collective<'_>> {
        let Some(backend) = &self.backend else { return Ok(self.completed(values)) };
        self.start(values.shallow_clone(), values, |values| Ok(vec![backend.all_reduce(values)?]))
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
        Ok(Vec::try_from(download(&sums)?)?)
    }

    /// Returns, for each flag, whether any rank has set it.
    pub fn any<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let counts = self.sum(&flags.map(f64::from))?;
        Ok(std::array::from_fn(|index| counts[index] > 0.0))
    }

    /// Wraps a tensor that needs no communication as a collective that has already finished.
    pub fn completed(&self, result: &Tensor) -> Collective<'_> {
        Collective {
            group: self,
            works: Vec::new(),
            result: result.shallow_clone(),
            addends: Vec::new(),
            _source: None,
        }
    }

    /// Returns whether every collective so far has finished successfully.
    pub fn is_idle(&self) -> bool {
        self.unfinished.get() == 0
    }

    fn start<'group>(
        &'group self,
        result: Tensor,
        source: &Tensor,
        launch: impl FnOnce(&Tensor) -> Result<Vec<Work<'group>>>,
    ) -> Result<Collective<'group>> {
        // The count goes up first, so that a collective that fails to start stays unfinished too.
        self.unfinished.set(self.unfinished.get() + 1);
        // NCCL connects the ranks as it launches a first collective. Gloo only queues one, so a rank that stalls here is to blame.
        let _waiting = self.device.is_cuda().then(|| blocked_on(Blocker::Peers));
        let works = launch(&result)?;
        Ok(Collective {
            group: self,
            works,
            result,
            addends: Vec::new(),
            _source: Some(source.shallow_clone()),
        })
    }
}

impl Collective<'_> {
    /// Waits for the collective, and returns its result.
    pub fn wait(mut self) -> Result<Tensor> {
        if !self.works.is_empty() {
            let _waiting = blocked_on(Blocker::Peers);
            for work in &self.works {
                work.wait()?;
            }
            self.works.clear();
            activity::advance();
            self.group.unfinished.set(self.group.unfinished.get() - 1);
        }
        for addend in &self.addends {
            let _ = self.result.f_add_(addend)?;
        }
        Ok(self.result.shallow_clone())
    }
}

impl Drop for Collective<'_> {
    /// Gloo's thread goes on using the buffer of a send or a receive, so one that has not finished is left open.
    fn drop(&mut self) {
        if !self.group.device.is_cuda() {
            std::mem::forget(std::mem::take(&mut self.works));
        }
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
