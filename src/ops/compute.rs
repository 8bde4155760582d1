//! Where and in what precision a pass computes.

use tch::{Device, Kind, Tensor};

use super::Cpu;
use crate::error::Result;
use crate::recipe::Precision;
use crate::torch::{Hardware, upload};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Compute {
    pub device: Device,
    /// Of weights and activations. The residual stream, softmax sums and weight gradients are always fp32.
    pub kind: Kind,
    /// Of the operands of matrix products. Without bf16 instructions, widening them is many times faster.
    pub matmul_kind: Kind,
    pub kernels: Kernels,
}

/// What stands in for the portable definitions.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernels {
    Portable,
    Cpu(Cpu),
    Cuda,
}

impl Compute {
    /// What every other way to compute is checked against.
    pub const PORTABLE: Self =
        Self { device: Device::Cpu, kind: Kind::Float, matmul_kind: Kind::Float, kernels: Kernels::Portable };

    pub fn new(hardware: &Hardware, precision: Precision) -> Self {
        let fastest = if hardware.fast_bf16 { Kind::BFloat16 } else { Kind::Float };
        let (kind, matmul_kind) = match precision {
            Precision::Auto => (fastest, fastest),
            Precision::Bf16 => (Kind::BFloat16, fastest),
            Precision::Fp32 => (Kind::Float, Kind::Float),
        };
        let kernels = if hardware.device.is_cuda() {
            Kernels::Cuda
        } else {
            Cpu::detect().map_or(Kernels::Portable, Kernels::Cpu)
        };
        Self { device: hardware.device, kind, matmul_kind, kernels }
    }

    pub fn precision(&self) -> Precision {
        if self.kind == Kind::Float { Precision::Fp32 } else { Precision::Bf16 }
    }

    pub(super) fn fuses_on_gpu(&self) -> bool {
        matches!(self.kernels, Kernels::Cuda)
    }

    pub(super) fn cpu(&self) -> Option<Cpu> {
        if let Kernels::Cpu(cpu) = self.kernels { Some(cpu) } else { None }
    }

    /// With bf16 instructions, libtorch's products are faster than any in fp32.
    fn cpu_for_matmuls(&self) -> Option<Cpu> {
        self.cpu().filter(|_| self.matmul_kind == Kind::Float)
    }

    /// What a product with a matrix of `elements` holds beside its operands and its result.
    pub fn scratch_bytes(&self, elements: usize, is_quantized: bool, has_gradient: bool) -> usize {
        let widened = if is_quantized {
            6
        } else {
            4 * usize::from(self.kind != self.matmul_kind && self.cpu().is_none())
        };
        let of_gradient = 4 * usize::from(has_gradient && self.matmul_kind != Kind::Float);
        elements * widened.max(of_gradient)
    }

    /// As a weight would hold it.
    pub fn rounded(&self, value: f64) -> f64 {
        if self.kind == Kind::BFloat16 { half::bf16::from_f64(value).to_f64() } else { value }
    }

    pub fn indices(&self, indices: impl IntoIterator<Item = u32>) -> Result<Tensor> {
        let indices: Vec<_> = indices.into_iter().map(i64::from).collect();
        upload(&indices, self.device)
    }

    pub(super) fn operand(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_kind(self.matmul_kind)?)
    }

    pub(super) fn activation(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_kind(self.kind)?)
    }

    /// Of two matrices, in `matmul_kind`.
    pub fn matmul(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let Some(cpu) = self.cpu_for_matmuls() else {
            return Ok(self.operand(left)?.f_mm(&self.operand(right)?)?);
        };
        let mut matmul = Tensor::f_empty([left.size2()?.0, right.size2()?.1], (Kind::Float, Device::Cpu))?;
        cpu.matmul(&mut matmul, &fp32(left)?, right, false).map(|()| matmul)
    }

    /// `sum += left @ right`, for matrices or batches of them. `sum` is in fp32 or in `matmul_kind`.
    pub(super) fn add_matmul(&self, sum: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
        let (mut sum, is_matrix) = (sum.shallow_clone(), sum.dim() == 2);
        if let Some(cpu) = self.cpu_for_matmuls().filter(|_| is_matrix) {
            return cpu.matmul(&mut sum, &fp32(left)?, right, true);
        }
        let (left, right) = (&self.operand(left)?, &self.operand(right)?);
        let _ = match is_matrix {
            true if sum.f_kind()? == self.matmul_kind => sum.f_addmm_(left, right)?,
            true => sum.f_add_(&self.fp32_matmul(left, right)?)?,
            false => sum.f_add_(&left.f_matmul(right)?)?,
        };
        Ok(())
    }

    /// Of two matrices. A GPU hands over its fp32 sums without rounding them to bf16 first.
    pub(super) fn fp32_matmul(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        match self.fuses_on_gpu() && self.matmul_kind != Kind::Float {
            true => Ok(left.f_mm_dtype(right, Kind::Float)?),
            false => fp32(&self.matmul(left, right)?),
        }
    }
}

pub(super) fn fp32(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_kind(Kind::Float)?)
}
