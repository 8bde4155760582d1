//! `zrl logprobs`: every row of `data.train`, scored under the reference.

use std::path::Path;

use super::output_file::require_no_input;
use super::{Reads, with_model_folders};
use crate::data::{DataKind, ScoreTable};
use crate::distributed::World;
use crate::engine::Engine;
use crate::error::Result;
use crate::hub::Pins;
use crate::objective::FrozenRole;
use crate::planner::{placement_for_scoring, scoring_micro_tokens};
use crate::recipe::{ModelRole, Recipe};
use crate::reporter::Reporter;
use crate::train::{FrozenModel, InputNeeds, Inputs, SharedBase, apply_cache_limit};

/// Collective. `host` has an engine with the reference's base, if that is loaded already.
pub(crate) fn write_logprobs(
    world: &World,
    recipe: &Recipe,
    output: &Path,
    host: Option<(&mut Engine, &SharedBase)>,
    report: &dyn Reporter,
) -> Result<()> {
    let (engine, shared_base) = host.unzip();
    let recipe = &world.agree(with_model_folders(recipe.clone(), Reads::Weights, report))?;
    let mut table = None;
    world.on_first_rank(|| {
        table = Some(ScoreTable::new(output)?);
        Ok(())
    })?;
    let needs = InputNeeds {
        data: DataKind::Scoring,
        policy: None,
        frozen: &[FrozenRole::reference(recipe)],
        rollouts: None,
        shared_base: shared_base.map(|base| &base.files),
        trained_tokens: None,
    };
    let inputs = Inputs::open(world, "logprobs", recipe, needs, Pins::default(), report)?;
    world.on_first_rank(|| require_no_input(output, &inputs.paths(recipe)))?;

    let engine = match engine {
        Some(engine) => engine,
        None => &mut Engine::for_recipe(world, recipe)?,
    };
    let rows = &inputs.datasets.train;
    let input = &inputs.frozen[&ModelRole::REFERENCE];
    let placement = placement_for_scoring(&recipe.reference_model(), &input.model.source, engine)?;
    let mut reference = FrozenModel::new(input, placement, recipe, engine, report);
    apply_cache_limit(world, recipe, report);
    if let Some(base) = shared_base {
        reference.share_base_of(engine, &base.model)?;
    }
    reference.prepare_for(engine, rows.iter())?;

    let mut rows_done = 0;
    for batch in rows.batches(engine.scoring_batch_size()) {
        let micro_batches =
            engine.micro_batches(&input.model.source.spec, &batch, scoring_micro_tokens(recipe, engine))?;
        let scores = reference.score(engine, &batch, &micro_batches)?;
        if let Some(table) = &mut table {
            for (example, logprobs) in batch.iter().zip(&scores.by_example) {
                table.push(example, logprobs);
            }
        }
        rows_done += batch.len() as u64;
        report.progress("scoring", rows_done, rows.len() as u64, "rows");
    }
    reference.flush_cache(engine)?;
    world.on_first_rank(|| table.map_or(Ok(()), ScoreTable::write))?;
    report.note(&format!("wrote {} rows to {}", rows.len(), output.display()));
    Ok(())
}
