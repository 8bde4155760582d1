//! The number of steps in a run, and the learning rate of each.

use std::f64::consts::PI;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::engine::AdamW;
use crate::recipe::{OptimizerSettings, ParamGroup, Recipe, Schedule, Warmup};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LrSchedule {
    pub steps: u64,
    #[serde(rename = "steps_in_an_epoch")]
    pub steps_per_epoch: u64,
    warmup_steps: u64,
}

impl LrSchedule {
    pub fn new(recipe: &Recipe, steps_per_epoch: u64) -> Self {
        let steps =
            recipe.train.max_steps.unwrap_or((recipe.train.epochs * steps_per_epoch as f64).ceil() as u64);
        let warmup_steps = match recipe.optimizer.warmup {
            Warmup::Steps(steps) => steps,
            Warmup::Fraction(share) => (share * steps as f64).ceil() as u64,
        };
        Self { steps, steps_per_epoch, warmup_steps }
    }

    /// Returns the next steps, as far as needed to meet every row that the rest of the run trains on.
    pub fn steps_of_every_row(&self, steps_done: u64) -> RangeInclusive<u64> {
        // The rest of this epoch and all of the next hold every row.
        steps_done + 1
            ..=self.steps.min(steps_done.next_multiple_of(self.steps_per_epoch) + self.steps_per_epoch)
    }

    /// Returns the optimizer's settings for a step, counted from 1.
    pub fn adamw(&self, step: u64, settings: &OptimizerSettings) -> AdamW {
        let factor = self.factor(step - 1, settings);
        let scheduled =
            |group: &ParamGroup| ParamGroup { lr: group.lr.map(|lr| lr * factor), ..group.clone() };
        let groups = settings.groups.iter().map(scheduled).collect();
        AdamW { groups, ..AdamW::of(settings, settings.lr.unwrap_or_default() * factor) }
    }

    /// As in transformers, the rate follows from the steps already done, so a warm-up begins at 0.
    fn factor(&self, steps_done: u64, settings: &OptimizerSettings) -> f64 {
        let Some(since_warmup) = steps_done.checked_sub(self.warmup_steps) else {
            return steps_done as f64 / self.warmup_steps as f64;
        };
        let progress = since_warmup as f64 / (self.steps - self.warmup_steps) as f64;
        let decay = match settings.schedule {
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        };
        settings.min_lr_rate + (1.0 - settings.min_lr_rate) * decay
    }
}
