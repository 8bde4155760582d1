//! Says whether one model is better than another: `zrl eval RUN` (eval_run.rs) and `zrl compare` (compare.rs).
//!
//! Both measure two models on the same rows, so each difference has a paired confidence interval (interval.rs). A `Grading`
//! (grading.rs) samples and grades completions, and likelihood.rs has the measures that need only log-probs. stored_run.rs reads
//! back what a run has trained, and from what, and run_inputs.rs opens both.

mod compare;
mod eval_run;
mod grading;
mod interval;
mod likelihood;
mod run_inputs;
mod stored_run;

pub(crate) use compare::{CompareRequest, Standings, compare, recipe_of_first_run};
pub(crate) use eval_run::{EvalRequest, Measures, Verdict, evaluate_run};
pub(crate) use interval::Difference;
pub(crate) use stored_run::StoredRun;
