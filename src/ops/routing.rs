//! Routes tokens to experts: the router's choice, the sort by expert, and the moves between tokens and sorted rows.

use std::cell::OnceCell;

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::{CudaKernels, FastPath, Graph, OpKind, Value};
use crate::error::Result;

/// The assignment of one layer's tokens to experts.
pub(crate) struct Routing {
    /// The router's softmax, of shape `[tokens, experts]`.
    pub(super) probabilities: Value,
    /// The experts that each token chose, of shape `[tokens, top_k]`.
    pub(super) experts: Tensor,
    /// The weight of each chosen expert's output, of shape `[tokens, top_k]`.
    weights: Value,
    /// The sorted row of each choice, of shape `[tokens, top_k]`.
    rows: Tensor,
    sort: Sort,
}

/// Where the choices were sorted by expert.
enum Sort {
    Host {
        /// The token of each sorted row.
        tokens: Tensor,
        group_sizes: Vec<i64>,
    },
    Device {
        kernels: CudaKernels,
        /// The row after each expert's last, in int32.
        ends: Tensor,
        /// This is filled only if the host needs it.
        group_sizes: OnceCell<Vec<i64>>,
    },
}

impl Routing {
    /// Returns the row after each expert's last, if the device has that.
    pub(super) fn group_ends(&self) -> Option<&Tensor> {
        if let Sort::Device { ends, .. } = &self.sort { Some(ends) } else { None }
    }

    /// Returns the number of rows of each expert. After a sort on the device, the first call waits for it.
    pub(super) fn group_sizes(&self) -> Result<&[i64]> {
        match &self.sort {
            Sort::Host { group_sizes, .. } => Ok(group_sizes),
            Sort::Device { ends, group_sizes, .. } => {
                if let Some(sizes) = group_sizes.get() {
                    return Ok(sizes);
                }
                let ends = Vec::<i32>::try_from(ends)?;
                let starts = [0].iter().chain(&ends);
                Ok(group_sizes
                    .get_or_init(|| starts.zip(&ends).map(|(start, end)| i64::from(end - start)).collect()))
            }
        }
    }
}

impl Graph<'_> {
    /// Picks each token's `top_k` experts. If `normalizes` is set, the weights of those experts add up to one.
    pub fn route(&mut self, logits: &Value, top_k: i64, normalizes: bool) -> Result<Routing> {
        match self.compute.fused(FastPath::Routing).filter(|_| top_k <= CudaKernels::MOST_CHOSEN_EXPERTS) {
            Some(kernels) => self.route_on_device(kernels, logits, top_k, normalizes),
            None => self.route_on_host(logits, top_k, normalizes),
        }
    }

    fn route_on_device(
        &mut self,
        kernels: CudaKernels,
        logits: &Value,
        top_k: i64,
        normalizes: bool,
    ) -> Result<Routing> {
        let kind = logits.tensor.f_kind()?;
        let [probabilities, experts, weights] = kernels.route(&fp32(&logits.tensor)?, top_k, normalizes)?;
        let [rows, ends] = kernels.sort_by_expert(&experts, logits.tensor.size2()?.1)?;
        let saved = [&probabilities, &experts].map(Tensor::shallow_clone);
        let [probabilities, weights] = self.record_outputs(
            OpKind::Elementwise,
            [probabilities, weights],
            &[logits],
            move |gradients, _| {
                Ok(vec![kernels.route_backward(&saved, normalizes, &gradients)?.f_to_kind(kind)?])
            },
        );
        let sort = Sort::Device { kernels, ends, group_sizes: OnceCell::new() };
        Ok(Routing { probabilities, experts, weights, rows, sort })
    }

    fn route_on_host(&mut self, logits: &Value, top_k: i64, normalizes: bool) -> Result<Routing> {
        let probabilities = self.derived([logits], |[logits]| Ok(logits.f_softmax(1, Kind::Float)?))?;
        let (_, experts) = probabilities.tensor.f_topk(top_k, 1, true, true)?;
        let chosen = experts.shallow_clone();
        let weights = self.derived([&probabilities], move |[probabilities]| {
            let weights = probabilities.f_gather(1, &chosen, false)?;
            Ok(if normalizes { weights.f_div(&weights.f_sum_dim_intlist(1, true, None)?)? } else { weights })
        })?;

        let choices = Vec::<i64>::try_from(experts.f_reshape([-1])?)?;
        let mut order: Vec<_> = (0..choices.len() as u32).collect();
        order.sort_by_key(|&index| choices[index as usize]);
        let mut rows = vec![0; order.len()];
        let mut group_sizes = vec![0; logits.tensor.size2()?.1 as usize];
        for (row, &index) in (0..).zip(&order) {
            rows[index as usize] = row;
            group_sizes[choices[index as usize] as usize] += 1;
        }

        let tokens = self.compute.indices(order.into_iter().map(|index| index / top_k as u32))?;
        let rows = self.compute.indices(rows)?.f_view_as(&experts)?;
        Ok(Routing { probabilities, experts, weights, rows, sort: Sort::Host { tokens, group_sizes } })
    }

    /// Returns one row of `input` for each token and chosen expert, sorted by expert.
    pub fn dispatch(&mut self, input: &Value, routing: &Routing) -> Result<Value> {
        let kernels = match &routing.sort {
            Sort::Host { tokens, .. } => return self.select_rows(input, tokens.shallow_clone()),
            Sort::Device { kernels, .. } => *kernels,
        };
        let rows = routing.rows.shallow_clone();
        let sorted = kernels.scatter_to_experts(&input.tensor, &rows, None)?;
        Ok(self.record(OpKind::Elementwise, sorted, &[input], move |gradient, _| {
            Ok(vec![kernels.sum_over_experts(gradient, &rows, None)?])
        }))
    }

    /// Undoes `dispatch`, and returns each token's weighted sum of its experts' outputs.
    pub fn combine(&mut self, outputs: &Value, routing: &Routing) -> Result<Value> {
        let compute = self.compute;
        let rows = routing.rows.shallow_clone();
        let Sort::Device { kernels, .. } = routing.sort else {
            return self.derived([outputs, &routing.weights], move |[outputs, weights]| {
                let by_token =
                    fp32(&outputs.f_index_select(0, &rows.f_view([-1])?)?)?.f_unflatten(0, weights.size())?;
                compute
                    .activation(&by_token.f_mul(&weights.f_unsqueeze(2)?)?.f_sum_dim_intlist(1, false, None)?)
            });
        };

        let [sorted, weights] = [outputs, &routing.weights].map(|value| value.tensor.shallow_clone());
        let sum = kernels.sum_over_experts(&sorted, &rows, Some(&weights))?;
        Ok(self.record(OpKind::Elementwise, sum, &[outputs, &routing.weights], move |gradient, _| {
            Ok(vec![
                kernels.scatter_to_experts(gradient, &rows, Some(&weights))?,
                kernels.expert_weight_gradients(&sorted, &rows, gradient)?,
            ])
        }))
    }
}
