//! Finds the cached token store for some data files, or builds it.

use std::path::{Path, PathBuf};

use chrono::{Local, NaiveDateTime};

use super::ingest::Ingest;
use super::read::{DataFile, locate};
use super::store::StoreWriter;
use super::text::{Templates, pin_date};
use super::{DataKind, Dataset, Tokenizer};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::recipe::{DataSettings, Files};
use crate::reporter::Reporter;
use crate::storage::{fingerprint, fingerprint_file, lock, read_json, write_json};

/// The store's version. Raise it whenever the same files and settings would give a different store.
const FORMAT: u32 = 2;

/// Turns data files into a `Dataset`, with one tokenizer and the recipe's data settings.
pub(crate) struct Preparer<'run> {
    pub tokenizer: &'run Tokenizer,
    pub settings: &'run DataSettings,
    pub purpose: DataKind,
    pub cache_dir: PathBuf,
    pub pins: &'run Pins,
    pub report: &'run dyn Reporter,
}

impl Preparer<'_> {
    /// Returns the files' examples, which are tokenised unless they are cached. In a saved dataset with several
    /// splits, the first of `splits` that exists is used.
    pub fn prepare(&self, files: &Files, splits: &[&str]) -> Result<Dataset> {
        let files = locate(files, splits, self.pins, self.report)?;
        let contents = self.contents(&files)?;
        let templates = Templates::chosen(self.tokenizer, &self.settings.template)?;

        let DataSettings { max_length, overlong, min_prompt_length, skip_bad_rows, columns, .. } =
            self.settings;
        let names: Vec<_> = files.iter().map(|file| &file.name).collect();
        let key = fingerprint(&(
            (FORMAT, env!("CARGO_PKG_VERSION"), names, &contents, &self.tokenizer.fingerprint),
            (
                templates.fingerprint(),
                self.purpose,
                max_length,
                overlong,
                min_prompt_length,
                skip_bad_rows,
                columns,
                &self.settings.languages,
                &self.settings.source_prefix,
            ),
        ));

        let stores = self.cache_dir.join("tokens");
        let _lock = lock(&stores.join(format!("{key}.lock"))).map_err(|error| {
            Error::Input(format!("{error}. Set output.cache_dir to a folder that can be written"))
        })?;
        let now = if templates.print_date() {
            self.date(&stores.join(format!("{key}.date")))?
        } else {
            NaiveDateTime::default()
        };
        let folder = stores.join(fingerprint(&(key, now.to_string())));

        let dataset = Dataset::open(&folder, &self.cache_dir).or_else(|_| {
            if folder.exists() {
                std::fs::remove_dir_all(&folder).writing(&folder)?;
            }
            let encoder = templates.encoder(self.tokenizer, now)?;
            let mut store = StoreWriter::new(&folder)?;
            let summary =
                Ingest::run(self.settings, self.purpose, self.report, &encoder, &files, &mut store)?;
            if self.contents(&files)? != contents {
                bad_input!("{} changed while it was being read", files[0].name);
            }
            // Without locks, another machine may have finished the same store first.
            let committed = store.commit(summary, &self.cache_dir);
            Dataset::open(&folder, &self.cache_dir).or_else(|error| committed.and(Err(error)))
        })?;
        Ok(dataset.read_from(fingerprint(&contents), files.into_iter().map(|file| file.path).collect()))
    }

    pub fn template_fingerprint(&self) -> Result<String> {
        Ok(Templates::chosen(self.tokenizer, &self.settings.template)?.fingerprint())
    }

    /// Returns the file that `data.template` names, if it names one.
    pub fn template_file(&self) -> Option<&Path> {
        let name = self.settings.template.as_str();
        (!["auto", "chat", "none"].contains(&name)).then_some(Path::new(name))
    }

    /// Returns the fingerprint of each file's content.
    fn contents(&self, files: &[DataFile]) -> Result<Vec<String>> {
        files.iter().map(|file| fingerprint_file(&file.path, &self.cache_dir)).collect()
    }

    /// Returns the time that the chat template prints: the one pinned for this run, or else the time at which these
    /// files were first prepared, which is kept in the file `memo`.
    fn date(&self, memo: &Path) -> Result<NaiveDateTime> {
        let prepared = read_json::<String>(memo).ok().and_then(|text| text.parse().ok());
        let now = pin_date(self.pins, prepared.unwrap_or_else(|| Local::now().naive_local()));
        if !memo.exists() {
            write_json(memo, &format!("{now:?}"))?;
        }
        Ok(now)
    }
}
