//! Resolves the paths, globs and `hf://` addresses of a recipe to files on this machine.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::DataFile;
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::recipe::Files;
use crate::reporter::Reporter;
use crate::storage::read_json;

/// Returns the data files that `files` names. In a saved dataset with several splits, the first of `splits` that
/// exists is used.
pub(in crate::data) fn locate(
    files: &Files,
    splits: &[&str],
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Vec<DataFile>> {
    let mut found = Vec::new();
    for name in &files.0 {
        if let Some(address) = name.strip_prefix("hf://") {
            found.extend(on_hub(address, pins, report)?);
            continue;
        }
        for path in matches(name)? {
            let paths = if path.is_dir() { saved_dataset(&path, splits)? } else { vec![path] };
            if let Some(odd) = paths.iter().find(|path| path.exists() && !path.is_file()) {
                bad_input!(
                    "{} is not a regular file. Data is read twice, so save a pipe's output first",
                    odd.display()
                );
            }
            found.extend(paths.into_iter().map(|path| DataFile { name: path.display().to_string(), path }));
        }
    }
    Ok(found)
}

/// Returns the path `name` if it exists, and otherwise the paths that match it as a glob.
fn matches(name: &str) -> Result<Vec<PathBuf>> {
    if Path::new(name).exists() {
        return Ok(vec![name.into()]);
    }
    if !name.contains(['*', '?', '[']) {
        let here = std::env::current_dir().unwrap_or_default();
        let from =
            if Path::new(name).is_relative() { format!(" in {}", here.display()) } else { String::new() };
        bad_input!("there is no file {name}{from}");
    }
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths = glob::glob_with(name, options).reading(Path::new(name))?;
    let paths = paths.collect::<Result<Vec<_>, _>>().reading(Path::new(name))?;
    if paths.is_empty() {
        bad_input!("no file matches {name}");
    }
    Ok(paths)
}

/// Returns the data files of a folder that `datasets` wrote with `save_to_disk`.
fn saved_dataset(folder: &Path, splits: &[&str]) -> Result<Vec<PathBuf>> {
    let state = folder.join("state.json");
    let dictionary = folder.join("dataset_dict.json");
    if dictionary.exists() {
        return match splits.iter().map(|split| folder.join(split)).find(|split| split.is_dir()) {
            Some(split) => saved_dataset(&split, &[]),
            None => bad_input!(
                "{} has the splits {}: name one's folder",
                folder.display(),
                read_json::<Value>(&dictionary)?["splits"]
            ),
        };
    }
    if !state.exists() {
        bad_input!(
            "{} is a folder: name a file in it, or a glob such as {}",
            folder.display(),
            folder.join("*.csv").display()
        );
    }

    let listing: Value = read_json(&state)?;
    let names = listing["_data_files"].as_array().into_iter().flatten().map(|file| file["filename"].as_str());
    let paths: Option<Vec<_>> = names.map(|name| Some(folder.join(name?))).collect();
    paths.filter(|paths| !paths.is_empty()).ok_or("it lists no data files").reading(&state)
}

/// Downloads the files at a Hub address, which is given without its `hf://`.
fn on_hub(address: &str, pins: &Pins, report: &dyn Reporter) -> Result<Vec<DataFile>> {
    let parts: Vec<_> = address.splitn(4, '/').collect();
    let ["datasets", owner, name, pattern] = parts[..] else {
        return Err(Error::Input(format!(
            "write hf://{address} as hf://datasets/OWNER/NAME[@REVISION]/FILE_OR_GLOB"
        )));
    };
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let paths = Repo::dataset_files(
        &format!("{owner}/{name}"),
        &revision.replace("%2F", "/"),
        pattern,
        pins,
        report,
    )?;
    let named = |path: PathBuf| {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        DataFile { name: format!("{owner}/{name}: {file}"), path }
    };
    Ok(paths.into_iter().map(named).collect())
}
