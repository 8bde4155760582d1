//! zrl's CUDA kernels. `kernels/` holds their source, which NVRTC compiles when an engine starts, and each file here
//! launches the kernels of the file of its name.
//!
//! The launchers allocate outputs and check dtypes. They rely on the operations in `ops/` for shapes that agree.
#![allow(unsafe_code)]

mod adamw;
mod convolution;
mod dequantize;
mod expert_biases;
mod experts;
mod fp8;
mod gate;
mod head;
mod lora;
mod norm;
mod program;
mod recurrence;
mod rotary;
mod streams;

use std::path::Path;

pub(in crate::ops) use convolution::Filter;
pub(in crate::ops) use head::SortedTargets;
pub(in crate::ops) use norm::{NormInput, NormWeight};
pub(in crate::ops) use recurrence::GateInputs;
pub(in crate::ops) use rotary::HeadTransform;
use tch::{Device, Kind, Tensor};

use super::triton::TritonKernels;
use crate::error::{Error, Result};
use crate::torch::{Argument, Grid, Module, View, dtype_name};

const WARP: i64 = 32;
/// The number of consecutive elements that one thread takes.
const VECTOR: i64 = 8;
const THREADS: i64 = 256;

/// The kernels for one dtype of activations, loaded on this rank's GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CudaKernels {
    module: Module,
    kind: Kind,
    pub(in crate::ops) triton: TritonKernels,
}

impl CudaKernels {
    /// Loads the kernels from `cache_dir`, and compiles them first if they are not there.
    pub(in crate::ops) fn load(
        device: Device,
        kind: Kind,
        capability: [i32; 2],
        cache_dir: &Path,
    ) -> Result<Self> {
        let Device::Cuda(gpu) = device else { return Err(Error::Failure("CUDA kernels need a GPU".into())) };
        let cubin = program::cubin(kind, capability, cache_dir)?;
        let triton = TritonKernels::load(gpu, kind, capability)?;
        // SAFETY: the cubin has just been compiled, or has passed its checksum.
        Ok(Self { module: unsafe { Module::load(&cubin, gpu) }?, kind, triton })
    }

    /// # Safety
    /// The conditions are those of `Module::launch`.
    unsafe fn launch(&self, kernel: &str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.module.launch(&format!("{kernel}_{}", dtype_name(self.kind)), grid, arguments) }
    }

    /// Returns the argument for a matrix of this dtype, or for one that is left out.
    fn matrix<'tensor>(&self, tensor: impl Into<Option<&'tensor Tensor>>, kind: Kind) -> Result<Argument> {
        let view =
            tensor.into().map_or(Ok(View::NONE), |tensor| View::of(tensor, kind, self.module.device()))?;
        Ok(Argument::Matrix(view))
    }

    fn activations<'tensor>(&self, tensor: impl Into<Option<&'tensor Tensor>>) -> Result<Argument> {
        self.matrix(tensor, self.kind)
    }

    fn floats<'tensor>(&self, tensor: impl Into<Option<&'tensor Tensor>>) -> Result<Argument> {
        self.matrix(tensor, Kind::Float)
    }

    fn ints<'tensor>(&self, tensor: impl Into<Option<&'tensor Tensor>>) -> Result<Argument> {
        self.matrix(tensor, Kind::Int)
    }

    fn empty(&self, shape: &[i64], kind: Kind) -> Result<Tensor> {
        Ok(Tensor::f_empty(shape, (kind, self.module.device()))?)
    }
}

fn div_ceil(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

/// Returns the number of threads, in whole warps, that cover a row with one vector each.
fn threads_for(columns: i64) -> i64 {
    div_ceil(columns.max(1), VECTOR * WARP) * WARP
}

/// Returns a grid with a thread for each vector of a matrix, as `column_in_tile` expects it.
fn tiles(rows: i64, columns: i64) -> Grid {
    let threads = threads_for(columns).min(THREADS);
    Grid { blocks: [rows, div_ceil(columns, threads * VECTOR)], threads }
}

/// Returns a grid with one block for each row of a matrix.
fn row_blocks(rows: i64, columns: i64) -> Grid {
    Grid { blocks: [rows, 1], ..tiles(rows, columns) }
}

/// Returns a grid in which eight threads share each vector of a matrix, as `column_of_row_lanes` expects it.
fn row_lanes(rows: i64, columns: i64, threads: i64) -> Grid {
    Grid { blocks: [rows, div_ceil(columns, threads)], threads }
}

/// Adds the rows of `parts`, in which a kernel's blocks have stored their shares, to a weight's gradient.
fn add_parts(gradient: Option<&Tensor>, parts: Option<Tensor>) -> Result<()> {
    if let Some((gradient, parts)) = gradient.zip(parts) {
        let parts = parts
            .f_view(&[&[(parts.numel() / gradient.numel()) as i64], &gradient.size()[..]].concat()[..])?;
        let _ = gradient.shallow_clone().f_add_(&parts.f_sum_dim_intlist(0, false, None)?)?;
    }
    Ok(())
}
