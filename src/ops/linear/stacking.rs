//! Treats several parameters as one matrix, for a single matmul.
//!
//! Parameters that a stage declares one after another are neighbours in their unit's flat buffer, so the stack is
//! nearly always a view. Stored names and checkpoints know nothing of it.

use tch::Tensor;

use crate::error::Result;
use crate::ops::{Compute, ParamId, Stored, Weights};

impl Weights {
    /// Returns the parameters concatenated along their first dimension.
    pub(in crate::ops) fn stacked(&self, ids: &[ParamId]) -> Result<Tensor> {
        match ids {
            [id] => self.value(*id),
            _ => Ok(self.stacked_by_expert(&[ids.into()])?.f_select(0, 0)?),
        }
    }

    /// Returns `stacked` for each expert, along a new first dimension.
    pub(in crate::ops) fn stacked_by_expert(&self, experts: &[Vec<ParamId>]) -> Result<Tensor> {
        let shape = self.stacked_shape(experts)?;
        let dense = |id| match self.values.get(&id)? {
            Stored::Dense(values) => Some(values),
            Stored::Quantized { .. } => None,
        };
        // A matrix that ends in a partial block is followed by padding.
        let whole_blocks = |id| match self.values.get(&id)? {
            Stored::Quantized { format, blocks, shape, .. }
                if shape.iter().product::<i64>() % format.values() as i64 == 0 =>
            {
                Some(blocks)
            }
            _ => None,
        };
        if let Some(rows) = joint_view(experts, dense) {
            return Ok(rows.f_view(&shape[..])?);
        }
        if let (Some(blocks), Stored::Quantized { format, compute, .. }) =
            (joint_view(experts, whole_blocks), self.stored(experts[0][0])?)
        {
            return Ok(compute
                .dequantize(*format, &blocks, shape[1..].iter().product())?
                .f_view(&shape[..])?);
        }
        // Biases, and matrices on both sides of `persist_below`, are no neighbours. They are small enough to copy.
        let copies = experts.iter().flatten().map(|&id| self.value(id)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::f_cat(&copies, 0)?.f_view(&shape[..])?)
    }

    /// Adds `grad_output.T @ input` to the gradients of the stacked matrices that are trained.
    pub(in crate::ops) fn add_weight_gradients(
        &self,
        compute: Compute,
        ids: &[ParamId],
        grad_output: &Tensor,
        input: &Tensor,
    ) -> Result<()> {
        if let Some(sums) = self.stacked_gradients(&[ids.into()])? {
            return compute.add_matmul(&sums.f_select(0, 0)?, &grad_output.f_tr()?, input);
        }
        for (&id, grad_output) in ids.iter().zip(grad_output.f_split_with_sizes(self.rows_of_each(ids)?, 1)?)
        {
            if let Some(sum) = self.gradient(id) {
                compute.add_matmul(&sum, &grad_output.f_tr()?, input)?;
            }
        }
        Ok(())
    }

    /// Adds `gradients`, which has the shape of `stacked_by_expert`, to those of the matrices that are trained.
    pub(in crate::ops) fn add_expert_gradients(
        &self,
        experts: &[Vec<ParamId>],
        gradients: &Tensor,
    ) -> Result<()> {
        for (ids, gradients) in experts.iter().zip(gradients.f_unbind(0)?) {
            for (&id, gradient) in ids.iter().zip(gradients.f_split_with_sizes(self.rows_of_each(ids)?, 0)?) {
                if let Some(mut sum) = self.gradient(id) {
                    let _ = sum.f_add_(&gradient)?;
                }
            }
        }
        Ok(())
    }

    pub(in crate::ops) fn trains_any(&self, ids: &[ParamId]) -> bool {
        ids.iter().any(|id| self.gradients.contains_key(id))
    }

    /// Returns the size of each parameter's first dimension.
    pub(in crate::ops) fn rows_of_each(&self, ids: &[ParamId]) -> Result<Vec<i64>> {
        ids.iter().map(|&id| Ok(self.shape(id)?[0])).collect()
    }

    /// Returns the gradient buffers as one view, if all the parameters are trained and are neighbours.
    pub(in crate::ops) fn stacked_gradients(&self, experts: &[Vec<ParamId>]) -> Result<Option<Tensor>> {
        let shape = self.stacked_shape(experts)?;
        Ok(joint_view(experts, |id| self.gradients.get(&id))
            .map(|rows| rows.f_view(&shape[..]))
            .transpose()?)
    }

    pub(in crate::ops) fn stacked_shape(&self, experts: &[Vec<ParamId>]) -> Result<Vec<i64>> {
        let mut shape = self.shape(experts[0][0])?;
        shape[0] = self.rows_of_each(&experts[0])?.iter().sum();
        shape.insert(0, experts.len() as i64);
        Ok(shape)
    }
}

/// Returns a view with one flat row for each group, if the tensors of each group follow each other without a gap, and
/// the groups are evenly spaced in one storage.
fn joint_view<'tensor>(
    groups: &[Vec<ParamId>],
    tensor_of: impl Fn(ParamId) -> Option<&'tensor Tensor>,
) -> Option<Tensor> {
    let first = tensor_of(groups[0][0])?;
    let element_bytes = first.f_kind().ok()?.elt_size_in_bytes();
    let offset_of =
        |id| Some(tensor_of(id)?.data_ptr().addr().checked_sub(first.data_ptr().addr())? / element_bytes);
    let len: usize = groups[0].iter().map(|&id| tensor_of(id).map(Tensor::numel)).sum::<Option<_>>()?;
    let stride = groups.get(1).map_or(Some(len), |second| offset_of(second[0]))?;
    for (index, group) in groups.iter().enumerate() {
        let mut expected = index * stride;
        for &id in group {
            let tensor =
                tensor_of(id).filter(|tensor| tensor.is_contiguous() && offset_of(id) == Some(expected))?;
            expected += tensor.numel();
        }
    }
    // Two allocations can be neighbours by chance. libtorch then refuses the view, which would leave its storage.
    first.f_as_strided([groups.len() as i64, len as i64], [stride as i64, 1], None).ok()
}
