//! Collects the loss and the metrics of examples over batches, and averages them.

use tch::Tensor;

use crate::data::Example;
use crate::error::{Error, Result};
use crate::objective::{LossTerms, Metric, Reduction};
use crate::reporter::Metrics;

pub(super) const LOSS: &str = "loss";
pub(super) const AUX_LOSS: &str = "aux_loss";

/// The loss and the metrics of some batches over all ranks, before they are averaged.
#[derive(Default)]
pub(super) struct MetricSums {
    pub by_example: Vec<ExampleMetrics>,
    /// Each metric, with the sums of its batches' divisors and of their reduced values.
    totals: Vec<(Metric, f64)>,
}

pub(super) struct ExampleMetrics {
    pub row: u64,
    /// The example's term of the loss.
    pub loss: f64,
    /// The value of `Objective::margin_metric`, if there is one.
    pub margin: Option<f64>,
}

/// One batch's values of the loss and of each metric.
pub(super) struct BatchMetrics<'batch> {
    /// The examples that the objective has selected.
    pub examples: &'batch [Example],
    /// Whether it has left out others, which count as 0.
    pub has_left_out: bool,
    /// The columns of `table`, of which the first is the loss.
    pub columns: &'batch [Metric],
    /// A row for each example.
    pub table: &'batch [f64],
}

/// Returns a micro-batch's rows of `BatchMetrics::table`.
pub(super) fn table_of(terms: &LossTerms, columns: &[Metric]) -> Result<Tensor> {
    let column = |metric: &Metric| match terms.metrics.iter().find(|(name, _)| *name == metric.name) {
        Some((_, values)) => Ok(values.shallow_clone()),
        None if metric.name == LOSS => Ok(terms.loss.shallow_clone()),
        None if matches!(metric.reduction, Reduction::Difference(..)) => Ok(terms.loss.f_zeros_like()?),
        None => {
            Err(Error::Failure(format!("the objective computes no {}, which is a bug in zrl", metric.name)))
        }
    };
    Ok(Tensor::f_stack(&columns.iter().map(column).collect::<Result<Vec<_>>>()?, 1)?.f_detach()?)
}

impl MetricSums {
    pub fn add_batch(&mut self, batch: BatchMetrics, margin_metric: Option<&str>) {
        let rows = || batch.table.chunks(batch.columns.len());
        let reduce = |(column, &metric): (usize, &Metric)| {
            let values = rows().map(|row| row[column]).chain(batch.has_left_out.then_some(0.0));
            let reduced = match metric.reduction {
                Reduction::Sum | Reduction::Difference(..) => values.fold(0.0, |sum, value| sum + value),
                Reduction::Min => values.reduce(f64::min).unwrap_or(0.0),
                Reduction::Max => values.reduce(f64::max).unwrap_or(0.0),
            };
            (metric, reduced)
        };
        let margin_column = batch.columns.iter().position(|metric| Some(metric.name) == margin_metric);
        let of_example = |(example, values): (&Example, &[f64])| ExampleMetrics {
            row: example.row,
            loss: values[0],
            margin: margin_column.map(|column| values[column]),
        };
        self.add(Self {
            by_example: batch.examples.iter().zip(rows()).map(of_example).collect(),
            totals: batch.columns.iter().enumerate().map(reduce).collect(),
        });
    }

    pub fn add(&mut self, other: Self) {
        self.by_example.extend(other.by_example);
        for (metric, value) in other.totals {
            match self.totals.iter_mut().find(|(known, _)| known.name == metric.name) {
                Some((known, sum)) => {
                    known.divisor += metric.divisor;
                    *sum += value;
                }
                None => self.totals.push((metric, value)),
            }
        }
    }

    /// Returns the mean of the loss and of each metric, by name.
    pub fn means(&self) -> Metrics {
        self.totals
            .iter()
            .filter_map(|(metric, _)| Some((metric.name.into(), self.mean_of(metric.name)?.into())))
            .collect()
    }

    fn mean_of(&self, name: &str) -> Option<f64> {
        let (metric, sum) = self.totals.iter().find(|(metric, _)| metric.name == name)?;
        match metric.reduction {
            Reduction::Difference(first, second) => Some(self.mean_of(first)? - self.mean_of(second)?),
            _ if metric.divisor > 0.0 => Some(sum / metric.divisor),
            _ => None,
        }
    }
}
