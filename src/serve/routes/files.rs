//! The handlers of `/v1/files`, which upload, list, download and delete data files. A finished job's adapter can be
//! downloaded as a file too.

use std::path::Path as FilePath;
use std::time::Duration;

use axum::Json;
use axum::extract::multipart::{Field, MultipartError, MultipartRejection};
use axum::extract::{Multipart, Path, State};
use axum::http::{HeaderMap, header};
use axum::response::Response;
use bytesize::ByteSize;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::adapters;
use super::common::{JsonResult, MAX_PAGE_SIZE, PageQuery, SharedStore, blocking, file_response, paginate};
use crate::error::AtPath;
use crate::serve::api_error::ApiError;
use crate::serve::job::{RESULT_PREFIX, Upload, new_id, now};
use crate::serve::server_dir::FORMAT;
use crate::storage::{StagedDir, WatchedFile};

/// The bytes allowed for a multipart form's boundaries and other fields, on top of the file itself.
pub(super) const FORM_OVERHEAD: u64 = 16 << 10;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The extensions that an upload keeps on disk. The data reader uses them when the content does not settle the
/// format.
const EXTENSIONS: [&str; 8] = ["csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow", "feather"];

/// Handles an upload. The file is streamed into a staging folder, and appears in the store only once it is complete.
pub(super) async fn upload(
    State(job_store): SharedStore,
    headers: HeaderMap,
    form: Result<Multipart, MultipartRejection>,
) -> JsonResult {
    let limit = job_store.recipe.serve.max_upload.0;
    // A request that declares too large a size is rejected before its body is read.
    let content_length =
        headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    let min_bytes = content_length.unwrap_or(0).saturating_sub(FORM_OVERHEAD);
    check_upload_size(min_bytes, limit)?;
    let mut form =
        form.map_err(|_| ApiError::invalid("send a multipart form with the fields `file` and `purpose`"))?;

    let id = new_id("file")?;
    let target = job_store.folder.file(&id);
    let staged = blocking(job_store.clone(), move |job_store| {
        job_store.require_storage(&job_store.state(), min_bytes)?;
        Ok(StagedDir::new(&target)?)
    })
    .await?;

    let mut upload = None;
    while let Some(field) = read_with_timeout(form.next_field()).await? {
        match field.name().unwrap_or_default() {
            "file" if upload.is_none() => upload = Some(receive(field, &id, staged.path(), limit).await?),
            "purpose" => {
                if read_with_timeout(field.bytes()).await? != "fine-tune" {
                    return Err(ApiError::invalid("purpose must be \"fine-tune\""));
                }
            }
            name => {
                return Err(ApiError::invalid(format!(
                    "the form takes one `file` and a `purpose`, but not {name:?}"
                )));
            }
        }
    }
    let upload = upload.ok_or_else(|| ApiError::invalid("the form has no field `file`"))?;
    blocking(job_store, |job_store| Ok(Json(job_store.add_upload(upload, staged)?.to_json()))).await
}

/// Streams the form's file into `folder`, and returns its record. The client's file name contributes only a known
/// extension to the path.
async fn receive(mut field: Field<'_>, id: &str, folder: &FilePath, limit: u64) -> Result<Upload, ApiError> {
    let name = field.file_name().and_then(|name| name.rsplit(['/', '\\']).next()).unwrap_or("data");
    let filename: String = name.chars().filter(|letter| !letter.is_control()).take(255).collect();
    let lower = filename.to_lowercase();
    let extension =
        EXTENSIONS.iter().find(|extension| lower.trim_end_matches(".gz").ends_with(&format!(".{extension}")));
    let stored_as = extension.map_or("data".into(), |extension| format!("data.{extension}"));

    // Errors name the client's file, not the server's path.
    let shown = FilePath::new(&filename);
    let mut file = tokio::fs::File::create(folder.join(&stored_as)).await.writing(shown)?;
    let mut bytes = 0;
    while let Some(chunk) = read_with_timeout(field.chunk()).await? {
        bytes += chunk.len() as u64;
        check_upload_size(bytes, limit)?;
        file.write_all(&chunk).await.writing(shown)?;
    }
    if bytes == 0 {
        return Err(ApiError::invalid(format!("{filename} is empty")));
    }
    file.flush().await.and(file.sync_all().await).writing(shown)?;
    Ok(Upload { format: FORMAT, id: id.into(), number: 0, created_at: now(), filename, stored_as, bytes })
}

fn check_upload_size(bytes: u64, limit: u64) -> Result<(), ApiError> {
    if bytes > limit {
        return Err(ApiError::too_large(format!(
            "a file may be at most {} (serve.max_upload)",
            ByteSize(limit)
        )));
    }
    Ok(())
}

/// Awaits the next part of an upload, with a timeout so that a silent client does not hold one of the upload slots.
async fn read_with_timeout<T>(read: impl Future<Output = Result<T, MultipartError>>) -> Result<T, ApiError> {
    let read = tokio::time::timeout(IDLE_TIMEOUT, read)
        .await
        .map_err(|_| ApiError::invalid("the upload has stalled"))?;
    read.map_err(|error| ApiError::from_rejection(error.status(), error.body_text()))
}

pub(super) async fn list(State(job_store): SharedStore, query: PageQuery) -> JsonResult {
    blocking(job_store, |job_store| {
        paginate(query, MAX_PAGE_SIZE, job_store.state().uploads.iter().rev().map(Upload::to_json))
    })
    .await
}

pub(super) async fn retrieve(State(job_store): SharedStore, Path(id): Path<String>) -> JsonResult {
    blocking(job_store, move |job_store| match job_of_result(&id) {
        Some(job) => {
            let bytes = adapters::archive(job_store, job)?.metadata().map_or(0, |metadata| metadata.len());
            Ok(Json(job_store.state().job(job)?.result_file_json(bytes)))
        }
        None => Ok(Json(job_store.state().upload(&id)?.to_json())),
    })
    .await
}

pub(super) async fn delete(State(job_store): SharedStore, Path(id): Path<String>) -> JsonResult {
    blocking(job_store, move |job_store| {
        job_store.remove_upload(&id)?;
        Ok(Json(json!({ "object": "file", "id": id, "deleted": true })))
    })
    .await
}

pub(super) async fn content(
    State(job_store): SharedStore,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    if let Some(job) = job_of_result(&id) {
        return adapters::download(State(job_store), Path(job.into())).await;
    }
    blocking(job_store, move |job_store| {
        let path = job_store.data_path(job_store.state().upload(&id)?);
        file_response(
            WatchedFile::open(&path).and_then(|file| file.call(std::fs::File::try_clone)).reading(&path)?,
            "application/octet-stream",
        )
    })
    .await
}

/// Returns the job whose adapter has the file id `file`, or `None` if the id is not that of a job's result.
fn job_of_result(file: &str) -> Option<&str> {
    file.strip_prefix(RESULT_PREFIX).filter(|rest| rest.starts_with("ftjob-"))
}
