//! Selects each rank's device, and finds out how much memory and how many cores the rank may use.

use std::path::Path;

use tch::Device;

use super::cuda::gpus::{Driver, Gpu};
use super::memory::gpu_memory;
use super::{GpuModel, ffi};
use crate::error::{Error, Result, bad_input};
use crate::recipe::DeviceChoice;

/// The environment variable in which zrl's launcher gives its process id to the ranks.
pub(crate) const LAUNCHER_PID: &str = "ZRL_LAUNCHER";
/// With this environment variable, ranks take turns at the visible GPUs, so that one GPU can test a job of several ranks.
const SHARE_GPU: &str = "ZRL_SHARE_GPU";
const CPU_FALLBACK_HINT: &str = "Set train.device = \"cpu\" to run without GPUs";

/// A rank's device, with the properties that decide the precision and the memory plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub device: Device,
    /// The usable memory in bytes: what is free on the GPU, or this rank's share of the host's memory.
    pub memory: u64,
    /// Whether the device has bf16 instructions.
    pub fast_bf16: bool,
    /// A GPU's compute capability, as its major and minor numbers.
    pub capability: Option<[i32; 2]>,
    /// The data sheet, if the device is a GPU that zrl knows.
    pub model: Option<&'static GpuModel>,
}

impl Hardware {
    /// Picks this rank's device and makes it the thread's current one.
    pub fn select(choice: DeviceChoice, local_rank: usize, local_size: usize) -> Result<Self> {
        let gpus = usable_gpus(choice)?;
        if gpus.is_empty() {
            let memory = host_memory() / local_size as u64;
            let fast_bf16 = cpu_has_bf16();
            return Ok(Self { device: Device::Cpu, memory, fast_bf16, capability: None, model: None });
        }
        // srun or a wrapper can show each rank only its own GPU, which then has index 0. zrl's launcher never does.
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let binders = ["CUDA_VISIBLE_DEVICES", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"];
        let is_bound = gpus.len() == 1 && binders.into_iter().any(is_set) && !is_set(LAUNCHER_PID);
        let ranks_per_gpu = if is_bound { 1 } else { local_size.div_ceil(gpus.len()) };
        if ranks_per_gpu > 1 && !shares_gpus() {
            bad_input!("{local_size} ranks on this machine need a GPU each, but {} are visible", gpus.len());
        }
        let index = local_rank % gpus.len();
        let gpu = &gpus[index];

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
            memory: (memory.free + memory.reserved - memory.allocated) / ranks_per_gpu as u64,
            fast_bf16: gpu.capability[0] >= 8,
            capability: Some(gpu.capability),
            model: GpuModel::of_driver(&gpu.name),
        })
    }
}

/// Returns whether the user lets several ranks share a GPU.
pub(crate) fn shares_gpus() -> bool {
    std::env::var_os(SHARE_GPU).is_some_and(|value| value == "1")
}

/// Returns the number of GPUs that a run would use, which is 0 for a run on the CPU.
pub(crate) fn visible_gpus(choice: DeviceChoice) -> Result<usize> {
    Ok(usable_gpus(choice)?.len())
}

/// Returns the GPUs that a run would use, and loads libtorch's CUDA libraries if there are any.
///
/// GPUs that are present but do not work are an error, since silently falling back to the CPU would waste the
/// machine's time.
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

/// Returns the machine's memory in bytes, or the limit of a container or a batch job if that is lower.
pub(crate) fn host_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let mut memory = system.totalram * u64::from(system.mem_unit);

    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    for line in cgroups.lines() {
        // A line of cgroup v2 names no controller, and a line of v1 names one.
        let (root, cgroup, file) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", cgroup] => ("/sys/fs/cgroup", cgroup, "memory.max"),
            [_, "memory", cgroup] => ("/sys/fs/cgroup/memory", cgroup, "memory.limit_in_bytes"),
            _ => continue,
        };
        for ancestor in Path::new(cgroup).ancestors() {
            let text =
                std::fs::read_to_string(format!("{root}{}/{file}", ancestor.display())).unwrap_or_default();
            if let Ok(limit) = text.trim().parse() {
                memory = memory.min(limit);
            }
        }
    }
    memory
}

/// Returns the bytes that the kernel could give this machine's processes now without swapping, if it says.
pub(crate) fn available_host_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes =
        text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

/// Returns the number of physical cores that this process may use, within its CPU affinity and quota.
pub(crate) fn usable_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    allowed.min(tch::get_num_threads().max(1) as usize)
}

/// Limits libtorch's threads to this rank's share of the machine's cores, unless `OMP_NUM_THREADS` is set.
pub(crate) fn share_cores(ranks_on_machine: usize) {
    if std::env::var_os("OMP_NUM_THREADS").is_some() {
        return;
    }
    let online =
        std::fs::read_to_string("/proc/cpuinfo").map_or(0, |text| text.matches("processor\t").count());
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    // A launcher that binds each rank to cores of its own has divided them already.
    let is_bound = allowed * ranks_on_machine <= online;
    let threads = if is_bound { usable_cores() } else { usable_cores() / ranks_on_machine };
    tch::set_num_threads(threads.max(1) as i32);
}

fn cpu_has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx512bf16");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("bf16");
}
