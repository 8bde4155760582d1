//! A prompt with its sampled completions and their rewards.

use super::generator::Sample;
use super::rewards::{Grades, PromptRow};
use crate::data::Example;
use crate::objective::statistics::std_dev;

pub(crate) struct PromptGroup {
    /// The prompt's tokens, without its columns.
    pub(super) example: Example,
    pub(super) prompt: PromptRow,
    pub(super) completions: Vec<GradedSample>,
    /// Whether dynamic sampling has left the group out of its step.
    pub(super) is_dropped: bool,
}

pub(super) struct GradedSample {
    pub sample: Sample,
    pub grades: Grades,
}

impl PromptGroup {
    pub(super) fn rewards(&self) -> Vec<f64> {
        self.completions.iter().map(|graded| graded.grades.total).collect()
    }

    pub(super) fn has_equal_rewards(&self) -> bool {
        std_dev(&self.rewards()) == 0.0
    }
}
