//! `/v1/fine_tuning/jobs`

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, Query, State};

use super::{Answer, PageQuery, Shared, blocking, page, parse};
use crate::serve::events;
use crate::serve::job::Job;

const IN_A_PAGE: usize = 20;

pub(super) async fn create(State(job_store): Shared, body: Result<Bytes, BytesRejection>) -> Answer {
    blocking(job_store, |job_store| Ok(Json(job_store.add_job(parse(body)?)?.view()))).await
}

/// `metadata[key]=value` keeps the jobs that have it.
pub(super) async fn list(
    State(job_store): Shared,
    query: PageQuery,
    Query(filters): Query<BTreeMap<String, String>>,
) -> Answer {
    let is_wanted = move |job: &&Job| {
        let mut wanted = filters
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix("metadata[")?.strip_suffix(']')?, value)));
        wanted.all(|(key, value)| job.metadata.as_ref().and_then(|metadata| metadata.get(key)) == Some(value))
    };
    blocking(job_store, |job_store| {
        page(query, IN_A_PAGE, job_store.books().jobs.iter().rev().filter(is_wanted).map(Job::view))
    })
    .await
}

pub(super) async fn retrieve(State(job_store): Shared, Path(id): Path<String>) -> Answer {
    blocking(job_store, move |job_store| Ok(Json(job_store.books().job(&id)?.view()))).await
}

pub(super) async fn events(State(job_store): Shared, Path(id): Path<String>, query: PageQuery) -> Answer {
    blocking(job_store, move |job_store| {
        job_store.books().job(&id)?;
        page(query, IN_A_PAGE, events::read(&job_store.folder.events(&id), &id).into_iter())
    })
    .await
}

pub(super) async fn cancel(State(job_store): Shared, Path(id): Path<String>) -> Answer {
    blocking(job_store, move |job_store| Ok(Json(job_store.cancel(&id)?.view()))).await
}
