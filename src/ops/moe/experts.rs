//! The matmuls of a mixture of experts, on rows that `routing.rs` has sorted by expert.
//!
//! An expert without rows computes nothing. Its unit is all-gathered and reduce-scattered like any other, with
//! a gradient of zero.

use tch::{Kind, Tensor};

use super::expert_rows::ExpertRows;
use super::row_groups::RowGroups;
use crate::error::Result;
use crate::ops::linear::projected::try_map;
use crate::ops::{Compute, FastPath, Graph, OpKind, ParamId, Projected, Value, Weights};

impl Graph<'_> {
    /// Runs each expert's `N` linear layers on its group of rows, on a GPU as one matmul.
    pub fn project_by_expert<const N: usize>(
        &mut self,
        input: &Value,
        experts: &[[ParamId; N]],
        by_expert: &ExpertRows,
    ) -> Result<Projected<N>> {
        // One LoRA update spans all the layers, as it does in PEFT.
        if self.compute.takes(FastPath::Matmuls) || self.weights.lora.contains_key(&experts[0][0]) {
            let widths =
                try_map(experts[by_expert.experts.start], |matrix| Ok(self.weights.shape(matrix)?[0]))?;
            let joined =
                self.grouped_linear(input, &Vec::from_iter(experts.iter().map(Vec::from)), by_expert)?;
            return Ok(Projected::Joined(joined, widths));
        }
        Ok(Projected::Separate(try_map(std::array::from_fn(|layer| layer), |layer| {
            self.grouped_linear(
                input,
                &Vec::from_iter(experts.iter().map(|matrices| vec![matrices[layer]])),
                by_expert,
            )
        })?))
    }

    /// Multiplies each group of rows by its own expert's stacked matrices, and adds their LoRA update if they have one.
    /// `experts` lists all of the layer's.
    pub fn grouped_linear(
        &mut self,
        input: &Value,
        experts: &[Vec<ParamId>],
        by_expert: &ExpertRows,
    ) -> Result<Value> {
        let update = self.weights.lora.get(&experts[0][0]).copied();
        let experts = experts[by_expert.experts.clone()].to_vec();
        let mut sizes = self.weights.rows_of_each(&experts[0])?;
        sizes.push(input.tensor.size2()?.1);
        let output = match RowGroups::new(self, by_expert, &sizes)? {
            RowGroups::Sizes(_, sizes) => self.each_expert_in_turn(input, experts, &sizes)?,
            groups => self.all_experts_at_once(input, experts, groups)?,
        };
        match update {
            Some(update) => self.add_expert_lora(input, &output, update, by_expert),
            None => Ok(output),
        }
    }

    /// The host never learns the groups' sizes, and so does not wait for the device.
    fn all_experts_at_once(
        &mut self,
        input: &Value,
        experts: Vec<Vec<ParamId>>,
        groups: RowGroups,
    ) -> Result<Value> {
        let saved = input.save_for_backward();
        let output = groups.matmul(&input.tensor, &self.weights.stacked_by_expert(&experts)?.f_mt()?)?;
        Ok(self.record(OpKind::Matmul, output, &[input], move |gradient, weights| {
            let gradient = gradient.f_contiguous()?;
            if let Some(sums) = weights.stacked_gradients(&experts)? {
                groups.add_outer_products(&sums, &gradient, &saved()?)?;
            } else if experts.iter().any(|matrices| weights.trains_any(matrices)) {
                let sums =
                    Tensor::f_zeros(weights.stacked_shape(&experts)?, (Kind::Float, gradient.device()))?;
                groups.add_outer_products(&sums, &gradient, &saved()?)?;
                weights.add_expert_gradients(&experts, &sums)?;
            }
            Ok(vec![groups.matmul(&gradient, &weights.stacked_by_expert(&experts)?)?])
        }))
    }

    fn each_expert_in_turn(
        &mut self,
        input: &Value,
        experts: Vec<Vec<ParamId>>,
        sizes: &[i64],
    ) -> Result<Value> {
        let compute = self.compute;
        let saved = input.save_for_backward();
        let (experts, sizes): (Vec<_>, Vec<_>) =
            experts.into_iter().zip(sizes.iter().copied()).filter(|&(_, rows)| rows > 0).unzip();
        let groups = Groups { compute, experts, sizes };
        let output = groups.matmul(&input.tensor, self.weights, true)?;
        Ok(self.record(OpKind::Matmul, output, &[input], move |gradient, weights| {
            if groups.experts.iter().any(|matrices| weights.trains_any(matrices)) {
                let pairs = groups.split(gradient)?.into_iter().zip(groups.split(&saved()?)?);
                for (matrices, (gradient, input)) in groups.experts.iter().zip(pairs) {
                    weights.add_weight_gradients(compute, matrices, &gradient, &input)?;
                }
            }
            Ok(vec![groups.matmul(gradient, weights, false)?])
        }))
    }
}

/// The experts that have rows, with the number of rows of each.
struct Groups {
    compute: Compute,
    experts: Vec<Vec<ParamId>>,
    sizes: Vec<i64>,
}

impl Groups {
    fn split(&self, rows: &Tensor) -> Result<Vec<Tensor>> {
        Ok(rows.f_split_with_sizes(&self.sizes, 0)?)
    }

    /// Multiplies each group of `rows` by its expert's weight, or by the transpose of that.
    fn matmul(&self, rows: &Tensor, weights: &Weights, transposes: bool) -> Result<Tensor> {
        let compute = self.compute;
        let width = if transposes {
            weights.rows_of_each(&self.experts[0])?.iter().sum()
        } else {
            weights.shape(self.experts[0][0])?[1]
        };
        let output = Tensor::f_empty([rows.size2()?.0, width], (compute.matmul_kind, compute.device))?;
        for ((matrices, rows), output) in self.experts.iter().zip(self.split(rows)?).zip(self.split(&output)?)
        {
            let weight = weights.stacked(matrices)?;
            compute.matmul_into(&output, &rows, &if transposes { weight.f_tr()? } else { weight })?;
        }
        compute.activation(&output)
    }
}
