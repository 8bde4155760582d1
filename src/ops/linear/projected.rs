//! Several linear layers on one input, such as the query, key and value projections.

use tch::Tensor;

use crate::error::Result;
use crate::ops::tape::graph::required;
use crate::ops::{FastPath, Graph, Linear, OpKind, Value};

/// The outputs of `N` linear layers on one input.
pub(crate) enum Projected<const N: usize> {
    Separate([Value; N]),
    /// The outputs of one matmul, side by side, with the width of each.
    Joined(Value, [i64; N]),
}

/// The layout of a `Projected`, which its gradients must have too.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Columns<const N: usize> {
    widths: [i64; N],
    is_joined: bool,
}

impl Graph<'_> {
    /// Runs `layers` on `input`, on a GPU as one matmul.
    pub fn project<const N: usize>(&mut self, input: &Value, layers: [Linear; N]) -> Result<Projected<N>> {
        if self.compute.takes(FastPath::Matmuls) {
            let widths = try_map(layers, |layer| Ok(self.weights.shape(layer.weight)?[0]))?;
            return Ok(Projected::Joined(self.stacked_linear(input, &layers)?, widths));
        }
        Ok(Projected::Separate(try_map(layers, |layer| self.linear(input, layer))?))
    }

    /// Returns each output as a contiguous tensor, which copies those that are joined.
    pub fn separate<const N: usize>(&mut self, projected: Projected<N>) -> Result<[Value; N]> {
        match projected {
            Projected::Separate(values) => Ok(values),
            Projected::Joined(value, widths) => self.split(&value, 1, widths),
        }
    }

    /// Does what `separate` does, but on a GPU returns views, whose rows are not adjacent. The loss must depend on every output.
    pub fn separate_as_views<const N: usize>(&mut self, projected: Projected<N>) -> Result<[Value; N]> {
        match &projected {
            Projected::Joined(value, _) if self.compute.has_cuda_kernels() => Ok(self.record_outputs(
                OpKind::Elementwise,
                projected.tensors()?,
                &[value],
                |gradients, _| Ok(vec![Tensor::f_cat(&try_map(gradients, required)?, 1)?]),
            )),
            _ => self.separate(projected),
        }
    }
}

impl<const N: usize> Projected<N> {
    /// Returns a view of each output.
    pub(in crate::ops) fn tensors(&self) -> Result<[Tensor; N]> {
        match self {
            Self::Separate(values) => Ok(values.each_ref().map(|value| value.tensor.shallow_clone())),
            Self::Joined(value, widths) => column_views(&value.tensor, *widths),
        }
    }

    /// Returns the values to record as the inputs of an operation that reads all outputs.
    pub(in crate::ops) fn values(&self) -> Vec<&Value> {
        match self {
            Self::Separate(values) => values.iter().collect(),
            Self::Joined(value, _) => vec![value],
        }
    }

    pub(in crate::ops) fn columns(&self) -> Result<Columns<N>> {
        let widths = try_map(self.tensors()?, |tensor| Ok(tensor.size2()?.1))?;
        Ok(Columns { widths, is_joined: matches!(self, Self::Joined(..)) })
    }
}

impl<const N: usize> Columns<N> {
    /// Allocates gradients with the dtype and device of `like`. Returns one for each of `Projected::values`, and a view
    /// of the same memory for each output.
    pub fn empty_gradients(self, rows: i64, like: &Tensor) -> Result<(Vec<Tensor>, [Tensor; N])> {
        let whole = Tensor::f_empty([rows, self.widths.iter().sum()], (like.f_kind()?, like.device()))?;
        let parts = column_views(&whole, self.widths)?;
        Ok((
            if self.is_joined { vec![whole] } else { parts.iter().map(Tensor::shallow_clone).collect() },
            parts,
        ))
    }
}

fn column_views<const N: usize>(whole: &Tensor, widths: [i64; N]) -> Result<[Tensor; N]> {
    let mut end = 0;
    try_map(widths, |width| {
        end += width;
        Ok(whole.f_narrow(1, end - width, width)?)
    })
}

/// Maps an array with a function that may fail, as the standard library's unstable method of this name does.
pub(in crate::ops) fn try_map<T, U, const N: usize>(
    items: [T; N],
    map: impl FnMut(T) -> Result<U>,
) -> Result<[U; N]> {
    let mapped = items.into_iter().map(map).collect::<Result<Vec<_>>>()?;
    Ok(mapped.try_into().unwrap_or_else(|_| unreachable!("there is one result for each item")))
}
