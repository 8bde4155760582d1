//! Reads the chat templates of a model's folder or Hub repository.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::error::Result;
use crate::hub::Repo;
use crate::reporter::Reporter;
use crate::storage::{read_json, read_text};

pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The file in which transformers 4 kept the template of a multimodal model's processor.
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// The folder in which transformers keeps a model's other templates, as `NAME.jinja`.
pub(crate) const ADDITIONAL_TEMPLATES: &str = "additional_chat_templates";

/// The Jinja source of each chat template, by its name: `default`, and perhaps others such as `tool_use`.
pub(crate) type TemplateSources = BTreeMap<String, String>;

/// Returns a model's chat templates, from its .jinja files or else from tokenizer_config.json or its processor's file.
pub(crate) fn read_templates(repo: &Repo, report: &dyn Reporter) -> Result<TemplateSources> {
    if let Some(path) = repo.find(CHAT_TEMPLATE, report)? {
        let mut sources = TemplateSources::from([("default".into(), read_text(&path)?)]);
        for file in repo.files_in(ADDITIONAL_TEMPLATES, report) {
            if let Some(name) = file.strip_suffix(".jinja") {
                let path = repo.require(&format!("{ADDITIONAL_TEMPLATES}/{file}"), report)?;
                sources.entry(name.into()).or_insert(read_text(&path)?);
            }
        }
        return Ok(sources);
    }

    let config: Option<Value> =
        repo.find("tokenizer_config.json", report)?.map(|path| read_json(&path)).transpose()?;
    let mut config = config.unwrap_or_default();
    if config["chat_template"].is_null()
        && let Some(path) = repo.find(PROCESSOR_TEMPLATE, report)?
    {
        config = read_json(&path)?;
    }
    let written = &config["chat_template"];
    if let Some(source) = written.as_str() {
        return Ok([("default".into(), source.into())].into());
    }
    let named = written.as_array().into_iter().flatten();
    Ok(named
        .filter_map(|entry| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into())))
        .collect())
}
