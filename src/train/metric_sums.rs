//! Collects the loss and the metrics of examples over batches, and averages them.

use crate::data::Example;
use crate::objective::{Objective, Reduction};
use crate::reporter::Metrics;

/// The loss and the metrics of some batches over all ranks, before they are averaged.
#[derive(Default)]
pub(super) struct MetricSums {
    pub by_example: Vec<ExampleMetrics>,
    /// The sum of the loss, and of each metric. A minimum or a maximum adds one value for each batch.
    sums: Vec<f64>,
    /// Each sum is divided by its entry here to give a mean.
    divisors: Vec<f64>,
}

pub(super) struct ExampleMetrics {
    pub row: u64,
    /// The example's term of the loss, and then of each metric.
    pub values: Vec<f64>,
}

/// One batch's values of the loss and of each metric.
pub(super) struct BatchMetrics<'batch> {
    /// The examples that the objective has selected.
    pub examples: &'batch [Example],
    /// Whether it has left out others, which count as 0.
    pub has_left_out: bool,
    /// A row for each example, with a value for each of `divisors`.
    pub table: &'batch [f64],
    pub divisors: &'batch [f64],
}

impl MetricSums {
    pub fn add_batch(&mut self, objective: &dyn Objective, batch: BatchMetrics) {
        let rows = || batch.table.chunks(batch.divisors.len());
        let reduce = |(column, name): (usize, &str)| {
            let values = rows().map(|row| row[column]).chain(batch.has_left_out.then_some(0.0));
            match objective.reduction(name) {
                Reduction::Sum => values.fold(0.0, |sum, value| sum + value),
                Reduction::Min => values.reduce(f64::min).unwrap_or(0.0),
                Reduction::Max => values.reduce(f64::max).unwrap_or(0.0),
            }
        };
        let of_example = |(example, values): (&Example, &[f64])| ExampleMetrics {
            row: example.row,
            values: values.into(),
        };
        self.add(Self {
            by_example: batch.examples.iter().zip(rows()).map(of_example).collect(),
            sums: (0..batch.divisors.len()).zip(column_names(objective)).map(reduce).collect(),
            divisors: batch.divisors.into(),
        });
    }

    pub fn add(&mut self, other: Self) {
        self.by_example.extend(other.by_example);
        for (own, others) in [(&mut self.sums, other.sums), (&mut self.divisors, other.divisors)] {
            own.resize(others.len(), 0.0);
            for (own, other) in own.iter_mut().zip(others) {
                *own += other;
            }
        }
    }

    /// Returns the mean of the loss and of each metric, by name.
    pub fn means(&self, objective: &dyn Objective) -> Metrics {
        let mean = |(sum, &divisor): (&f64, &f64)| (divisor > 0.0).then(|| sum / divisor);
        let mut means: Vec<_> = self.sums.iter().zip(&self.divisors).map(mean).collect();
        objective.derive_metrics(&mut means);
        column_names(objective)
            .zip(means)
            .filter_map(|(name, mean)| Some((name.into(), mean?.into())))
            .collect()
    }
}

fn column_names(objective: &dyn Objective) -> impl Iterator<Item = &'static str> {
    ["loss"].into_iter().chain(objective.metric_names()).chain(["aux_loss"])
}
