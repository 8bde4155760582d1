//! Decides whether this process is a rank or the ranks' launcher, and sets a rank up for its work.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::console::{self, Console, print_error, print_line};
use super::exit::{DONE, FAILED, STOPPED, exit, exit_for_error};
use super::signals;
use crate::activity::Activity;
use crate::distributed::launcher::{self, Launcher};
use crate::distributed::{FailureHandler, Heartbeat, RankInfo, World};
use crate::error::Result;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::serve::Auth;
use crate::torch::{share_cores, visible_gpus};

/// How a command's ranks are started and stopped.
#[derive(Clone, Copy)]
pub(super) enum RunMode<'auth> {
    /// A signal ends the ranks at once, since they have nothing to save.
    Plain,
    /// A signal makes the ranks save and stop.
    Resumable,
    /// A signal makes the ranks save and stop, and ranks that fail are restarted.
    Server(&'auth Auth),
}

/// Launches the ranks, or runs `work` as one of them, and returns the exit status. `work` returns that status, and
/// the text that rank 0 prints on standard output.
pub(super) fn on_ranks(
    ranks: Option<u16>,
    recipe: Recipe,
    mode: RunMode,
    heartbeat: &mut Option<Heartbeat>,
    work: impl FnOnce(&World, Recipe, &Console) -> Result<(u8, String)>,
) -> Result<u8> {
    let timeout = recipe.train.timeout.0;
    let can_save = !matches!(mode, RunMode::Plain);
    let role = process_role(ranks, &recipe)?;
    let has_outside_launcher = matches!(role, ProcessRole::Rank(_)) && !launcher::started_this_process();
    let rank_info = match (role, mode) {
        (ProcessRole::Rank(rank_info), _) => rank_info,
        (ProcessRole::Launch(ranks), RunMode::Server(auth)) => return supervise_server(ranks, timeout, auth),
        (ProcessRole::Launch(1), _) => RankInfo::alone(),
        (ProcessRole::Launch(ranks), _) => return new_launcher(ranks, timeout, can_save)?.run(),
    };

    let console = Console::new(rank_info.rank == 0);
    if can_save {
        // Under zrl's launcher, it is the launcher that tells the user about a signal.
        let announces_stop = rank_info.rank == 0 && !launcher::started_this_process();
        signals::listen(console.stop_flag(), announces_stop)?;
    }
    share_cores(rank_info.local_size);
    if has_outside_launcher {
        warn_of_idle_gpus(&rank_info, &recipe, &console);
    }

    let on_failure = FailureHandler { print: print_error, exit: exit_for_error };
    let activity = Activity::current().unwrap_or_else(|| Activity::new("the start", print_line));
    let heartbeat = heartbeat.insert(Heartbeat::start(rank_info.clone(), activity, timeout, on_failure));
    // The world is never dropped, because rank 0 may serve the store, which other ranks could still be reading.
    let world = ManuallyDrop::new(World::watched(rank_info, timeout)?);
    heartbeat.connect(&world, timeout)?;

    let (status, result) = world.run_task(|| work(&world, recipe, &console))?;
    world.close();
    if world.rank() == 0 {
        console::print_result(|out| out.write_all(result.as_bytes()))?;
    }
    Ok(status)
}

/// A job script that asks for one task on each machine would leave its other GPUs idle without a word.
fn warn_of_idle_gpus(rank_info: &RankInfo, recipe: &Recipe, console: &Console) {
    // The rank reports a GPU that it cannot use later, when the others can learn of it.
    let gpus = visible_gpus(recipe.train.device).unwrap_or(0);
    if let idle @ 1.. = gpus.saturating_sub(rank_info.local_size) {
        let names: Vec<_> = (rank_info.local_size..gpus).map(|index| format!("cuda:{index}")).collect();
        console.warn(&format!(
            "{idle} of this machine's {gpus} GPUs are idle: {}. Start one task for each GPU, or on one machine pass --ranks {gpus}",
            names.join(", ")
        ));
    }
}

/// Returns a launcher, which passes stop signals on to its ranks if they can save.
fn new_launcher(ranks: usize, timeout: Duration, can_save: bool) -> Result<Launcher> {
    let launcher =
        Launcher { ranks, timeout, stop: Arc::default(), done_status: DONE, stopped_status: STOPPED };
    if can_save {
        signals::listen(launcher.stop.clone(), true)?;
    }
    Ok(launcher)
}

/// Runs a server's ranks until it is asked to stop, and tells the user about each restart.
fn supervise_server(ranks: usize, timeout: Duration, auth: &Auth) -> Result<u8> {
    let listener = auth.open()?;
    new_launcher(ranks, timeout, true)?.supervise(&listener, |error| {
        if let Some(error) = error {
            print_error(&error);
        }
        print_line("starting the ranks again");
    })
}

enum ProcessRole {
    /// A launcher started this process as one of its ranks.
    Rank(RankInfo),
    /// This process is responsible for running this many ranks on its machine.
    Launch(usize),
}

/// Decides this process's role. `--ranks` overrides a launcher's environment, unless that launcher is zrl itself,
/// whose ranks inherit the flag.
fn process_role(ranks: Option<u16>, recipe: &Recipe) -> Result<ProcessRole> {
    if launcher::started_this_process() {
        launcher::die_with_launcher()?;
        if launcher::has_died() {
            exit(FAILED);
        }
    }
    if (ranks.is_none() || launcher::started_this_process())
        && let Some(rank_info) = RankInfo::from_env()?
    {
        return Ok(ProcessRole::Rank(rank_info));
    }
    let gpus = visible_gpus(recipe.train.device)?;
    Ok(ProcessRole::Launch(ranks.map_or(gpus, usize::from).max(1)))
}
