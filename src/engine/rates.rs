//! Measures how fast the device multiplies, gathers and copies.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::Engine;
use crate::error::Result;
use crate::ops::check::mean_time;
use crate::ops::{Compute, random};
use crate::torch::{Pinned, copy_async, memory, synchronize};

/// A side that is a power of two would make rows compete for a CPU's cache, as a model's seldom do.
const SMALLEST_SIDE: i64 = 288;
/// A matmul grows until it reaches this side, which fills any GPU, or takes this long.
const LARGEST_SIDE: i64 = 9216;
const LONG_ENOUGH: Duration = Duration::from_millis(3);
const TRIES: usize = 6;
const TIMED_LAUNCHES: usize = 500;
const BYTES_ON_A_GPU: usize = 256 << 20;
const BYTES_ON_A_CPU: usize = 16 << 20;
/// Two arrays of this size fit in no cache.
const UNCACHED_BYTES: usize = 96 << 20;

/// A device's measured rates, each per second. A rate that does not apply is `None`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub matmul_flops: f64,
    /// The bytes per second that an elementwise kernel reads and writes.
    pub memory_bytes: Option<f64>,
    /// The bytes per second that reach one rank from the others.
    pub all_gather_bytes: Option<f64>,
    /// The bytes per second that go from pinned host memory to the GPU, and back.
    pub upload_bytes: Option<f64>,
    pub download_bytes: Option<f64>,
    /// The small kernels per second that the host launches on the GPU.
    pub launches: Option<f64>,
}

impl Rates {
    /// Measures one core in fp32 and in a run's own precision, and returns the rates of each of `ranks` ranks that share
    /// `cores`. Several threads would need longer than this takes to settle on their cores.
    pub fn of_this_cpu(computes: [Compute; 2], cores: usize, ranks: usize) -> Result<[Self; 2]> {
        memory::use_caching_allocator();
        let threads = tch::get_num_threads();
        tch::set_num_threads(1);
        let [fp32, own] = computes.map(matmul_rate);
        let memory = memory_rate(Device::Cpu);
        tch::set_num_threads(threads);

        // Cores share the memory's channels, so each adds less than the one before.
        let memory_bytes = Some(memory? * (cores as f64).sqrt() / ranks as f64);
        Ok([fp32?, own?].map(|flops| Self {
            matmul_flops: flops * cores as f64 / ranks as f64,
            memory_bytes,
            all_gather_bytes: None,
            upload_bytes: None,
            download_bytes: None,
            launches: None,
        }))
    }
}

impl Engine {
    /// Collective. All ranks measure at once, as they would train, and the slowest of each rate is returned.
    pub(crate) fn measure_rates(&self) -> Result<Rates> {
        self.world.enter("the measuring of rates");
        let matmul_flops = self.world.agree(matmul_rate(self.compute))?;
        let memory_bytes = Some(self.world.agree(memory_rate(self.compute.device))?);
        let all_gather_bytes = (self.group.size > 1).then(|| self.all_gather_rate()).transpose()?;
        let copies = self.compute.device.is_cuda().then(|| self.copy_rates()).transpose()?;
        let (upload_bytes, download_bytes) = copies.unzip();
        let launches = self.compute.device.is_cuda().then(|| launch_rate(self.compute)).transpose()?;

        let all = self.world.all_gather_object(Ok(Rates {
            matmul_flops,
            memory_bytes,
            all_gather_bytes,
            upload_bytes,
            download_bytes,
            launches,
        }))?;
        let slowest = |rate: fn(&Rates) -> Option<f64>| all.iter().filter_map(rate).reduce(f64::min);
        Ok(Rates {
            matmul_flops: slowest(|rates| Some(rates.matmul_flops)).unwrap_or(matmul_flops),
            memory_bytes: slowest(|rates| rates.memory_bytes),
            all_gather_bytes: slowest(|rates| rates.all_gather_bytes),
            upload_bytes: slowest(|rates| rates.upload_bytes),
            download_bytes: slowest(|rates| rates.download_bytes),
            launches: slowest(|rates| rates.launches),
        })
    }

    fn all_gather_rate(&self) -> Result<f64> {
        let device = self.compute.device;
        let shard_bytes = if device.is_cuda() { BYTES_ON_A_GPU } else { BYTES_ON_A_CPU } / self.group.size;
        let shard = Tensor::f_zeros([shard_bytes as i64 / 4], (Kind::Float, device))?;
        let each = mean_time(self.compute.device, || self.group.all_gather(&shard)?.wait())?;
        Ok((shard_bytes * (self.group.size - 1)) as f64 / each.as_secs_f64())
    }

    fn copy_rates(&self) -> Result<(f64, f64)> {
        let (on_host, _pinned) = Pinned::zeros(BYTES_ON_A_GPU, Kind::Uint8)?;
        let on_device = Tensor::f_empty(on_host.size(), (Kind::Uint8, self.compute.device))?;
        let rate = |to: &Tensor, from: &Tensor| -> Result<f64> {
            let each = mean_time(self.compute.device, || copy_async(to.shallow_clone(), from)?.wait())?;
            Ok(BYTES_ON_A_GPU as f64 / each.as_secs_f64())
        };
        Ok((rate(&on_device, &on_host)?, rate(&on_host, &on_device)?))
    }
}

fn matmul_rate(compute: Compute) -> Result<f64> {
    let mut side = SMALLEST_SIDE;
    // Zeros would draw less power, and so run faster than real weights.
    let tile = random::normal(0, 0..(side * side) as usize, 1.0)?.f_view([side, side])?;
    let mut matrix = tile.f_to_kind(compute.kind)?.f_to_device(compute.device)?;
    loop {
        let each = least_time(compute.device, || compute.matmul(&matrix, &matrix.f_tr()?))?;
        if side == LARGEST_SIDE || each >= LONG_ENOUGH {
            return Ok(2.0 * (side as f64).powi(3) / each.as_secs_f64());
        }
        side *= 2;
        matrix = matrix.f_repeat([2, 2])?;
    }
}

fn memory_rate(device: Device) -> Result<f64> {
    let from = Tensor::f_zeros([UNCACHED_BYTES as i64 / 4], (Kind::Float, device))?;
    let to = from.f_empty_like()?;
    let each = least_time(device, || Ok(from.f_neg_out(&to)?))?;
    Ok(2.0 * UNCACHED_BYTES as f64 / each.as_secs_f64())
}

/// Alternates between a matmul and an elementwise kernel, both so small that only the host's time counts.
fn launch_rate(compute: Compute) -> Result<f64> {
    let matrix = Tensor::f_zeros([16, 16], (compute.kind, compute.device))?;
    let launch_two = |sum: Tensor, _| Ok(compute.matmul(&sum, &matrix.f_tr()?)?.f_neg()?);
    let all =
        least_time(compute.device, || (0..TIMED_LAUNCHES / 2).try_fold(matrix.shallow_clone(), launch_two))?;
    Ok(TIMED_LAUNCHES as f64 / all.as_secs_f64())
}

/// Returns the least of a few times, since a short measurement is easily disturbed.
fn least_time(device: Device, work: impl Fn() -> Result<Tensor>) -> Result<Duration> {
    let mut least = Duration::MAX;
    for _ in 0..TRIES {
        synchronize(device)?;
        let began = Instant::now();
        let _ = work()?;
        synchronize(device)?;
        least = least.min(began.elapsed());
    }
    Ok(least)
}
