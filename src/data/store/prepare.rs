//! Finds the cached token store for some data files, or builds it.

use std::path::{Path, PathBuf};

use chrono::{Local, NaiveDateTime};

use super::ingest::{ImageInputs, Ingest, LocatedSource};
use super::tokens::StoreWriter;
use crate::data::chat::{Encoder, Templates, pin_date};
use crate::data::images::{ImageProcessor, StoredImages};
use crate::data::read::{DataFile, SplitChoice, TextEncoding, locate};
use crate::data::summary::{RowOutcome, Summary};
use crate::data::{DataKind, Dataset, Tokenizer};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::hub::Pins;
use crate::old_runs::OldRule;
use crate::recipe::{DataSettings, DataSource};
use crate::reporter::Reporter;
use crate::storage::{
    InUse, USUAL_PATIENCE, cache_key, fingerprint, fingerprint_file, lock, read_json, write_json,
};

/// Turns data files into a `Dataset`, with one tokenizer and the recipe's data settings.
pub(crate) struct Preparer<'run> {
    pub tokenizer: &'run Tokenizer,
    pub templates: &'run Templates,
    pub settings: &'run DataSettings,
    pub purpose: DataKind,
    /// Whether a prompt may be blank or missing.
    pub allows_blank_prompts: bool,
    /// A model without a vision tower has no processor.
    pub processor: Option<&'run dyn ImageProcessor>,
    pub cache_dir: PathBuf,
    pub pins: &'run Pins,
    pub report: &'run dyn Reporter,
}

impl Preparer<'_> {
    /// Returns the examples of all `sources`, which are tokenised unless they are cached.
    pub fn prepare(&self, sources: &[DataSource], choice: SplitChoice) -> Result<Dataset> {
        let encoding = TextEncoding::of(self.settings, self.pins);
        let located = locate(sources, choice, self.pins, self.report)?.into_iter().zip(sources);
        let located: Vec<_> =
            located.map(|(files, source)| LocatedSource { files, encoding, limit: source.limit }).collect();
        let sizes_and_limits: Vec<_> =
            located.iter().map(|source| (source.files.len(), source.limit)).collect();
        let files: Vec<_> = located.iter().flat_map(|source| &source.files).collect();
        let contents = self.contents(&files)?;
        let reads_paths = self.processor.map(ImageProcessor::reads_paths);
        let folders: Vec<_> = files.iter().map(|file| file.image_folder(reads_paths == Some(true))).collect();
        let image_inputs = self.processor.map(|processor| ImageInputs { processor, folders: &folders });
        let templates = self.templates;
        // Version 0.1.0 trained on rows that are now refused, and its runs must still resume.
        let keeps_lossy_rows = self.pins.keeps(OldRule::LossyRows);
        let keeps_old_tokens = self.pins.keeps(OldRule::Tokens);

        let DataSettings { max_length, overlong, min_prompt_length, skip_bad_rows, columns, .. } =
            self.settings;
        let scores_whole_conversations = !self.settings.assistant_only_loss
            && matches!(self.purpose, DataKind::Completions | DataKind::Either);
        let names: Vec<_> = files.iter().map(|file| &file.name).collect();
        let key = cache_key(&(
            (names, &contents, encoding.unusual_name(), &self.tokenizer.fingerprint, self.tokenizer.context),
            (
                templates.fingerprint(),
                self.purpose,
                max_length,
                overlong,
                min_prompt_length,
                skip_bad_rows,
                columns,
                &self.settings.languages,
                (&self.settings.system_prompt, &self.settings.source_prefix),
                (&self.settings.chat_template_kwargs, &self.settings.processor_kwargs, reads_paths),
                (keeps_lossy_rows, keeps_old_tokens, scores_whole_conversations, self.allows_blank_prompts),
                sizes_and_limits,
            ),
        ));

        let stores = self.cache_dir.join("tokens");
        let lock_path = stores.join(format!("{key}.lock"));
        let _lock = lock(&lock_path, &lock_path, USUAL_PATIENCE).map_err(|error| match error {
            Error::Interrupted => error,
            _ => Error::Input(format!("{error}. Set output.cache_dir to a folder that can be written")),
        })?;
        let now = if templates.print_date() {
            self.date(&stores.join(format!("{key}.date")))?
        } else {
            NaiveDateTime::default()
        };
        let folder = stores.join(fingerprint(&(key, now.to_string())));

        let _in_use = InUse::mark(&folder);
        let dataset = self.open(&folder, image_inputs).or_else(|error| {
            if let Error::Interrupted = error {
                return Err(error);
            }
            if folder.exists() {
                std::fs::remove_dir_all(&folder).writing(&folder)?;
            }
            let encoder = Encoder {
                keeps_lossy_rows,
                scores_whole_conversations,
                allows_blank_prompts: self.allows_blank_prompts,
                max_length: max_length.0.or(self.tokenizer.context).unwrap_or(usize::MAX),
                ..templates.encoder(self.tokenizer, now)?.for_run(self.pins)
            };
            let (store, summary) = self.ingest(&encoder, &located, &folder, image_inputs)?;
            if self.contents(&files)? != contents {
                bad_input!("{} changed while it was being read", files[0].name);
            }
            // Without locks, another machine may have finished the same store first.
            let committed = store.commit(summary);
            self.open(&folder, image_inputs).or_else(|error| committed.and(Err(error)))
        })?;
        // The same bytes in another encoding are other rows.
        let texts = contents
            .iter()
            .chain(&dataset.image_fingerprint)
            .map(String::as_str)
            .chain(encoding.unusual_name());
        let content = fingerprint(&texts.collect::<Vec<_>>());
        Ok(dataset.read_from(content, files.iter().map(|file| file.path.clone()).collect()))
    }

    /// Opens a store, and adds its images to the catalog.
    fn open(&self, folder: &Path, image_inputs: Option<ImageInputs>) -> Result<Dataset> {
        let mut dataset = Dataset::open(folder, &self.cache_dir)?;
        if let Some(ImageInputs { processor, folders }) =
            image_inputs.filter(|_| dataset.summary.has_image_list)
        {
            let (images, content) = StoredImages::open(folder, processor, folders, &self.cache_dir)?;
            (dataset.first_image, dataset.image_fingerprint) =
                (processor.catalog().add(images), Some(content));
        }
        Ok(dataset)
    }

    /// Tokenises the sources into a store that is not committed yet.
    fn ingest(
        &self,
        encoder: &Encoder,
        sources: &[LocatedSource],
        folder: &Path,
        image_inputs: Option<ImageInputs>,
    ) -> Result<(StoreWriter, Summary)> {
        let run = |settings: &DataSettings| -> Result<_> {
            let mut store = StoreWriter::new(folder, &self.cache_dir)?;
            let summary =
                Ingest::run(settings, self.purpose, self.report, encoder, sources, &mut store, image_inputs)?;
            Ok((store, summary))
        };
        let (store, summary) = run(self.settings)?;
        if !summary.has_class_labels
            || summary.count(RowOutcome::LabelledBad) == 0
            || self.settings.columns.label.is_some()
        {
            return Ok((store, summary));
        }
        // Among labels such as 0, 1, 2 and 3, the 0 is one more class and no verdict, so no row may be left out for it.
        let mut settings = self.settings.clone();
        settings.columns.label = Some(String::new());
        run(&settings)
    }

    /// Returns the fingerprint of each file's content.
    fn contents(&self, files: &[&DataFile]) -> Result<Vec<String>> {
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
