//! A cache on disk of a frozen model's per-token log-probs, for every example that it has scored.
//!
//! A folder belongs to one model and precision, and holds Arrow files called parts. Each part is named by its own
//! fingerprint, so a damaged one is noticed, and machines that write the same part do no harm.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_array::types::{Float32Type, UInt64Type};
use arrow_ipc::writer::FileWriter;
use arrow_schema::ArrowError;
use xxhash_rust::xxh3::xxh3_128;

use super::arrow_file::{self, list_at, lists, number_at, numbers};
use crate::error::{AtPath, Result};
use crate::storage::{StagedFile, fingerprint, fingerprint_file};

/// The cache's version. Raise it whenever the same model and tokens would be scored or stored differently.
const FORMAT: u32 = 1;
/// The number of pending log-probs from which they are worth a part of their own.
const MIN_PART_VALUES: usize = 8 << 20;

const KEY_HIGH_COLUMN: usize = 0;
const KEY_LOW_COLUMN: usize = 1;
const LOGPROBS_COLUMN: usize = 2;

pub(crate) struct ScoreCache {
    cache_dir: PathBuf,
    folder: PathBuf,
    parts: Vec<RecordBatch>,
    /// The part and row of each example, by `Example::key`.
    locations: HashMap<u128, (u32, u32)>,
    /// The log-probs that are not on disk yet, by `Example::key`.
    pending: BTreeMap<u128, Vec<f32>>,
    pending_values: usize,
}

impl ScoreCache {
    /// Opens the cache of one model. `model` identifies the weights, the precision and the kind of device.
    pub fn open(cache_dir: &Path, model: &str) -> Self {
        let folder = cache_dir.join("logprobs").join(fingerprint(&(FORMAT, model)));
        let mut paths: Vec<_> =
            fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        // Older parts are loaded first, so that an example's values never change once a run has used them.
        paths.sort_by_cached_key(|path| {
            (path.metadata().and_then(|metadata| metadata.modified()).ok(), path.clone())
        });

        let mut cache = Self {
            cache_dir: cache_dir.into(),
            folder,
            parts: Vec::new(),
            locations: HashMap::new(),
            pending: BTreeMap::new(),
            pending_values: 0,
        };
        for path in &paths {
            cache.load(path);
        }
        cache
    }

    pub fn get(&self, key: u128) -> Option<&[f32]> {
        let stored = |&(part, row): &(u32, u32)| {
            list_at::<Float32Type>(self.parts[part as usize].column(LOGPROBS_COLUMN), row as usize)
        };
        self.locations.get(&key).map(stored).or_else(|| self.pending.get(&key).map(Vec::as_slice))
    }

    /// Adds an example's log-probs, unless the key has some already or any value is not finite.
    pub fn insert(&mut self, key: u128, logprobs: &[f32]) {
        if self.get(key).is_none() && logprobs.iter().all(|value| value.is_finite()) {
            self.pending_values += logprobs.len();
            self.pending.insert(key, logprobs.into());
        }
    }

    /// Returns whether enough values are pending to be worth a `flush`.
    pub fn is_due(&self) -> bool {
        self.pending_values >= MIN_PART_VALUES
    }

    /// Moves the new values to a part on disk. If that fails, they stay in memory.
    pub fn flush(&mut self) -> Result<()> {
        self.pending_values = 0;
        if self.pending.is_empty() {
            return Ok(());
        }
        let bytes = self.encode_pending().writing(&self.folder)?;
        let path = self.folder.join(format!("{:032x}.arrow", xxh3_128(&bytes)));
        if !self.is_valid(&path) {
            let staged = StagedFile::new(&path)?;
            staged.file().write_all(&bytes).writing(&path)?;
            staged.commit()?;
        }
        self.load(&path);
        self.pending.retain(|key, _| !self.locations.contains_key(key));
        Ok(())
    }

    fn encode_pending(&self) -> Result<Vec<u8>, ArrowError> {
        let batch = RecordBatch::try_from_iter([
            ("key_high", numbers::<UInt64Type>(self.pending.keys().map(|key| (key >> 64) as u64))),
            ("key_low", numbers::<UInt64Type>(self.pending.keys().map(|&key| key as u64))),
            ("logprobs", lists::<Float32Type>(self.pending.values())),
        ])?;
        let mut writer = FileWriter::try_new(Vec::new(), &batch.schema())?;
        writer.write(&batch)?;
        writer.into_inner()
    }

    /// Returns whether a part's content matches the fingerprint in its name.
    fn is_valid(&self, path: &Path) -> bool {
        fingerprint_file(path, &self.cache_dir)
            .is_ok_and(|content| path.ends_with(format!("{content}.arrow")))
    }

    /// Adds the examples of a part to the cache. Any file that is not a valid part is ignored.
    fn load(&mut self, path: &Path) {
        if !self.is_valid(path) {
            return;
        }
        for part in arrow_file::map(path).unwrap_or_default() {
            for row in 0..part.num_rows() {
                let high = u128::from(number_at::<UInt64Type>(part.column(KEY_HIGH_COLUMN), row));
                let low = u128::from(number_at::<UInt64Type>(part.column(KEY_LOW_COLUMN), row));
                self.locations.entry(high << 64 | low).or_insert((self.parts.len() as u32, row as u32));
            }
            self.parts.push(part);
        }
    }
}
