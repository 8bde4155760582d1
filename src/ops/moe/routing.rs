//! Routes tokens to experts: the router's choice, the sort by expert, and the moves between tokens and sorted rows.

use tch::{Kind, Tensor};

use super::expert_rows::ExpertRows;
use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{CudaKernels, FastPath, Graph, OpKind, ParamId, Value};

/// The assignment of one layer's tokens to experts.
pub(crate) struct Routing {
    /// The router's scores, of shape `[tokens, experts]`.
    pub(in crate::ops) probabilities: Value,
    /// The experts that each token chose, of shape `[tokens, top_k]`.
    pub(in crate::ops) experts: Tensor,
    /// The weight of each chosen expert's output, of shape `[tokens, top_k]`.
    weights: Value,
    /// The sorted row of each choice, of shape `[tokens, top_k]`.
    rows: Tensor,
    sort: Sort,
    pub(in crate::ops) by_expert: ExpertRows,
}

/// Where the choices were sorted by expert.
enum Sort {
    /// The host has sorted them, and this is the token of each sorted row.
    Host(Tensor),
    Device(CudaKernels),
}

/// The settings of DeepSeek-V3's router, which first picks groups of experts, and then experts within those groups.
#[derive(Clone, Copy)]
pub(crate) struct GroupedChoice {
    pub groups: i64,
    pub chosen_groups: i64,
    pub top_k: i64,
    /// Whether the weights of a token's experts are divided by their sum.
    pub normalizes: bool,
    /// The number that is added to that sum.
    pub epsilon: f64,
    /// The factor by which the weights are then multiplied.
    pub scale: f64,
}

impl Routing {
    /// Returns the function that `Graph::dispatch` computes.
    pub(super) fn sorter(&self) -> impl Fn(&Tensor) -> Result<Tensor> + use<> {
        let (kernels, indices) = match &self.sort {
            Sort::Host(tokens) => (None, tokens.shallow_clone()),
            Sort::Device(kernels) => (Some(*kernels), self.rows.shallow_clone()),
        };
        move |input| match kernels {
            Some(kernels) => kernels.scatter_to_experts(input, &indices, None),
            None => Ok(input.f_index_select(0, &indices)?),
        }
    }
}

