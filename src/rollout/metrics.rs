//! The metrics of rollouts, under TRL's names: rewards, lengths and entropy.

use std::collections::BTreeSet;

use super::group::{GradedTrajectory, PromptGroup};
use crate::objective::RolloutSettings;
use crate::objective::statistics::{mean, std_dev};
use crate::reporter::Metrics;

/// Returns the names of the metrics that `metrics` reports.
pub(crate) fn metric_names(settings: &RolloutSettings) -> Vec<String> {
    metrics(settings, &[]).into_iter().map(|(name, _)| name).collect()
}

pub(crate) fn metrics(settings: &RolloutSettings, groups: &[PromptGroup]) -> Metrics {
    let all = || groups.iter().flat_map(|group| &group.completions);
    let each = |value: &dyn Fn(&GradedTrajectory) -> f64| all().map(value).collect::<Vec<_>>();
    let mut metrics = Metrics::new();
    let mut add = |name: &str, value: f64| metrics.insert(name.into(), value.into());

    if !settings.rewards.is_empty() {
        let rewards = each(&|graded| graded.grades.total);
        add("reward", mean(&rewards));
        add("reward_std", std_dev(&rewards));
        let is_flat: Vec<_> = groups.iter().map(|group| f64::from(group.has_equal_rewards())).collect();
        add("frac_reward_zero_std", mean(&is_flat));
    }

    let length = |graded: &GradedTrajectory| graded.trajectory.logprobs.len() as f64;
    let terminated: Vec<_> =
        all().filter(|graded| graded.trajectory.completion.finished).map(length).collect();
    for (kind, lengths) in [("", each(&length)), ("terminated_", terminated)] {
        // If no completion has terminated, those three metrics are 0, as in TRL.
        let lengths = if lengths.is_empty() { vec![0.0] } else { lengths };
        add(&format!("completions/mean_{kind}length"), mean(&lengths));
        add(&format!("completions/min_{kind}length"), lengths.iter().copied().fold(f64::MAX, f64::min));
        add(&format!("completions/max_{kind}length"), lengths.iter().copied().fold(0.0, f64::max));
    }
    add(
        "completions/clipped_ratio",
        mean(&each(&|graded| f64::from(!graded.trajectory.completion.finished))),
    );

    let unmasked =
        || all().filter(|graded| graded.trajectory.completion.finished || !settings.masks_truncated);
    let entropy = unmasked().fold(0.0, |sum, graded| sum + graded.trajectory.entropy);
    add("entropy", entropy / unmasked().map(length).sum::<f64>().max(1.0));
    for (index, rule) in settings.rewards.iter().enumerate() {
        let values = each(&|graded| graded.grades.values[index]);
        // A reward that applies to no sample has no mean.
        if groups.is_empty() || values.iter().any(|value| !value.is_nan()) {
            add(&format!("rewards/{}/mean", rule.name()), mean(&values));
        }
    }
    if settings.episodes.is_some() {
        let episodes = || all().filter_map(|graded| graded.trajectory.episode.as_ref());
        let calls = episodes().map(|episode| episode.tool_calls).sum::<usize>() as f64;
        let failures = episodes().map(|episode| episode.tool_failures).sum::<usize>() as f64;
        add("tools/call_frequency", calls / episodes().count() as f64);
        add("tools/failure_frequency", failures / calls.max(1.0));
    }

    let logged: BTreeSet<_> = all().flat_map(|graded| graded.grades.logged.metrics.keys()).collect();
    for name in logged {
        let value = |graded: &GradedTrajectory| graded.grades.logged.metrics.get(name)?.as_f64();
        metrics.entry(name).or_insert(mean(&all().filter_map(value).collect::<Vec<_>>()).into());
    }
    metrics
}
