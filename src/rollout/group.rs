//! A prompt with its sampled completions and their rewards.

use std::rc::Rc;

use super::rewards::{Grades, PromptRow, Rollout};
use super::trajectory::Trajectory;
use crate::data::Example;
use crate::objective::statistics::std_dev;

pub(crate) struct PromptGroup {
    /// The prompt's tokens, without its columns.
    pub(super) example: Example,
    pub(super) prompt: Rc<PromptRow>,
    pub(super) completions: Vec<GradedTrajectory>,
    /// Whether dynamic sampling has left the group out of its step.
    pub(super) is_dropped: bool,
}

pub(super) struct GradedTrajectory {
    pub trajectory: Trajectory,
    pub grades: Grades,
}

impl PromptGroup {
    pub fn example(&self) -> &Example {
        &self.example
    }

    /// Yields each completion with its reward.
    pub fn graded(&self) -> impl Iterator<Item = (Rollout<'_>, f64)> {
        self.completions
            .iter()
            .map(|graded| (Rollout::of(&self.prompt, &graded.trajectory), graded.grades.total))
    }

    pub(super) fn rewards(&self) -> Vec<f64> {
        self.completions.iter().map(|graded| graded.grades.total).collect()
    }

    pub(super) fn has_equal_rewards(&self) -> bool {
        std_dev(&self.rewards()) == 0.0
    }
}
