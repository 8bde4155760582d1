//! The handlers of `/v1/fine_tuning/jobs`, which create, list, inspect and cancel jobs.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, Query, State};

use super::common::{JsonResult, PageQuery, SharedStore, blocking, paginate, parse};
use crate::checkpoint::RunState;
use crate::serve::events;
use crate::serve::job::{Job, JobStatus};

const DEFAULT_PAGE_SIZE: usize = 20;

pub(super) async fn create(State(job_store): SharedStore, body: Result<Bytes, BytesRejection>) -> JsonResult {
    blocking(job_store, |job_store| Ok(Json(job_store.add_job(parse(body)?)?.to_json()))).await
}

/// Lists the jobs, newest first. A query parameter `metadata[key]=value` keeps only the jobs with that metadata.
pub(super) async fn list(
    State(job_store): SharedStore,
    query: PageQuery,
    Query(filters): Query<BTreeMap<String, String>>,
) -> JsonResult {
    blocking(job_store, move |job_store| {
        let state = job_store.state();
        let jobs = state.jobs.iter().rev().filter(|job| matches_metadata(job, &filters));
        paginate(query, DEFAULT_PAGE_SIZE, jobs.map(Job::to_json))
    })
    .await
}

/// Returns whether the job has every value that a `metadata[key]` parameter asks for. Other parameters are ignored.
fn matches_metadata(job: &Job, parameters: &BTreeMap<String, String>) -> bool {
    parameters.iter().all(|(name, value)| {
        let Some(key) = name.strip_prefix("metadata[").and_then(|rest| rest.strip_suffix(']')) else {
            return true;
        };
        job.metadata.as_ref().and_then(|metadata| metadata.get(key)) == Some(value)
    })
}

pub(super) async fn retrieve(State(job_store): SharedStore, Path(id): Path<String>) -> JsonResult {
    blocking(job_store, move |job_store| Ok(Json(job_store.state().job(&id)?.to_json()))).await
}

pub(super) async fn events(
    State(job_store): SharedStore,
    Path(id): Path<String>,
    query: PageQuery,
) -> JsonResult {
    blocking(job_store, move |job_store| {
        job_store.state().job(&id)?;
        paginate(query, DEFAULT_PAGE_SIZE, events::read(&job_store.folder.events(&id), &id).into_iter())
    })
    .await
}

/// Lists the checkpoints that a client can name as a model. A job's only one is its adapter, once it has succeeded.
pub(super) async fn checkpoints(
    State(job_store): SharedStore,
    Path(id): Path<String>,
    query: PageQuery,
) -> JsonResult {
    blocking(job_store, move |job_store| {
        let job = job_store.state().job(&id)?.clone();
        let run = RunState::read(&job_store.folder.run(&id)).filter(|_| job.status == JobStatus::Succeeded);
        let last = run.map(|run| {
            let events = events::read(&job_store.folder.events(&id), &id);
            let of_step = events.iter().find(|event| event["data"]["step"] == run.step);
            job.checkpoint_json(run.step, of_step.and_then(|event| event["data"]["train_loss"].as_f64()))
        });
        paginate(query, DEFAULT_PAGE_SIZE, last.into_iter())
    })
    .await
}

pub(super) async fn cancel(State(job_store): SharedStore, Path(id): Path<String>) -> JsonResult {
    blocking(job_store, move |job_store| Ok(Json(job_store.cancel(&id)?.to_json()))).await
}
