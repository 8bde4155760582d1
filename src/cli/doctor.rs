//! `zrl doctor`, which lists the machine's devices, checks that zrl computes correctly on them, and measures their
//! speed.

use std::fmt::{self, Display};

use bytesize::ByteSize;
use serde_json::json;

use super::args::DoctorArgs;
use super::exit::{DONE, FAILED};
use crate::distributed::World;
use crate::engine::{Engine, EngineOptions, Rates};
use crate::error::Result;
use crate::model::ModelSource;
use crate::ops::Cpu;
use crate::ops::check::{CheckResult, KernelTime, KernelTimes, ModelSizes, Scope, time_kernels};
use crate::recipe::{Precision, word_for};
use crate::torch::{self, Driver, catch_out_of_memory, host_memory, usable_cores};

/// Everything that `zrl doctor` prints, as text or as JSON.
struct DoctorReport {
    driver: Result<Driver, String>,
    ranks: usize,
    on_gpu: bool,
    precisions: Vec<PrecisionReport>,
}

/// The results of the checks and the measured speeds in one precision.
struct PrecisionReport {
    precision: Precision,
    checks: Vec<CheckResult>,
    rates: Rates,
    kernel_times: Option<KernelTimes>,
}

/// Runs the checks on every rank, and returns the exit status and the text to print.
pub(super) fn run(world: &World, request: &DoctorArgs) -> Result<(u8, String)> {
    let source = world.agree(request.model.as_deref().map(ModelSource::open).transpose())?;
    let model_widths = source.map(|source| source.spec.widths.clone());

    let mut report =
        DoctorReport { driver: Driver::query(), ranks: world.size(), on_gpu: false, precisions: Vec::new() };
    for precision in [Precision::Fp32, Precision::Bf16] {
        let options = EngineOptions { device: request.device, precision, ..EngineOptions::default() };
        let engine = Engine::unchecked(world, &options)?;
        report.on_gpu = engine.compute.device.is_cuda();
        let mut checks = engine.check_itself(Scope::Thorough)?;
        if let Some(failure) = engine.kernel_failure.clone() {
            checks.push(CheckResult::new("compiling the fused kernels", Err(failure), 0.0));
        }
        let usual_widths = if report.on_gpu { vec![ModelSizes::of_llama_8b()] } else { Vec::new() };
        let all_widths = model_widths.clone().unwrap_or(usual_widths);
        for &widths in &all_widths {
            checks.extend(engine.check_itself(Scope::Model(widths))?);
        }
        let rates = engine.measure_rates()?;
        let widths = all_widths.first().copied().unwrap_or_else(ModelSizes::of_llama_8b);
        let timed_tokens = request.time_kernels.filter(|_| report.on_gpu && precision == Precision::Bf16);
        let time = |tokens| {
            world.agree(catch_out_of_memory(|| time_kernels(engine.compute, widths, tokens as usize)))
        };
        report.precisions.push(PrecisionReport {
            precision,
            checks,
            rates,
            kernel_times: timed_tokens.map(time).transpose()?,
        });
    }

    let text = if request.json { format!("{}\n", report.to_json()) } else { report.to_string() };
    Ok((if report.failures() == 0 { DONE } else { FAILED }, text))
}

impl DoctorReport {
    fn failures(&self) -> usize {
        self.precisions.iter().flat_map(|report| &report.checks).filter(|result| !result.is_good()).count()
    }

    fn to_json(&self) -> serde_json::Value {
        let check_to_json = |result: &CheckResult| {
            json!({
                "name": result.name,
                "passed": result.is_good(),
                "error": result.error,
                "tolerance": result.tolerance,
                "failure": result.failure.as_ref().map(ToString::to_string),
            })
        };
        let mut precisions = serde_json::Map::new();
        for PrecisionReport { precision, checks, rates, kernel_times } in &self.precisions {
            let checks: Vec<_> = checks.iter().map(check_to_json).collect();
            precisions.insert(
                word_for(precision),
                json!({ "checks": checks, "per_second": rates, "kernel_times": kernel_times }),
            );
        }

        let driver = self.driver.as_ref().ok().filter(|driver| !driver.gpus.is_empty());
        json!({
            "passed": self.failures() == 0,
            "versions": {
                "zrl": env!("CARGO_PKG_VERSION"),
                "libtorch": torch::version(),
                "cuda_driver": driver.map(Driver::version),
            },
            "gpus": driver.map_or(&[][..], |driver| &driver.gpus),
            "device": if self.on_gpu { "cuda" } else { "cpu" },
            "ranks": self.ranks,
            "precisions": precisions,
        })
    }

