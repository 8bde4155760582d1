//! The HTTP routes, and what they all share.

mod adapters;
mod connections;
mod files;
mod jobs;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, QueryRejection};
use axum::extract::{DefaultBodyLimit, Query, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::Auth;
use super::api_error::ApiError;
use super::job::JobStatus;
use super::job_store::JobStore;
use crate::error::{Error, Result};

const MAX_JOB_REQUEST_BYTES: usize = 64 << 10;
const MAX_LOGPROB_REQUEST_BYTES: usize = 8 << 20;
const MAX_CONCURRENT_UPLOADS: usize = 8;
const MAX_CONCURRENT_LOGPROB_REQUESTS: usize = 16;
const MAX_PAGE_SIZE: usize = 10_000;

type SharedStore = State<Arc<JobStore>>;
type JsonResult = Result<Json<Value>, ApiError>;

/// Serves on a thread that lasts as long as the process.
pub(super) fn start(job_store: Arc<JobStore>, auth: Auth, listener: TcpListener) -> Result<SocketAddr> {
    let failure = |error| Error::Failure(format!("cannot serve HTTP: {error}"));
    let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(failure)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failure)?;
    let listener =
        runtime.block_on(async { tokio::net::TcpListener::from_std(listener) }).map_err(failure)?;
    std::thread::spawn(move || {
        runtime.block_on(
            axum::serve(connections::BoundedListener::new(listener), router(job_store, auth)).into_future(),
        )
    });
    Ok(address)
}

fn router(job_store: Arc<JobStore>, auth: Auth) -> Router {
    let longest_upload = job_store.recipe.serve.max_upload.0.saturating_add(files::FORM_OVERHEAD) as usize;
    let at_once = |most| from_fn_with_state((most, Arc::new(Semaphore::new(most))), limit_concurrency);
    let upload =
        post(files::upload).layer((DefaultBodyLimit::max(longest_upload), at_once(MAX_CONCURRENT_UPLOADS)));
    Router::new()
        .route("/v1/files", upload.get(files::list))
        .route("/v1/files/{id}", get(files::retrieve).delete(files::delete))
        .route("/v1/files/{id}/content", get(files::content))
        .route(
            "/v1/fine_tuning/jobs",
            post(jobs::create).layer(DefaultBodyLimit::max(MAX_JOB_REQUEST_BYTES)).get(jobs::list),
        )
        .route("/v1/fine_tuning/jobs/{id}", get(jobs::retrieve))
        .route("/v1/fine_tuning/jobs/{id}/events", get(jobs::events))
        .route("/v1/fine_tuning/jobs/{id}/cancel", post(jobs::cancel))
        .route("/v1/models", get(adapters::list))
        .route("/v1/adapters/{id}", get(adapters::download))
        .route(
            "/v1/logprobs",
            post(adapters::logprobs).layer((
                DefaultBodyLimit::max(MAX_LOGPROB_REQUEST_BYTES),
                at_once(MAX_CONCURRENT_LOGPROB_REQUESTS),
            )),
        )
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(from_fn_with_state(auth, require_auth))
        .route("/health", get(health))
        .with_state(job_store)
}

async fn require_auth(State(auth): State<Auth>, request: Request, next: Next) -> Result<Response, ApiError> {
    auth.authorize(request.headers())?;
    Ok(next.run(request).await)
}

/// Refuses before the body is read.
async fn limit_concurrency(
    State((most, turns)): State<(usize, Arc<Semaphore>)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let _turn = turns
        .try_acquire()
        .map_err(|_| ApiError::busy(format!("{most} such requests are under way already")))?;
    Ok(next.run(request).await)
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::not_found("route", &format!("{method} {}", uri.path()))
}

async fn health(State(job_store): SharedStore) -> Result<Response, ApiError> {
    blocking(job_store, |job_store| {
        let state = job_store.state();
        let count = |status| state.jobs.iter().filter(|job| job.status == status).count();
        let (status, word) = if state.is_ready {
            (StatusCode::OK, "ready")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "loading")
        };
        let facts =
            json!({ "status": word, "running": count(JobStatus::Running), "queued": count(JobStatus::Queued) });
        Ok((status, Json(facts)).into_response())
    })
    .await
}

/// The ledger waits for the disk, so it is kept off the thread that serves all connections.
async fn blocking<T: Send + 'static>(
    job_store: Arc<JobStore>,
    work: impl FnOnce(&JobStore) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let task = tokio::task::spawn_blocking(move || {
        work(&job_store).map_err(|mut api_error| {
            api_error.message = job_store.hide_paths(&api_error.message);
            api_error
        })
    });
    task.await.unwrap_or_else(|_| Err(Error::Failure("a bug in zrl ended this request".into()).into()))
}

/// Whatever its content type, since curl's default is not JSON.
fn parse<T: DeserializeOwned>(body: Result<Bytes, BytesRejection>) -> Result<T, ApiError> {
    let body =
        body.map_err(|rejection| ApiError::from_rejection(rejection.status(), rejection.body_text()))?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&body)).map_err(|error| {
        ApiError::invalid(format!("the request's JSON: {}", error.to_string().trim_start_matches(".: ")))
    })
}

#[derive(Deserialize)]
struct Page {
    after: Option<String>,
    limit: Option<usize>,
}

type PageQuery = Result<Query<Page>, QueryRejection>;

/// One page of `items`, which come the latest first.
fn paginate(query: PageQuery, default_size: usize, items: impl Iterator<Item = Value>) -> JsonResult {
    let Query(Page { after, limit }) = query.map_err(|rejection| ApiError::invalid(rejection.body_text()))?;
    let (limit, mut items) = (limit.unwrap_or(default_size).clamp(1, MAX_PAGE_SIZE), items.peekable());
    if let Some(after) = after.filter(|after| !items.any(|item| item["id"] == **after)) {
        return Err(ApiError::not_found("listed item", &after));
    }
    let data: Vec<_> = items.by_ref().take(limit).collect();
    Ok(Json(json!({ "object": "list", "data": data, "has_more": items.peek().is_some() })))
}
