//! Watched reads, atomic writes, file locks, fingerprints of content, and small helpers for files and folders.

mod atomic;
mod cache;
mod file;
mod fingerprint;
mod folders;
mod lock;
mod text;

pub(crate) use atomic::{
    STAGING_PREFIX, StagedDir, StagedFile, remove_atomically, write_bytes, write_json, write_text,
};
pub(crate) use cache::{CacheEntry, InUse, cache_entries, prune_cache};
pub(crate) use file::{WatchedFile, read_bytes, read_string};
pub(crate) use fingerprint::{cache_key, checksum, fingerprint, fingerprint_file};
pub(crate) use folders::{default_cache_dir, free_space, names_in, user_cache_dir};
pub(crate) use lock::{USUAL_PATIENCE, eventually, lock, try_lock};
pub(crate) use text::{read_json, read_text, read_text_or_pipe, refuse_lfs_pointer, with_newlines};
