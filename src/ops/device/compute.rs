//! The device, dtypes and kernels that a pass computes with, and the matmuls that dispatch on them.

use std::path::Path;

use tch::{Device, Kind, Tensor};

use crate::activity;
use crate::error::{Result, bad_input};
use crate::ops::{Cpu, CudaKernels, FastPath, FastPaths, Heads, TritonKernels};
use crate::recipe::{MatmulPrecision, Precision};
use crate::torch::{Hardware, upload, version};

/// Ada is the first architecture whose tensor cores multiply in FP8.
const FIRST_CAPABILITY_WITH_FP8: [i32; 2] = [8, 9];
/// A tile of this many tokens lets matmuls run at full speed.
const TILE_TOKENS_ON_GPU: usize = 8192;
const TILE_TOKENS_ON_CPU: usize = 4096;

/// The device, dtypes and kernels that a pass computes with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Compute {
    pub device: Device,
    /// The dtype of weights and activations. The residual stream, softmax sums and weight gradients are always
    /// fp32.
    pub kind: Kind,
    /// The dtype of matmul operands. Without bf16 instructions, upcasting them to fp32 is many times faster.
    pub matmul_kind: Kind,
    /// Whether dense linear layers multiply in FP8.
    pub uses_fp8: bool,
    pub kernels: Kernels,
    /// The most tokens that a layer's norms and MLP compute at once. `Graph::tiled` explains it.
    pub tile_tokens: usize,
}

/// The device-specific kernels that replace the portable definitions of operations.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernels {
    Portable,
    Cpu(Cpu),
    /// libtorch's CUDA operators, except on the fast paths that are in use.
    Cuda {
        paths: FastPaths,
        /// zrl's own kernels. A plan has none, since it only counts memory.
        loaded: Option<CudaKernels>,
    },
}

impl Compute {
    /// Plain libtorch calls in fp32 on the CPU, which is the reference for all kernel checks.
    pub const PORTABLE: Self = Self {
        device: Device::Cpu,
        kind: Kind::Float,
        matmul_kind: Kind::Float,
        uses_fp8: false,
        kernels: Kernels::Portable,
        tile_tokens: usize::MAX,
    };

    pub fn new(hardware: &Hardware, precision: Precision) -> Self {
        let fastest = if hardware.fast_bf16 { Kind::BFloat16 } else { Kind::Float };
        let (kind, matmul_kind) = match precision {
            Precision::Auto => (fastest, fastest),
            Precision::Bf16 => (Kind::BFloat16, fastest),
            Precision::Fp32 => (Kind::Float, Kind::Float),
        };
        let kernels = if hardware.device.is_cuda() {
            Kernels::Cuda { paths: FastPaths::NONE, loaded: None }
        } else {
            Cpu::detect().map_or(Kernels::Portable, Kernels::Cpu)
        };
        let tile_tokens = usual_tile_tokens(hardware.device);
        Self { device: hardware.device, kind, matmul_kind, uses_fp8: false, kernels, tile_tokens }
    }

    /// Returns the same settings with this precision of matmuls, or refuses it. A CPU has no `capability`.
    pub fn with_matmul_precision(
        self,
        precision: MatmulPrecision,
        capability: Option<[i32; 2]>,
    ) -> Result<Self> {
        let uses_fp8 = precision == MatmulPrecision::Fp8;
        if uses_fp8 && capability < Some(FIRST_CAPABILITY_WITH_FP8) {
            let device =
                capability.map_or("a CPU".into(), |[major, minor]| format!("a GPU of {major}.{minor}"));
            bad_input!(
                "train.matmul_precision = \"fp8\" needs a GPU of compute capability 8.9 or later, such as an H100 or an RTX 4090, and this run is on {device}"
            );
        }
        if uses_fp8 && self.matmul_kind != Kind::BFloat16 {
            bad_input!("train.matmul_precision = \"fp8\" needs train.precision = \"bf16\"");
        }
        Ok(Self { uses_fp8, ..self })
    }

    /// Returns the same settings with a recipe's `train.tile_tokens`. By default a pack within `micro_tokens` is one tile,
    /// since its size was chosen for speed.
    pub fn with_tiles(self, tile_tokens: Option<usize>, micro_tokens: usize) -> Self {
        Self { tile_tokens: tile_tokens.unwrap_or(usual_tile_tokens(self.device).max(micro_tokens)), ..self }
    }

