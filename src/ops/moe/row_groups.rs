//! Matmuls between rows that are sorted by expert and a tensor with one matrix for each expert.

use tch::Tensor;

use super::expert_rows::ExpertRows;
use crate::error::Result;
use crate::ops::{Compute, FastPath, Graph};

/// A grouped matmul takes fewer groups than this, and rows of a multiple of 16 bytes.
const TOO_MANY_GROUPS: usize = 1024;
const GROUPED_ALIGNMENT: i64 = 8;

/// Returns whether one grouped matmul can serve so many experts, whose matrices have these sizes.
pub(in crate::ops) fn can_group(compute: Compute, experts: usize, sizes: &[i64]) -> bool {
    compute.groups_experts()
        && experts < TOO_MANY_GROUPS
        && sizes.iter().all(|size| size % GROUPED_ALIGNMENT == 0)
}

/// The rows of each expert.
pub(super) enum RowGroups {
    /// The device has the row after each expert's last, for a grouped matmul.
    Ends(Compute, Tensor),
    /// The host has the number of each expert's rows.
    Sizes(Compute, Vec<i64>),
}

impl RowGroups {
    /// `sizes` are those of all matrices that the rows will be multiplied by.
    pub fn new(graph: &Graph, by_expert: &ExpertRows, sizes: &[i64]) -> Result<Self> {
        let compute = graph.compute;
        Ok(match by_expert.on_device().filter(|(_, ends)| can_group(compute, ends.numel(), sizes)) {
            Some((_, ends)) => Self::Ends(compute, ends),
            None => Self::Sizes(compute, by_expert.sizes(graph.weights)?.into()),
        })
    }

    /// Multiplies each expert's rows by its matrix in `matrices`, which has the shape `[experts, inputs, outputs]`.
    pub fn matmul(&self, rows: &Tensor, matrices: &Tensor) -> Result<Tensor> {
        let (compute, sizes) = match self {
            Self::Ends(compute, ends) => {
                return match compute.fused(FastPath::ExpertMatmuls) {
                    Some(kernels) if !compute.takes(FastPath::GroupedMatmul) => {
                        kernels.triton.grouped_matmul(rows, matrices, ends)
                    }
                    _ => Ok(rows.f_internal_grouped_mm(matrices, Some(ends), None, None)?),
                };
            }
            Self::Sizes(compute, sizes) => (compute, sizes),
        };
        let output =
            Tensor::f_empty([rows.size2()?.0, matrices.size3()?.2], (compute.matmul_kind, compute.device))?;
        let groups = rows.f_split_with_sizes(sizes, 0)?.into_iter().zip(output.f_split_with_sizes(sizes, 0)?);
        for (expert, (rows, output)) in (0..).zip(groups).filter(|(_, (rows, _))| rows.numel() > 0) {
            compute.matmul_into(&output, &rows, &matrices.f_select(0, expert)?)?;
        }
        compute.activation(&output)
    }

    /// Adds `left.T @ right` over each expert's rows to its matrix in the fp32 `sums`.
    pub fn add_outer_products(&self, sums: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
        match self {
            Self::Ends(compute, ends) => {
                if let Some(kernels) = compute.fused(FastPath::ExpertMatmuls) {
                    return kernels.triton.add_outer_products(sums, left, right, ends);
                }
                // libtorch's grouped matmul has only its operands' dtype, so the products pass through a bf16 temporary.
                let _ = sums.shallow_clone().f_add_(&left.f_tr()?.f_internal_grouped_mm(
                    right,
                    Some(ends),
                    None,
                    None,
                )?)?;
            }
            Self::Sizes(compute, sizes) => {
                let groups =
                    left.f_split_with_sizes(sizes, 0)?.into_iter().zip(right.f_split_with_sizes(sizes, 0)?);
                for (expert, (left, right)) in (0..).zip(groups).filter(|(_, (left, _))| left.numel() > 0) {
                    compute.add_matmul(&sums.f_select(0, expert)?, &left.f_tr()?, &right)?;
                }
            }
        }
        Ok(())
    }
}
