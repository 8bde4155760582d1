//! The files of a model folder other than the weights. They are read up front, so that an export does not need
//! the source again.

use std::path::Path;

use serde_json::{Value, json};
use tch::Kind;

use super::tokenizer_files::TokenizerFiles;
use crate::error::Result;
use crate::hub::Repo;
use crate::model::ModelSource;
use crate::model::hf::config::text_config_mut;
use crate::model::hf::file_names::{CARD, CONFIG, GENERATION_CONFIG};
use crate::model::hf::quantized::QUANTIZATION_CONFIG;
use crate::model::lora::peft::{ADAPTER_CONFIG, ADAPTER_METADATA, AdapterMetadata};
use crate::model::source::end_tokens_in;
use crate::reporter::Reporter;
use crate::storage::{read_json, read_string, write_bytes, write_json};

/// A model's config, tokenizer files, model card and adapter config, held in memory.
#[derive(Clone)]
pub(crate) struct HfAssets {
    config: Value,
    /// The content of generation_config.json, or null if there is none.
    generation_config: Value,
    tokenizer: TokenizerFiles,
    card: Option<String>,
    /// The files that describe an adapter, if there is one.
    adapter_files: Vec<(&'static str, Value)>,
}

impl HfAssets {
    pub fn read(source: &ModelSource, report: &dyn Reporter) -> Result<Self> {
        let generation_config_of = |repo: &Repo| -> Result<Value> {
            let json = repo.find(GENERATION_CONFIG, report)?.map(|path| read_json(&path)).transpose()?;
            Ok(json.filter(Value::is_object).unwrap_or_default())
        };
        let mut assets = Self {
            config: exported_config(source),
            generation_config: generation_config_of(&source.repo)?,
            tokenizer: TokenizerFiles::read(source, report)?,
            card: None,
            adapter_files: Vec::new(),
        };
        if let Some(adapter) = source.adapter_repo() {
            for token in end_tokens_in(&generation_config_of(adapter)?, &Value::Null).into_iter().rev() {
                assets.list_end_token(token);
            }
        }
        Ok(assets.describing(source))
    }

    /// Takes from `source` the chat format that it is trained in, and the files that describe its adapter.
    pub fn describing(mut self, source: &ModelSource) -> Self {
        if let Some(chat) = &source.trained_chat {
            self.tokenizer.set_templates(&chat.templates);
            self.tokenizer.set_processor_kwargs(&chat.processor_kwargs);
            if let Some((token, text)) = &chat.end_of_turn
                && self.list_end_token(*token)
            {
                self.tokenizer.set_eos(text);
            }
        }
        self.adapter_files.clear();
        if let Some(mut config) = source.adapter.as_ref().map(|adapter| adapter.config.clone()) {
            let (base, revision) = source.repo.address();
            config.base_model_name_or_path = Some(base);
            config.revision = revision;
            let classifier = source.spec.classifier;
            if classifier.is_some() {
                config.make_classifier();
            }
            let metadata = AdapterMetadata::new(
                source.quantize,
                classifier.and_then(|classifier| classifier.padding),
                Some(source.new_tokens()).filter(|tokens| !tokens.is_empty()),
            );
            self.adapter_files =
                vec![(ADAPTER_CONFIG, config.to_json()), (ADAPTER_METADATA, json!(metadata))];
        }
        self
    }

    /// Replaces the adapter files with those of the checkpoint in `folder`, unchanged.
    pub fn with_adapter_files_of(mut self, folder: &Path) -> Result<Self> {
        let read = |name| Ok((name, read_json(&folder.join(name))?));
        self.adapter_files =
            [ADAPTER_CONFIG, ADAPTER_METADATA].into_iter().map(read).collect::<Result<_>>()?;
        Ok(self)
    }

