//! Finds the files of a Hub data set's subset and split, by the rules of the `datasets` package.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use super::names::{RepoKind, is_repo_id};
use super::{Pins, Repo};
use crate::error::{Error, Result, bad_input};
use crate::reporter::Reporter;
use crate::storage::{read_text, with_newlines};

/// The formats of data files, in order of preference.
const EXTENSIONS: [&str; 9] = ["parquet", "jsonl", "ndjson", "json", "csv", "tsv", "arrow", "feather", "txt"];
/// Files that have such an extension, but describe the data set and hold no rows.
const METADATA_FILES: [&str; 6] = [
    "dataset_infos.json",
    "dataset_info.json",
    "dataset_dict.json",
    "state.json",
    "config.json",
    "requirements.txt",
];
/// Each usual split, with the words by which a folder or a file is known to belong to it.
const SPLIT_WORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// The names of each split's files.
type Splits = BTreeMap<String, Vec<String>>;

pub(crate) struct DatasetRepo(Repo);

impl DatasetRepo {
    /// Opens a data set, of which `pattern` is wanted if that is given. One named file needs no list of the others.
    pub fn open(
        id: &str,
        revision: &str,
        pattern: Option<&str>,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        if !is_repo_id(id) {
            bad_input!("{id} is not the id of a dataset, such as owner/name");
        }
        let probe = pattern.filter(|pattern| !is_glob(pattern));
        Repo::on_hub(RepoKind::Dataset, id, revision, probe, pins, report).map(Self)
    }

    /// Opens a folder that is laid out as a data set on the Hub is, which `datasets.load_dataset` takes too.
    pub fn in_folder(name: &str) -> Self {
        Self(Repo::in_folder(name))
    }

    /// Returns local paths to the files that match `pattern`, sorted by name. They are downloaded if needed.
    pub fn matching(&self, pattern: &str, report: &dyn Reporter) -> Result<Vec<PathBuf>> {
        let names = if is_glob(pattern) {
            select(&self.0.file_names(report), pattern)?
        } else {
            vec![pattern.into()]
        };
        if names.is_empty() {
            return Err(self.0.lacks(&format!("file that matches {pattern}")));
        }
        self.fetch(&names, report)
    }

    /// Returns local paths to the files of the first of `wanted` that the subset has. They are downloaded if needed.
    pub fn split(
        &self,
        subset: Option<&str>,
        wanted: &[&str],
        report: &dyn Reporter,
    ) -> Result<Vec<PathBuf>> {
        let mut names = self.0.file_names(report);
        let has_card = names.iter().any(|name| name == "README.md");
        names.retain(|name| is_data_file(name));
        names.sort();
        let subsets = if has_card { self.declared_subsets(report)? } else { Vec::new() };
        let splits = match self.choose_subset(&subsets, subset)? {
            Some(declared) => declared_splits(declared, &names)?,
            None => inferred_splits(&inside(&names, subset)),
        };

        let Some(files) = wanted.iter().find_map(|split| splits.get(*split)) else {
            let known: Vec<_> = splits.keys().map(|split| format!("{split:?}")).collect();
            if known.is_empty() {
                let what =
                    subset.map_or("data file that zrl reads".into(), |subset| format!("subset {subset:?}"));
                return Err(self.0.lacks(&what));
            }
            bad_input!(
                "{} has no split {:?}. Set data.split or data.eval_split to one of {}. To take a part of one, give it a limit",
                self.0.name(),
                wanted[0],
                known.join(", ")
            );
        };
        if files.is_empty() {
            return Err(self.0.lacks(&format!("file of the split {:?}", wanted[0])));
        }
        if let Some(shard) = missing_shard(files) {
            self.0.require_known_absent(&shard)?;
        }
        self.fetch(files, report)
    }

    fn fetch(&self, names: &[String], report: &dyn Reporter) -> Result<Vec<PathBuf>> {
        names.iter().map(|name| self.0.require(name, report)).collect()
    }

    /// Returns the `configs` in the YAML header of the data set's card.
    fn declared_subsets(&self, report: &dyn Reporter) -> Result<Vec<Value>> {
        let Some(path) = self.0.find("README.md", report)? else { return Ok(Vec::new()) };
        let card = with_newlines(&read_text(&path)?);
        let Some((header, _)) =
            card.trim_start().strip_prefix("---").and_then(|rest| rest.split_once("\n---"))
        else {
            return Ok(Vec::new());
        };
        let header: Value = serde_norway::from_str(header).map_err(|error| {
            Error::Input(format!("the header of README.md in {} is not YAML: {error}", self.0.name()))
        })?;
        Ok(header["configs"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|subset| subset.is_object())
            .cloned()
            .collect())
    }

    /// Returns the declared subset with this name, or else the default one. Returns `None` if none is declared.
    fn choose_subset<'card>(
        &self,
        subsets: &'card [Value],
        name: Option<&str>,
    ) -> Result<Option<&'card Value>> {
        let name_of = |subset: &Value| {
            subset["config_name"].as_str().map_or_else(|| subset["config_name"].to_string(), Into::into)
        };
        let is_chosen = |subset: &&Value| match name {
            Some(name) => name_of(subset) == name,
            None => subsets.len() == 1 || subset["default"] == true || name_of(subset) == "default",
        };
        let chosen = subsets.iter().find(is_chosen);
        if chosen.is_none() && !subsets.is_empty() {
            let known: Vec<_> =
                subsets.iter().take(50).map(|subset| format!("{:?}", name_of(subset))).collect();
            bad_input!("{} has the subsets {}: name one in data.subset", self.0.name(), known.join(", "));
        }
        Ok(chosen)
    }
}

