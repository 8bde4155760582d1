//! The memory that each rank has, on this machine or on one that the user describes.

use serde::{Deserialize, Serialize};
use tch::Device;

use crate::distributed::{RankInfo, World};
use crate::error::Result;
use crate::recipe::Recipe;
use crate::storage::free_space;
use crate::torch::{Hardware, host_memory, visible_gpus};

/// A machine that is only described is assumed to have this many GPUs.
const GPUS_PER_MACHINE: usize = 8;

/// The resources of one rank. An amount that is absent is not checked.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub ranks: usize,
    pub is_gpu: bool,
    pub fast_bf16: bool,
    pub device_bytes: Option<u64>,
    pub host_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

/// The flags of `zrl plan` that describe a machine.
pub(crate) struct MachineRequest {
    pub ranks: Option<usize>,
    pub device_memory: Option<u64>,
    /// The host memory of a whole machine, which its ranks share.
    pub host_memory: Option<u64>,
}

impl Machine {
    /// Collective. Returns the least of each resource over all ranks, so that all choose the same settings.
    pub fn least_of_ranks(world: &World, recipe: &Recipe) -> Result<Self> {
        let all = world.all_gather_object(Self::local(recipe, &world.rank_info))?;
        let least = |amount: fn(&Self) -> Option<u64>| all.iter().filter_map(amount).min();
        Ok(Self {
            fast_bf16: all.iter().all(|machine| machine.fast_bf16),
            device_bytes: least(|machine| machine.device_bytes),
            host_bytes: least(|machine| machine.host_bytes),
            disk_bytes: least(|machine| machine.disk_bytes),
            ..all[0]
        })
    }

    fn local(recipe: &Recipe, rank_info: &RankInfo) -> Result<Self> {
        let hardware = Hardware::select(recipe.train.device, rank_info.local_rank, rank_info.local_size)?;
        let local_ranks = rank_info.local_size as u64;
        let is_gpu = hardware.device.is_cuda();
        let memory = recipe.train.memory.map_or(hardware.memory, |bytes| bytes.0);
        Ok(Self {
            ranks: rank_info.size,
            is_gpu,
            fast_bf16: hardware.fast_bf16,
            device_bytes: is_gpu.then_some(memory),
            host_bytes: Some(if is_gpu { host_memory() / local_ranks } else { memory }),
            disk_bytes: free_space(&recipe.offload_dir()).map(|bytes| bytes / local_ranks),
        })
    }

    pub(super) fn device(&self) -> Device {
        if self.is_gpu { Device::Cuda(0) } else { Device::Cpu }
    }
}

impl MachineRequest {
    /// Returns the number of ranks to plan for: the requested one, else one for each visible GPU, else 1.
    pub fn ranks(&self, recipe: &Recipe) -> Result<usize> {
        let gpus = if self.device_memory.is_some() { 0 } else { visible_gpus(recipe.train.device)? };
        Ok(self.ranks.unwrap_or(gpus.max(1)))
    }

    /// Returns the resources that each of `ranks` ranks would have.
    pub fn machine(&self, recipe: &Recipe, ranks: usize) -> Result<Machine> {
        let host_bytes = |local_ranks: usize| self.host_memory.map(|bytes| bytes / local_ranks as u64);
        if self.device_memory.is_some() {
            return Ok(Machine {
                ranks,
                is_gpu: true,
                fast_bf16: true,
                device_bytes: self.device_memory,
                host_bytes: host_bytes(ranks.min(GPUS_PER_MACHINE)),
                disk_bytes: None,
            });
        }

        // Ranks beyond this machine's GPUs are taken to be on other machines like it.
        let gpus = visible_gpus(recipe.train.device)?;
        let local_size = if gpus > 0 { gpus.min(ranks) } else { ranks };
        let local = Machine::local(recipe, &RankInfo { size: ranks, local_size, ..RankInfo::alone() })?;
        Ok(Machine { host_bytes: host_bytes(local_size).or(local.host_bytes), ..local })
    }
}
