//! The handlers for the base model and for finished adapters, which list them, download them and compute log-probs.

use std::fs;
use std::io::Seek;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;

use super::common::{JsonResult, SharedStore, blocking, file_response, parse};
use crate::error::{AtPath, Error};
use crate::serve::api_error::ApiError;
use crate::serve::job::{Job, JobStatus};
use crate::serve::job_store::{JobStore, LogprobRequest};
use crate::serve::worker::{ROWS, SCORES};
use crate::storage::{names_in, read_text};

const MAX_ROWS: usize = 256;

/// Handles `GET /v1/models`, which lists the base model, the named ones, and the adapter of every job that has succeeded.
pub(super) async fn list(State(job_store): SharedStore) -> JsonResult {
    blocking(job_store, |job_store| {
        let mut models = vec![model_json(job_store, None)];
        models.extend(job_store.catalog.models().iter().map(|model| model_object(&model.name, 0)));
        let state = job_store.state();
        let finished = state.jobs.iter().filter(|job| job.status == JobStatus::Succeeded);
        models.extend(finished.map(|job| model_json(job_store, Some(job))));
        Ok(Json(json!({ "object": "list", "data": models })))
    })
    .await
}

/// Handles `GET /v1/models/{id}`, which takes any name that a request's `model` may have.
pub(super) async fn retrieve(State(job_store): SharedStore, Path(id): Path<String>) -> JsonResult {
    blocking(job_store, move |job_store| match job_store.catalog.find(&id) {
        Some(model) => Ok(Json(model_object(&model.name, 0))),
        None => Ok(Json(model_json(job_store, job_store.adapter_of(&id)?.as_ref()))),
    })
    .await
}

/// Returns OpenAI's model object for a job's adapter, or for the base model if there is no `job`.
fn model_json(job_store: &JobStore, job: Option<&Job>) -> Value {
    let id = job.map_or_else(|| job_store.base_name(), |job| job.adapter_name.clone());
    model_object(&id, job.and_then(|job| job.finished_at).unwrap_or_default())
}

fn model_object(id: &str, created: u64) -> Value {
    json!({ "object": "model", "id": id, "created": created, "owned_by": "zrl" })
}

/// Handles `GET /v1/adapters/{id}`, which sends an adapter as a tar archive.
pub(super) async fn download(
    State(job_store): SharedStore,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    blocking(job_store, move |job_store| file_response(archive(job_store, &id)?, "application/x-tar")).await
}

/// Packs an adapter's folder, as PEFT loads it, into a tar archive. The file has no name, and so disappears when it
/// is closed.
pub(super) fn archive(job_store: &JobStore, adapter: &str) -> Result<fs::File, ApiError> {
    let job = job_store
        .adapter_of(adapter)?
        .ok_or_else(|| ApiError::invalid("that is the base model, not an adapter"))?;
    let folder = job_store.folder.adapter(&job.id);
    let scratch = job_store.folder.scratch()?;

    let mut archive = tar::Builder::new(tempfile::tempfile_in(&scratch).writing(scratch.path())?);
    archive.mode(tar::HeaderMode::Deterministic);
    for name in names_in(&folder)? {
        let path = folder.join(&name);
        let added = if path.is_dir() {
            archive.append_dir_all(&name, &path)
        } else {
            archive.append_path_with_name(&path, &name)
        };
        added.writing(scratch.path())?;
    }
    let mut file = archive.into_inner().writing(scratch.path())?;
    file.rewind().writing(scratch.path())?;
    Ok(file)
}

/// The JSON body of `POST /v1/logprobs`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LogprobBody {
    model: String,
    /// The rows may have any layout that a JSON data file may have.
    rows: Vec<Map<String, Value>>,
}

/// Handles `POST /v1/logprobs`. It writes the rows to a scratch folder, queues them for the ranks, and waits for the
/// result.
pub(super) async fn logprobs(
    State(job_store): SharedStore,
    body: Result<Bytes, BytesRejection>,
) -> JsonResult {
    let (reply, scored) = oneshot::channel();
    let queued = blocking(job_store.clone(), |job_store| {
        let LogprobBody { model, rows } = parse(body)?;
        if !(1..=MAX_ROWS).contains(&rows.len()) {
            return Err(ApiError::invalid(format!("send between 1 and {MAX_ROWS} rows")));
        }
        let adapter = job_store.adapter_of(&model)?;
        let scratch = job_store.folder.scratch()?;
        let path = scratch.path().join(ROWS);
        let lines: String = rows.into_iter().map(|row| format!("{}\n", Value::from(row))).collect();
        fs::write(&path, lines).writing(&path)?;
        job_store.add_logprob_request(LogprobRequest { scratch, adapter, reply });
        Ok((model, path.to_string_lossy().into_owned()))
    });
    let (model, rows_path) = queued.await?;

    let scored = scored.await.unwrap_or_else(|_| Err(Error::Failure("the server is stopping".into())));
    blocking(job_store, move |_| {
        // Messages name the scratch file, which the client knows only as the request's `rows`.
        let (scratch, warnings) = scored.map_err(|error| {
            let mut api_error = ApiError::from(error);
            api_error.message = api_error.message.replace(&rows_path, "rows");
            api_error
        })?;
        let path = scratch.path().join(SCORES);
        let data = read_text(&path)?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<Vec<Value>, _>>()
            .reading(&path)?;
        let warnings: Vec<_> = warnings.iter().map(|warning| warning.replace(&rows_path, "rows")).collect();
        Ok(Json(json!({ "object": "list", "model": model, "data": data, "warnings": warnings })))
    })
    .await
}
