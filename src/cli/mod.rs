//! The command line, which parses arguments, starts ranks, and prints results and errors.

mod args;
mod cache;
mod console;
mod doctor;
mod examples;
mod exit;
mod generate;
mod init;
mod inspect;
mod plan;
mod ranks;
mod report;
mod results;
mod signals;
mod verdict;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use args::{Cli, Command, DoctorArgs, ExportArgs, JobArgs, TrainArgs};
use console::Console;
use exit::{DONE, FAILED, STOPPED, exit, exit_for_error};
use ranks::{RunMode, on_ranks};
use results::format_metrics;

use crate::activity::Activity;
use crate::commands::{self, ExportRequest};
use crate::distributed::{Heartbeat, RankInfo, launcher};
use crate::engine::run_checker;
use crate::error::{Error, Result};
use crate::import::{ImportedRecipe, import};
use crate::objective::recipe_schema;
use crate::python::exit_with_caller;
use crate::recipe::{DeviceChoice, Method, Recipe};
use crate::reporter::Reporter;
use crate::serve::{self, API_KEY, Auth};
use crate::torch::{require_same_version, visible_gpus};
use crate::train::Outcome;

/// Runs the `zrl` program, and exits with its status.
pub fn main() -> ! {
    let command = Cli::parse_or_exit().command;
    Activity::new("the start", console::print_line).enter();
    exit_with_caller(FAILED);
    // The heartbeat is kept out here, so that it can tell the other ranks about any error or panic of the command.
    let mut heartbeat = None;
    let outcome = catch_panic(|| run(&command, &mut heartbeat));
    match (outcome, heartbeat) {
        (Ok(status), Some(heartbeat)) => {
            heartbeat.leave();
            exit(status)
        }
        (Ok(status), None) => exit(status),
        (Err(error), Some(heartbeat)) => heartbeat.fail(error),
        (Err(error), None) => {
            console::print_error(&error);
            exit_for_error(&error)
        }
    }
}

/// Runs `work`, and turns a panic into an error. Panics print nothing from here on, so that each is reported only
/// once, by the code that catches it.
fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let last_panic = Arc::new(Mutex::new(String::new()));
    let written_by_hook = last_panic.clone();
    std::panic::set_hook(Box::new(move |panic| {
        if let Ok(mut message) = written_by_hook.lock() {
            *message = panic.to_string();
        }
    }));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let summary = last_panic.lock().map(|message| message.lines().take(2).collect::<Vec<_>>().join(" "));
        Err(Error::Failure(format!("a bug in zrl: {}", summary.unwrap_or_default())))
    })
}

/// Runs a command, and returns its exit status. A command that runs on several ranks fills in `heartbeat`.
fn run(command: &Command, heartbeat: &mut Option<Heartbeat>) -> Result<u8> {
    require_same_version()?;
    signals::report_bus_errors()?;
    match command {
        Command::Init { name } => init::write(name).map(|()| DONE),
        Command::CheckKernels { request } => run_checker(request).map(|()| DONE),
        Command::Import { files, method, ranks } => run_import(files, *method, *ranks),
        Command::Report { runs, output } => report::write(runs, output).map(|()| DONE),
        Command::Cache(request) => cache::run(request).map(|()| DONE),
        Command::Schema => console::print_result(|out| writeln!(out, "{:#}", recipe_schema())).map(|()| DONE),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command_with_examples(), "zrl", &mut script);
            console::print_result(|out| out.write_all(&script)).map(|()| DONE)
        }
        Command::Dpo(training) => run_training(training, Method::Dpo, heartbeat),
        Command::Sft(training) => run_training(training, Method::Sft, heartbeat),
        Command::Kto(training) => run_training(training, Method::Kto, heartbeat),
        Command::Reward(training) => run_training(training, Method::Reward, heartbeat),
        Command::Grpo(training) => run_training(training, Method::Grpo, heartbeat),
        Command::Distill(training) => run_training(training, Method::Distill, heartbeat),
        Command::Generate(request) => generate::run(request, heartbeat),
        Command::Score { job, output, pairs } => {
            let mut recipe = job.recipe.without_model()?;
            // Rules need no GPU, and so no rank for each GPU either.
            if commands::grading_model(&recipe).is_none() {
                recipe.train.device = DeviceChoice::Cpu;
            }
            on_ranks(job.ranks, recipe, RunMode::Plain, heartbeat, |world, recipe, console| {
                commands::score(world, recipe, output, *pairs, console).map(|()| (DONE, String::new()))
            })
        }
        Command::Logprobs { job, output } => {
            on_ranks(job.ranks, job.recipe.load()?, RunMode::Plain, heartbeat, |world, recipe, console| {
                commands::write_logprobs(world, &recipe, output, None, console)
                    .map(|()| (DONE, String::new()))
            })
        }
        Command::Eval(request) => verdict::run_eval(request, heartbeat),
        Command::Compare(request) => verdict::run_compare(request, heartbeat),
        Command::Serve { job, listen } => run_server(job, listen, heartbeat),
        // The caller decides when to save, so a scheduler's signal to the whole job must not end the ranks.
        Command::Engine(job) => on_ranks(
            job.ranks,
            job.recipe.without_data()?,
            RunMode::Resumable,
            heartbeat,
            |world, recipe, console| {
                commands::serve_python(world, recipe, console).map(|()| (DONE, String::new()))
            },
        ),
        Command::Plan(request) => plan::show(request).map(|()| DONE),
        Command::Doctor(request) => run_doctor(request, heartbeat),
        Command::Data(request) => inspect::show(request).map(|()| DONE),
        Command::Export(request) => run_export(request).map(|()| DONE),
    }
}

