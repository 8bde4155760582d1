//! A run's metrics as TensorBoard's events: protocol buffers, each framed by its length and two checksums.

use std::fs::{self};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prost::Message;

use crate::checkpoint::names::{EVENTS_PREFIX, TENSORBOARD};
use crate::error::{AtPath, Result};
use crate::reporter::Metrics;
use crate::storage::WatchedFile;

const SESSION_START: i32 = 1;

/// The fields of TensorBoard's event.proto and summary.proto that are written.
#[derive(Message)]
struct EventProto {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<SummaryProto>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SummaryProto {
    #[prost(message, repeated, tag = 1)]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    #[prost(float, optional, tag = 2)]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

pub(super) struct EventWriter {
    path: PathBuf,
    file: WatchedFile,
}

impl EventWriter {
    /// Starts a new file of events, which tells readers to forget what earlier files said of later steps.
    pub fn begin(run: &Path, steps_done: u64) -> Result<Self> {
        let folder = run.join(TENSORBOARD);
        let path = folder.join(format!("{EVENTS_PREFIX}{}.{:09}.zrl", now().as_secs(), now().subsec_nanos()));
        let file = fs::create_dir_all(&folder).and_then(|()| WatchedFile::create(&path)).writing(&path)?;
        let mut events = Self { path, file };
        events.append(EventProto { file_version: Some("brain.Event:2".into()), ..EventProto::default() })?;
        let session_log = Some(SessionLog { status: SESSION_START });
        events.append(EventProto { step: steps_done + 1, session_log, ..EventProto::default() })?;
        Ok(events)
    }

    /// Writes the metrics under the tags that transformers gives them.
    pub fn write(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        let scalar = |(name, value): (&String, &serde_json::Value)| {
            let tag =
                name.strip_prefix("eval_").map_or(format!("train/{name}"), |name| format!("eval/{name}"));
            Some(Scalar { tag, simple_value: Some(value.as_f64()? as f32) })
        };
        let summary = Some(SummaryProto { values: metrics.iter().filter_map(scalar).collect() });
        self.append(EventProto { step, summary, ..EventProto::default() })
    }

    fn append(&mut self, event: EventProto) -> Result<()> {
        let body = EventProto { wall_time: now().as_secs_f64(), ..event }.encode_to_vec();
        let length = (body.len() as u64).to_le_bytes();
        self.file
            .write_all(&[&length[..], &checksum(&length), &body, &checksum(&body)].concat())
            .writing(&self.path)
    }
}

/// Returns TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
