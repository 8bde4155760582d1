//! `zrl eval` and `zrl compare`, and the tables in which they print their results.

use serde_json::{Value, json};

use super::args::{CompareArgs, EvalArgs};
use super::console::printable;
use super::exit::DONE;
use super::ranks::{RunMode, on_ranks};
use super::results::{format_comparison, format_metrics};
use crate::commands::{
    self, CompareRequest, Difference, EvalRequest, Measures, Standings, StoredRun, Verdict,
};
use crate::distributed::Heartbeat;
use crate::error::{Result, bad_input};
use crate::recipe::Recipe;

const SAMPLED_PROMPTS: usize = 256;

/// Each measure's name in JSON, its label, and its number of decimals, in the order of the table's rows.
const LABELS: [(&str, &str, usize); 9] = [
    ("reward", "reward", 3),
    ("win_rate", "win rate", 3),
    ("teacher_kl", "KL from the teacher", 4),
    ("preference_accuracy", "preference accuracy", 3),
    ("ranking_accuracy", "ranking accuracy", 3),
    ("loss", "loss", 3),
    ("kl", "KL from the start", 4),
    ("mean_length", "length in tokens", 1),
    ("finished", "share that stops", 3),
];

pub(super) fn run_eval(args: &EvalArgs, heartbeat: &mut Option<Heartbeat>) -> Result<u8> {
    let given = &args.job.recipe;
    if !given.recipe.is_dir() {
        return evaluate_recipe(args, heartbeat);
    }
    if args.method.is_some() {
        bad_input!("--for is for a recipe. A run knows which command has trained it");
    }
    let run = StoredRun::open(&given.recipe)?;
    let request = EvalRequest {
        further: &args.data,
        prompts: args.prompts.unwrap_or(SAMPLED_PROMPTS),
        shown: args.samples,
        trusts_code: args.trust_code,
    };
    on_ranks(args.job.ranks, run.recipe(&given.set)?, RunMode::Plain, heartbeat, |world, recipe, console| {
        let verdict = commands::evaluate_run(world, &run, recipe, &request, console)?;
        Ok((DONE, if args.json { format!("{}\n", json!(verdict)) } else { format_verdict(&verdict) }))
    })
}

fn evaluate_recipe(args: &EvalArgs, heartbeat: &mut Option<Heartbeat>) -> Result<u8> {
    let recipe = args.job.recipe.load()?;
    if !args.data.is_empty() || args.prompts.is_some() {
        bad_input!(
            "--data and --prompts are for a run's folder. A recipe names its held-out sets in data.eval"
        );
    }
    on_ranks(args.job.ranks, recipe, RunMode::Plain, heartbeat, |world, recipe, console| {
        let (mut metrics, samples) = commands::evaluate(world, recipe, args.method, args.samples, console)?;
        if !args.json {
            return Ok((
                DONE,
                samples.iter().map(format_comparison).collect::<String>() + &format_metrics(&metrics),
            ));
        }
        metrics.insert("answers".into(), json!(samples));
        Ok((DONE, format!("{}\n", Value::from(metrics))))
    })
}

pub(super) fn run_compare(args: &CompareArgs, heartbeat: &mut Option<Heartbeat>) -> Result<u8> {
    let recipe = match &args.recipe {
        Some(path) => Recipe::load_for_grading(path, &args.set)?,
        None => commands::recipe_of_first_run(&args.models, &args.set, args.trust_code)?,
    };
    let request = CompareRequest {
        models: &args.models,
        data: &args.data,
        samples: args.samples.into(),
        output: args.output.as_deref(),
    };
    on_ranks(args.ranks, recipe, RunMode::Plain, heartbeat, |world, recipe, console| {
        let standings = commands::compare(world, recipe, &request, console)?;
        Ok((DONE, if args.json { format!("{}\n", json!(standings)) } else { format_standings(&standings) }))
    })
}

/// The verdict comes last, because it is the line that people look for.
fn format_verdict(verdict: &Verdict) -> String {
    let mut text: String = verdict.answers.iter().map(format_comparison).collect();
    for (name, measures) in &verdict.sets {
        text += &format_measures(&printable(name), measures);
    }
    text += &format_measures("held out", &verdict.held_out);
    text.extend(verdict.notes.iter().map(|note| format!("note: {note}\n")));
    let deciding = LABELS.iter().find(|(name, ..)| Some(*name) == verdict.decided_by);
    let outcome = match (verdict.verdict, deciding) {
        (_, None) => "nothing here says whether the model is better".into(),
        ("unclear", Some((_, label, _))) => {
            format!("its {label} does not show that the model is better or worse")
        }
        (word, Some((_, label, _))) => {
            format!("by its {label}, the model is {word} than the one that it began from")
        }
    };
    text + &format!("verdict: {}. After step {}, {outcome}\n", verdict.verdict, verdict.step)
}

fn format_measures(name: &str, Measures { rows, measures }: &Measures) -> String {
    let title = format!("{name}, {rows} rows");
    let mut text = format!("{title:<24} {:>9} {:>9} {:>9}   95% interval\n", "before", "after", "change");
    for (name, label, decimals) in LABELS {
        if let Some(Difference { before, after, difference, interval }) = measures.get(name) {
            let interval = interval.map(|[low, high]| format!("{low:+.decimals$} to {high:+.decimals$}"));
            text += &format!(
                "  {label:<22} {before:>9.decimals$} {after:>9.decimals$} {difference:>+9.decimals$}   {}\n",
                interval.as_deref().unwrap_or("none")
            );
        }
    }
    text + "\n"
}

fn format_standings(Standings { prompts, samples, models, notes }: &Standings) -> String {
    let title = format!("{prompts} prompts x {samples}");
    let column = models.iter().map(|own| own.model.chars().count()).fold(title.len(), usize::max);
    let number = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.3}"));
    let mut text = format!("{title:<column$}    reward    length  finished  win rate   95% interval\n");
    for own in models {
        let (reward, length, finished) = (number(own.reward), own.mean_length, own.finished);
        text += &format!("{:<column$} {reward:>9} {length:>9.1} {finished:>9.3}", printable(&own.model));
        if let Some(against) = &own.against_first {
            text += &format!(" {:>9}", number(against.win_rate));
            text.extend(against.win_rate_interval.map(|[low, high]| format!("   {low:.3} to {high:.3}")));
        }
        text.push('\n');
    }
    text.extend(notes.iter().map(|note| format!("note: {note}\n")));
    text
}
