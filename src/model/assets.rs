//! The files of a model folder other than the weights. They are read up front, so that an export does not need
//! the source again.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tch::Kind;

use super::ModelSource;
use super::file_names::{CARD, CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, TOKENIZER_FILES};
use super::peft::{ADAPTER_CONFIG, ADAPTER_METADATA, AdapterMetadata};
use crate::error::{AtPath, Result};
use crate::reporter::Reporter;
use crate::storage::write_json;

/// A model's config, tokenizer files, model card and adapter config, held in memory.
#[derive(Clone)]
pub(crate) struct HfAssets {
    config: Value,
    /// The files that are written byte for byte, by name.
    files: BTreeMap<&'static str, Vec<u8>>,
    /// The files that describe an adapter, if there is one.
    adapter_files: Vec<(&'static str, Value)>,
}

impl HfAssets {
    pub fn read(source: &ModelSource, report: &dyn Reporter) -> Result<Self> {
        let tokenizer_files = TOKENIZER_FILES.map(|name| (source.tokenizer_repo(), name));
        let mut files = BTreeMap::new();
        for (repo, name) in tokenizer_files.into_iter().chain([(&*source.repo, GENERATION_CONFIG)]) {
            if let Some(path) = repo.find(name, report)? {
                files.insert(name, fs::read(&path).reading(&path)?);
            }
        }
        Ok(Self { config: source.config.clone(), files, adapter_files: Vec::new() }.describing(source))
    }

    /// Replaces the adapter files with those that describe `source`'s adapter, if it has one.
    pub fn describing(mut self, source: &ModelSource) -> Self {
        self.adapter_files.clear();
        if let Some(mut config) = source.adapter.as_ref().map(|adapter| adapter.config.clone()) {
            let (base, revision) = source.repo.address();
            config.base_model_name_or_path = Some(base);
            config.revision = revision;
            let classifier = source.spec.classifier;
            if classifier.is_some() {
                config.make_classifier();
            }
            let metadata =
                AdapterMetadata::new(source.quantize, classifier.and_then(|classifier| classifier.padding));
            self.adapter_files =
                vec![(ADAPTER_CONFIG, config.to_json()), (ADAPTER_METADATA, json!(metadata))];
        }
        self
    }

    /// Replaces the adapter files with those of the checkpoint in `folder`, unchanged.
    pub fn with_adapter_files_of(mut self, folder: &Path) -> Result<Self> {
        let read = |name| Ok((name, crate::storage::read_json(&folder.join(name))?));
        self.adapter_files =
            [ADAPTER_CONFIG, ADAPTER_METADATA].into_iter().map(read).collect::<Result<_>>()?;
        Ok(self)
    }

    /// Replaces the chat template, since a model must be used with the template that it was trained with.
    pub fn set_chat_template(&mut self, template: String) {
        self.files.insert(CHAT_TEMPLATE, template.into());
    }

    pub fn set_card(&mut self, card: String) {
        self.files.insert(CARD, card.into());
    }

    /// Takes the model card from the checkpoint or adapter in `folder`, if zrl wrote it. Another tool's card
    /// would not be true of the export.
    pub fn with_card_of(mut self, folder: &Path, merges: bool) -> Self {
        let card = fs::read_to_string(folder.join(CARD)).ok().filter(|card| card.contains("\n- zrl\n"));
        if let Some(card) = card {
            self.set_card(if merges {
                card.replace("library_name: peft", "library_name: transformers")
            } else {
                card
            });
        }
        self
    }

    /// Records in the adapter's zrl_adapter.json which base it is trained on.
    pub fn set_base_fingerprint(&mut self, fingerprint: &str) {
        for (_, metadata) in self.adapter_files.iter_mut().filter(|(name, _)| *name == ADAPTER_METADATA) {
            metadata["base_fingerprint"] = json!(fingerprint);
        }
    }

    /// Writes all the files, and returns their names.
    pub fn write_for_checkpoint(&self, folder: &Path) -> Result<Vec<&'static str>> {
        self.write(folder, Kind::Float, |_| true)
    }

    /// Writes either the model's configs or the adapter's, since transformers tells the two kinds of folder
    /// apart by which config they hold.
    pub(super) fn write_for_export(&self, folder: &Path, kind: Kind, is_adapter: bool) -> Result<()> {
        let left_out =
            if is_adapter { [CONFIG, GENERATION_CONFIG] } else { [ADAPTER_CONFIG, ADAPTER_METADATA] };
        self.write(folder, kind, |name| !left_out.contains(&name)).map(drop)
    }

    /// Writes the wanted files, and returns their names. `kind` is the weights' dtype, which config.json
    /// records.
    fn write(
        &self,
        folder: &Path,
        kind: Kind,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<&'static str>> {
        let mut config = self.config.clone();
        config["dtype"] = json!(match kind {
            Kind::Half => "float16",
            Kind::BFloat16 => "bfloat16",
            _ => "float32",
        });
        // transformers 4 reads the dtype from this key.
        config["torch_dtype"] = config["dtype"].clone();

        let mut written = Vec::new();
        for (name, json) in
            [(CONFIG, config)].iter().chain(&self.adapter_files).filter(|(name, _)| is_wanted(name))
        {
            write_json(&folder.join(name), json)?;
            written.push(*name);
        }
        for (name, bytes) in self.files.iter().filter(|(name, _)| is_wanted(name)) {
            fs::write(folder.join(name), bytes).writing(&folder.join(name))?;
            written.push(name);
        }
        Ok(written)
    }
}
