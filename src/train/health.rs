//! Tells when a run cannot be learning, so that it stops and never exports an unchanged or damaged model.
//!
//! One gradient, or one tool call that works, clears its check for good. So sparse rewards never end a run that has begun to learn.

use crate::checkpoint::HealthCounts;

/// The evidence that is needed before a run is stopped.
#[derive(Clone, Copy)]
struct Evidence {
    steps: u64,
    completions: u64,
    tool_calls: u64,
}

/// If one completion in 300 earns another reward than its group, a run has no gradient for this long once in 800 tries.
const TO_STOP_EARLY: Evidence = Evidence { steps: 50, completions: 2000, tool_calls: 200 };
/// After the last step nothing can improve any more. Only a trial of a few steps may end so.
const AT_THE_END: Evidence = Evidence { steps: 10, completions: 0, tool_calls: 10 };
const STEPS_TO_JUDGE_SKIPS: u64 = 20;

/// The facts of one training step that the health check adds up.
pub(super) struct StepHealth {
    pub is_skipped: bool,
    pub has_gradient: bool,
    pub completions: usize,
    pub tool_calls: usize,
    pub failed_tool_calls: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Illness {
    NoGradient,
    ToolsFail,
    MostlySkipped,
}

pub(super) fn record(counts: &mut HealthCounts, step: StepHealth) {
    counts.steps += 1;
    counts.skipped_steps += u64::from(step.is_skipped);
    counts.has_had_gradient |= step.has_gradient;
    counts.completions += step.completions as u64;
    counts.tool_calls += step.tool_calls as u64;
    counts.failed_tool_calls += step.failed_tool_calls as u64;
}

pub(super) fn diagnose(counts: &HealthCounts, is_at_end: bool) -> Option<Illness> {
    let needed = if is_at_end { AT_THE_END } else { TO_STOP_EARLY };
    let is_long_enough = counts.steps >= needed.steps;
    if 2 * counts.skipped_steps > counts.steps && counts.steps >= needed.steps.min(STEPS_TO_JUDGE_SKIPS) {
        Some(Illness::MostlySkipped)
    } else if is_long_enough
        && counts.tool_calls >= needed.tool_calls
        && counts.failed_tool_calls == counts.tool_calls
    {
        Some(Illness::ToolsFail)
    } else {
        (is_long_enough && counts.completions >= needed.completions && !counts.has_had_gradient)
            .then_some(Illness::NoGradient)
    }
}

impl Illness {
    pub fn describe(self, counts: &HealthCounts, has_rewards: bool) -> String {
        let HealthCounts { steps, skipped_steps, completions, tool_calls, .. } = counts;
        match self {
            Self::NoGradient if has_rewards => format!(
                "none of {steps} steps has had a gradient, since the rewards were equal or None within every group of all \
                 {completions} completions. Look at the rewards in samples.jsonl"
            ),
            Self::NoGradient => {
                format!("none of {steps} steps has had a gradient. Check the loss, and what is frozen")
            }
            Self::ToolsFail => format!(
                "all {tool_calls} tool calls have failed or timed out. Their errors are in samples.jsonl"
            ),
            Self::MostlySkipped => {
                format!(
                    "{skipped_steps} of {steps} steps were skipped as not finite. Check the rows and optimizer.lr"
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the first of 10,000 steps after which the run is stopped, with the reason.
    fn first_stop(step: impl Fn(u64) -> StepHealth) -> Option<(u64, Illness)> {
        let mut counts = HealthCounts::default();
        (1..=10_000).find_map(|number| {
            record(&mut counts, step(number));
            Some((number, diagnose(&counts, false)?))
        })
    }

    #[test]
    fn a_run_is_stopped_only_on_long_evidence_and_never_for_sparse_rewards() {
        let well = || StepHealth {
            is_skipped: false,
            has_gradient: true,
            completions: 16,
            tool_calls: 8,
            failed_tool_calls: 0,
        };
        assert_eq!(
            first_stop(|_| StepHealth { has_gradient: false, ..well() }),
            Some((125, Illness::NoGradient))
        );
        assert_eq!(first_stop(|step| StepHealth { has_gradient: step % 5000 == 120, ..well() }), None);
        assert_eq!(
            first_stop(|_| StepHealth { failed_tool_calls: 8, ..well() }),
            Some((50, Illness::ToolsFail))
        );
        assert_eq!(
            first_stop(|step| StepHealth { failed_tool_calls: 8 - usize::from(step == 40), ..well() }),
            None
        );
        assert_eq!(
            first_stop(|step| StepHealth { is_skipped: step % 4 != 0, ..well() }),
            Some((20, Illness::MostlySkipped))
        );
        assert_eq!(first_stop(|step| StepHealth { is_skipped: step % 3 == 0, ..well() }), None);
    }
}
