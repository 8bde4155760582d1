//! Where and in what precision a pass computes.

use tch::{Device, Kind, Tensor};

use crate::error::Result;
use crate::recipe::Precision;
use crate::torch::{Hardware, upload};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Compute {
    pub device: Device,
    /// Of weights and activations. The residual stream, softmax sums and weight gradients are always fp32.
    pub kind: Kind,
    /// Of the operands of matrix products. Without bf16 instructions, widening them is many times faster.
    pub product_kind: Kind,
    /// Whether the device's own kernels stand in for the portable definitions.
    pub tuned: bool,
}

impl Compute {
    /// What every other way to compute is checked against.
    pub const PORTABLE: Self =
        Self { device: Device::Cpu, kind: Kind::Float, product_kind: Kind::Float, tuned: false };

    pub fn new(hardware: &Hardware, precision: Precision) -> Self {
        let fastest = if hardware.fast_bf16 { Kind::BFloat16 } else { Kind::Float };
        let (kind, product_kind) = match precision {
            Precision::Auto => (fastest, fastest),
            Precision::Bf16 => (Kind::BFloat16, fastest),
            Precision::Fp32 => (Kind::Float, Kind::Float),
        };
        Self { device: hardware.device, kind, product_kind, tuned: true }
    }

    pub fn precision(&self) -> Precision {
        if self.kind == Kind::Float { Precision::Fp32 } else { Precision::Bf16 }
    }

    pub(super) fn fuses_on_gpu(&self) -> bool {
        self.tuned && self.device.is_cuda()
    }

    /// What a product with a matrix of `elements` holds beside its operands and its result.
    pub fn scratch_bytes(&self, elements: usize, is_quantized: bool, has_gradient: bool) -> usize {
        let widened = if is_quantized { 6 } else { 4 * usize::from(self.kind != self.product_kind) };
        let of_gradient = 4 * usize::from(has_gradient && self.product_kind != Kind::Float);
        elements * widened.max(of_gradient)
    }

    pub fn indices(&self, indices: impl IntoIterator<Item = u32>) -> Result<Tensor> {
        let indices: Vec<_> = indices.into_iter().map(i64::from).collect();
        upload(&indices, self.device)
    }

    pub(super) fn operand(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_kind(self.product_kind)?)
    }

    pub(super) fn activation(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_kind(self.kind)?)
    }

    /// `sum += left @ right`, for an fp32 `sum` and operands that are matrices or batches of them.
    pub(super) fn add_product(&self, sum: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
        let mut sum = sum.shallow_clone();
        let _ = match (self.product_kind, sum.dim()) {
            (Kind::Float, 2) => sum.f_addmm_(left, right)?,
            (_, 2) if self.fuses_on_gpu() => sum.f_add_(&self.fp32_product(left, right)?)?,
            _ => sum.f_add_(&left.f_matmul(right)?)?,
        };
        Ok(())
    }

    /// Of two matrices. A GPU hands over its fp32 sums without rounding them to bf16 first.
    pub(super) fn fp32_product(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        match self.fuses_on_gpu() && self.product_kind != Kind::Float {
            true => Ok(left.f_mm_dtype(right, Kind::Float)?),
            false => fp32(&left.f_mm(right)?),
        }
    }
}

pub(super) fn fp32(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_kind(Kind::Float)?)
}
