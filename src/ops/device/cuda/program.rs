//! Compiles the kernels' source, and keeps the result on disk.

use std::path::Path;

use tch::Kind;

use crate::error::Result;
use crate::storage::{fingerprint, read_bytes, write_bytes};
use crate::torch::{Nvrtc, dtype_name};

/// The files of the one program. A file may use what the files before it define.
const SOURCES: [&str; 14] = [
    include_str!("kernels/common.cu"),
    include_str!("kernels/fp8.cu"),
    include_str!("kernels/norm.cu"),
    include_str!("kernels/rotary.cu"),
    include_str!("kernels/gate.cu"),
    include_str!("kernels/head.cu"),
    include_str!("kernels/lora.cu"),
    include_str!("kernels/dequantize.cu"),
    include_str!("kernels/adamw.cu"),
    include_str!("kernels/experts.cu"),
    include_str!("kernels/convolution.cu"),
    include_str!("kernels/recurrence.cu"),
    include_str!("kernels/expert_biases.cu"),
    include_str!("kernels/streams.cu"),
];

/// Returns the program for one dtype and GPU architecture.
pub(super) fn cubin(kind: Kind, capability: [i32; 2], cache_dir: &Path) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::load()?;
    let options = options(kind, capability);
    let path = cache_dir.join(fingerprint(&(SOURCES, &options, nvrtc.version)));

    // A cached file ends with a checksum, since the driver may crash on a damaged cubin.
    let checksum = |cubin: &[u8]| crc32c::crc32c(cubin).to_le_bytes();
    if let Some((cubin, stored)) = read_bytes(&path).unwrap_or_default().split_last_chunk()
        && !cubin.is_empty()
        && *stored == checksum(cubin)
    {
        return Ok(cubin.into());
    }

    let cubin = nvrtc.compile(&SOURCES.concat(), &options)?.cubin;
    // A cache that cannot be written only costs the next run a few seconds.
    let _ = write_bytes(&path, &[&cubin[..], &checksum(&cubin)].concat());
    Ok(cubin)
}

fn options(kind: Kind, [major, minor]: [i32; 2]) -> Vec<String> {
    vec![
        format!("--gpu-architecture=sm_{major}{minor}"),
        format!("-DDTYPE={}", dtype_name(kind)),
        "--std=c++17".into(),
    ]
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_kernel_compiles_for_each_architecture_without_spills() {
        let nvrtc = Nvrtc::load().unwrap();
        let source = SOURCES.concat();
        let kernels = source.matches("\nKERNEL(").count();
        for capability in [[8, 0], [8, 9], [9, 0], [10, 0]] {
            for kind in [Kind::BFloat16, Kind::Float] {
                let mut options = options(kind, capability);
                options.push("--ptxas-options=--verbose".into());
                let log = nvrtc.compile(&source, &options).unwrap().log;
                let clean =
                    log.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads").count();
                assert!(clean == kernels && !log.contains("warning"), "{options:?}:\n{log}");
            }
        }
    }

    #[test]
    fn a_cached_program_is_reused_unless_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let load = || cubin(Kind::BFloat16, [9, 0], folder.path()).unwrap();
        let compiled = load();
        let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        let modified = || fs::metadata(&path).unwrap().modified().unwrap();
        let written = modified();
        assert!(load() == compiled && modified() == written);

        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[..whole.len() / 2]).unwrap();
        assert_eq!(load().len(), compiled.len());
        assert_eq!(fs::read(&path).unwrap().len(), whole.len());
    }
}