/// Returns the splits of a subset whose `data_files` are patterns, or a list of splits that each have patterns.
fn declared_splits(subset: &Value, names: &[String]) -> Result<Splits> {
    let folder = subset["data_dir"].as_str().map(|folder| folder.trim_end_matches('/'));
    let listed = |value: &Value| value.as_array().cloned().unwrap_or(vec![value.clone()]);
    if subset["data_files"].is_null() {
        return Ok(inferred_splits(&inside(names, folder)));
    }
    let mut splits = Splits::new();
    for entry in listed(&subset["data_files"]) {
        let files = splits.entry(entry["split"].as_str().unwrap_or("train").into()).or_default();
        for pattern in listed(entry.get("path").unwrap_or(&entry)).iter().filter_map(Value::as_str) {
            let pattern = pattern.trim_start_matches("./");
            files.extend(select(
                names,
                &folder.map_or(pattern.into(), |folder| format!("{folder}/{pattern}")),
            )?);
        }
    }
    Ok(splits)
}

/// Returns the splits that the files' names suggest: by shard names, else by folders, else by words in file names.
/// Files that no rule sorts are all the training split. Only the commonest format counts.
fn inferred_splits(names: &[String]) -> Splits {
    let count = |extension: &&str| names.iter().filter(|name| extension_of(name) == Some(extension)).count();
    let format = EXTENSIONS.into_iter().rev().max_by_key(count);
    let rules: [fn(&str) -> Option<&str>; 4] = [
        |name| {
            Some(name.rsplit('/').next()?.split_once("-of-")?.0.rsplit_once('-')?.0)
                .filter(|_| name.starts_with("data/"))
        },
        |name| split_by_word(name.rsplit_once('/')?.0),
        |name| split_by_word(name.rsplit('/').next()?),
        |_| Some("train"),
    ];
    let mut splits = Splits::new();
    for rule in rules {
        for name in names.iter().filter(|name| extension_of(name) == format) {
            if let Some(split) = rule(name) {
                splits.entry(split.into()).or_default().push(name.clone());
            }
        }
        if !splits.is_empty() {
            break;
        }
    }
    splits
}

fn split_by_word(text: &str) -> Option<&'static str> {
    let split_of =
        |word: &str| SPLIT_WORDS.iter().find(|(_, words)| words.contains(&word)).map(|(split, _)| *split);
    text.split(|letter: char| !letter.is_alphabetic()).find_map(split_of)
}

fn inside(names: &[String], folder: Option<&str>) -> Vec<String> {
    let is_inside = |name: &&String| {
        folder.is_none_or(|folder| name.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/')))
    };
    let found: Vec<_> = names.iter().filter(is_inside).cloned().collect();
    // `datasets` calls the one subset of an undivided data set "default".
    if found.is_empty() && folder == Some("default") { names.into() } else { found }
}

fn select(names: &[String], pattern: &str) -> Result<Vec<String>> {
    let glob = glob::Pattern::new(pattern).map_err(|error| Error::Input(format!("{pattern}: {error}")))?;
    let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
    let mut selected: Vec<_> =
        names.iter().filter(|name| glob.matches_with(name, options)).cloned().collect();
    selected.sort();
    Ok(selected)
}

fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

fn is_data_file(path: &str) -> bool {
    let is_hidden = path.split('/').any(|part| part.starts_with('.') || part.starts_with("__"));
    has_data_extension(path)
        && !is_hidden
        && !METADATA_FILES.contains(&path.rsplit('/').next().unwrap_or_default())
}

/// Returns whether a name ends as that of a data file does, compressed or not.
pub(crate) fn has_data_extension(name: &str) -> bool {
    extension_of(name).is_some()
}

fn extension_of(name: &str) -> Option<&'static str> {
    let (_, extension) = name.trim_end_matches(".gz").trim_end_matches(".zst").rsplit_once('.')?;
    EXTENSIONS.into_iter().find(|known| known.eq_ignore_ascii_case(extension))
}

/// Returns the start of the name of a shard that is not among `files`, if their names are as in `train-00001-of-00008`.
fn missing_shard(files: &[String]) -> Option<String> {
    let (start, rest) = files.first()?.rsplit_once("-of-")?;
    let (stem, index) = start.rsplit_once('-')?;
    let total = rest.split(|letter: char| !letter.is_ascii_digit()).next()?;
    let name = |shard: usize| format!("{stem}-{shard:0width$}-of-{total}", width = index.len());
    let is_there = |name: &String| files.iter().any(|file| file.starts_with(name));
    let count = total
        .parse()
        .ok()
        .filter(|&count| files.iter().filter(|file| file.starts_with(stem)).count() < count)?;
    (0..count).map(name).find(|name| !is_there(name))
}
