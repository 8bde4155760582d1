//! Reward functions in Python, with TRL's signature.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Rollout;
use crate::distributed::World;
use crate::error::Result;
use crate::python::Worker;
use crate::recipe::RewardRule;
use crate::reporter::Metrics;
use crate::rollout::generator::own_part;

/// The results of all Python rewards for one sample.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct PythonGrades {
    /// A value from each function, which is `None` where the function does not apply.
    pub values: Vec<Option<f64>>,
    pub logged: Logged,
}

/// What reward functions have logged while they graded a sample.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Logged {
    /// The values of `log_metric`, which all samples of one call share.
    pub metrics: Metrics,
    /// The sample's own values of `log_extra`.
    pub columns: Metrics,
}

/// Collective. Grades with all `rules` in one call, so that async functions run side by side. Rank 0 grades all samples,
/// unless they are episodes, whose environments only their own rank's worker has.
pub(super) fn grade(
    world: &World,
    python: &Worker,
    rules: &[&RewardRule],
    timeout: Duration,
    samples: &[Rollout],
) -> Result<Vec<PythonGrades>> {
    let own = match samples.first() {
        Some(first) if first.episode().is_some() => &samples[own_part(samples.len(), world)],
        _ if world.rank() == 0 => samples,
        _ => &[],
    };
    let mut grades = Ok(Vec::new());
    if !own.is_empty() {
        let functions: Vec<_> =
            rules.iter().map(|rule| json!({ "name": rule.name(), "function": rule.function })).collect();
        let arguments = json!({
            "functions": functions,
            "samples": own.iter().map(describe).collect::<Vec<_>>(),
            "trainer_state": python.trainer_state.get(),
            "timeout": timeout.as_secs_f64(),
        });
        grades = python.call("grade", arguments, Worker::patience(timeout, world.size()));
    }
    Ok(world.all_gather_object(grades)?.into_iter().flatten().collect())
}

fn describe(sample: &Rollout) -> Value {
    let mut line = sample.to_json();
    let mut columns = sample.prompt.all_columns();
    columns.shift_remove("prompt");
    line.insert("columns".into(), columns.into());
    line.into()
}
