//! A cache on disk of a frozen model's per-token log-probs, for every example that it has scored.
//!
//! A folder belongs to one model and precision, and holds Arrow files called parts. Each part is named by its own
//! fingerprint, so a damaged one is noticed, and machines that write the same part do no harm. Values are read from the
//! file when they are needed, and checked then, so a part that is damaged during a run only costs their recomputation.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_array::types::{Float32Type, UInt64Type};
use arrow_buffer::{Buffer, ToByteSlice};
use arrow_ipc::writer::FileWriter;
use arrow_schema::ArrowError;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::activity::on_file;
use crate::data::arrow_file;
use crate::data::arrow_file::{list_at, lists, number_at, numbers};
use crate::error::{AtPath, Result};
use crate::storage::{InUse, WatchedFile, cache_key, names_in, write_bytes};

/// The number of log-probs from which they are worth a part of their own.
const MIN_PART_VALUES: usize = 8 << 20;
/// Every save writes a part, so once there are this many small ones, the next takes in all of them.
const MAX_SMALL_PARTS: usize = 16;

const KEY_HIGH_COLUMN: usize = 0;
const KEY_LOW_COLUMN: usize = 1;
const LOGPROBS_COLUMN: usize = 2;

pub(crate) struct ScoreCache {
    folder: PathBuf,
    /// The open parts, by a number that stays the same when others are closed.
    parts: BTreeMap<u32, CacheFile>,
    /// The place of each example's log-probs, by `Example::key`.
    locations: HashMap<u128, Location>,
    /// The log-probs that are not on disk yet, by `Example::key`.
    pending: BTreeMap<u128, Vec<f32>>,
    pending_values: usize,
    /// Log-probs that are not finite are kept only in memory, so that the next run tries them again.
    not_finite: HashMap<u128, Vec<f32>>,
    _in_use: InUse,
}

struct CacheFile {
    file: WatchedFile,
    is_small: bool,
}

struct Location {
    part: u32,
    bytes: u32,
    offset: u64,
    hash: u64,
}

impl ScoreCache {
    /// Opens the cache of one model. `model` identifies the weights, the precision and the arithmetic.
    pub fn open(cache_dir: &Path, model: &str) -> Self {
        let folder = cache_dir.join("logprobs").join(cache_key(&model));
        let _in_use = InUse::mark(&folder);
        let mut paths: Vec<_> =
            names_in(&folder).unwrap_or_default().iter().map(|name| folder.join(name)).collect();
        // Older parts are loaded first, so that an example's values never change once a run has used them.
        paths.sort_by_cached_key(|path| on_file(path, || path.metadata()?.modified()).ok());

        let mut cache = Self {
            folder,
            parts: BTreeMap::new(),
            locations: HashMap::new(),
            pending: BTreeMap::new(),
            pending_values: 0,
            not_finite: HashMap::new(),
            _in_use,
        };
        for path in &paths {
            cache.load(path);
        }
        cache
    }

    /// Returns whether the cache has an example, without reading it.
    pub fn contains(&self, key: u128) -> bool {
        self.locations.contains_key(&key)
            || self.pending.contains_key(&key)
            || self.not_finite.contains_key(&key)
    }

    /// Returns an example's log-probs. Those that can no longer be read as they were stored are forgotten.
    pub fn get(&mut self, key: u128) -> Option<Vec<f32>> {
        let Some(Location { part, bytes, offset, hash }) = self.locations.get(&key) else {
            return self.pending.get(&key).or(self.not_finite.get(&key)).cloned();
        };
        let mut stored = vec![0; *bytes as usize];
        if self.parts[part].file.read_exact_at(&mut stored, *offset).is_err() || xxh3_64(&stored) != *hash {
            self.locations.remove(&key);
            return None;
        }
        Some(stored.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect())
    }

    /// Adds an example's log-probs, unless the key has some already.
    pub fn insert(&mut self, key: u128, logprobs: &[f32]) {
        if self.contains(key) {
            return;
        }
        if logprobs.iter().all(|value| value.is_finite()) {
            self.pending_values += logprobs.len();
            self.pending.insert(key, logprobs.into());
        } else {
            self.not_finite.insert(key, logprobs.into());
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
        let merged = self.take_in_small_parts();
        let bytes = self.encode_pending().writing(&self.folder)?;
        let path = self.folder.join(name_of(&bytes));
        if self.load(&path).is_none() {
            write_bytes(&path, &bytes)?;
            self.load(&path);
        }
        self.pending.retain(|key, _| !self.locations.contains_key(key));

        // Another process that has a merged part open can still read it.
        for old in merged.iter().filter(|old| **old != path) {
            let _ = on_file(old, || fs::remove_file(old));
        }
        Ok(())
    }

    /// If there are too many small parts, makes their values pending again, closes them, and returns their paths.
    fn take_in_small_parts(&mut self) -> Vec<PathBuf> {
        if self.parts.values().filter(|part| part.is_small).count() < MAX_SMALL_PARTS {
            return Vec::new();
        }
        let in_small_parts =
            self.locations.iter().filter(|(_, location)| self.parts[&location.part].is_small);
        for key in in_small_parts.map(|(&key, _)| key).collect::<Vec<_>>() {
            if let Some(logprobs) = self.get(key) {
                self.locations.remove(&key);
                self.pending.insert(key, logprobs);
            }
        }
        self.parts.extract_if(.., |_, part| part.is_small).map(|(_, part)| part.file.path().into()).collect()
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

    /// Adds the examples of a part to the cache. Returns `None` for any file that is not a valid part.
    fn load(&mut self, path: &Path) -> Option<()> {
        let mut file = WatchedFile::open(path).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok().filter(|_| path.ends_with(name_of(&bytes)))?;
        // The copy is aligned, so the decoded columns point into it and give their own offsets in the file.
        let content = Buffer::from_slice_ref(bytes);
        let part = self.parts.last_key_value().map_or(0, |(last, _)| last + 1);
        for batch in arrow_file::decode(&content)? {
            for row in 0..batch.num_rows() {
                let high = u128::from(number_at::<UInt64Type>(batch.column(KEY_HIGH_COLUMN), row));
                let low = u128::from(number_at::<UInt64Type>(batch.column(KEY_LOW_COLUMN), row));
                let values = list_at::<Float32Type>(batch.column(LOGPROBS_COLUMN), row).to_byte_slice();
                let offset = values.as_ptr().addr().saturating_sub(content.as_ptr().addr()) as u64;
                let location = Location { part, bytes: values.len() as u32, offset, hash: xxh3_64(values) };
                self.locations.entry(high << 64 | low).or_insert(location);
            }
        }
        self.parts
            .insert(part, CacheFile { file, is_small: content.len() < size_of::<f32>() * MIN_PART_VALUES });
        Some(())
    }
}

fn name_of(part: &[u8]) -> String {
    format!("{:032x}.arrow", xxh3_128(part))
}
