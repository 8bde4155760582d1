//! All that a command reads, opened and checked before any weights are loaded.
//!
//! `Inputs` (open.rs) holds the models' configs (sources.rs), the tokenised data (datasets.rs) and the user's Python functions
//! (python_functions.rs). policy.rs prepares the policy for its chat template, and checks.rs refuses what a run could not learn from.
//! shared_base.rs is the base that a server keeps open for many runs, and trusted_code.rs records which code the user has run.

pub(super) mod checks;
pub(super) mod datasets;
pub(super) mod open;
pub(super) mod policy;
pub(super) mod python_functions;
pub(super) mod shared_base;
pub(super) mod sources;
pub(super) mod trusted_code;
