//! Whether this process is a rank or their launcher, and what surrounds a rank's work.

use std::mem::ManuallyDrop;

use super::console::{self, Console};
use super::watch::Watch;
use super::{launch, signals};
use crate::error::Result;
use crate::recipe::Recipe;
use crate::serve::Door;
use crate::torch::{Seat, World, share_cores, visible_gpus};

/// How a command's ranks are started and stopped.
#[derive(Clone, Copy)]
pub(super) enum Manner<'door> {
    Plain,
    /// A signal makes them save and stop.
    Saves,
    /// The same, and they are started again if they fail.
    Serves(&'door Door),
}

/// Starts the ranks, or does `work` as one of them. It returns the exit status and what to print.
pub(super) fn on_ranks(
    ranks: Option<u16>,
    recipe: Recipe,
    manner: Manner,
    watch: &mut Option<Watch>,
    work: impl FnOnce(&World, Recipe, &Console) -> Result<(u8, String)>,
) -> Result<u8> {
    let (timeout, saves) = (recipe.train.timeout.0, !matches!(manner, Manner::Plain));
    let seat = match (part_of_this_process(ranks, &recipe)?, manner) {
        (Part::Rank(seat), _) => seat,
        (Part::Local(ranks), Manner::Serves(door)) => {
            return launch::supervise(ranks, timeout, door.open()?);
        }
        (Part::Local(1), _) => Seat::alone(),
        (Part::Local(ranks), _) => return launch::launch(ranks, timeout, saves),
    };
    let console = Console::new(seat.rank == 0);
    if saves {
        signals::listen(console.stop_flag(), seat.rank == 0 && !launch::started_this_process())?;
    }
    share_cores(seat.local_size);
    // It is never dropped: rank 0 may hold the store, which the others could still be reading.
    let world = ManuallyDrop::new(World::join(seat, timeout)?);
    *watch = Watch::start(&world, timeout)?;
    let (status, result) = world.run_task(|| work(&world, recipe, &console))?;
    world.close();
    if world.rank() == 0 {
        console::print_result(|out| out.write_all(result.as_bytes()))?;
    }
    Ok(status)
}

enum Part {
    Rank(Seat),
    /// This many ranks are to run on this machine.
    Local(usize),
}

/// `--ranks` overrides a launcher's environment, unless that launcher is zrl itself.
fn part_of_this_process(ranks: Option<u16>, recipe: &Recipe) -> Result<Part> {
    if launch::started_this_process() {
        launch::die_with_launcher()?;
    }
    if (ranks.is_none() || launch::started_this_process())
        && let Some(seat) = Seat::from_env()?
    {
        return Ok(Part::Rank(seat));
    }
    let gpus = visible_gpus(recipe.train.device)?;
    Ok(Part::Local(ranks.map_or(gpus, usize::from).max(1)))
}
