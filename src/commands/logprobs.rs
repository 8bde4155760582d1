//! `zrl logprobs`: every row of `data.train`, scored under the reference.

use std::path::Path;

use crate::data::{DataKind, ScoreTable};
use crate::distributed::World;
use crate::engine::Engine;
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::train::SharedBase;
use crate::train::inputs::{Inputs, Needs, engine_for};
use crate::train::micro_batches::{SCORED_BY_A_RANK_AT_ONCE, micro_batches};
use crate::train::plan::pack_for_scoring;
use crate::train::reference::Reference;

pub(crate) fn write_logprobs(
    world: &World,
    recipe: &Recipe,
    output: &Path,
    report: &dyn Reporter,
) -> Result<()> {
    let rows = score_rows(world, None, recipe, output, report)?;
    report.note(&format!("wrote {rows} rows to {}", output.display()));
    Ok(())
}

/// `host` has the reference's base, if that is loaded already. Returns the number of rows.
pub(crate) fn score_rows(
    world: &World,
    host: Option<(&mut Engine, &SharedBase)>,
    recipe: &Recipe,
    output: &Path,
    report: &dyn Reporter,
) -> Result<usize> {
    let (mut table, (engine, resident)) = (None, host.unzip());
    world.on_first_rank(|| ScoreTable::new(output).map(|new| table = Some(new)))?;
    let base = resident.map(|resident| &resident.opened);
    let needs = Needs {
        purpose: DataKind::Scoring,
        policy: false,
        classifies: false,
        trains: false,
        reference: true,
        base,
    };
    let inputs = Inputs::open(world, "logprobs", recipe, needs, Pins::default(), report)?;
    world.on_first_rank(|| {
        let is_output = |input: &Path| {
            input.canonicalize().is_ok_and(|input| output.canonicalize().is_ok_and(|output| input == output))
        };
        if inputs.paths(recipe).iter().any(|input| is_output(input)) {
            bad_input!("--output {} is one of the files to be read", output.display());
        }
        Ok(())
    })?;
    let engine = match engine {
        Some(engine) => engine,
        None => &mut engine_for(world, recipe, recipe.train.precision)?,
    };

    let (rows, mut done) = (&inputs.datasets.train, 0);
    let mut reference =
        Reference::new(inputs.reference()?, None, recipe, engine, world.rank_info.local_rank == 0, report);
    resident.into_iter().try_for_each(|resident| reference.share_base_of(engine, &resident.model))?;
    reference.prepare_for(engine, rows.iter())?;
    for batch in rows.batches(SCORED_BY_A_RANK_AT_ONCE * world.size()) {
        let micro_batches = micro_batches(engine, pack_for_scoring(recipe, engine), &batch)?;
        let scores = reference.score(engine, &batch, &micro_batches)?;
        if let Some(table) = &mut table {
            batch
                .iter()
                .zip(&scores.by_example)
                .for_each(|(example, logprobs)| table.push(example, logprobs));
        }
        done += batch.len() as u64;
        report.progress("scoring", done, rows.len() as u64, "rows");
    }
    reference.flush(engine)?;
    world.on_first_rank(|| table.map_or(Ok(()), ScoreTable::write)).map(|()| rows.len())
}
