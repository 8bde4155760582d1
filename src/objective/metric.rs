//! An objective's loss and metrics: their values for each example, and how those make up a batch's.

use tch::Tensor;

/// The result of an objective on one micro-batch. Each tensor has a value for each example.
pub(crate) struct LossTerms {
    pub loss: Tensor,
    /// The values of each `Metric` by its name, but for those that are a `Reduction::Difference`.
    pub metrics: Vec<(&'static str, Tensor)>,
}

/// A number that is reported for each batch.
#[derive(Clone, Copy)]
pub(crate) struct Metric {
    pub name: &'static str,
    pub reduction: Reduction,
    /// The reduced value is divided by this, which is usually a count of the batch's examples or tokens. If it is 0, the metric
    /// is not reported.
    pub divisor: f64,
}

/// How the examples' values make up a batch's. An example that `Objective::select` leaves out counts as 0.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reduction {
    Sum,
    Min,
    Max,
    /// The metric has no value for an example. It is the first of these metrics minus the second.
    Difference(&'static str, &'static str),
}

impl Metric {
    /// Returns the metric that is the sum of the examples' values, divided by `count`.
    pub fn mean(name: &'static str, count: usize) -> Self {
        Self { name, reduction: Reduction::Sum, divisor: count as f64 }
    }
}
