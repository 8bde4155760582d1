//! The lines that `zrl score` writes: each row with its reward, or a preference pair for each prompt.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::data::CompletionRow;
use crate::error::{Result, bad_input};
use crate::reporter::Reporter;

/// The columns that describe one sample, and so mean nothing in a pair.
const SAMPLE_COLUMNS: [&str; 7] =
    ["sample", "finished", "logprob", "completion_ids", "opening_tag", "reward", "rewards"];

pub(super) struct Graded {
    pub row: CompletionRow,
    pub reward: f64,
    /// The value of each reward by its name, if there are several.
    pub by_rule: Option<Value>,
}

pub(super) fn with_rewards(graded: Vec<Graded>) -> Vec<Value> {
    let line = |Graded { row, reward, by_rule }| {
        let mut line = row.fields;
        line.insert("reward".into(), json!(reward));
        line.extend(by_rule.map(|by_rule| ("rewards".into(), by_rule)));
        Value::Object(line)
    };
    graded.into_iter().map(line).collect()
}

/// Pairs each prompt's best completion with its worst, in the order in which the prompts first appear. Of equal rewards the
/// first is taken, and a prompt whose rewards are all equal gives no pair.
pub(super) fn pairs(graded: &[Graded], report: &dyn Reporter) -> Result<Vec<Value>> {
    let mut index_of_prompt = HashMap::new();
    let mut extremes: Vec<(&Graded, &Graded)> = Vec::new();
    for own in graded {
        let index = *index_of_prompt.entry(own.row.columns.get("prompt")).or_insert(extremes.len());
        match extremes.get_mut(index) {
            None => extremes.push((own, own)),
            Some((best, _)) if own.reward > best.reward => *best = own,
            Some((_, worst)) if own.reward < worst.reward => *worst = own,
            Some(_) => {}
        }
    }

    let prompts = extremes.len();
    extremes.retain(|(best, worst)| best.reward > worst.reward);
    if extremes.is_empty() {
        bad_input!(
            "none of the {prompts} prompts has two completions with different rewards, so there is no pair. Sample more for \
             each with `zrl generate --samples`"
        );
    } else if extremes.len() < prompts {
        report.note(&format!(
            "{} of {prompts} prompts give no pair, since their rewards are all equal",
            prompts - extremes.len()
        ));
    }
    Ok(extremes.into_iter().map(|(best, worst)| pair(best, worst)).collect())
}

fn pair(best: &Graded, worst: &Graded) -> Value {
    let mut line = best.row.columns.clone();
    line.retain(|name, _| !SAMPLE_COLUMNS.contains(&name.as_str()));
    line.insert("chosen".into(), json!(best.row.completion));
    line.insert("rejected".into(), json!(worst.row.completion));
    line.insert("chosen_reward".into(), json!(best.reward));
    line.insert("rejected_reward".into(), json!(worst.reward));
    Value::Object(line)
}
