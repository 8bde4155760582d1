//! The lines that `zrl score` writes: each row with its reward, or a preference pair for each prompt.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::data::CompletionRow;
use crate::error::{Result, bad_input};
use crate::objective::statistics::{mean, std_dev};
use crate::reporter::Reporter;

/// The columns that describe one sample, or the pair that a prompt came with, and so mean nothing in a new pair.
const STALE_COLUMNS: [&str; 11] = [
    "sample",
    "finished",
    "logprob",
    "completion_ids",
    "opening_tag",
    "reasoning_content",
    "reward",
    "rewards",
    "margin",
    "score_chosen",
    "score_rejected",
];
/// Completions answer the same prompt if they agree in these columns.
const PROMPT_COLUMNS: [&str; 4] = ["prompt", "images", "tools", "chat_template_kwargs"];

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
        line.shift_remove("rewards");
        line.extend(by_rule.map(|by_rule| ("rewards".into(), by_rule)));
        Value::Object(line)
    };
    graded.into_iter().map(line).collect()
}

/// Pairs each prompt's best completion with its worst. Of equal rewards the first is taken, and a prompt
/// whose rewards are all equal gives no pair.
pub(super) fn pairs(graded: &[Graded], report: &dyn Reporter) -> Result<Vec<Value>> {
    let mut extremes = Vec::new();
    let groups = by_prompt(graded);
    let prompts = groups.len();
    for mut group in groups {
        // Training drops a pair with a blank side.
        group.retain(|own| !own.row.completion.trim().is_empty() && !own.reward.is_nan());
        let Some(&first) = group.first() else { continue };
        let mut best = first;
        let mut worst = first;
        for own in group {
            if own.reward > best.reward {
                best = own;
            } else if own.reward < worst.reward {
                worst = own;
            }
        }
        extremes.push((best, worst));
    }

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

/// Describes the mean reward. Completions of one prompt are not independent, so the standard error is over the prompts.
pub(super) fn summary(graded: &[Graded]) -> String {
    let mean_reward = |group: &Vec<&Graded>| mean(&group.iter().map(|own| own.reward).collect::<Vec<_>>());
    let means: Vec<_> = by_prompt(graded).iter().map(mean_reward).filter(|mean| !mean.is_nan()).collect();
    let error = std_dev(&means) / (means.len() as f64).sqrt();
    format!(
        "mean reward {:.4} over {} prompts, with a standard error of {error:.4}",
        mean(&means),
        means.len()
    )
}

/// Groups the rows by their prompts, in the order in which those first appear.
fn by_prompt(graded: &[Graded]) -> Vec<Vec<&Graded>> {
    let mut index_of_prompt = HashMap::new();
    let mut groups = Vec::new();
    for own in graded {
        let index = *index_of_prompt
            .entry(PROMPT_COLUMNS.map(|name| own.row.columns.get(name)))
            .or_insert(groups.len());
        groups.resize_with(index_of_prompt.len(), Vec::new);
        groups[index].push(own);
    }
    groups
}

fn pair(best: &Graded, worst: &Graded) -> Value {
    // A completion with reasoning becomes a message, so that training sees both.
    let side = |own: &Graded| match own
        .row
        .fields
        .get("reasoning_content")
        .filter(|text| text.is_string() && *text != "")
    {
        Some(reasoning) => {
            json!([{ "role": "assistant", "content": own.row.completion, "reasoning_content": reasoning }])
        }
        None => json!(own.row.completion),
    };
    let mut line = best.row.columns.clone();
    line.retain(|name, _| !STALE_COLUMNS.contains(&name.as_str()));
    line.insert("chosen".into(), side(best));
    line.insert("rejected".into(), side(worst));
    line.insert("chosen_reward".into(), json!(best.reward));
    line.insert("rejected_reward".into(), json!(worst.reward));
    Value::Object(line)
}