    /// Returns the most tokens of a shared prefix whose keys are copied for each completion. A longer one is worth a call of its own.
    pub(in crate::ops) fn longest_copied_prefix(&self) -> usize {
        self.tile_tokens / 4
    }

    pub fn precision(&self) -> Precision {
        if self.kind == Kind::Float { Precision::Fp32 } else { Precision::Bf16 }
    }

    pub(in crate::ops) fn has_cuda_kernels(&self) -> bool {
        matches!(self.kernels, Kernels::Cuda { .. })
    }

    /// Returns the same settings with these fast paths, which only a GPU has.
    pub fn with_fast_paths(self, paths: FastPaths) -> Self {
        match self.kernels {
            Kernels::Cuda { loaded, .. } => Self { kernels: Kernels::Cuda { paths, loaded }, ..self },
            _ => self,
        }
    }

    pub fn fast_paths(&self) -> FastPaths {
        if let Kernels::Cuda { paths, .. } = self.kernels { paths } else { FastPaths::NONE }
    }

    pub fn takes(&self, path: FastPath) -> bool {
        self.fast_paths().contains(path)
    }

    /// Returns zrl's CUDA kernels, if `path` is in use.
    pub(in crate::ops) fn fused(&self, path: FastPath) -> Option<CudaKernels> {
        match self.kernels {
            Kernels::Cuda { paths, loaded } if paths.contains(path) => loaded,
            _ => None,
        }
    }

    /// Returns whether a decoding step attends with the Triton kernel.
    pub(in crate::ops) fn takes_paged_attention(&self, heads: Heads) -> bool {
        self.takes(FastPath::PagedAttention) && TritonKernels::has_paged_attention(heads)
    }

    /// Returns whether all experts of a layer multiply in one launch, for which the host need not know their rows.
    pub fn groups_experts(&self) -> bool {
        self.takes(FastPath::GroupedMatmul) || self.takes(FastPath::ExpertMatmuls)
    }

    /// Compiles and loads zrl's CUDA kernels, and turns on every fast path that a GPU of this `capability` has.
    pub fn with_cuda_kernels(self, capability: [i32; 2], cache_dir: &Path) -> Result<Self> {
        let loaded = Some(CudaKernels::load(self.device, self.kind, capability, cache_dir)?);
        let paths = FastPaths::available(self.matmul_kind, self.uses_fp8, capability);
        Ok(Self { kernels: Kernels::Cuda { paths, loaded }, ..self })
    }

    /// Returns the CPU kernels, if they are in use.
    pub fn cpu(&self) -> Option<Cpu> {
        if let Kernels::Cpu(cpu) = self.kernels { Some(cpu) } else { None }
    }

    /// Returns the CPU kernels only for fp32 matmuls, since with bf16 instructions libtorch's are faster.
    fn cpu_for_matmuls(&self) -> Option<Cpu> {
        self.cpu().filter(|_| self.matmul_kind == Kind::Float)
    }

    /// Returns the temporary bytes that a matmul with a weight of `elements` needs besides its operands and
    /// result.
    pub fn scratch_bytes(&self, elements: usize, is_quantized: bool, has_gradient: bool) -> usize {
        let widened = if is_quantized && self.takes(FastPath::Dequantization) {
            self.kind.elt_size_in_bytes()
        } else if is_quantized {
            6
        } else {
            4 * usize::from(self.kind != self.matmul_kind && self.cpu().is_none())
        };
        let gradient_bytes = 4 * usize::from(has_gradient && !self.adds_gradients_in_place());
        // libtorch's operators cast through three fp32 copies.
        let cast_bytes = if self.fuses_fp8_casts() { 1 } else { 13 * usize::from(self.uses_fp8) };
        elements * (widened + cast_bytes).max(gradient_bytes)
    }

    /// Returns whether a matmul adds a weight's gradient straight into its fp32 sum, with no temporary.
    pub fn adds_gradients_in_place(&self) -> bool {
        self.matmul_kind == Kind::Float || self.takes(FastPath::Matmuls)
    }

