//! Checks the `--output` of a command that writes one file, before any work is done for it.

use std::path::{Path, PathBuf};

use crate::error::{Result, bad_input};

pub(super) fn require_no_input(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    if let Ok(resolved) = output.canonicalize()
        && inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == resolved))
    {
        bad_input!("--output {} is one of the files to be read", output.display());
    }
    Ok(())
}

/// Refuses a name under which a file of JSON Lines would be read as something else.
pub(super) fn require_json_lines(output: &Path) -> Result<()> {
    let extension = output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if output.is_dir() {
        bad_input!("--output {} is a folder", output.display());
    }
    if ["csv", "tsv", "parquet", "arrow", "feather", "gz", "zst"].contains(&extension.as_str()) {
        bad_input!("--output {} gets JSON Lines, so its name should end in .jsonl", output.display());
    }
    Ok(())
}
