//! `zrl serve`: a queue of LoRA jobs on one base model that stays loaded, behind OpenAI's fine-tuning API.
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
mod server_dir;
mod worker;

use std::net::TcpListener;
use std::sync::Arc;

use serde_json::json;

pub(crate) use auth::{API_KEY, Auth};
use job_store::JobStore;
use server_dir::ServerDir;
use worker::Worker;

use crate::commands::{Reads, with_model_folders};
use crate::distributed::World;
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::train::SharedBase;

/// Rejects a recipe that a server cannot use, before any rank is started.
pub(crate) fn check_recipe(recipe: &Recipe) -> Result<()> {
    if recipe.model.adapter.is_some() {
        bad_input!(
            "a server needs a base model without an adapter, so remove model.adapter. `zrl export --merge` turns an \
             adapter into a base model"
        );
    }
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
    recipe: &Recipe,
    auth: &Auth,
    open_listener: impl FnOnce() -> Result<TcpListener>,
    report: &dyn Reporter,
) -> Result<()> {
    let recipe = &world.agree(with_model_folders(recipe.clone(), Reads::Weights, report))?;
    check_recipe(recipe)?;
    let folder = ServerDir::of(recipe)?;

    // HTTP starts before the base model is loaded, so that `/health` can report the loading.
    let mut job_store = None;
    let pins: Pins = world.on_first_rank(|| {
        let job_store = job_store.insert(Arc::new(JobStore::open(folder.clone(), recipe.clone(), report)?));
        let address = routes::start(job_store.clone(), auth.clone(), open_listener()?)?;
        report.note(&format!("listening on http://{address}, with jobs in {}", folder.path().display()));
        folder.pins()
    })?;

    let accept = |fingerprint: &str, pins: &Pins| folder.bind_to_base(&recipe.model.path, fingerprint, pins);
    let (base, mut engine) = SharedBase::load(world, recipe, pins, accept, report)?;
    world.announce_ready()?;
    if let Some(job_store) = &job_store {
        job_store.set_ready();
    }
    report.note(&format!("{} is loaded, and ready for jobs", recipe.model.path));

    Worker::new(world, recipe, &base, &folder, job_store.as_deref(), report).work(&mut engine)
}
