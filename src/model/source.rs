//! Where a model comes from.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use super::config::Config;
use super::{Blueprint, WeightFiles, decoder};
use crate::error::{AtPath, Error, Result};
use crate::hub::{Pins, Repo};
use crate::recipe::ModelSettings;
use crate::report::{Reporter, Silent};
use crate::storage::{fingerprint, read_json};

const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER_FILES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

/// A model in a folder or on the Hub. Opening one reads config.json and no weights.
pub struct ModelSource {
    pub(crate) repo: Repo,
    /// Set if the tokenizer lies elsewhere.
    tokenizer: Option<Repo>,
    pub(crate) blueprint: Rc<Blueprint>,
    pub(crate) attention_dropout: f64,
    config: Value,
}

/// All that a model's folder holds beside the weights. It is read up front, so an export needs no source.
pub(crate) struct Companions {
    pub(super) config: Value,
    pub(super) files: BTreeMap<&'static str, Vec<u8>>,
}

impl Companions {
    /// A model must be used with the template that it was trained with.
    pub fn set_chat_template(&mut self, template: String) {
        self.files.insert(CHAT_TEMPLATE, template.into());
    }
}

impl ModelSource {
    /// `path` is a folder or a Hub id.
    pub fn open(path: &str) -> Result<Self> {
        Self::from_settings(
            &ModelSettings { path: path.into(), ..ModelSettings::default() },
            &Pins::default(),
            &Silent,
        )
    }

    /// The number of parameters, counting tied ones once.
    pub fn parameters(&self) -> usize {
        self.blueprint.parameters()
    }

    pub(crate) fn from_settings(
        settings: &ModelSettings,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let repo = Repo::model(&settings.path, settings.revision.as_deref(), CONFIG, pins, report)?;
        let path = repo.require(CONFIG, report)?;
        let json = read_json(&path)?;
        let config =
            Config::resolve(&json).map_err(|reason| Error::Input(format!("{}: {reason}", path.display())))?;
        let tokenizer =
            settings.tokenizer.as_ref().map(|name| Repo::model(name, None, TOKENIZER_FILES[0], pins, report));
        Ok(Self {
            repo,
            tokenizer: tokenizer.transpose()?,
            blueprint: Rc::new(decoder::blueprint(&config)),
            attention_dropout: config.attention_dropout,
            config: json,
        })
    }

    pub(crate) fn tokenizer_repo(&self) -> &Repo {
        self.tokenizer.as_ref().unwrap_or(&self.repo)
    }

    /// Downloads the weights if need be, and checks their names and shapes.
    pub(crate) fn weights(&self, report: &dyn Reporter) -> Result<WeightFiles> {
        WeightFiles::open(&self.repo, &self.blueprint, report)
    }

    /// Differs whenever the model would compute something else.
    pub(crate) fn fingerprint(&self, cache_dir: &Path, report: &dyn Reporter) -> Result<String> {
        Ok(fingerprint(&(&self.config, self.weights(report)?.fingerprint(cache_dir)?)))
    }

    pub(crate) fn companions(&self, report: &dyn Reporter) -> Result<Companions> {
        let of_tokenizer = TOKENIZER_FILES.map(|name| (self.tokenizer_repo(), name));
        let mut files = BTreeMap::new();
        for (repo, name) in of_tokenizer.into_iter().chain([(&self.repo, GENERATION_CONFIG)]) {
            if let Some(path) = repo.find(name, report)? {
                files.insert(name, std::fs::read(&path).reading(&path)?);
            }
        }
        Ok(Companions { config: self.config.clone(), files })
    }
}
