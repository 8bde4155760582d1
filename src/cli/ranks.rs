//! Whether this process is a rank or their launcher, and what surrounds a rank's work.

use std::mem::ManuallyDrop;

use super::console::{self, Console};
use super::heartbeat::Heartbeat;
use super::{launch, signals};
use crate::distributed::{RankInfo, World};
use crate::error::Result;
use crate::recipe::Recipe;
use crate::serve::Auth;
use crate::torch::{share_cores, visible_gpus};

/// How a command's ranks are started and stopped.
#[derive(Clone, Copy)]
pub(super) enum Manner<'door> {
    Plain,
    /// A signal makes them save and stop.
    Saves,
    /// The same, and they are started again if they fail.
    Serves(&'door Auth),
}

/// Starts the ranks, or does `work` as one of them. It returns the exit status and what to print.
pub(super) fn on_ranks(
    ranks: Option<u16>,
    recipe: Recipe,
    manner: Manner,
    heartbeat: &mut Option<Heartbeat>,
    work: impl FnOnce(&World, Recipe, &Console) -> Result<(u8, String)>,
) -> Result<u8> {
    let (timeout, saves) = (recipe.train.timeout.0, !matches!(manner, Manner::Plain));
    let rank_info = match (part_of_this_process(ranks, &recipe)?, manner) {
        (Part::Rank(rank_info), _) => rank_info,
        (Part::Local(ranks), Manner::Serves(auth)) => {
            return launch::supervise(ranks, timeout, auth.open()?);
        }
        (Part::Local(1), _) => RankInfo::alone(),
        (Part::Local(ranks), _) => return launch::launch(ranks, timeout, saves),
    };
    let console = Console::new(rank_info.rank == 0);
    if saves {
        signals::listen(console.stop_flag(), rank_info.rank == 0 && !launch::started_this_process())?;
    }
    share_cores(rank_info.local_size);
    // It is never dropped: rank 0 may hold the store, which the others could still be reading.
    let world = ManuallyDrop::new(World::join(rank_info, timeout)?);
    *heartbeat = Heartbeat::start(&world, timeout)?;
    let (status, result) = world.run_task(|| work(&world, recipe, &console))?;
    world.close();
    if world.rank() == 0 {
        console::print_result(|out| out.write_all(result.as_bytes()))?;
    }
    Ok(status)
}

enum Part {
    Rank(RankInfo),
    /// This many ranks are to run on this machine.
    Local(usize),
}

/// `--ranks` overrides a launcher's environment, unless that launcher is zrl itself.
fn part_of_this_process(ranks: Option<u16>, recipe: &Recipe) -> Result<Part> {
    if launch::started_this_process() {
        launch::die_with_launcher()?;
    }
    if (ranks.is_none() || launch::started_this_process())
        && let Some(rank_info) = RankInfo::from_env()?
    {
        return Ok(Part::Rank(rank_info));
    }
    let gpus = visible_gpus(recipe.train.device)?;
    Ok(Part::Local(ranks.map_or(gpus, usize::from).max(1)))
}