impl Graph<'_> {
    /// Picks each token's `top_k` experts. If `normalizes` is set, the weights of those experts add up to one.
    pub fn route(&mut self, logits: &Value, top_k: i64, normalizes: bool) -> Result<Routing> {
        match self.routing_kernels(top_k) {
            Some(kernels) => self.route_on_device(kernels, logits, top_k, normalizes),
            None => self.route_on_host(logits, top_k, normalizes),
        }
    }

    fn routing_kernels(&self, top_k: i64) -> Option<CudaKernels> {
        self.compute.fused(FastPath::Routing).filter(|_| top_k <= CudaKernels::MOST_CHOSEN_EXPERTS)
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
        let by_expert = ExpertRows::of_ends(kernels, ends);
        Ok(Routing { probabilities, experts, weights, rows, sort: Sort::Device(kernels), by_expert })
    }

    fn route_on_host(&mut self, logits: &Value, top_k: i64, normalizes: bool) -> Result<Routing> {
        let probabilities = self.derived([logits], |[logits]| Ok(logits.f_softmax(1, Kind::Float)?))?;
        let (_, experts) = probabilities.tensor.f_topk(top_k, 1, true, true)?;
        let chosen = experts.shallow_clone();
        let weights = self.derived([&probabilities], move |[probabilities]| {
            let weights = probabilities.f_gather(1, &chosen, false)?;
            Ok(if normalizes { weights.f_div(&weights.f_sum_dim_intlist(1, true, None)?)? } else { weights })
        })?;
        self.sorted(probabilities, experts, weights)
    }

    /// Picks each token's experts by the sigmoid of their fp32 logits. `bias` shifts the choice, and not the weights.
    pub fn route_by_group(
        &mut self,
        logits: &Value,
        bias: &Tensor,
        choice: GroupedChoice,
    ) -> Result<Routing> {
        let scores = self.derived([logits], |[logits]| Ok(logits.f_sigmoid()?))?;
        let by_group = scores.tensor.f_add(bias)?.f_unflatten(1, [choice.groups, -1])?;
        // A group's score is the sum of its two best experts' scores.
        let group_scores = by_group.f_topk(2, 2, true, true)?.0.f_sum_dim_intlist(2, false, None)?;
        let (_, groups) = group_scores.f_topk(choice.chosen_groups, 1, true, false)?;
        let mask = group_scores.f_full_like(f64::NEG_INFINITY)?.f_scatter_value_(1, &groups, 0.0)?;
        let (_, experts) =
            by_group.f_add(&mask.f_unsqueeze(2)?)?.f_flatten(1, 2)?.f_topk(choice.top_k, 1, true, true)?;

        let chosen = experts.shallow_clone();
        let weights = self.derived([&scores], move |[scores]| {
            let mut weights = scores.f_gather(1, &chosen, false)?;
            if choice.normalizes {
                weights = weights
                    .f_div(&weights.f_sum_dim_intlist(1, true, None)?.f_add_scalar(choice.epsilon)?)?;
            }
            Ok(weights.f_mul_scalar(choice.scale)?)
        })?;
        self.sorted(scores, experts, weights)
    }

    /// Multiplies the weight of each choice by its expert's entry in the parameter `scales`.
    pub fn scale_by_expert(&mut self, routing: Routing, scales: ParamId) -> Result<Routing> {
        let compute = self.compute;
        let scales = self.parameter(scales)?;
        let chosen = routing.experts.f_reshape([-1])?;
        let weights = self.derived([&routing.weights, &scales], move |[weights, scales]| {
            Ok(weights.f_mul(&compute.gather_rows(scales, &chosen)?.f_view_as(weights)?)?)
        })?;
        Ok(Routing { weights, ..routing })
    }

    /// Sorts the tokens' choices by expert, on the device if it has the kernel.
    fn sorted(&mut self, probabilities: Value, experts: Tensor, weights: Value) -> Result<Routing> {
        let count = probabilities.tensor.size2()?.1;
        let top_k = experts.size2()?.1;
        if let Some(kernels) = self.routing_kernels(top_k) {
            let [rows, ends] = kernels.sort_by_expert(&experts, count)?;
            let by_expert = ExpertRows::of_ends(kernels, ends);
            return Ok(Routing {
                probabilities,
                experts,
                weights,
                rows,
                sort: Sort::Device(kernels),
                by_expert,
            });
        }

        let choices = Vec::<i64>::try_from(experts.f_reshape([-1])?)?;
        let mut order: Vec<_> = (0..choices.len() as u32).collect();
        order.sort_by_key(|&index| choices[index as usize]);
        let mut rows = vec![0; order.len()];
        let mut group_sizes = vec![0; count as usize];
        for (row, &index) in (0..).zip(&order) {
            rows[index as usize] = row;
            group_sizes[choices[index as usize] as usize] += 1;
        }

        let tokens = self.compute.indices(order.into_iter().map(|index| index / top_k as u32))?;
        let rows = self.compute.indices(rows)?.f_view_as(&experts)?;
        let by_expert = ExpertRows::of_sizes(group_sizes);
        Ok(Routing { probabilities, experts, weights, rows, sort: Sort::Host(tokens), by_expert })
    }

    /// Returns one row of `input` for each token and chosen expert, sorted by expert.
    pub(in crate::ops) fn dispatch(&mut self, input: &Value, routing: &Routing) -> Result<Value> {
        let kernels = match &routing.sort {
            Sort::Host(tokens) => return self.select_rows(input, tokens.shallow_clone()),
            Sort::Device(kernels) => *kernels,
        };
        let rows = routing.rows.shallow_clone();
        let sorted = kernels.scatter_to_experts(&input.tensor, &rows, None)?;
        Ok(self.record(OpKind::Elementwise, sorted, &[input], move |gradient, _| {
            Ok(vec![kernels.sum_over_experts(gradient, &rows, None)?])
        }))
    }

    /// Undoes `dispatch`, and returns each token's weighted sum of its experts' outputs.
    pub(in crate::ops) fn combine(&mut self, outputs: &Value, routing: &Routing) -> Result<Value> {
        let compute = self.compute;
        let rows = routing.rows.shallow_clone();
        let Sort::Device(kernels) = routing.sort else {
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
