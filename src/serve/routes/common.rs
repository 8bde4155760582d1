//! The helpers that all route handlers share: blocking work, JSON bodies, pagination and file responses.

use std::fs::File;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::rejection::{BytesRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use crate::error::{AtPath, Error};
use crate::serve::api_error::ApiError;
use crate::serve::job_store::JobStore;

pub(super) const MAX_PAGE_SIZE: usize = 10_000;
const STREAM_CHUNK_BYTES: usize = 64 << 10;

pub(super) type SharedStore = State<Arc<JobStore>>;
pub(super) type JsonResult = Result<Json<Value>, ApiError>;
pub(super) type PageQuery = Result<Query<PageParams>, QueryRejection>;

/// The query parameters of a route that returns a list.
#[derive(Deserialize)]
pub(super) struct PageParams {
    /// The id of the previous page's last item.
    after: Option<String>,
    limit: Option<usize>,
}

/// Runs `work` on tokio's blocking pool, and hides the server's paths in its error. The job store waits for the disk,
/// so it must not be used on the one thread that serves all connections.
pub(super) async fn blocking<T: Send + 'static>(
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

/// Parses a body as JSON whatever its content type says, since curl does not send JSON's by default.
pub(super) fn parse<T: DeserializeOwned>(body: Result<Bytes, BytesRejection>) -> Result<T, ApiError> {
    let body =
        body.map_err(|rejection| ApiError::from_rejection(rejection.status(), rejection.body_text()))?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&body)).map_err(|error| {
        ApiError::invalid(format!("the request's JSON: {}", error.to_string().trim_start_matches(".: ")))
    })
}

/// Returns the page of `items` that the query asks for, as an OpenAI list. The items must come newest first.
pub(super) fn paginate(
    query: PageQuery,
    default_size: usize,
    items: impl Iterator<Item = Value>,
) -> JsonResult {
    let Query(PageParams { after, limit }) =
        query.map_err(|rejection| ApiError::invalid(rejection.body_text()))?;
    let limit = limit.unwrap_or(default_size).clamp(1, MAX_PAGE_SIZE);
    let mut items = items.peekable();
    if let Some(after) = after {
        // The search consumes the items up to and including `after`.
        if !items.any(|item| item["id"] == after) {
            return Err(ApiError::not_found("listed item", &after));
        }
    }
    let data: Vec<_> = items.by_ref().take(limit).collect();
    Ok(Json(json!({ "object": "list", "data": data, "has_more": items.peek().is_some() })))
}

/// Streams an open file, which must be positioned at its start, as the body of a response.
pub(super) fn file_response(file: File, content_type: &'static str) -> Result<Response, ApiError> {
    let length = file.metadata().reading("the file".as_ref())?.len();
    let headers =
        [(header::CONTENT_TYPE, content_type.to_owned()), (header::CONTENT_LENGTH, length.to_string())];
    let stream = ReaderStream::with_capacity(tokio::fs::File::from(file), STREAM_CHUNK_BYTES);
    Ok((headers, Body::from_stream(stream)).into_response())
}
