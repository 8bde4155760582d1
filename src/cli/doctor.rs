//! `zrl doctor`: what the machine has, and whether zrl computes rightly on it.

use std::fmt::Write;

use bytesize::ByteSize;

use super::{DONE, FAILED};
use crate::engine::{Engine, EngineOptions};
use crate::error::Result;
use crate::ops::Cpu;
use crate::recipe::{DeviceChoice, Precision, word_for};
use crate::torch::{self, Driver, World, host_memory, usable_cores};

/// The exit status and the report.
pub(super) fn examine(world: &World, device: DeviceChoice) -> Result<(u8, String)> {
    let (mut report, mut failures) = (machine(), 0);
    for precision in [Precision::Fp32, Precision::Bf16] {
        let engine =
            Engine::unchecked(world, &EngineOptions { device, precision, ..EngineOptions::default() })?;
        let kind = if engine.compute.device.is_cuda() { "GPU" } else { "CPU" };
        let _ = writeln!(report, "\n{} on {} x {kind}", word_for(precision), world.size());
        for finding in engine.check_itself(true)? {
            failures += usize::from(!finding.is_good());
            let verdict = if finding.is_good() { "ok" } else { "FAILED" };
            let _ = writeln!(report, "  {verdict:<7}{:<30}{}", finding.name, finding.describe());
        }
    }
    if world.size() == 1 {
        report += "\nCollectives need two ranks, and were not checked.";
    }
    Ok(match failures {
        0 => (DONE, report + "\nAll checks passed.\n"),
        _ => (FAILED, format!("{report}\n{failures} checks failed.\n")),
    })
}

fn machine() -> String {
    let mut lines = vec![
        format!("zrl {} on libtorch {}", env!("CARGO_PKG_VERSION"), torch::version()),
        format!(
            "CPU: {} threads for this rank, {} of memory, {} kernels",
            usable_cores(),
            ByteSize(host_memory()),
            Cpu::detect().map_or("portable", Cpu::name)
        ),
    ];
    match Driver::ask() {
        Ok(driver) if driver.gpus.is_empty() => lines.push("GPUs: none".into()),
        Ok(driver) => lines.extend(driver.gpus.iter().enumerate().map(|(index, gpu)| {
            let [major, minor] = gpu.capability;
            format!(
                "GPU {index}: {}, {}, capability {major}.{minor}, driver for CUDA {}",
                gpu.name,
                ByteSize(gpu.memory),
                driver.version()
            )
        })),
        Err(reason) => lines.push(format!("GPUs: the driver fails with {reason}")),
    }
    lines.join("\n") + "\n"
}
