//! The output of `zrl generate --input`: a file of JSON Lines that grows in order, and that a later run continues.
//!
//! A hidden file beside it holds the run's fingerprint. That and the lines themselves are all the state there is.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::RunFingerprint;
use crate::error::{AtPath, Error, Result, bad_input};
use crate::storage::{WatchedFile, read_json, try_lock, write_json};

/// The formats differ only in the rules by which prompts became tokens.
const FORMAT: u32 = 2;
const FORMAT_OF_0_1: u32 = 1;

pub(crate) struct SampleFile {
    /// The file, which stays locked against other runs.
    file: WatchedFile,
    /// The number of lines that it had when it was opened.
    pub lines: usize,
}

#[derive(Serialize, Deserialize)]
struct StoredSettings {
    format: u32,
    #[serde(flatten)]
    fingerprint: RunFingerprint,
}

/// The two fields that say which completion a line holds.
#[derive(PartialEq, Deserialize)]
pub(crate) struct SampleId {
    pub row: u64,
    pub sample: usize,
}

impl SampleFile {
    /// Opens a new file, or one that a run with the same `fingerprint` has begun. `expected` yields what each line must hold.
    pub fn open(
        path: &Path,
        fingerprint: RunFingerprint,
        expected: impl Iterator<Item = SampleId>,
        overwrite: bool,
    ) -> Result<Self> {
        let Some(file) = try_lock(path).map_err(|error| Error::Input(error.to_string()))? else {
            bad_input!("another run is writing to {}", path.display());
        };
        let is_new = overwrite || file.size().reading(path)? == 0;
        let (lines, bytes) = if is_new {
            (0, 0)
        } else {
            require_same_settings(path, &fingerprint)?;
            whole_lines(path, expected)?
        };
        file.call(|file| file.set_len(bytes)).and_then(|()| file.sync()).writing(path)?;
        if is_new {
            write_json(&settings_path(path), &StoredSettings { format: FORMAT, fingerprint })?;
        }
        Ok(Self { file, lines })
    }

    /// Returns whether `path` holds lines that version 0.1 wrote.
    pub fn is_of_version_0_1(path: &Path) -> bool {
        path.metadata().is_ok_and(|file| file.len() > 0)
            && read_json::<StoredSettings>(&settings_path(path))
                .is_ok_and(|stored| stored.format == FORMAT_OF_0_1)
    }

    pub fn append(&self, lines: &str) -> Result<()> {
        (&self.file).write_all(lines.as_bytes()).writing(self.file.path())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().writing(self.file.path())
    }
}

fn settings_path(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.zrl", path.file_name().unwrap_or_default().display()))
}

fn require_same_settings(path: &Path, fingerprint: &RunFingerprint) -> Result<()> {
    let way_out = "Choose another --output, or replace it with --overwrite";
    let Ok(stored) = read_json::<StoredSettings>(&settings_path(path)) else {
        bad_input!("{} exists, and `zrl generate` did not begin it. {way_out}", path.display());
    };
    if stored.format > FORMAT {
        bad_input!("{} was begun by a later version of zrl. {way_out}", path.display());
    }
    if let Some(differences) = stored.fingerprint.differences(fingerprint, ["there", "here"]) {
        bad_input!("{} holds the samples of another run: {differences}. {way_out}", path.display());
    }
    Ok(())
}

/// Returns the number of whole lines, and their bytes. Only the last line may be torn, as a killed run leaves it.
fn whole_lines(path: &Path, mut expected: impl Iterator<Item = SampleId>) -> Result<(usize, u64)> {
    let mut reader = BufReader::new(WatchedFile::open(path).reading(path)?);
    let mut lines = 0;
    let mut bytes = 0;
    loop {
        let mut line = Vec::new();
        reader.read_until(b'\n', &mut line).reading(path)?;
        if !line.ends_with(b"\n") {
            return Ok((lines, bytes));
        }
        lines += 1;
        bytes += line.len() as u64;
        if !serde_json::from_slice(&line).is_ok_and(|id| Some(id) == expected.next()) {
            bad_input!(
                "line {lines} of {} is not as it was written. To go on, remove that line and all after it",
                path.display()
            );
        }
    }
}
