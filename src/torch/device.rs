//! Which device a rank computes on, and what it can do.

use std::path::Path;

use tch::Device;

use super::ffi;
use super::gpus::{Driver, Gpu};
use super::memory::gpu_memory;
use crate::error::{Error, Result, bad_input};
use crate::recipe::DeviceChoice;

const CPU_FALLBACK_HINT: &str = "Set train.device = \"cpu\" to do without";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub device: Device,
    /// The bytes that are free on the GPU, or this rank's share of the host's memory.
    pub memory: u64,
    pub fast_bf16: bool,
}

impl Hardware {
    /// Picks this rank's device and makes it the thread's current one.
    pub fn select(choice: DeviceChoice, local_rank: usize, local_size: usize) -> Result<Self> {
        let gpus = usable_gpus(choice)?;
        if gpus.is_empty() {
            let memory = host_memory() / local_size as u64;
            return Ok(Self { device: Device::Cpu, memory, fast_bf16: cpu_has_bf16() });
        }
        // srun can show each task only its own GPU.
        let is_bound = gpus.len() == 1 && std::env::var_os("SLURM_GPUS_PER_TASK").is_some();
        let index = if is_bound { 0 } else { local_rank };
        let Some(gpu) = gpus.get(index).filter(|_| is_bound || local_size <= gpus.len()) else {
            bad_input!(
                "{} ranks on this machine need a GPU each, but {} are visible",
                local_size,
                gpus.len()
            );
        };

        // SAFETY: the status comes straight from the shim.
        match unsafe { ffi::check(ffi::zrl_cuda_select(index as i32)) } {
            Ok(()) => {}
            Err(Error::OutOfMemory(_)) => {
                bad_input!("GPU {index} is full: `nvidia-smi` shows what is using it")
            }
            Err(reason) => bad_input!("GPU {index} cannot be used: {reason}. {CPU_FALLBACK_HINT}"),
        }
        let device = Device::Cuda(index);
        let memory = gpu_memory(device)?.unwrap_or_default();
        Ok(Self {
            device,
            memory: memory.free + memory.reserved - memory.allocated,
            fast_bf16: gpu.capability[0] >= 8,
        })
    }
}

pub(crate) fn visible_gpus(choice: DeviceChoice) -> Result<usize> {
    Ok(usable_gpus(choice)?.len())
}

/// The GPUs that a run would use. Falling back to the CPU on a machine that has some would waste its time.
fn usable_gpus(choice: DeviceChoice) -> Result<Vec<Gpu>> {
    if choice == DeviceChoice::Cpu {
        return Ok(Vec::new());
    }
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(list.trim(), "" | "-1"));
    let driver = match Driver::query() {
        Ok(driver) => driver,
        Err(reason) if !hidden && Path::new("/dev/nvidiactl").exists() => {
            bad_input!("this machine's NVIDIA driver fails with {reason}. {CPU_FALLBACK_HINT}")
        }
        Err(_) => Driver::default(),
    };
    if driver.gpus.is_empty() && choice == DeviceChoice::Cuda {
        bad_input!("train.device is \"cuda\", but no GPU is visible");
    }
    if driver.gpus.is_empty() {
        return Ok(Vec::new());
    }

    // SAFETY: the status comes straight from the shim.
    if let Err(reason) = unsafe { ffi::check(ffi::zrl_cuda_load()) } {
        bad_input!("this machine's GPUs cannot be used: {reason}. {CPU_FALLBACK_HINT}");
    }
    if tch::Cuda::device_count() == 0 {
        bad_input!(
            "libtorch cannot use this machine's GPUs. It may be built for a newer CUDA than the driver's {}. \
             {CPU_FALLBACK_HINT}",
            driver.version()
        );
    }
    Ok(driver.gpus)
}

/// The machine's memory, or a container's or a batch job's limit if that is lower.
pub(crate) fn host_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit_files = groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some(("/sys/fs/cgroup", group, "memory.max")),
        [_, "memory", group] => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
        _ => None,
    });
    let limits = limit_files.flat_map(|(root, group, file)| {
        let read =
            move |group: &Path| std::fs::read_to_string(format!("{root}{}/{file}", group.display())).ok();
        Path::new(group).ancestors().filter_map(move |group| read(group)?.trim().parse().ok())
    });
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min)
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
