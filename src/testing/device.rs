//! Selects the device that tests run on. Both the unit tests and the command-line tests include this file.

use std::path::Path;
use std::process::Command;

#[derive(Clone, Copy, PartialEq)]
pub enum TestDevice {
    Cpu,
    /// The simulated GPU of tests/sim.
    Simulator,
    /// Real GPUs, as many as `ZRL_TEST_GPUS` says.
    Cuda {
        gpus: usize,
    },
}

impl TestDevice {
    /// Returns the device that `ZRL_TEST_DEVICE` names. The default is the CPU.
    pub fn chosen() -> Self {
        match std::env::var("ZRL_TEST_DEVICE").as_deref() {
            Err(_) | Ok("cpu") => Self::Cpu,
            Ok("sim") => Self::Simulator,
            Ok("cuda") => {
                Self::Cuda { gpus: std::env::var("ZRL_TEST_GPUS").map_or(1, |gpus| gpus.parse().unwrap()) }
            }
            Ok(other) => panic!("ZRL_TEST_DEVICE is {other}, and must be cpu, sim or cuda"),
        }
    }

    /// Returns the number of ranks that a test gets if it asks for `wanted`. NCCL needs a GPU for each rank.
    pub fn ranks(self, wanted: usize) -> usize {
        match self {
            Self::Cuda { gpus } => wanted.min(gpus),
            _ => wanted,
        }
    }

    /// Sets the environment of `command` so that it sees one device of this kind for each rank.
    pub fn select(self, command: &mut Command, ranks: usize) {
        match self {
            Self::Cpu => command.env("CUDA_VISIBLE_DEVICES", "").env("ZRL_TEST_DEVICE", "cpu"),
            Self::Simulator => {
                let library = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/sim/libsimulated_gpu.so");
                assert!(library.exists(), "{} is missing: run `make sim`", library.display());
                command.env("ZRL_CUDA_LIBRARY", library).env("SIM_GPUS", ranks.to_string())
            }
            Self::Cuda { .. } => {
                let all = || (0..ranks).map(|index| index.to_string()).collect::<Vec<_>>().join(",");
                let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| all());
                // A cluster may keep the driver's library outside the usual folders.
                if let Some(path) = std::env::var_os("LD_LIBRARY_PATH") {
                    command.env("LD_LIBRARY_PATH", path);
                }
                command
                    .env("CUDA_VISIBLE_DEVICES", visible.split(',').take(ranks).collect::<Vec<_>>().join(","))
            }
        };
    }
}
