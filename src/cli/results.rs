//! Formats evaluation metrics and sample completions for people to read.

use super::console::printable;
use crate::commands::Comparison;
use crate::reporter::Metrics;

/// Formats metrics as a table. Accuracy or reward comes last, because it is the figure that people look for.
pub(super) fn format_metrics(metrics: &Metrics) -> String {
    let mut rows: Vec<_> = metrics.iter().collect();
    rows.sort_by_key(|(name, _)| name.contains("accurac") || *name == "eval_reward");
    let mut text = String::new();
    for (name, value) in rows {
        text += &match value.as_f64() {
            Some(number) if value.is_f64() => format!("{name:<30} {number:>10.4}\n"),
            _ => format!("{name:<30} {:>10}\n", value.to_string()),
        };
    }
    text
}

/// Formats a held-out prompt with its completions from before and after training.
pub(super) fn format_comparison(Comparison { row, prompt, before, after }: &Comparison) -> String {
    let mut text = format!("Row {row}\n");
    for (name, part) in [("prompt", Some(prompt)), ("before", before.as_ref()), ("after", Some(after))] {
        if let Some(part) = part {
            let indented = printable(part.trim()).replace('\n', "\n          ");
            text += &format!("{name:>8}  {indented}\n");
        }
    }
    text + "\n"
}
