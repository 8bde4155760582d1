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
}

impl Compute {
    pub fn new(hardware: &Hardware, precision: Precision) -> Self {
        let fastest = if hardware.fast_bf16 { Kind::BFloat16 } else { Kind::Float };
        let (kind, product_kind) = match precision {
            Precision::Auto => (fastest, fastest),
            Precision::Bf16 => (Kind::BFloat16, fastest),
            Precision::Fp32 => (Kind::Float, Kind::Float),
        };
        Self { device: hardware.device, kind, product_kind }
    }

    pub fn precision(&self) -> Precision {
        if self.kind == Kind::Float { Precision::Fp32 } else { Precision::Bf16 }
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
            _ => sum.f_add_(&left.f_matmul(right)?)?,
        };
        Ok(())
    }
}

pub(super) fn fp32(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_kind(Kind::Float)?)
}
