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

pub(super) async fn create(State(ledger): Shared, body: Result<Bytes, BytesRejection>) -> Answer {
    blocking(ledger, |ledger| Ok(Json(ledger.add_job(parse(body)?)?.view()))).await
}

/// `metadata[key]=value` keeps the jobs that have it.
pub(super) async fn list(
    State(ledger): Shared,
    query: PageQuery,
    Query(filters): Query<BTreeMap<String, String>>,
) -> Answer {
    let is_wanted = move |job: &&Job| {
        let mut wanted = filters
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix("metadata[")?.strip_suffix(']')?, value)));
        wanted.all(|(key, value)| job.metadata.as_ref().and_then(|metadata| metadata.get(key)) == Some(value))
    };
    blocking(ledger, |ledger| {
        page(query, IN_A_PAGE, ledger.books().jobs.iter().rev().filter(is_wanted).map(Job::view))
    })
    .await
}

pub(super) async fn retrieve(State(ledger): Shared, Path(id): Path<String>) -> Answer {
    blocking(ledger, move |ledger| Ok(Json(ledger.books().job(&id)?.view()))).await
}

pub(super) async fn events(State(ledger): Shared, Path(id): Path<String>, query: PageQuery) -> Answer {
    blocking(ledger, move |ledger| {
        ledger.books().job(&id)?;
        page(query, IN_A_PAGE, events::read(&ledger.folder.events(&id), &id).into_iter())
    })
    .await
}

pub(super) async fn cancel(State(ledger): Shared, Path(id): Path<String>) -> Answer {
    blocking(ledger, move |ledger| Ok(Json(ledger.cancel(&id)?.view()))).await
}
