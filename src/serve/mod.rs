//! `zrl serve`: a queue of LoRA jobs on one base model that stays loaded, behind OpenAI's APIs for fine-tuning and
//! for completions.
//!
//! Rank 0 serves HTTP on a thread of its own, and keeps the job store. It broadcasts each task, and all ranks run it
//! together.

mod api_error;
mod auth;
mod events;
mod job;
mod job_store;
mod peer;
mod request;
mod routes;
mod sampling;
mod served;
mod server_dir;
mod worker;

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use serde_json::json;

pub(crate) use auth::{API_KEY, Auth};
use job_store::JobStore;
use served::names::{BaseNames, catalog_of};
use server_dir::ServerDir;
use worker::Worker;

use crate::commands::with_named_model;
use crate::distributed::World;
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::recipe::{ModelSettings, Recipe, dotted};
use crate::reporter::Reporter;
use crate::train::SharedBase;

/// Rejects a recipe that a server cannot use, before any rank is started.
pub(crate) fn check_recipe(recipe: &Recipe) -> Result<()> {
    if recipe.train.init_from.is_some() || recipe.data.split.is_some() || recipe.data.eval_split.is_some() {
        bad_input!(
            "a server's jobs bring their own data and start, so remove train.init_from, data.split and data.eval_split"
        );
    }
    if recipe.reference.adapter.is_some()
        || recipe.reference.sync_every.is_some()
        || json!(recipe.reference_model()) != json!(recipe.model)
    {
        bad_input!("a server's reference is always its base model, so [reference] may set only `cache`");
    }
    Ok(())
}

/// Runs the server on this rank. Returns when a signal has asked it to stop, after saving any running job.
pub(crate) fn serve(
    world: &World,
    given: &Recipe,
    auth: &Auth,
    open_listener: impl FnOnce() -> Result<TcpListener>,
    report: &dyn Reporter,
) -> Result<()> {
    let resolved = world.agree(with_named_model(given.clone(), None, &Pins::default(), report))?;
    // Jobs and requests change keys of the recipe as it was written, so the base model's are written into it.
    let ModelSettings { path, revision, quantize, adapter, .. } = &resolved.model;
    let base_keys =
        json!({ "model": { "path": path, "revision": revision, "quantize": quantize, "adapter": null } });
    let recipe = &given.with(&dotted(base_keys))?;
    let base_names = BaseNames::new(given, &resolved);
    let catalog = catalog_of(given, adapter.as_deref().map(Path::new), &base_names);
    let sampled_name = catalog.models().pop().map_or(base_names.listed.clone(), |adapter| adapter.name);
    let folder = ServerDir::of(recipe)?;

    // HTTP starts before the base model is loaded, so that `/health` can report the loading.
    let mut job_store = None;
    let pins: Pins = world.on_first_rank(|| {
        let job_store = job_store.insert(Arc::new(JobStore::open(
            folder.clone(),
            recipe.clone(),
            base_names,
            catalog,
            report,
        )?));
        let address = routes::start(job_store.clone(), auth.clone(), open_listener()?)?;
        report.note(&format!("listening on http://{address}, with jobs in {}", folder.path().display()));
        folder.pins()
    })?;

    let accept = |fingerprint: &str, pins: &Pins| folder.bind_to_base(&recipe.model.path, fingerprint, pins);
    let (base, mut engine) = SharedBase::load(world, recipe, pins, accept, report)?;
    let check_adapter = || {
        let source = base.source().with_adapter(adapter.as_deref(), &Pins::default(), report)?;
        source.require_language_model()?;
        let fingerprint = match source.new_tokens() == base.source().new_tokens() {
            true => base.base_fingerprint().into(),
            false => source.base_fingerprint(&recipe.cache_dir(), report)?,
        };
        source.adapter_warning(&fingerprint, &resolved.adapters_on_unnamed_bases)
    };
    if let Some(warning) = world.agree(check_adapter())? {
        report.warn(&warning);
    }
    world.announce_ready()?;
    if let Some(job_store) = &job_store {
        job_store.set_ready();
    }
    report.note(&format!("{sampled_name} is loaded, and ready for jobs and completions"));

    Worker::new(world, recipe, &base, &folder, job_store.as_deref(), report).work(&mut engine)
}