fn run_export(args: &ExportArgs) -> Result<()> {
    let request = ExportRequest {
        from: &args.checkpoint,
        target: &args.output,
        merge: args.merge,
        base: args.base.as_deref(),
        dtype: args.dtype,
        shard_bytes: args.shard_size.map_or(crate::model::SHARD_BYTES, |size| size.as_u64() as usize),
    };
    let console = Console::new(true);
    let Some(runtime) = args.runtime else { return commands::export(&request, &console) };
    let command = commands::export_for(runtime, &request, args.converter.as_deref(), &console)?;
    console.note(&format!("exported to {}. This command loads it:", args.output.display()));
    console::print_result(|out| writeln!(out, "{command}"))
}

fn run_import(files: &[PathBuf], method: Option<Method>, ranks: Option<u64>) -> Result<u8> {
    let ImportedRecipe { text, lost_keys, guesses } = import(files, method, ranks)?;
    console::print_result(|out| out.write_all(text.as_bytes()))?;
    let console = Console::new(true);
    for guess in guesses {
        console.note(&guess);
    }
    if !lost_keys.is_empty() {
        console.warn(&format!("not carried over: {}. The recipe's last lines say why", lost_keys.join(", ")));
    }
    Ok(DONE)
}

fn run_server(job: &JobArgs, listen: &str, heartbeat: &mut Option<Heartbeat>) -> Result<u8> {
    let recipe = job.recipe.or_of_model()?;
    let auth = Auth::new(listen, std::env::var(API_KEY).ok())?;
    serve::check_recipe(&recipe)?;
    // zrl's launcher opens the socket itself, so that it stays open while the ranks restart.
    let open_listener =
        || if launcher::started_this_process() { launcher::inherited_listener() } else { auth.open() };
    on_ranks(job.ranks, recipe, RunMode::Server(&auth), heartbeat, |world, recipe, console| {
        serve::serve(world, &recipe, &auth, open_listener, console).map(|()| (DONE, String::new()))
    })
}

fn run_doctor(request: &DoctorArgs, heartbeat: &mut Option<Heartbeat>) -> Result<u8> {
    let mut recipe = Recipe::default();
    recipe.train.device = request.device;
    // Checking the collectives takes two ranks, so a machine without GPUs gets two by default.
    let would_run_alone =
        request.ranks.is_none() && RankInfo::from_env()?.is_none() && visible_gpus(request.device)? == 0;
    let ranks = if would_run_alone { Some(2) } else { request.ranks };
    on_ranks(ranks, recipe, RunMode::Plain, heartbeat, |world, _, _| doctor::run(world, request))
}

fn run_training(
    TrainArgs { job, overwrite, profile }: &TrainArgs,
    method: Method,
    heartbeat: &mut Option<Heartbeat>,
) -> Result<u8> {
    let mut recipe = job.recipe.load()?;
    recipe.train.profile |= profile;
    on_ranks(job.ranks, recipe, RunMode::Resumable, heartbeat, |world, recipe, console| {
        let ending = commands::train(world, method, recipe, *overwrite, None, console)?;
        let facts = serde_json::json!({ "model": ending.model.to_string_lossy(), "had_finished": ending.had_finished });
        console.notify_caller("trained", facts);
        let metrics = format_metrics(&ending.evaluation.unwrap_or_default());
        Ok(match ending.outcome {
            Outcome::Stopped => (STOPPED, String::new()),
            Outcome::Finished => (DONE, format!("model: {}\n{metrics}", ending.model.display())),
        })
    })
}
