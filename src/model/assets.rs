//! All that a model's folder holds beside the weights. It is read up front, so an export needs no source.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tch::Kind;

use super::ModelSource;
use super::file_names::{CARD, CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, TOKENIZER_FILES};
use super::peft::{ADAPTER_CONFIG, ADAPTER_NOTE, AdapterNote};
use crate::error::{AtPath, Result};
use crate::reporter::Reporter;
use crate::storage::write_json;

#[derive(Clone)]
pub(crate) struct HfAssets {
    config: Value,
    files: BTreeMap<&'static str, Vec<u8>>,
    /// The files that describe an adapter, if there is one.
    of_adapter: Vec<(&'static str, Value)>,
}

impl HfAssets {
    pub fn read(source: &ModelSource, report: &dyn Reporter) -> Result<Self> {
        let of_tokenizer = TOKENIZER_FILES.map(|name| (source.tokenizer_repo(), name));
        let mut files = BTreeMap::new();
        for (repo, name) in of_tokenizer.into_iter().chain([(&*source.repo, GENERATION_CONFIG)]) {
            if let Some(path) = repo.find(name, report)? {
                files.insert(name, fs::read(&path).reading(&path)?);
            }
        }
        Ok(Self { config: source.config.clone(), files, of_adapter: Vec::new() }.describing(source))
    }

    /// With the description of this source's adapter.
    pub fn describing(mut self, source: &ModelSource) -> Self {
        self.of_adapter.clear();
        if let Some(mut config) = source.adapter.as_ref().map(|adapter| adapter.config.clone()) {
            let (base, revision) = source.repo.address();
            (config.base_model_name_or_path, config.revision) = (Some(base), revision);
            let classifier = source.spec.classifier.inspect(|_| config.make_classifier());
            let note =
                AdapterNote::new(source.quantize, classifier.and_then(|classifier| classifier.padding));
            self.of_adapter = vec![(ADAPTER_CONFIG, config.to_json()), (ADAPTER_NOTE, json!(note))];
        }
        self
    }

    /// Takes the description of the adapter from a checkpoint, as it stands.
    pub fn with_adapter_files_of(mut self, folder: &Path) -> Result<Self> {
        let read = |name| Ok((name, crate::storage::read_json(&folder.join(name))?));
        self.of_adapter = [ADAPTER_CONFIG, ADAPTER_NOTE].into_iter().map(read).collect::<Result<_>>()?;
        Ok(self)
    }

    /// A model must be used with the template that it was trained with.
    pub fn set_chat_template(&mut self, template: String) {
        self.files.insert(CHAT_TEMPLATE, template.into());
    }

    pub fn set_card(&mut self, card: String) {
        self.files.insert(CARD, card.into());
    }

    /// With the card in a checkpoint or an adapter. One that another tool wrote would not be true of the export.
    pub fn with_card_of(mut self, folder: &Path, merges: bool) -> Self {
        let card = fs::read_to_string(folder.join(CARD)).ok().filter(|card| card.contains("\n- zrl\n"));
        let for_export = |card: String| {
            if merges { card.replace("library_name: peft", "library_name: transformers") } else { card }
        };
        card.into_iter().for_each(|card| self.set_card(for_export(card)));
        self
    }

    pub fn set_base_fingerprint(&mut self, fingerprint: &str) {
        for (_, note) in self.of_adapter.iter_mut().filter(|(name, _)| *name == ADAPTER_NOTE) {
            note["base_fingerprint"] = json!(fingerprint);
        }
    }

    /// Writes them all, and returns their names.
    pub fn write_for_checkpoint(&self, folder: &Path) -> Result<Vec<&'static str>> {
        self.write(folder, Kind::Float, |_| true)
    }

    /// transformers takes a folder for a model or an adapter by which config it holds.
    pub(super) fn write_for_export(&self, folder: &Path, kind: Kind, is_adapter: bool) -> Result<()> {
        let left_out = if is_adapter { [CONFIG, GENERATION_CONFIG] } else { [ADAPTER_CONFIG, ADAPTER_NOTE] };
        self.write(folder, kind, |name| !left_out.contains(&name)).map(drop)
    }

    /// `kind` is that of the weights.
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
        // The name that transformers 4 reads.
        config["torch_dtype"] = config["dtype"].clone();
        let mut written = Vec::new();
        for (name, json) in
            [(CONFIG, config)].iter().chain(&self.of_adapter).filter(|(name, _)| is_wanted(name))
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