    fn write_machine(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "zrl {} on libtorch {}", env!("CARGO_PKG_VERSION"), torch::version())?;
        writeln!(
            out,
            "CPU: {} threads for this rank, {} of memory, {} kernels",
            usable_cores(),
            ByteSize(host_memory()),
            Cpu::detect().map_or("portable", Cpu::name)
        )?;
        let driver = match &self.driver {
            Ok(driver) if driver.gpus.is_empty() => return writeln!(out, "GPUs: none"),
            Ok(driver) => driver,
            Err(reason) => return writeln!(out, "GPUs: the driver fails with {reason}"),
        };
        for (index, gpu) in driver.gpus.iter().enumerate() {
            let [major, minor] = gpu.capability;
            writeln!(
                out,
                "GPU {index}: {}, {}, capability {major}.{minor}, driver for CUDA {}",
                gpu.name,
                ByteSize(gpu.memory),
                driver.version()
            )?;
        }
        Ok(())
    }
}

fn write_kernel_times(
    out: &mut fmt::Formatter,
    KernelTimes { bandwidth, kernels }: &KernelTimes,
) -> fmt::Result {
    writeln!(out, "  {:<7}{:<42}{:.1} GB/s", "rate", "copy within the GPU", bandwidth / 1e9)?;
    for KernelTime { name, seconds, libtorch_seconds, bytes } in kernels {
        let share = 100.0 * bytes / seconds / bandwidth;
        let speedup = libtorch_seconds / seconds;
        let microseconds = seconds * 1e6;
        writeln!(
            out,
            "  {:<7}{name:<42}{microseconds:.0} µs, {speedup:.1} x libtorch's speed, {share:.0}% of a copy's",
            "time"
        )?;
    }
    Ok(())
}

impl Display for DoctorReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.write_machine(out)?;
        for PrecisionReport { precision, checks, rates, kernel_times } in &self.precisions {
            let device = if self.on_gpu { "GPU" } else { "CPU" };
            writeln!(out, "\n{} on {} x {device}", word_for(precision), self.ranks)?;
            for result in checks {
                let status = if result.is_good() { "ok" } else { "FAILED" };
                writeln!(out, "  {status:<7}{:<41} {}", result.name, result.describe())?;
            }
            writeln!(out, "  {:<7}{:<42}{:.2} TFLOP/s", "rate", "a large matmul", rates.matmul_flops / 1e12)?;
            let transfers = [
                ("reading and writing memory", rates.memory_bytes),
                ("all-gather, into one rank", rates.all_gather_bytes),
                ("copy from the host", rates.upload_bytes),
                ("copy to the host", rates.download_bytes),
            ];
            for (name, bytes) in transfers {
                if let Some(bytes) = bytes {
                    writeln!(out, "  {:<7}{name:<42}{:.1} GB/s", "rate", bytes / 1e9)?;
                }
            }
            if let Some(launches) = rates.launches {
                writeln!(out, "  {:<7}{:<42}{:.1} µs", "time", "one launch", 1e6 / launches)?;
            }
            if let Some(times) = kernel_times {
                write_kernel_times(out, times)?;
            }
        }
        if self.ranks == 1 {
            write!(out, "\nCollectives need two ranks, and were not checked.")?;
        }
        match self.failures() {
            0 => writeln!(out, "\nAll checks passed."),
            failures => writeln!(out, "\n{failures} checks failed."),
        }
    }
}