    /// Describes all that decides how results are rounded, for the key of a cache.
    pub fn arithmetic(&self) -> String {
        let Self { kind, device, uses_fp8, .. } = self;
        format!("{} {kind:?} fp8={uses_fp8} gpu={} {:?}", version(), device.is_cuda(), self.fast_paths())
    }

    /// Rounds `value` to the weights' dtype.
    pub fn rounded(&self, value: f64) -> f64 {
        if self.kind == Kind::BFloat16 { half::bf16::from_f64(value).to_f64() } else { value }
    }

    /// Uploads indices to the device as an int64 tensor.
    pub fn indices(&self, indices: impl IntoIterator<Item = u32>) -> Result<Tensor> {
        let indices: Vec<_> = indices.into_iter().map(i64::from).collect();
        upload(&indices, self.device)
    }

    /// Casts a tensor to the dtype of matmul operands.
    pub(in crate::ops) fn operand(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_kind(self.matmul_kind)?)
    }

    /// Casts a tensor to the dtype of activations.
    pub fn activation(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_kind(self.kind)?)
    }

    /// Returns `left @ right` for two matrices, in `matmul_kind`.
    pub fn matmul(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let output = Tensor::f_empty([left.size2()?.0, right.size2()?.1], (self.matmul_kind, self.device))?;
        self.matmul_into(&output, left, right)?;
        Ok(output)
    }

    /// Returns `scale * left @ right` for two matrices, in `matmul_kind`.
    pub(in crate::ops) fn scaled_matmul(&self, left: &Tensor, right: &Tensor, scale: f64) -> Result<Tensor> {
        if !self.takes(FastPath::Matmuls) {
            return Ok(self.matmul(left, right)?.f_mul_scalar_(scale)?);
        }
        // cuBLAS scales the result as it writes it. tch passes that factor only to the batched form.
        let unread = Tensor::f_empty([1], (self.matmul_kind, self.device))?;
        let [left, right] = [self.operand(left)?.f_unsqueeze(0)?, self.operand(right)?.f_unsqueeze(0)?];
        Ok(unread.f_baddbmm(&left, &right, 0.0, scale)?.f_squeeze_dim(0)?)
    }

    /// Overwrites `output`, which is in `matmul_kind`, with `left @ right`.
    pub(in crate::ops) fn matmul_into(&self, output: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
        // One operation of the head is many matmuls, which on a CPU can take minutes together.
        activity::advance();
        if let Some(cpu) = self.cpu_for_matmuls() {
            return cpu.matmul(&mut output.shallow_clone(), &fp32(left)?, right, false);
        }
        let _ = self.operand(left)?.f_mm_out(output, &self.operand(right)?)?;
        Ok(())
    }

    /// Computes `sum += left @ right` for matrices or batches of them. `sum` must be in fp32 or in
    /// `matmul_kind`.
    pub(in crate::ops) fn add_matmul(&self, sum: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
        activity::advance();
        let mut sum = sum.shallow_clone();
        let is_matrix = sum.dim() == 2;
        if let Some(cpu) = self.cpu_for_matmuls().filter(|_| is_matrix) {
            return cpu.matmul(&mut sum, &fp32(left)?, right, true);
        }

        let left = &self.operand(left)?;
        let right = &self.operand(right)?;
        let _ = if !is_matrix {
            sum.f_add_(&left.f_matmul(right)?)?
        } else if sum.f_kind()? == self.matmul_kind {
            sum.f_addmm_(left, right)?
        } else if self.takes(FastPath::Matmuls) {
            sum.f_addmm_dtype_out(&sum, left, right, Kind::Float)?
        } else {
            sum.f_add_(&self.fp32_matmul(left, right)?)?
        };
        Ok(())
    }

    /// Returns `left @ right` for two matrices, in fp32. A GPU returns its fp32 accumulators without rounding
    /// them to bf16 first.
    pub(in crate::ops) fn fp32_matmul(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        if self.has_cuda_kernels() && self.matmul_kind != Kind::Float {
            Ok(left.f_mm_dtype(right, Kind::Float)?)
        } else {
            fp32(&self.matmul(left, right)?)
        }
    }
}

fn usual_tile_tokens(device: Device) -> usize {
    if device.is_cuda() { TILE_TOKENS_ON_GPU } else { TILE_TOKENS_ON_CPU }
}

pub(in crate::ops) fn fp32(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_kind(Kind::Float)?)
}
