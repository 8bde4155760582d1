//! `zrl data`, which shows exactly the tokens that will be trained on.

use std::io::{self, Write};

use serde_json::json;

use super::args::DataArgs;
use super::console::{Console, print_result, printable};
use crate::commands;
use crate::data::{Annotation, Example, Split, Tokenizer};
use crate::error::{Error, Result};
use crate::hub::Pins;
use crate::model::Vision;
use crate::reporter::Reporter;

/// The most ranges of row numbers that one warning lists. The dataset's summary file has all of them.
const MAX_LISTED_ROW_RANGES: usize = 100;
const BINS: usize = 8;
const MAX_BAR_WIDTH: usize = 40;

pub(super) fn show(request: &DataArgs) -> Result<()> {
    let recipe = request.job.recipe.load()?;
    let console = Console::new(true);
    let datasets = commands::open_datasets(recipe, request.method, &Pins::default(), &console)?;
    let split = if request.held_out { datasets.held_out.as_ref() } else { Some(&datasets.train) };
    let split = split.ok_or_else(|| Error::Input("--held-out needs data.eval".into()))?;
    let warnings = datasets.warnings(MAX_LISTED_ROW_RANGES);

    if request.json {
        for warning in &warnings {
            console.warn(warning);
        }
        return print_result(|out| {
            for example in split.iter() {
                for sequence in example.with_later_sequences() {
                    writeln!(out, "{}", as_json(&example, sequence, &datasets.vision))?;
                }
            }
            Ok(())
        });
    }

    print_result(|out| {
        writeln!(out, "{}", datasets.overview().join("\n"))?;
        if warnings.is_empty() {
            writeln!(out, "Nothing is truncated or dropped.")?;
        } else {
            writeln!(
                out,
                "{}\nRows count from 0. All are listed in {}",
                warnings.join("\n"),
                split.dataset.summary_path.display()
            )?;
        }
        write_histogram(out, split)?;
        for example in split.iter().take(request.samples) {
            write_example(out, &example, &datasets.tokenizer)?;
        }
        Ok(())
    })
}

/// Returns the line that `--json` prints for an example, or for one sequence of a conversation that is split.
fn as_json(example: &Example, sequence: &Example, vision: &Vision) -> serde_json::Value {
    let mut line = json!({ "row": example.row, "prompt_ids": vision.with_placeholders(&sequence.prompt) });
    for (name, completion) in completion_names(example).iter().zip(&sequence.completions) {
        line[format!("{name}_ids")] = json!(vision.with_placeholders(completion));
    }
    if let images @ [_, ..] = &sequence.images()[..] {
        line["image_tokens"] = images.iter().map(|&(_, tokens)| tokens).collect();
    }
    match &example.annotation {
        Annotation::Labels(labels) if labels.len() == 1 => line["label"] = labels[0].into(),
        Annotation::Margin(margin) => line["margin"] = json!(margin),
        Annotation::Prompt(_) => line["columns"] = example.columns().into(),
        _ => {}
    }
    if !sequence.unscored.is_empty() {
        line["completion_mask"] =
            (0..sequence.completions[0].len()).map(|index| u8::from(sequence.is_scored(index))).collect();
    }
    line
}

fn completion_names(example: &Example) -> &'static [&'static str] {
    if example.completions.len() == 2 { &["chosen", "rejected"] } else { &["completion"] }
}

/// Draws a text histogram of the examples' lengths in tokens.
fn write_histogram(out: &mut dyn Write, split: &Split) -> io::Result<()> {
    let length = |example: Example| example.with_later_sequences().map(Example::length).max().unwrap_or(0);
    let mut lengths: Vec<_> = split.iter().map(length).collect();
    lengths.sort_unstable();
    let shortest = lengths[0];
    let median = lengths[lengths.len() / 2];
    let longest = lengths[lengths.len() - 1];
    writeln!(
        out,
        "\nTokens in the prompt and its longer completion: {shortest} to {longest}, median {median}"
    )?;

    let width = (longest - shortest + 1).div_ceil(BINS);
    let count_below = |bound| lengths.partition_point(|&length| length < bound);
    let bins: Vec<_> = (shortest..=longest)
        .step_by(width)
        .map(|start| (start, count_below(start + width) - count_below(start)))
        .collect();
    let fullest = bins.iter().map(|(_, rows)| *rows).max().unwrap_or(1);
    for (start, rows) in bins {
        let bar = "#".repeat((rows * MAX_BAR_WIDTH).div_ceil(fullest));
        writeln!(out, "{start:>7} - {:<7} {bar:<MAX_BAR_WIDTH$} {rows}", start + width - 1)?;
    }
    Ok(())
}

/// Prints one example as text, with the tokens that count towards the loss marked.
fn write_example(out: &mut dyn Write, example: &Example, tokenizer: &Tokenizer) -> io::Result<()> {
    let text =
        |ids: &[u32]| printable(&tokenizer.decode_with_images(ids)).replace('\n', "\\n").replace('\t', "\\t");
    writeln!(out, "\nRow {}, with scored tokens in ⟦ ⟧", example.row)?;
    for (index, sequence) in example.with_later_sequences().enumerate() {
        if !example.later_sequences.is_empty() {
            writeln!(out, "{:>10}  {} of {}", "sequence", index + 1, example.later_sequences.len() + 1)?;
        }
        writeln!(out, "{:>10}  {}", "prompt", text(&sequence.prompt))?;
        for (name, completion) in completion_names(example).iter().zip(&sequence.completions) {
            writeln!(out, "{name:>10}  {}", sequence.marked(completion, text))?;
        }
        for (_, tokens) in sequence.images() {
            writeln!(out, "{:>10}  {tokens} tokens", "image")?;
        }
    }
    match (example.labels(), example.margin()) {
        (&[is_good], _) => writeln!(out, "{:>10}  {}", "label", if is_good { "good" } else { "bad" }),
        (_, Some(margin)) => writeln!(out, "{:>10}  {margin}", "margin"),
        _ => Ok(()),
    }
}
