//! Measures how fast the device multiplies, gathers and copies.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::Engine;
use crate::error::Result;
use crate::ops::check::mean_time;
use crate::ops::random;
use crate::torch::{Pinned, copy_async};

/// A matmul grows until it reaches this side, which fills any GPU, or takes this long.
const LARGEST_SIDE: i64 = 8192;
const LONG_ENOUGH: Duration = Duration::from_millis(20);
const BYTES_ON_A_GPU: usize = 256 << 20;
const BYTES_ON_A_CPU: usize = 16 << 20;

/// A device's measured rates, each per second. A rate that does not apply is `None`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub matmul_flops: f64,
    /// The bytes per second that reach one rank from the others.
    pub all_gather_bytes: Option<f64>,
    /// The bytes per second that go from pinned host memory to the GPU, and back.
    pub upload_bytes: Option<f64>,
    pub download_bytes: Option<f64>,
}

impl Engine {
    /// Collective. All ranks measure at once, as they would train, and the slowest of each rate is returned.
    pub(crate) fn measure_rates(&self) -> Result<Rates> {
        self.world.enter("the measuring of rates");
        let matmul_flops = self.world.agree(self.matmul_rate())?;
        let all_gather_bytes = (self.group.size > 1).then(|| self.all_gather_rate()).transpose()?;
        let copies = self.compute.device.is_cuda().then(|| self.copy_rates()).transpose()?;
        let (upload_bytes, download_bytes) = copies.unzip();

        let all = self.world.all_gather_object(Ok(Rates {
            matmul_flops,
            all_gather_bytes,
            upload_bytes,
            download_bytes,
        }))?;
        let slowest = |rate: fn(&Rates) -> Option<f64>| all.iter().filter_map(rate).reduce(f64::min);
        Ok(Rates {
            matmul_flops: slowest(|rates| Some(rates.matmul_flops)).unwrap_or(matmul_flops),
            all_gather_bytes: slowest(|rates| rates.all_gather_bytes),
            upload_bytes: slowest(|rates| rates.upload_bytes),
            download_bytes: slowest(|rates| rates.download_bytes),
        })
    }

    fn matmul_rate(&self) -> Result<f64> {
        let mut side = 256;
        loop {
            // Zeros would draw less power, and so run faster than real weights.
            let matrix = random::normal(0, 0..(side * side) as usize, 1.0)?.f_view([side, side])?;
            let matrix = matrix.f_to_kind(self.compute.kind)?.f_to_device(self.compute.device)?;
            let each = mean_time(self.compute.device, || self.compute.matmul(&matrix, &matrix.f_tr()?))?;
            if side == LARGEST_SIDE || each >= LONG_ENOUGH {
                return Ok(2.0 * (side as f64).powi(3) / each.as_secs_f64());
            }
            side *= 2;
        }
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
