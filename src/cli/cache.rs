//! `zrl cache`, which lists and prunes the cache of tokens, log-probs, exports and kernels.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;

use super::args::{CacheAction, CacheArgs};
use super::console::print_result;
use crate::error::Result;
use crate::storage::{CacheEntry, cache_entries, default_cache_dir, prune_cache};

pub(super) fn run(request: &CacheArgs) -> Result<()> {
    let folder = request.dir.clone().unwrap_or_else(default_cache_dir);
    let freed = match request.action {
        Some(CacheAction::Prune { keep, exports }) => Some(prune_cache(&folder, keep.as_u64(), exports)?),
        Some(CacheAction::List) | None => None,
    };
    let entries = cache_entries(&folder)?;
    let total: u64 = entries.iter().map(|entry| entry.bytes).sum();
    print_result(|out| {
        if request.json {
            let entries: Vec<_> = entries.iter().map(to_json).collect();
            let folder = folder.to_string_lossy();
            return writeln!(
                out,
                "{}",
                json!({ "folder": folder, "bytes": total, "freed_bytes": freed, "entries": entries })
            );
        }
        for entry in &entries {
            let minutes = entry.last_used.elapsed().unwrap_or_default().as_secs() / 60;
            let age = humantime::format_duration(Duration::from_secs(60 * minutes));
            let usage = if entry.is_in_use() { "in use".into() } else { format!("used {age} ago") };
            let name = entry.path.strip_prefix(&folder).unwrap_or(&entry.path).display().to_string();
            writeln!(out, "{name:<46}{:>10}  {usage}", ByteSize(entry.bytes).to_string())?;
        }
        if let Some(freed) = freed {
            writeln!(out, "removed {}", ByteSize(freed))?;
        }
        writeln!(out, "{} in {}", ByteSize(total), folder.display())
    })
}

fn to_json(entry: &CacheEntry) -> serde_json::Value {
    json!({
        "kind": entry.kind,
        "path": entry.path.to_string_lossy(),
        "bytes": entry.bytes,
        "last_used": humantime::format_rfc3339_seconds(entry.last_used.max(std::time::UNIX_EPOCH)).to_string(),
        "in_use": entry.is_in_use(),
    })
}
