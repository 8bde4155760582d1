//! The command line: arguments, starting ranks, and printing.

mod args;
mod console;
mod doctor;
mod generate;
mod inspect;
mod launch;
mod plan;
mod signals;
mod watch;

use std::io::Write;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use clap::Parser;

use args::{Cli, Command, Training};
use console::{Console, printable};
use watch::Watch;

use crate::error::{Error, Result};
use crate::recipe::{DeviceChoice, Method, Recipe};
use crate::serve::{self, API_KEY, Door};
use crate::torch::{Seat, World, share_cores, visible_gpus};
use crate::train::{self, Comparison, ExportRequest, Metrics, Outcome};

const DONE: u8 = 0;
const FAILED: u8 = 1;
/// `EX_TEMPFAIL`, which schedulers take as a wish to be run again.
const STOPPED: u8 = 75;

/// The whole of the `zrl` program.
pub fn main() -> ! {
    let command = Cli::parse().command;
    // A panic is reported once, as an error, by whoever catches it.
    let last_panic = Arc::new(Mutex::new(String::new()));
    let noted = last_panic.clone();
    std::panic::set_hook(Box::new(move |panic| {
        drop(noted.lock().map(|mut noted| *noted = panic.to_string()))
    }));
    let mut watch = None;
    let outcome = catch_unwind(AssertUnwindSafe(|| run(&command, &mut watch))).unwrap_or_else(|_| {
        let panic = last_panic.lock().map(|panic| panic.lines().take(2).collect::<Vec<_>>().join(" "));
        Err(Error::Failure(format!("a bug in zrl: {}", panic.unwrap_or_default())))
    });
    exit(match (outcome, watch) {
        (Ok(status), watch) => watch.map_or(status, |watch: Watch| watch.leave(status)),
        (Err(error), Some(watch)) => watch.fail(error),
        (Err(error), None) => console::print_error(&error),
    })
}

/// Skips libtorch's destructors, which may wait for ranks that are gone or race with its running threads.
fn exit(status: u8) -> ! {
    let _ = std::io::stdout().flush();
    signal_hook::low_level::exit(status.into())
}

fn run(command: &Command, watch: &mut Option<Watch>) -> Result<u8> {
    match command {
        Command::Dpo(training) => run_training(training, Method::Dpo, watch),
        Command::Sft(training) => run_training(training, Method::Sft, watch),
        Command::Kto(training) => run_training(training, Method::Kto, watch),
        Command::Reward(training) => run_training(training, Method::Reward, watch),
        Command::Grpo(training) => run_training(training, Method::Grpo, watch),
        Command::Generate(request) => generate::show(request).map(|()| DONE),
        Command::Logprobs { job, output } => {
            on_ranks(job.ranks, job.recipe.load()?, Manner::Plain, watch, |world, recipe, console| {
                train::write_logprobs(world, &recipe, output, console).map(|()| (DONE, String::new()))
            })
        }
        Command::Eval { job, method, samples, json } => {
            on_ranks(job.ranks, job.recipe.load()?, Manner::Plain, watch, |world, recipe, console| {
                let (mut metrics, answers) = train::evaluate(world, recipe, *method, *samples, console)?;
                if !json {
                    return Ok((DONE, answers.iter().map(compared).chain([table(&metrics)]).collect()));
                }
                metrics.insert("answers".into(), serde_json::json!(answers));
                Ok((DONE, format!("{}\n", serde_json::Value::from(metrics))))
            })
        }
        Command::Serve { job, listen } => {
            let (recipe, door) =
                (job.recipe.without_data()?, Door::new(listen, std::env::var(API_KEY).ok())?);
            serve::check_recipe(&recipe)?;
            on_ranks(job.ranks, recipe, Manner::Serves(&door), watch, |world, recipe, console| {
                let open = || {
                    if launch::started_this_process() { launch::inherited_listener() } else { door.open() }
                };
                serve::serve(world, &recipe, &door, open, console).map(|()| (DONE, String::new()))
            })
        }
        Command::Plan(request) => plan::show(request).map(|()| DONE),
        Command::Doctor { ranks, cpu } => {
            let mut recipe = Recipe::default();
            recipe.train.device = if *cpu { DeviceChoice::Cpu } else { DeviceChoice::Auto };
            let is_alone =
                ranks.is_none() && Seat::from_env()?.is_none() && visible_gpus(recipe.train.device)? == 0;
            let ranks = if is_alone { Some(2) } else { *ranks };
            on_ranks(ranks, recipe, Manner::Plain, watch, |world, recipe, _| {
                doctor::examine(world, recipe.train.device)
            })
        }
        Command::Data(request) => inspect::show(request).map(|()| DONE),
        Command::Export { checkpoint, output, merge, base, dtype, shard_size } => {
            let request = ExportRequest {
                from: checkpoint,
                target: output,
                merge: *merge,
                base: base.as_deref(),
                dtype: *dtype,
                shard_bytes: shard_size.map_or(crate::model::SHARD_BYTES, |size| size.as_u64() as usize),
            };
            train::export(&request, &Console::new(true)).map(|()| DONE)
        }
    }
}

