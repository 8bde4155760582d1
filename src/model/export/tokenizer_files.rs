//! The files of the tokenizer and the processor in an export. They are copied byte for byte, except where training has
//! changed what they say.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::data::{
    ADDITIONAL_TEMPLATES, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, TemplateSources, Tokenizer, read_templates,
};
use crate::error::{AtPath, Result};
use crate::hub::Repo;
use crate::model::ModelSource;
use crate::model::hf::file_names::{IMAGE_PROCESSOR_FILES, PROCESSOR_FILES, TOKENIZER_FILES};
use crate::reporter::{Reporter, Silent};
use crate::storage::read_bytes;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

#[derive(Clone)]
pub(in crate::model) struct TokenizerFiles {
    /// The content of each file, by its path in the model's folder.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The chat templates that these files hold.
    templates: TemplateSources,
}

impl TokenizerFiles {
    pub fn read(source: &ModelSource, report: &dyn Reporter) -> Result<Self> {
        let repo = source.tokenizer_repo();
        let mut own = Self { files: BTreeMap::new(), templates: read_templates(repo, &Silent)? };
        let of_processor = PROCESSOR_FILES.into_iter().filter(|_| source.spec.is_multimodal());
        // An adapter that was trained on images has the processor that it was trained with.
        let has_processor = |repo: &&Repo| {
            IMAGE_PROCESSOR_FILES.iter().any(|name| matches!(repo.find(name, &Silent), Ok(Some(_))))
        };
        let with_processor =
            source.adapter_repo().filter(|_| source.spec.is_multimodal()).filter(has_processor);
        let of_tokenizer = TOKENIZER_FILES.into_iter().map(|name| (repo, name));
        for (repo, name) in
            of_tokenizer.chain(of_processor.map(|name| (with_processor.unwrap_or(&source.repo), name)))
        {
            if let Some(path) = repo.find(name, report)? {
                own.files.insert(name.into(), read_bytes(&path).reading(&path)?);
            }
        }
        if own.files.contains_key(CHAT_TEMPLATE) {
            own.write_additional_templates();
        }
        if !source.added_tokens.is_empty() {
            own.list_added_tokens(&source.load_tokenizer(&Silent)?);
        }
        // An export has no .py files, and zrl has used tokenizer.json, which needs none.
        own.edit(TOKENIZER_CONFIG, |config| {
            if config.shift_remove("auto_map").is_some() {
                config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
            }
        });
        Ok(own)
    }

    /// Replaces all chat templates. The default one also goes into tokenizer_config.json, since older versions of
    /// transformers and of llama.cpp's converter look nowhere else.
    pub fn set_templates(&mut self, templates: &TemplateSources) {
        let Some(default) = templates.get("default").filter(|_| *templates != self.templates) else { return };
        self.files.retain(|name, _| !name.starts_with(ADDITIONAL_TEMPLATES) && name != PROCESSOR_TEMPLATE);
        self.edit(TOKENIZER_CONFIG, |config| drop(config.insert("chat_template".into(), json!(default))));
        self.files.insert(CHAT_TEMPLATE.into(), default.clone().into());
        self.templates = templates.clone();
        self.write_additional_templates();
    }

    /// Writes `data.processor_kwargs` into the image processor's settings, which are in either of two files.
    pub fn set_processor_kwargs(&mut self, kwargs: &Map<String, Value>) {
        let [of_processor, of_image_processor] = IMAGE_PROCESSOR_FILES;
        self.edit(of_image_processor, |settings| settings.extend(kwargs.clone()));
        self.edit(of_processor, |config| {
            if let Some(Value::Object(settings)) = config.get_mut("image_processor") {
                settings.extend(kwargs.clone());
            }
        });
    }

    /// Makes `text` the tokenizer's EOS, by which inference servers stop. A template that prints `eos_token` would
    /// then render differently, so in that case nothing changes.
    pub fn set_eos(&mut self, text: &str) {
        if self.templates.values().all(|source| !source.contains("eos_token")) {
            for name in [TOKENIZER_CONFIG, "special_tokens_map.json"] {
                self.edit(name, |config| drop(config.insert("eos_token".into(), text.into())));
            }
        }
    }

    fn write_additional_templates(&mut self) {
        // A name becomes that of a file, so one that could lead out of the folder is left out.
        let is_plain =
            |name: &str| name.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter));
        for (name, source) in self.templates.iter().filter(|(name, _)| *name != "default" && is_plain(name)) {
            self.files.insert(format!("{ADDITIONAL_TEMPLATES}/{name}.jinja"), source.clone().into());
        }
    }

    /// Writes the tokenizer's added tokens into each file that lists them.
    fn list_added_tokens(&mut self, tokenizer: &Tokenizer) {
        let added = tokenizer.added_tokens();
        self.edit(TOKENIZER_FILES[0], |definition| {
            let with_id = |(id, token)| {
                let mut entry = json!(token);
                entry["id"] = json!(id);
                entry
            };
            definition.insert("added_tokens".into(), added.iter().map(with_id).collect());
        });
        // transformers ignores special_tokens_map.json once this list exists, so it is never created.
        self.edit(TOKENIZER_CONFIG, |config| {
            if let Some(listed) = config.get_mut("added_tokens_decoder") {
                *listed = json!(added);
            }
        });
        self.edit("added_tokens.json", |ids| {
            ids.extend(added.iter().map(|(id, token)| (token.content.clone(), json!(id))))
        });
    }

    /// Applies `change` to a file that is a JSON object. The file is rewritten only if that changes it.
    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Map<String, Value>)) {
        let Some(bytes) = self.files.get_mut(name) else { return };
        let Ok(before) = serde_json::from_slice::<Map<String, Value>>(bytes) else { return };
        let mut after = before.clone();
        change(&mut after);
        if after != before {
            *bytes = format!("{:#}\n", Value::Object(after)).into();
        }
    }
}
