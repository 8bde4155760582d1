//! Compiles zrl's CUDA kernels on all ranks, or loads them from the cache.

use std::path::PathBuf;

use crate::distributed::World;
use crate::error::{Error, Result};
use crate::ops::Compute;
use crate::storage::default_cache_dir;

/// Collective. Returns `plain` with zrl's CUDA kernels, or as it is with the reason why some rank cannot have them.
pub(in crate::engine) fn with_cuda_kernels(
    world: &World,
    plain: Compute,
    capability: [i32; 2],
) -> Result<(Compute, Option<Error>)> {
    world.enter("the compiling of kernels");
    let loaded = plain.with_cuda_kernels(capability, &kernel_cache());
    let all = world.all_gather_object(Ok(loaded.as_ref().map(Compute::fast_paths).map_err(Error::clone)))?;
    Ok(match (loaded, all.into_iter().collect::<Result<Vec<_>>>()) {
        (Ok(compute), Ok(all)) => {
            let common =
                compute.fast_paths().iter().filter(|&path| all.iter().all(|paths| paths.contains(path)));
            (compute.with_fast_paths(common.collect()), None)
        }
        (_, Err(error)) | (Err(error), _) => (plain, Some(error)),
    })
}

/// Returns the folder of compiled kernels and of verdicts.
pub(super) fn kernel_cache() -> PathBuf {
    default_cache_dir().join("kernels")
}
