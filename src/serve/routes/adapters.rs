//! What can be done with the base and with finished adapters: list, download and score.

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

use super::{Answer, Shared, blocking, files, parse};
use crate::error::{AtPath, Error};
use crate::serve::job::Status;
use crate::serve::ledger::{Ledger, Scoring};
use crate::serve::refusal::Refusal;
use crate::serve::worker::{ROWS, SCORES};
use crate::storage::{names_in, read_text};

const MOST_ROWS: usize = 256;

pub(super) async fn list(State(ledger): Shared) -> Answer {
    blocking(ledger, |ledger| {
        let model = |id: &str, created: u64| json!({ "object": "model", "id": id, "created": created, "owned_by": "zrl" });
        let mut models = vec![model(&ledger.base_name(), 0)];
        let books = ledger.books();
        let finished = books.jobs.iter().filter(|job| job.status == Status::Succeeded);
        models.extend(finished.map(|job| model(&job.adapter_name, job.finished_at.unwrap_or_default())));
        Ok(Json(json!({ "object": "list", "data": models })))
    })
    .await
}

pub(super) async fn download(State(ledger): Shared, Path(id): Path<String>) -> Result<Response, Refusal> {
    blocking(ledger, move |ledger| files::sent(archive(ledger, &id)?, "application/x-tar")).await
}

/// A tar archive of the folder that PEFT loads, in a file that has no name.
pub(super) fn archive(ledger: &Ledger, adapter: &str) -> Result<fs::File, Refusal> {
    let job =
        ledger.adapter_of(adapter)?.ok_or_else(|| Refusal::invalid("that is the base, and no adapter"))?;
    let (folder, scratch) = (ledger.folder.adapter(&job.id), ledger.folder.scratch()?);
    let mut archive = tar::Builder::new(tempfile::tempfile_in(&scratch).writing(scratch.path())?);
    archive.mode(tar::HeaderMode::Deterministic);
    for name in names_in(&folder)? {
        archive.append_path_with_name(folder.join(&name), &name).writing(scratch.path())?;
    }
    Ok(archive.into_inner().and_then(|mut file| file.rewind().map(|()| file)).writing(scratch.path())?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScoringRequest {
    model: String,
    /// In any layout that a JSON data file may have.
    rows: Vec<Map<String, Value>>,
}

pub(super) async fn logprobs(State(ledger): Shared, body: Result<Bytes, BytesRejection>) -> Answer {
    let (reply, scored) = oneshot::channel();
    let queued = blocking(ledger.clone(), |ledger| {
        let ScoringRequest { model, rows } = parse(body)?;
        if !(1..=MOST_ROWS).contains(&rows.len()) {
            return Err(Refusal::invalid(format!("send between 1 and {MOST_ROWS} rows")));
        }
        let (adapter, scratch) = (ledger.adapter_of(&model)?, ledger.folder.scratch()?);
        let (path, lines) =
            (scratch.path().join(ROWS), rows.into_iter().map(|row| format!("{}\n", Value::from(row))));
        fs::write(&path, lines.collect::<String>()).writing(&path)?;
        ledger.add_scoring(Scoring { scratch, adapter, reply });
        Ok((model, path.to_string_lossy().into_owned()))
    });
    let (model, rows_path) = queued.await?;
    let scored = scored.await.unwrap_or_else(|_| Err(Error::Failure("the server is stopping".into())));
    blocking(ledger, move |_| {
        let (scratch, warnings) = scored.map_err(|error| {
            let mut refusal = Refusal::from(error);
            refusal.message = refusal.message.replace(&rows_path, "rows");
            refusal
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
