//! `/v1/files`

use std::path::Path as FilePath;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::multipart::{Field, MultipartError, MultipartRejection};
use axum::extract::{Multipart, Path, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytesize::ByteSize;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::{Answer, LONGEST_PAGE, PageQuery, Shared, adapters, blocking, page};
use crate::error::AtPath;
use crate::serve::folder::FORMAT;
use crate::serve::job::{RESULT_PREFIX, Upload, new_id, now};
use crate::serve::refusal::Refusal;
use crate::storage::StagedDir;

/// Room for a form's boundaries and its other fields.
pub(super) const FORM_OVERHEAD: u64 = 16 << 10;
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// The reader goes by these where the content leaves a doubt.
const EXTENSIONS: [&str; 8] = ["csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow", "feather"];

pub(super) async fn upload(
    State(ledger): Shared,
    headers: HeaderMap,
    form: Result<Multipart, MultipartRejection>,
) -> Answer {
    let limit = ledger.recipe.serve.max_upload.0;
    let announced =
        headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    let at_least = announced.unwrap_or(0).saturating_sub(FORM_OVERHEAD);
    require_within(at_least, limit)?;
    let mut form =
        form.map_err(|_| Refusal::invalid("send a multipart form with the fields `file` and `purpose`"))?;
    let id = new_id("file")?;
    let target = ledger.folder.file(&id);
    let staged = blocking(ledger.clone(), move |ledger| {
        ledger.require_room(&ledger.books(), at_least)?;
        Ok(StagedDir::new(&target)?)
    });
    let (staged, mut upload) = (staged.await?, None);
    while let Some(field) = patiently(form.next_field()).await? {
        match field.name().unwrap_or_default() {
            "file" if upload.is_none() => upload = Some(receive(field, &id, staged.path(), limit).await?),
            "purpose" => {
                if patiently(field.bytes()).await? != "fine-tune" {
                    return Err(Refusal::invalid("purpose must be \"fine-tune\""));
                }
            }
            name => {
                return Err(Refusal::invalid(format!(
                    "the form takes one `file` and a `purpose`, and no {name:?}"
                )));
            }
        }
    }
    let upload = upload.ok_or_else(|| Refusal::invalid("the form has no field `file`"))?;
    blocking(ledger, |ledger| Ok(Json(ledger.add_upload(upload, staged)?.view()))).await
}

async fn receive(mut field: Field<'_>, id: &str, folder: &FilePath, limit: u64) -> Result<Upload, Refusal> {
    let name = field.file_name().and_then(|name| name.rsplit(['/', '\\']).next()).unwrap_or("data");
    let filename: String = name.chars().filter(|letter| !letter.is_control()).take(255).collect();
    let lower = filename.to_lowercase();
    let extension =
        EXTENSIONS.iter().find(|extension| lower.trim_end_matches(".gz").ends_with(&format!(".{extension}")));
    let stored_as = extension.map_or("data".into(), |extension| format!("data.{extension}"));
    let shown = FilePath::new(&filename);
    let (mut file, mut bytes) = (tokio::fs::File::create(folder.join(&stored_as)).await.writing(shown)?, 0);
    while let Some(chunk) = patiently(field.chunk()).await? {
        bytes += chunk.len() as u64;
        require_within(bytes, limit)?;
        file.write_all(&chunk).await.writing(shown)?;
    }
    if bytes == 0 {
        return Err(Refusal::invalid(format!("{filename} is empty")));
    }
    file.flush().await.and(file.sync_all().await).writing(shown)?;
    Ok(Upload { format: FORMAT, id: id.into(), number: 0, created_at: now(), filename, stored_as, bytes })
}

fn require_within(bytes: u64, limit: u64) -> Result<(), Refusal> {
    match bytes > limit {
        true => {
            Err(Refusal::too_large(format!("a file may have up to {} (serve.max_upload)", ByteSize(limit))))
        }
        false => Ok(()),
    }
}

/// A client that falls silent must not keep its turn.
async fn patiently<T>(read: impl Future<Output = Result<T, MultipartError>>) -> Result<T, Refusal> {
    let read = tokio::time::timeout(LONGEST_SILENCE, read)
        .await
        .map_err(|_| Refusal::invalid("the upload has stalled"))?;
    read.map_err(|error| Refusal::unreadable(error.status(), error.body_text()))
}

pub(super) async fn list(State(ledger): Shared, query: PageQuery) -> Answer {
    blocking(ledger, |ledger| {
        page(query, LONGEST_PAGE, ledger.books().uploads.iter().rev().map(Upload::view))
    })
    .await
}

pub(super) async fn retrieve(State(ledger): Shared, Path(id): Path<String>) -> Answer {
    blocking(ledger, move |ledger| match job_of_result(&id) {
        Some(job) => {
            let bytes = adapters::archive(ledger, job)?.metadata().map_or(0, |facts| facts.len());
            Ok(Json(ledger.books().job(job)?.view_of_result(bytes)))
        }
        None => Ok(Json(ledger.books().upload(&id)?.view())),
    })
    .await
}

pub(super) async fn delete(State(ledger): Shared, Path(id): Path<String>) -> Answer {
    blocking(ledger, move |ledger| {
        ledger.remove_upload(&id)?;
        Ok(Json(json!({ "object": "file", "id": id, "deleted": true })))
    })
    .await
}

pub(super) async fn content(State(ledger): Shared, Path(id): Path<String>) -> Result<Response, Refusal> {
    if let Some(job) = job_of_result(&id) {
        return adapters::download(State(ledger), Path(job.into())).await;
    }
    blocking(ledger, move |ledger| {
        let path = ledger.data_path(ledger.books().upload(&id)?);
        sent(std::fs::File::open(&path).reading(&path)?, "application/octet-stream")
    })
    .await
}

fn job_of_result(file: &str) -> Option<&str> {
    file.strip_prefix(RESULT_PREFIX).filter(|rest| rest.starts_with("ftjob-"))
}

/// The rest of an open file, as the body of a response.
pub(super) fn sent(file: std::fs::File, kind: &'static str) -> Result<Response, Refusal> {
    let length = file.metadata().reading("the file".as_ref())?.len();
    let headers = [(header::CONTENT_TYPE, kind.to_owned()), (header::CONTENT_LENGTH, length.to_string())];
    Ok((headers, Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from(file), 1 << 16)))
        .into_response())
}
