//! The biases of gpt-oss's experts, and the clamped activation that follows the first of them.

use tch::{Kind, Tensor};

use super::routing::Routing;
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
    pub fn add_expert_biases(&mut self, input: Value, biases: ParamId, routing: &Routing) -> Result<Value> {
        if let Some((kernels, ends)) = routing.on_device() {
            kernels.add_expert_biases(&input.tensor, &self.weights.value(biases)?, &ends)?;
            return Ok(self.record(
                OpKind::Elementwise,
                input.tensor.shallow_clone(),
                &[&input],
                move |gradient, weights| {
                    if let Some(sums) = weights.gradient(biases) {
                        kernels.sum_by_expert(gradient, &ends, &sums)?;
                    }
                    Ok(vec![gradient.shallow_clone()])
                },
            ));
        }
        let chosen = routing.experts.f_reshape([-1])?;
        let sorted_rows = routing.rows.f_reshape([-1])?.f_to_kind(Kind::Int64)?;
        let experts = chosen.f_zeros_like()?.f_scatter_(0, &sorted_rows, &chosen)?;
        let output = input.tensor.f_add(&self.weights.value(biases)?.f_index_select(0, &experts)?)?;
        Ok(self.record(OpKind::Elementwise, output, &[&input], move |gradient, weights| {
            if let Some(mut sum) = weights.gradient(biases) {
                add_rows(&mut sum, &experts, &fp32(gradient)?)?;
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
        routing: &Routing,
    ) -> Result<Value> {
        let Some((kernels, ends)) = routing.on_device() else {
            let biased = self.add_expert_biases(gate_up, biases, routing)?;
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
        let saved = gate_up.tensor.shallow_clone();
        let output =
            kernels.clamped_gate([&saved, &self.weights.value(biases)?, &ends], [alpha, limit], None)?;
        Ok(self.record(OpKind::Elementwise, output, &[&gate_up], move |gradient, weights| {
            let gradient = kernels.clamped_gate(
                [&saved, &weights.value(biases)?, &ends],
                [alpha, limit],
                Some(gradient),
            )?;
            if let Some(sums) = weights.gradient(biases) {
                kernels.sum_by_expert(&gradient, &ends, &sums)?;
            }
            Ok(vec![gradient])
        }))
    }
}
