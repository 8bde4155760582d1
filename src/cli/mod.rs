//! The command line: arguments, starting ranks, and printing.

mod args;
mod console;
mod inspect;
mod launch;
mod signals;
mod watch;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use clap::Parser;

use args::{Cli, Command, Job};
use console::Console;
use watch::Watch;

use crate::error::{Error, Result};
use crate::recipe::{Method, Recipe};
use crate::torch::{Seat, World, share_cores, visible_gpus};
use crate::train::{self, Metrics, Outcome};

const DONE: u8 = 0;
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
    let (job, method) = match command {
        Command::Export { checkpoint, output, dtype, shard_size } => {
            let shard_bytes = shard_size.map_or(crate::model::SHARD_BYTES, |size| size.as_u64() as usize);
            return train::export_checkpoint(
                checkpoint,
                output,
                (*dtype).into(),
                shard_bytes,
                &Console::new(true),
            )
            .map(|()| DONE);
        }
        Command::Data(request) => return inspect::show(request).map(|()| DONE),
        Command::Dpo(training) => (&training.job, Some((Method::Dpo, training.overwrite))),
        Command::Sft(training) => (&training.job, Some((Method::Sft, training.overwrite))),
        Command::Logprobs { job, .. } | Command::Eval { job, .. } => (job, None),
    };
    let recipe = job.recipe()?;
    let seat = match placement(job, &recipe)? {
        Placement::Rank(seat) => seat,
        Placement::Launcher(ranks) => return launch::launch(ranks, recipe.train.timeout.0, method.is_some()),
    };
    let console = Console::new(seat.rank == 0);
    if method.is_some() {
        signals::listen(console.stop_flag(), seat.rank == 0 && !launch::started_this_process())?;
    }
    share_cores(seat.local_size);
    let world = World::join(seat, recipe.train.timeout.0)?;
    *watch = Watch::start(&world, recipe.train.timeout.0)?;

    let (status, result) = match (command, method) {
        (Command::Logprobs { output, .. }, _) => {
            train::write_logprobs(&world, &recipe, output, &console).map(|()| (DONE, String::new()))?
        }
        (Command::Eval { json, .. }, _) => {
            let metrics = train::evaluate(&world, &recipe, &console)?;
            (DONE, if *json { format!("{}\n", serde_json::Value::from(metrics)) } else { table(&metrics) })
        }
        (_, Some((method, overwrite))) => match train::train(&world, method, recipe, overwrite, &console)? {
            ending if ending.outcome == Outcome::Stopped => (STOPPED, String::new()),
            ending => (
                DONE,
                format!(
                    "model: {}\n{}",
                    ending.model.display(),
                    table(&ending.evaluation.unwrap_or_default())
                ),
            ),
        },
        _ => (DONE, String::new()),
    };
    if world.rank() == 0 {
        console::print_result(|out| out.write_all(result.as_bytes()))?;
    }
    // Rank 0 may hold the store, which the others could still be reading.
    std::mem::forget(world);
    Ok(status)
}

enum Placement {
    Rank(Seat),
    Launcher(usize),
}

/// `--ranks` overrides a launcher's environment, unless that launcher is zrl itself.
fn placement(job: &Job, recipe: &Recipe) -> Result<Placement> {
    if launch::started_this_process() {
        launch::die_with_launcher()?;
    }
    if (job.ranks.is_none() || launch::started_this_process())
        && let Some(seat) = Seat::from_env()?
    {
        return Ok(Placement::Rank(seat));
    }
    let gpus = visible_gpus(recipe.train.device)?;
    Ok(match job.ranks.map_or(gpus, usize::from) {
        0 | 1 => Placement::Rank(Seat::alone()),
        ranks => Placement::Launcher(ranks),
    })
}

/// Reward accuracy comes last, as the figure that people look for.
fn table(metrics: &Metrics) -> String {
    let mut rows: Vec<_> = metrics.iter().collect();
    rows.sort_by_key(|(name, _)| name.ends_with("accuracies"));
    let row = |(name, value): (&String, &serde_json::Value)| match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => format!("{name:<24} {number:>10.4}\n"),
        None => format!("{name:<24} {:>10}\n", value.to_string()),
    };
    rows.into_iter().map(row).collect()
}
