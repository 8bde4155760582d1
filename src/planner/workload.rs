//! All that a plan needs to know of a run's models and rows.

use crate::model::ModelSource;
use crate::objective::FrozenRole;
use crate::recipe::Precision;

#[derive(Clone)]
pub(crate) struct Workload<'run> {
    pub policy: &'run ModelSource,
    pub frozen: Vec<FrozenWorkload<'run>>,
    /// The completions that the policy samples for each row, if it samples. Each then counts as an example.
    pub completions_per_prompt: Option<usize>,
    /// The number of tokens in the largest example, with all of its completions.
    pub largest_example: usize,
    /// The precision, if it can no longer be chosen, as in a resumed run.
    pub precision: Option<Precision>,
}

#[derive(Clone, Copy)]
pub(crate) struct FrozenWorkload<'run> {
    pub declared: FrozenRole,
    pub source: &'run ModelSource,
    /// Whether the model's base weights are the policy's.
    pub has_policys_base: bool,
}
