//! Resolves the paths, globs, `hf://` addresses and Hub data sets of a recipe to files on this machine.

use std::path::{Path, PathBuf};

use regex::Regex;
use serde_json::Value;

use super::DataFile;
use crate::error::{AtPath, Result, bad_input};
use crate::hub::{DatasetRepo, Pins, has_data_extension};
use crate::recipe::DataSource;
use crate::reporter::Reporter;
use crate::storage::read_json;

/// The file that marks a folder as a saved `DatasetDict`, which has a folder for each split.
const DATASET_DICT: &str = "dataset_dict.json";
/// The file that marks a folder as one saved `Dataset`.
const SAVED_DATASET: &str = "state.json";

/// The subset and the split to take from a data set, for a source that names none itself.
#[derive(Clone, Copy)]
pub(crate) struct SplitChoice<'recipe> {
    pub subset: Option<&'recipe str>,
    pub split: Option<&'recipe str>,
    /// The splits to look for if none is named, in order of preference.
    pub usual_splits: &'recipe [&'recipe str],
}

/// Returns the data files of each source.
pub(in crate::data) fn locate(
    sources: &[DataSource],
    choice: SplitChoice,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Vec<Vec<DataFile>>> {
    let mut found = Vec::new();
    let mut any_has_splits = false;
    for source in sources {
        let split = source.split.as_deref().or(choice.split);
        let splits = split.as_ref().map_or(choice.usual_splits, std::slice::from_ref);
        let subset = source.subset.as_deref().or(choice.subset);
        let has_splits = match hub_address(&source.path)? {
            Some((id, revision, pattern)) => {
                let repo = DatasetRepo::open(id, &revision, pattern, pins, report)?;
                let paths = match pattern {
                    Some(pattern) => repo.matching(pattern, report)?,
                    None => repo.split(subset, splits, report)?,
                };
                let named = |path: PathBuf| DataFile {
                    name: format!("{id}: {}", path.file_name().unwrap_or_default().display()),
                    path,
                    is_from_hub: true,
                };
                found.push(paths.into_iter().map(named).collect());
                pattern.is_none()
            }
            // Only a named split shows that a folder is meant as a whole, and is not a glob that lacks its end.
            None if split.is_some() && is_plain_folder(Path::new(&source.path)) => {
                let paths = DatasetRepo::in_folder(&source.path).split(subset, splits, report)?;
                found.push(
                    paths
                        .into_iter()
                        .map(|path| DataFile { name: path.display().to_string(), path, is_from_hub: false })
                        .collect(),
                );
                true
            }
            None => {
                found.push(on_disk(&source.path, splits)?);
                Path::new(&source.path).join(DATASET_DICT).exists()
            }
        };
        if !has_splits && (source.split.is_some() || source.subset.is_some()) {
            bad_input!(
                "{} has no splits or subsets: only a Hub data set or a folder of splits has",
                source.path
            );
        }
        any_has_splits |= has_splits;
    }
    if let Some(split) = choice.split.filter(|_| !any_has_splits) {
        bad_input!(
            "{} has no split {split:?}: only a Hub data set or a folder of splits has them",
            sources[0].path
        );
    }
    Ok(found)
}

fn is_plain_folder(path: &Path) -> bool {
    path.is_dir() && !path.join(DATASET_DICT).exists() && !path.join(SAVED_DATASET).exists()
}

fn on_disk(name: &str, splits: &[&str]) -> Result<Vec<DataFile>> {
    let mut found = Vec::new();
    for path in matches(name)? {
        let paths = if path.is_dir() { saved_dataset(&path, splits)? } else { vec![path] };
        if let Some(odd) = paths.iter().find(|path| path.exists() && !path.is_file()) {
            bad_input!(
                "{} is not a regular file. Data is read twice, so save a pipe's output first",
                odd.display()
            );
        }
        found.extend(paths.into_iter().map(|path| DataFile {
            name: name_of(&path),
            path,
            is_from_hub: false,
        }));
    }
    Ok(found)
}

/// A temporary folder's name would mean nothing in a message, and would give the same rows a new entry in the cache.
fn name_of(path: &Path) -> String {
    path.file_name()
        .filter(|_| DataFile::is_temporary(path))
        .unwrap_or(path.as_os_str())
        .to_string_lossy()
        .into()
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
    let state = folder.join(SAVED_DATASET);
    let dictionary = folder.join(DATASET_DICT);
    if dictionary.exists() {
        return match splits.iter().map(|split| folder.join(split)).find(|split| split.is_dir()) {
            Some(split) => saved_dataset(&split, &[]),
            None => bad_input!(
                "{} has the splits {}: name one in data.split or data.eval_split, or name one's folder",
                folder.display(),
                read_json::<Value>(&dictionary)?["splits"]
            ),
        };
    }
    if !state.exists() {
        bad_input!(
            "{} is a folder: name a file in it, or a glob such as {}, or a split in data.split",
            folder.display(),
            folder.join("*.csv").display()
        );
    }

    let listing: Value = read_json(&state)?;
    let names = listing["_data_files"].as_array().into_iter().flatten().map(|file| file["filename"].as_str());
    let paths: Option<Vec<_>> = names.map(|name| Some(folder.join(name?))).collect();
    paths.filter(|paths| !paths.is_empty()).ok_or("it lists no data files").reading(&state)
}

/// Returns the id, the revision and any file pattern of a source that is on the Hub.
///
/// A bare `owner/name` is taken for a data set only if it cannot be a mistyped path: it does not end as a data file
/// does, and there is no folder `owner`.
fn hub_address(name: &str) -> Result<Option<(&str, String, Option<&str>)>> {
    let pattern =
        r"^(?<id>[\w.-]+/[\w.-]+)(@(?<revision>refs/(convert/\w+|pr/\d+)|[^/]+))?(/(?<file>.+)|/)?$";
    let parse = |address| Regex::new(pattern).ok()?.captures(address);
    let parts = match name.strip_prefix("hf://") {
        Some(address) => match address.strip_prefix("datasets/").and_then(parse) {
            None => bad_input!("write {name} as hf://datasets/OWNER/NAME[@REVISION][/FILE_OR_GLOB]"),
            parts => parts,
        },
        None if has_data_extension(name)
            || name.split('/').next().is_some_and(|owner| Path::new(owner).exists()) =>
        {
            None
        }
        None => parse(name).filter(|parts| parts.name("file").is_none()),
    };
    Ok(parts.map(|parts| {
        let part = |name| parts.name(name).map(|found| found.as_str());
        (part("id").unwrap_or_default(), part("revision").unwrap_or("main").replace("%2F", "/"), part("file"))
    }))
}