fn run_training(
    Training { job, overwrite, profile }: &Training,
    method: Method,
    watch: &mut Option<Watch>,
) -> Result<u8> {
    let mut recipe = job.recipe.load()?;
    recipe.train.profile |= profile;
    on_ranks(job.ranks, recipe, Manner::Saves, watch, |world, recipe, console| {
        let ending = train::train(world, method, recipe, *overwrite, None, console)?;
        let metrics = table(&ending.evaluation.unwrap_or_default());
        Ok(match ending.outcome {
            Outcome::Stopped => (STOPPED, String::new()),
            Outcome::Finished => (DONE, format!("model: {}\n{metrics}", ending.model.display())),
        })
    })
}

/// How a command's ranks are started and stopped.
#[derive(Clone, Copy)]
enum Manner<'door> {
    Plain,
    /// A signal makes them save and stop.
    Saves,
    /// The same, and they are started again if they fail.
    Serves(&'door Door),
}

/// Starts the ranks, or does `work` as one of them. It returns the exit status and what to print.
fn on_ranks(
    ranks: Option<u16>,
    recipe: Recipe,
    manner: Manner,
    watch: &mut Option<Watch>,
    work: impl FnOnce(&World, Recipe, &Console) -> Result<(u8, String)>,
) -> Result<u8> {
    let (timeout, saves) = (recipe.train.timeout.0, !matches!(manner, Manner::Plain));
    let seat = match (placement(ranks, &recipe)?, manner) {
        (Placement::Rank(seat), _) => seat,
        (Placement::Local(ranks), Manner::Serves(door)) => {
            return launch::supervise(ranks, timeout, door.open()?);
        }
        (Placement::Local(1), _) => Seat::alone(),
        (Placement::Local(ranks), _) => return launch::launch(ranks, timeout, saves),
    };
    let console = Console::new(seat.rank == 0);
    if saves {
        signals::listen(console.stop_flag(), seat.rank == 0 && !launch::started_this_process())?;
    }
    share_cores(seat.local_size);
    // It is never dropped: rank 0 may hold the store, which the others could still be reading.
    let world = ManuallyDrop::new(World::join(seat, timeout)?);
    *watch = Watch::start(&world, timeout)?;
    let (status, result) = work(&world, recipe, &console)?;
    if world.rank() == 0 {
        console::print_result(|out| out.write_all(result.as_bytes()))?;
    }
    Ok(status)
}

enum Placement {
    Rank(Seat),
    /// This many ranks are to run on this machine.
    Local(usize),
}

/// `--ranks` overrides a launcher's environment, unless that launcher is zrl itself.
fn placement(ranks: Option<u16>, recipe: &Recipe) -> Result<Placement> {
    if launch::started_this_process() {
        launch::die_with_launcher()?;
    }
    if (ranks.is_none() || launch::started_this_process())
        && let Some(seat) = Seat::from_env()?
    {
        return Ok(Placement::Rank(seat));
    }
    let gpus = visible_gpus(recipe.train.device)?;
    Ok(Placement::Local(ranks.map_or(gpus, usize::from).max(1)))
}

fn compared(Comparison { row, prompt, before, after }: &Comparison) -> String {
    let parts = [("prompt", Some(prompt)), ("before", before.as_ref()), ("after", Some(after))];
    let line = |(name, text): (&str, Option<&String>)| {
        Some(format!("{name:>8}  {}\n", printable(text?.trim()).replace('\n', "\n          ")))
    };
    format!("Row {row}\n{}\n", parts.into_iter().filter_map(line).collect::<String>())
}

/// Accuracy or reward comes last, as the figure that people look for.
fn table(metrics: &Metrics) -> String {
    let mut rows: Vec<_> = metrics.iter().collect();
    rows.sort_by_key(|(name, _)| name.contains("accurac") || *name == "eval_reward");
    let row = |(name, value): (&String, &serde_json::Value)| match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => format!("{name:<30} {number:>10.4}\n"),
        None => format!("{name:<30} {:>10}\n", value.to_string()),
    };
    rows.into_iter().map(row).collect()
}
