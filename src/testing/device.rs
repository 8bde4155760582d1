//! Selects the device that tests run on. Both the unit tests and the command-line tests include this file.

use std::path::Path;
use std::process::Command;

#[derive(Clone, Copy, PartialEq)]
pub enum TestDevice {
    Cpu,
    /// The simulated GPU of tests/sim.
    Simulator,
    /// Real GPUs, as many as `ZRL_TEST_GPUS` says. A test of more ranks than that has them share the GPUs.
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

    /// Returns whether so many ranks have to share GPUs. A test never gets fewer ranks than it asks for.
    pub fn is_shared_by(self, ranks: usize) -> bool {
        matches!(self, Self::Cuda { gpus } if ranks > gpus)
    }

    /// Sets the environment of `command` so that it has a device of this kind for each rank.
    pub fn select(self, command: &mut Command, ranks: usize) {
        match self {
            Self::Cpu => command.env("CUDA_VISIBLE_DEVICES", "").env("ZRL_TEST_DEVICE", "cpu"),
            Self::Simulator => {
                let library = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/sim/libsimulated_gpu.so");
                assert!(library.exists(), "{} is missing: run `make sim`", library.display());
                command.env("ZRL_CUDA_LIBRARY", library).env("SIM_GPUS", ranks.to_string())
            }
            Self::Cuda { gpus } => {
                if self.is_shared_by(ranks) {
                    eprintln!(
                        "{ranks} ranks share {gpus} GPUs. If NCCL refuses that, this test needs a GPU for each"
                    );
                    command.env("ZRL_SHARE_GPU", "1");
                }
                let all = || (0..gpus).map(|index| index.to_string()).collect::<Vec<_>>().join(",");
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
