//! The LoRA update of a layer's experts, in the layout of PEFT's `target_parameters`.
//!
//! Each expert has an update of its own. `lora_A` has the shape `[experts * rank, inputs]` and `lora_B` the shape
//! `[outputs, rank * experts]`, with the factors in that order.

use tch::{Kind, Tensor};

use super::expert_rows::ExpertRows;
use super::row_groups::RowGroups;
use crate::error::Result;
use crate::ops::{Graph, LoraUpdate, OpKind, Value, Weights};

/// Views `lora_A` as `[experts, rank, inputs]`.
pub(crate) fn down_by_expert(lora_a: &Tensor, experts: i64) -> Result<Tensor> {
    Ok(lora_a.f_unflatten(0, [experts, -1])?)
}

/// Views `lora_B` as `[experts, outputs, rank]`.
pub(crate) fn up_by_expert(lora_b: &Tensor, experts: i64) -> Result<Tensor> {
    Ok(lora_b.f_unflatten(1, [-1, experts])?.f_permute([2, 0, 1])?)
}

impl Graph<'_> {
    /// Returns `output` with each expert's update of its rows of `input`.
    pub(super) fn add_expert_lora(
        &mut self,
        input: &Value,
        output: &Value,
        LoraUpdate { down, up, scale, .. }: LoraUpdate,
        by_expert: &ExpertRows,
    ) -> Result<Value> {
        let experts = by_expert.layer_experts;
        let own = by_expert.own_part();
        let matrices = move |weights: &Weights| -> Result<_> {
            let up = own(up_by_expert(&weights.value(up)?, experts)?)?.f_contiguous()?;
            Ok([own(down_by_expert(&weights.value(down)?, experts)?)?, up])
        };
        let [downs, ups] = matrices(self.weights)?;
        let (_, outputs, rank) = ups.size3()?;
        let groups = RowGroups::new(self, by_expert, &[downs.size3()?.2, rank, outputs])?;
        let low_rank = groups.matmul(&input.tensor, &downs.f_mt()?)?.f_mul_scalar_(scale)?;
        let sum = groups.matmul(&low_rank, &ups.f_mt()?)?.f_add_(&output.tensor)?;

        let saved = input.save_for_backward();
        Ok(self.record(OpKind::Matmul, sum, &[input, output], move |gradient, weights| {
            let gradient = gradient.f_contiguous()?;
            let [downs, ups] = matrices(weights)?;
            if let Some(sum) = weights.gradient(up) {
                let products = Tensor::f_zeros(ups.size(), (Kind::Float, ups.device()))?;
                groups.add_outer_products(&products, &gradient, &low_rank)?;
                let _ = own(up_by_expert(&sum, experts)?)?.f_add_(&products)?;
            }
            let grad_low_rank = groups.matmul(&gradient, &ups)?.f_mul_scalar_(scale)?;
            if let Some(sum) = weights.gradient(down) {
                groups.add_outer_products(
                    &own(down_by_expert(&sum, experts)?)?,
                    &grad_low_rank,
                    &saved()?,
                )?;
            }
            Ok(vec![groups.matmul(&grad_low_rank, &downs)?, gradient])
        }))
    }
}
