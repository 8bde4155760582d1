//! The rates that one rank reaches, which turn work into time.
//!
//! A GPU's are shares of its data sheet. Those shares are assumptions, which no real GPU has confirmed yet. A CPU's were
//! set on runs of small models, other than those that scripts/check_time.py checks them with.

use serde::{Deserialize, Serialize};
use tch::Kind;

use crate::engine::Rates;
use crate::torch::GpuModel;

const MATMUL_SHARE: f64 = 0.69;
const ATTENTION_SHARE: f64 = 0.25;
const MEMORY_SHARE: f64 = 0.8;
const LINK_SHARE: f64 = 0.75;
/// A collective over PCIe passes through the host, in both directions at once.
const COLLECTIVE_SHARE_OF_PCIE: f64 = 0.35;
/// One launch takes the host 10 microseconds, with libtorch's dispatch and the allocation of its result.
const LAUNCHES_OF_A_HOST: f64 = 1e5;

const FLOPS_OF_A_CORE: f64 = 100e9;
const BF16_SPEEDUP_OF_A_CORE: f64 = 2.0;
const ATTENTION_SHARE_ON_CPU: f64 = 0.5;
const MEMORY_RATE_OF_A_CORE: f64 = 20e9;
const MEMORY_RATE_OF_A_HOST: f64 = 200e9;
/// A byte that crosses between CPU ranks of one machine costs as much as this many bytes of memory traffic.
const TRAFFIC_OF_A_SENT_BYTE: f64 = 12.0;
/// CPU machines are taken to have 25 Gb/s Ethernet.
const NETWORK_RATE_OF_A_HOST: f64 = 3e9;
/// The ranks of a machine are taken to share one NVMe drive.
const DISK_RATE: f64 = 3e9;

/// Rates are FLOPs, bytes or launches in a second.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Speeds {
    pub bf16_flops: f64,
    pub fp32_flops: f64,
    pub attention_flops: f64,
    /// The bytes that kernels read plus those that they write.
    pub memory_bytes: f64,
    /// The bytes that a collective brings from the machine's other ranks.
    pub within_machine_bytes: f64,
    /// This rank's share of the machine's network.
    pub between_machines_bytes: f64,
    /// The bytes that go from the host to the GPU, while as many go back.
    pub host_copy_bytes: f64,
    /// This rank's share of the host's memory bandwidth.
    pub host_memory_bytes: f64,
    pub disk_bytes: f64,
    /// The seconds that a collective takes for each of its ranks, however small it is.
    pub hop_seconds: f64,
    /// The kernels that the host launches on a GPU.
    pub launches: f64,
}

impl Speeds {
    pub fn of_gpu(model: &GpuModel, ranks_on_machine: usize) -> Self {
        let over_pcie = COLLECTIVE_SHARE_OF_PCIE * model.pcie_gb_per_second;
        Self {
            bf16_flops: MATMUL_SHARE * model.peak_flops(),
            fp32_flops: MATMUL_SHARE * model.fp32_tflops * 1e12,
            attention_flops: ATTENTION_SHARE * model.peak_flops(),
            memory_bytes: MEMORY_SHARE * model.memory_gb_per_second * 1e9,
            within_machine_bytes: model.nvlink_gb_per_second.map_or(over_pcie, |rate| LINK_SHARE * rate)
                * 1e9,
            between_machines_bytes: LINK_SHARE * model.network_gb_per_second * 1e9,
            host_copy_bytes: (LINK_SHARE * model.pcie_gb_per_second * 1e9)
                .min(MEMORY_RATE_OF_A_HOST / ranks_on_machine as f64),
            host_memory_bytes: (MEMORY_RATE_OF_A_HOST / ranks_on_machine as f64)
                .min(4.0 * MEMORY_RATE_OF_A_CORE),
            disk_bytes: DISK_RATE / ranks_on_machine as f64,
            hop_seconds: 4e-6,
            launches: LAUNCHES_OF_A_HOST,
        }
    }

    /// Returns the rates of a typical server, whose `cores` the ranks share.
    pub fn of_cpu(cores: usize, ranks_on_machine: usize) -> Self {
        let share = 1.0 / ranks_on_machine as f64;
        let fp32_flops = share * cores as f64 * FLOPS_OF_A_CORE;
        let memory_bytes = share * (cores as f64 * MEMORY_RATE_OF_A_CORE).min(MEMORY_RATE_OF_A_HOST);
        Self {
            bf16_flops: BF16_SPEEDUP_OF_A_CORE * fp32_flops,
            fp32_flops,
            attention_flops: ATTENTION_SHARE_ON_CPU * fp32_flops,
            memory_bytes,
            within_machine_bytes: memory_bytes / TRAFFIC_OF_A_SENT_BYTE,
            between_machines_bytes: share * NETWORK_RATE_OF_A_HOST,
            host_copy_bytes: memory_bytes,
            host_memory_bytes: memory_bytes,
            disk_bytes: share * DISK_RATE,
            hop_seconds: 100e-6,
            launches: LAUNCHES_OF_A_HOST,
        }
    }

    /// Replaces the rates that were measured, in each precision. Those that follow from them change in proportion.
    pub fn with_measured(self, fp32: Rates, bf16: Rates, on_gpu: bool) -> Self {
        let memory_bytes = fp32.memory_bytes.unwrap_or(self.memory_bytes);
        // A CPU's attention is in fp32, and its collectives are copies in memory.
        let (of_attention, of_collectives) = if on_gpu {
            (bf16.matmul_flops / self.bf16_flops, 1.0)
        } else {
            (fp32.matmul_flops / self.fp32_flops, memory_bytes / self.memory_bytes)
        };
        let copies = fp32.upload_bytes.zip(fp32.download_bytes);
        Self {
            bf16_flops: bf16.matmul_flops,
            fp32_flops: fp32.matmul_flops,
            attention_flops: of_attention * self.attention_flops,
            memory_bytes,
            within_machine_bytes: fp32.all_gather_bytes.unwrap_or(of_collectives * self.within_machine_bytes),
            host_copy_bytes: copies.map_or(self.host_copy_bytes, |(up, down)| up.min(down)),
            launches: bf16.launches.unwrap_or(self.launches),
            ..self
        }
    }

    pub(super) fn matmul_flops(&self, kind: Kind) -> f64 {
        if kind == Kind::Float { self.fp32_flops } else { self.bf16_flops }
    }
}