    /// Puts `token` first among the end tokens, unless it is one already. Returns whether it was new.
    fn list_end_token(&mut self, token: u32) -> bool {
        let mut ends = end_tokens_in(&self.generation_config, &self.config);
        if ends.contains(&token) {
            return false;
        }
        ends.insert(0, token);
        self.generation_config["eos_token_id"] = json!(ends);
        // Converters read a single id from config.json.
        set_in_both(&mut self.config, "eos_token_id", json!(token));
        true
    }

    pub fn untie_head(&mut self) {
        set_in_both(&mut self.config, "tie_word_embeddings", json!(false));
    }

    pub fn set_card(&mut self, card: String) {
        self.card = Some(card);
    }

    /// Takes the model card from the checkpoint or adapter in `folder`, if zrl wrote it. Another tool's card
    /// would not be true of the export.
    pub fn with_card_of(mut self, folder: &Path, merges: bool) -> Self {
        let card = read_string(&folder.join(CARD)).ok().filter(|card| card.contains("\n- zrl\n"));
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
    pub fn write_for_checkpoint(&self, folder: &Path) -> Result<Vec<String>> {
        self.write(folder, self.config.clone(), Kind::Float, |_| true)
    }

    /// Writes either the model's configs or the adapter's, since transformers tells the two kinds of folder
    /// apart by which config they hold.
    pub(super) fn write_for_export(&self, folder: &Path, kind: Kind, is_adapter: bool) -> Result<()> {
        let left_out: &[&str] = if is_adapter { &[CONFIG] } else { &[ADAPTER_CONFIG, ADAPTER_METADATA] };
        let mut config = self.config.clone();
        // transformers cannot build an embedding whose padding token has no row.
        let text = text_config_mut(&mut config);
        if text["pad_token_id"]
            .as_u64()
            .zip(text["vocab_size"].as_u64())
            .is_some_and(|(token, rows)| token >= rows)
        {
            text["pad_token_id"] = Value::Null;
        }
        self.write(folder, config, kind, |name| !left_out.contains(&name)).map(drop)
    }

    /// Writes the wanted files, and returns their names. `kind` is the weights' dtype, which config.json
    /// records.
    fn write(
        &self,
        folder: &Path,
        mut config: Value,
        kind: Kind,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>> {
        let dtype = json!(match kind {
            Kind::Half => "float16",
            Kind::BFloat16 => "bfloat16",
            _ => "float32",
        });
        set_in_both(&mut config, "dtype", dtype.clone());
        // transformers 4 reads the dtype from this key.
        set_in_both(&mut config, "torch_dtype", dtype);

        let mut written = Vec::new();
        let configs = [(CONFIG, config), (GENERATION_CONFIG, self.generation_config.clone())];
        for (name, json) in configs
            .iter()
            .chain(&self.adapter_files)
            .filter(|(name, json)| is_wanted(name) && !json.is_null())
        {
            write_json(&folder.join(name), json)?;
            written.push((*name).into());
        }
        let card = self.card.iter().map(|card| (CARD, card.as_bytes()));
        for (name, bytes) in
            self.tokenizer.files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).chain(card)
        {
            write_bytes(&folder.join(name), bytes)?;
            written.push(name.into());
        }
        Ok(written)
    }
}

/// Sets a key of a config.json, and of its `text_config` if the model is multimodal.
fn set_in_both(config: &mut Value, key: &str, value: Value) {
    text_config_mut(config)[key] = value.clone();
    config[key] = value;
}

/// Returns the model's config without its remote code and its quantisation.
fn exported_config(source: &ModelSource) -> Value {
    let mut config = source.config.clone();
    // An export has no .py files, and zrl has trained the architecture that transformers itself implements.
    if let Some(keys) = config.as_object_mut() {
        keys.shift_remove("auto_map");
        keys.shift_remove(QUANTIZATION_CONFIG);
    }
    if let Some(keys) = text_config_mut(&mut config).as_object_mut() {
        keys.shift_remove(QUANTIZATION_CONFIG);
    }
    config
}
