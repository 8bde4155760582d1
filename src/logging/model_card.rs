//! The model card that an export carries.

use std::fs;
use std::path::Path;

use toml::Value;

use crate::model::ModelSource;
use crate::recipe::{Method, Recipe, word_for};
use crate::storage::fingerprint;

const PATHS: [&str; 7] = ["path", "tokenizer", "adapter", "train", "eval", "template", "trace"];
const SEAL: &str = "\n<!-- zrl card ";

pub(crate) fn model_card(method: Method, recipe: &Recipe, source: &ModelSource) -> String {
    let base = without_place(&recipe.model.path);
    let losses: Vec<_> = recipe.dpo.loss.0.iter().map(word_for).collect();
    let objective = match method {
        Method::Dpo => format!("preference optimisation with the loss {}", losses.join(" + ")),
        Method::Sft => "supervised fine-tuning".into(),
        Method::Kto => "Kahneman-Tversky optimisation".into(),
        Method::Reward => "the Bradley-Terry loss, as a reward model".into(),
        Method::Grpo => "group relative policy optimisation".into(),
    };
    let task = if method == Method::Reward { "text-classification" } else { "text-generation" };
    // The Hub refuses a base_model that is not one of its own.
    let (on_hub, commit) = match source.repo.address() {
        (id, commit) if source.repo.folder().is_none() => (
            format!("base_model: {id}\n"),
            commit.map(|commit| format!(" at revision `{commit}`")).unwrap_or_default(),
        ),
        _ => Default::default(),
    };
    let mut written = recipe.written().clone();
    written.retain(|section, _| !["output", "serve"].contains(&section));
    written.iter_mut().for_each(|(key, value)| hide_private(key, value));
    let (command, version) = (method.name(), env!("CARGO_PKG_VERSION"));
    let (library, how) =
        if source.spec.has_adapter() { ("peft", ", through a LoRA adapter") } else { ("transformers", "") };
    sealed(&format!(
        "---\n{on_hub}library_name: {library}\npipeline_tag: {task}\ntags:\n- zrl\n- {command}\n---\n\n\
         # {base}, trained with `zrl {command}`\n\n\
         - Base model: `{base}`{commit}. Its licence applies to this model too.\n\
         - Objective: {objective}{how}.\n\
         - Recipe: below. All other keys have the defaults of zrl {version}.\n\n\
         ````toml\n{written}````\n"
    ))
}

/// Whether zrl wrote this file, and nobody has changed it since. Any other is the user's, and is never removed.
pub(crate) fn is_untouched_card(path: &Path) -> bool {
    let is_sealed = |text: String| text.rsplit_once(SEAL).is_some_and(|(card, _)| sealed(card) == text);
    fs::read_to_string(path).is_ok_and(is_sealed)
}

fn sealed(card: &str) -> String {
    format!("{card}{SEAL}{} -->\n", fingerprint(&card))
}

/// A card is made to be published. Where files lay is nobody else's business, and a program's arguments may be secret.
fn hide_private(key: &str, value: &mut Value) {
    match value {
        _ if key == "command" => *value = vec!["(not shown)"].into(),
        Value::String(text) if PATHS.contains(&key) => *text = without_place(text),
        Value::Array(items) => items.iter_mut().for_each(|item| hide_private(key, item)),
        Value::Table(table) => table.iter_mut().for_each(|(key, value)| hide_private(key, value)),
        _ => {}
    }
}

fn without_place(text: &str) -> String {
    let name = Some(Path::new(text)).filter(|path| path.is_absolute()).and_then(Path::file_name);
    name.map_or(text.into(), |name| name.to_string_lossy().into())
}
