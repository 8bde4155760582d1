//! Held-out metrics and answers, as text for people.

use super::console::printable;
use crate::train::{Comparison, Metrics};

/// Accuracy or reward comes last, as the figure that people look for.
pub(super) fn format_metrics(metrics: &Metrics) -> String {
    let mut rows: Vec<_> = metrics.iter().collect();
    rows.sort_by_key(|(name, _)| name.contains("accurac") || *name == "eval_reward");
    let row = |(name, value): (&String, &serde_json::Value)| match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => format!("{name:<30} {number:>10.4}\n"),
        None => format!("{name:<30} {:>10}\n", value.to_string()),
    };
    rows.into_iter().map(row).collect()
}

pub(super) fn format_comparison(Comparison { row, prompt, before, after }: &Comparison) -> String {
    let parts = [("prompt", Some(prompt)), ("before", before.as_ref()), ("after", Some(after))];
    let line = |(name, text): (&str, Option<&String>)| {
        Some(format!("{name:>8}  {}\n", printable(text?.trim()).replace('\n', "\n          ")))
    };
    format!("Row {row}\n{}\n", parts.into_iter().filter_map(line).collect::<String>())
}
