//! Which device a rank computes on, and what it can do.

use std::path::Path;

use tch::Device;

use super::{Seat, ffi};
use crate::error::{Result, bad_input};
use crate::recipe::DeviceChoice;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub device: Device,
    /// This rank's share of the device's memory.
    pub memory: u64,
    pub fast_bf16: bool,
}

impl Hardware {
    /// Picks this rank's device and makes it the thread's current one.
    pub fn select(choice: DeviceChoice, seat: &Seat) -> Result<Self> {
        let gpus = visible_gpus(choice)?;
        if gpus == 0 {
            let system = rustix::system::sysinfo();
            let memory = system.totalram * u64::from(system.mem_unit) / seat.local_size as u64;
            return Ok(Self { device: Device::Cpu, memory, fast_bf16: cpu_has_bf16() });
        }
        // srun can show each task only its own GPU.
        let is_bound = gpus == 1 && std::env::var_os("SLURM_GPUS_PER_TASK").is_some();
        let index = if is_bound { 0 } else { seat.local_rank };
        if seat.local_size > gpus && !is_bound {
            bad_input!("{} ranks on this machine need a GPU each, but {gpus} are visible", seat.local_size);
        }
        let (mut memory, mut major) = (0, 0);
        // SAFETY: the shim only writes to the two references.
        let selected = unsafe { ffi::check(ffi::zrl_cuda_select(index as i32, &mut memory, &mut major)) };
        if let Err(reason) = selected {
            bad_input!("GPU {index} cannot be used: {reason}. Set train.device = \"cpu\" to do without");
        }
        Ok(Self { device: Device::Cuda(index), memory, fast_bf16: major >= 8 })
    }
}

/// The GPUs that a run would use. Falling back to the CPU on a machine that has some would waste its time.
pub(crate) fn visible_gpus(choice: DeviceChoice) -> Result<usize> {
    if choice == DeviceChoice::Cpu {
        return Ok(0);
    }
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(list.trim(), "" | "-1"));
    let present = !hidden && Path::new("/dev/nvidiactl").exists();
    let usable = if present || choice == DeviceChoice::Cuda { tch::Cuda::device_count() } else { 0 };
    if usable == 0 && present {
        bad_input!(
            "this machine has an NVIDIA driver, but libtorch can use no GPU. The driver may be older than \
             libtorch's CUDA. Set train.device = \"cpu\" to do without"
        );
    }
    if usable == 0 && choice == DeviceChoice::Cuda {
        bad_input!("train.device is \"cuda\", but no GPU is visible");
    }
    Ok(usable as usize)
}

/// Physical cores, within this process's affinity and quota.
pub(crate) fn usable_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    allowed.min(tch::get_num_threads().max(1) as usize)
}

/// Takes this rank's share of the machine's cores, unless the user or the launcher has chosen.
pub(crate) fn share_cores(ranks_on_machine: usize) {
    let online =
        std::fs::read_to_string("/proc/cpuinfo").map_or(0, |text| text.matches("processor\t").count());
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let is_bound = allowed * ranks_on_machine <= online;
    if std::env::var_os("OMP_NUM_THREADS").is_none() {
        tch::set_num_threads((usable_cores() / if is_bound { 1 } else { ranks_on_machine }).max(1) as i32);
    }
}

fn cpu_has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx512bf16");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("bf16");
}
