//! Evaluates the policy on the held-out rows.

use super::metric_sums::MetricSums;
use super::{Datasets, Learner};
use crate::error::Result;
use crate::logging::Evaluation;
use crate::reporter::{Metrics, Reporter};
use crate::rollout::{self, PromptGroup};

impl Learner<'_> {
    /// Collective. Evaluates all held-out rows together, and each named set of them. Returns `None` if any rank asks to
    /// stop before the evaluation ends.
    pub fn evaluate(
        &mut self,
        datasets: &Datasets,
        wants_stop: impl Fn() -> bool,
        report: &dyn Reporter,
    ) -> Result<Option<Evaluation>> {
        let batch_size = if self.objective.couples_examples() {
            self.recipe.train.batch_size
        } else {
            self.engine.scoring_batch_size()
        };
        let sets = datasets.held_out_sets();
        let rows: usize = sets.iter().map(|(_, split)| split.len()).sum();
        let mut rows_done = 0;
        let mut sums = MetricSums::default();
        let mut groups = Vec::new();
        let mut by_set = Metrics::new();
        for (name, split) in sets {
            let mut own_sums = MetricSums::default();
            let first_group = groups.len();
            for batch in split.batches(batch_size) {
                if self.engine.group.any([wants_stop()])? == [true] {
                    return Ok(None);
                }
                if self.sampler.is_some() {
                    groups.extend(self.sample_held_out(&batch, &mut own_sums)?);
                } else {
                    self.judge(&batch, &mut own_sums)?;
                }
                rows_done += batch.len() as u64;
                report.progress("evaluating", rows_done, rows as u64, "rows");
            }
            if let Some(name) = name {
                by_set.extend(self.held_out_metrics(
                    &format!("eval_{name}"),
                    &own_sums,
                    &groups[first_group..],
                    split.len(),
                ));
            }
            sums.add(own_sums);
        }

        let mut metrics = self.held_out_metrics("eval", &sums, &groups, rows);
        metrics.extend(by_set);
        let margins = sums.by_example.iter().filter_map(|example| example.margin).collect();
        Ok(Some(Evaluation { metrics, margins }))
    }

    fn held_out_metrics(
        &self,
        prefix: &str,
        sums: &MetricSums,
        groups: &[PromptGroup],
        rows: usize,
    ) -> Metrics {
        let mut metrics = sums.means();
        if let Some(sampler) = &self.sampler {
            metrics.extend(rollout::metrics(sampler.settings, groups));
        }
        metrics.insert("examples".into(), rows.into());
        metrics.into_iter().map(|(name, value)| (format!("{prefix}_{name}"), value)).collect()
    }
}
