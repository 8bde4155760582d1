//! The HTTP server: its table of routes, and the middleware that checks access and limits concurrency.

mod adapters;
mod common;
mod completions;
mod connections;
mod files;
mod jobs;

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{ConnectInfo, DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::json;
use tokio::sync::Semaphore;
use tower_http::timeout::RequestBodyTimeoutLayer;

use super::Auth;
use super::api_error::ApiError;
use super::job::JobStatus;
use super::job_store::JobStore;
use super::peer::Peer;
use crate::error::{Error, Result};
use common::{SharedStore, blocking};
use connections::BoundedListener;

const MAX_JOB_REQUEST_BYTES: usize = 64 << 10;
const MAX_LOGPROB_REQUEST_BYTES: usize = 8 << 20;
const MAX_SAMPLING_REQUEST_BYTES: usize = 2 << 20;
const MAX_CONCURRENT_UPLOADS: usize = 8;
const MAX_CONCURRENT_LOGPROB_REQUESTS: usize = 16;
const MAX_LOGPROB_BODIES: usize = 128;
/// The number of requests beyond `serve.max_completions` that may be arriving or being checked.
const SPARE_SAMPLING_REQUESTS: usize = 16;
/// The longest silence within the body of a request for log-probs or completions.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts the server on a thread that lasts as long as the process, and returns the address that it listens on.
pub(super) fn start(job_store: Arc<JobStore>, auth: Auth, listener: TcpListener) -> Result<SocketAddr> {
    let failure = |error| Error::Failure(format!("cannot serve HTTP: {error}"));
    listener.set_nonblocking(true).map_err(failure)?;
    let address = listener.local_addr().map_err(failure)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failure)?;
    let listener =
        runtime.block_on(async { tokio::net::TcpListener::from_std(listener) }).map_err(failure)?;
    std::thread::spawn(move || {
        let server = axum::serve(
            BoundedListener::new(listener),
            router(job_store, auth).into_make_service_with_connect_info::<Peer>(),
        );
        runtime.block_on(server.into_future())
    });
    Ok(address)
}

fn router(job_store: Arc<JobStore>, auth: Auth) -> Router {
    let max_upload_bytes = job_store.recipe.serve.max_upload.0.saturating_add(files::FORM_OVERHEAD) as usize;
    let at_most = |limit| from_fn_with_state((limit, Arc::new(Semaphore::new(limit))), limit_concurrency);
    let upload =
        post(files::upload).layer((DefaultBodyLimit::max(max_upload_bytes), at_most(MAX_CONCURRENT_UPLOADS)));
    let create_job = post(jobs::create).layer(DefaultBodyLimit::max(MAX_JOB_REQUEST_BYTES));
    // The last layer comes first. A client that stalls holds only one of the many places for reading, and not for long.
    let logprobs = post(adapters::logprobs)
        .layer::<_, Infallible>(at_most(MAX_CONCURRENT_LOGPROB_REQUESTS))
        .layer::<_, Infallible>(from_fn(read_whole_body))
        .layer::<_, Infallible>(RequestBodyTimeoutLayer::new(BODY_TIMEOUT))
        .layer((DefaultBodyLimit::max(MAX_LOGPROB_REQUEST_BYTES), at_most(MAX_LOGPROB_BODIES)));
    let sampling_slots = at_most(job_store.recipe.serve.max_completions + SPARE_SAMPLING_REQUESTS);
    let sampling = Router::new()
        .route("/v1/chat/completions", post(completions::chat))
        .route("/v1/completions", post(completions::plain))
        .route_layer(RequestBodyTimeoutLayer::new(BODY_TIMEOUT))
        .route_layer((DefaultBodyLimit::max(MAX_SAMPLING_REQUEST_BYTES), sampling_slots));

    Router::new()
        .merge(sampling)
        .route("/v1/load_lora_adapter", post(completions::load).layer(Extension(auth.clone())))
        .route("/v1/unload_lora_adapter", post(completions::unload))
        .route("/v1/files", upload.get(files::list))
        .route("/v1/files/{id}", get(files::retrieve).delete(files::delete))
        .route("/v1/files/{id}/content", get(files::content))
        .route("/v1/fine_tuning/jobs", create_job.get(jobs::list))
        .route("/v1/fine_tuning/jobs/{id}", get(jobs::retrieve))
        .route("/v1/fine_tuning/jobs/{id}/events", get(jobs::events))
        .route("/v1/fine_tuning/jobs/{id}/checkpoints", get(jobs::checkpoints))
        .route("/v1/fine_tuning/jobs/{id}/cancel", post(jobs::cancel))
        .route("/v1/models", get(adapters::list))
        // A name on the Hub has a slash, which not every client escapes.
        .route("/v1/models/{*id}", get(adapters::retrieve))
        .route("/v1/adapters/{id}", get(adapters::download))
        .route("/v1/logprobs", logprobs)
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(from_fn_with_state(auth, require_auth))
        // A route that is added after the layer needs no key.
        .route("/health", get(health))
        .with_state(job_store)
}

async fn require_auth(
    State(auth): State<Auth>,
    ConnectInfo(peer): ConnectInfo<Peer>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    auth.authorize(request.headers(), &peer)?;
    Ok(next.run(request).await)
}

/// Rejects a request, before its body is read, if `limit` requests to its route are in progress already.
async fn limit_concurrency(
    State((limit, permits)): State<(usize, Arc<Semaphore>)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let _permit = permits
        .try_acquire()
        .map_err(|_| ApiError::busy(format!("{limit} requests of this kind are in progress already")))?;
    Ok(next.run(request).await)
}

async fn read_whole_body(request: Request, next: Next) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let bytes = Bytes::from_request(Request::from_parts(head.clone(), body), &()).await;
    let bytes =
        bytes.map_err(|rejection| ApiError::from_rejection(rejection.status(), rejection.body_text()))?;
    Ok(next.run(Request::from_parts(head, bytes.into())).await)
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::not_found("route", &format!("{method} {}", uri.path()))
}

/// Handles `GET /health`, whose status is 503 until the base model is loaded.
async fn health(State(job_store): SharedStore) -> Result<Response, ApiError> {
    blocking(job_store, |job_store| {
        let state = job_store.state();
        let count = |status| state.jobs.iter().filter(|job| job.status == status).count();
        let (status, word) = if state.is_ready {
            (StatusCode::OK, "ready")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "loading")
        };
        let body =
            json!({ "status": word, "running": count(JobStatus::Running), "queued": count(JobStatus::Queued) });
        Ok((status, Json(body)).into_response()) }) .await
}
