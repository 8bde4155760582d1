//! `/v1/fine_tuning/jobs`

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, Query, State};

use super::common::{JsonResult, PageQuery, SharedStore, blocking, paginate, parse};
use crate::serve::events;
use crate::serve::job::Job;

const DEFAULT_PAGE_SIZE: usize = 20;

pub(super) async fn create(State(job_store): SharedStore, body: Result<Bytes, BytesRejection>) -> JsonResult {
    blocking(job_store, |job_store| Ok(Json(job_store.add_job(parse(body)?)?.to_json()))).await
}

/// `metadata[key]=value` keeps the jobs that have it.
pub(super) async fn list(
    State(job_store): SharedStore,
    query: PageQuery,
    Query(filters): Query<BTreeMap<String, String>>,
) -> JsonResult {
    let is_wanted = move |job: &&Job| {
        let mut wanted = filters
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix("metadata[")?.strip_suffix(']')?, value)));
        wanted.all(|(key, value)| job.metadata.as_ref().and_then(|metadata| metadata.get(key)) == Some(value))
    };
    blocking(job_store, |job_store| {
        paginate(
            query,
            DEFAULT_PAGE_SIZE,
            job_store.state().jobs.iter().rev().filter(is_wanted).map(Job::to_json),
        )
    })
    .await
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

pub(super) async fn cancel(State(job_store): SharedStore, Path(id): Path<String>) -> JsonResult {
    blocking(job_store, move |job_store| Ok(Json(job_store.cancel(&id)?.to_json()))).await
}
