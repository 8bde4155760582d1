//! The biases of gpt-oss's experts, and the clamped activation that follows the first of them.

use std::iter::repeat_n;

use tch::Tensor;

use super::expert_rows::ExpertRows;
use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::linear::embedding::add_rows;
use crate::ops::{Graph, OpKind, ParamId, Value};

/// The activation `gate * sigmoid(alpha * gate) * (up + 1)`, whose inputs alternate in a row.
#[derive(Clone, Copy)]
pub(crate) struct ClampedGate {
    pub alpha: f64,
    /// The gate is at most this, and up at most this in magnitude.
    pub limit: f64,
}

impl Graph<'_> {
    /// Adds to each sorted row its expert's row of the parameter `biases`. A kernel does so in place, so nothing else may read `input`.
    pub fn add_expert_biases(
        &mut self,
        input: Value,
        biases: ParamId,
        by_expert: &ExpertRows,
    ) -> Result<Value> {
        let own = by_expert.own_part();
        if let Some((kernels, ends)) = by_expert.on_device() {
            kernels.add_expert_biases(&input.tensor, &own(self.weights.value(biases)?)?, &ends)?;
            return Ok(self.record(
                OpKind::Elementwise,
                input.tensor.shallow_clone(),
                &[&input],
                move |gradient, weights| {
                    if let Some(sums) = weights.gradient(biases) {
                        kernels.sum_by_expert(gradient, &ends, &own(sums)?)?;
                    }
                    Ok(vec![gradient.shallow_clone()])
                },
            ));
        }
        let sizes = (0..).zip(by_expert.sizes(self.weights)?);
        let experts =
            self.compute.indices(sizes.flat_map(|(expert, &rows)| repeat_n(expert, rows as usize)))?;
        let output = input.tensor.f_add(&own(self.weights.value(biases)?)?.f_index_select(0, &experts)?)?;
        Ok(self.record(OpKind::Elementwise, output, &[&input], move |gradient, weights| {
            if let Some(sum) = weights.gradient(biases) {
                add_rows(&mut own(sum)?, &experts, &fp32(gradient)?)?;
            }
            Ok(vec![gradient.shallow_clone()])
        }))
    }

    /// Returns the activation of the sorted rows `gate_up`, after their experts' `biases`.
    pub fn clamped_gate(
        &mut self,
        gate_up: Value,
        biases: ParamId,
        ClampedGate { alpha, limit }: ClampedGate,
        by_expert: &ExpertRows,
    ) -> Result<Value> {
        let Some((kernels, ends)) = by_expert.on_device() else {
            let biased = self.add_expert_biases(gate_up, biases, by_expert)?;
            return self.derived([&biased], move |[gate_up]: &[Tensor; 1]| {
                let parts = fp32(gate_up)?.f_unflatten(1, [-1, 2])?.f_unbind(2)?;
                let gate = parts[0].f_clamp_max(limit)?;
                let up = parts[1].f_clamp(-limit, limit)?.f_add_scalar(1.0)?;
                Ok(gate
                    .f_mul(&gate.f_mul_scalar(alpha)?.f_sigmoid()?)?
                    .f_mul(&up)?
                    .f_to_kind(gate_up.f_kind()?)?)
            });
        };
        let own = by_expert.own_part();
        let saved = gate_up.tensor.shallow_clone();
        let output = kernels.clamped_gate(
            [&saved, &own(self.weights.value(biases)?)?, &ends],
            [alpha, limit],
            None,
        )?;
        Ok(self.record(OpKind::Elementwise, output, &[&gate_up], move |gradient, weights| {
            let gradient = kernels.clamped_gate(
                [&saved, &own(weights.value(biases)?)?, &ends],
                [alpha, limit],
                Some(gradient),
            )?;
            if let Some(sums) = weights.gradient(biases) {
                kernels.sum_by_expert(&gradient, &ends, &own(sums)?)?;
            }
            Ok(vec![gradient])
        }))
    }
}
