//! All that a plan needs to know of a run's models and rows.

use super::RowSizes;
use crate::model::{ModelSource, ModelSpec};
use crate::objective::{FrozenRole, RolloutSettings};
use crate::recipe::Precision;

#[derive(Clone)]
pub(crate) struct Workload<'run> {
    pub policy: &'run ModelSource,
    pub frozen: Vec<FrozenWorkload<'run>>,
    pub rollouts: Option<&'run RolloutSettings>,
    /// Whether the policy scores each batch without gradients before it trains on it.
    pub prescores: bool,
    pub rows: &'run RowSizes,
    /// The precision, if it can no longer be chosen, as in a resumed run.
    pub precision: Option<Precision>,
    /// Whether a server has loaded the base, and so has settled which of its units stay gathered.
    pub base_is_loaded: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct FrozenWorkload<'run> {
    pub declared: FrozenRole,
    pub source: &'run ModelSource,
    /// Whether the model's base weights are the policy's.
    pub has_policys_base: bool,
}

impl Workload<'_> {
    /// Yields the policy's spec, and then those of the frozen models.
    pub(super) fn specs(&self) -> impl Iterator<Item = &ModelSpec> {
        [self.policy]
            .into_iter()
            .chain(self.frozen.iter().map(|model| model.source))
            .map(|source| &*source.spec)
    }

    /// Returns the number of parts into which a step can be split among the ranks: its rows, or their samples.
    pub fn examples_per_step(&self) -> usize {
        self.rows.per_step.saturating_mul(self.rollouts.map_or(1, |settings| settings.completions_per_prompt))
    }
}
