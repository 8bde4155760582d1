//! The model card that an export carries.

use std::path::Path;

use toml::Value;

use crate::checkpoint::names::card_with_checksum;
use crate::model::ModelSource;
use crate::objective::Objective;
use crate::recipe::{Effect, Recipe};

/// The keys that may hold a path, although their effect is not `Effect::Path`.
const KEYS_WITH_PATHS: [&str; 5] =
    ["data.eval", "grpo.rewards.function", "grpo.tools", "grpo.environment", "train.loss"];

pub(crate) fn model_card(objective: &dyn Objective, recipe: &Recipe, policy: &ModelSource) -> String {
    let base = without_folder(&recipe.model.path);
    let command = objective.name();
    let mut description = objective.description();
    if recipe.train.loss.is_some() {
        description = format!("a loss written in Python, in place of {description}");
    }
    let version = env!("CARGO_PKG_VERSION");
    let task = if policy.spec.classifier.is_some() { "text-classification" } else { "text-generation" };
    let (library, how) =
        if policy.spec.has_adapter() { ("peft", ", through a LoRA adapter") } else { ("transformers", "") };

    // The Hub refuses a base_model that is not one of its own.
    let mut base_model = String::new();
    let mut revision = String::new();
    if let (id, Some(commit)) = policy.repo.address() {
        base_model = format!("base_model: {id}\n");
        revision = format!(" at revision `{commit}`");
    }

    let mut written = recipe.written().clone();
    written.retain(|section, _| !["output", "serve"].contains(&section));
    for (section, value) in &mut written {
        hide_private(recipe, section, value);
    }
    let recipe_text = written.to_string();
    let fence = backticks_beyond(&recipe_text, 4);
    // A path is the user's text, so it stays on one line and inside its code span.
    let base = base.replace(char::is_control, " ");
    let quote = backticks_beyond(&base, 1);
    let padding = if quote.len() > 1 { " " } else { "" };
    let base = format!("{quote}{padding}{base}{padding}{quote}");
    card_with_checksum(&format!(
        "---\n{base_model}library_name: {library}\npipeline_tag: {task}\ntags:\n- zrl\n- {command}\n---\n\n\
         # {base}, trained with `zrl {command}`\n\n\
         - Base model: {base}{revision}. Its licence applies to this model too.\n\
         - Objective: {description}{how}.\n\
         - Recipe: below. All other keys have the defaults of zrl {version}.\n\n\
         {fence}toml\n{recipe_text}{fence}\n"
    ))
}

/// Returns at least `least` backticks, and more than `text` has in a row, so that it cannot end its code block.
fn backticks_beyond(text: &str, least: usize) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest + 1))
}

/// Removes absolute folders, servers and reward commands from the value of a dotted key. A card is made to be published, and
/// a program's arguments may be secret.
fn hide_private(recipe: &Recipe, key: &str, value: &mut Value) {
    match value {
        _ if key.ends_with(".command") => *value = vec!["(not shown)"].into(),
        _ if key == "generation.server" => *value = "(not shown)".into(),
        Value::String(text)
            if KEYS_WITH_PATHS.contains(&key) || recipe.effect_of(key) == Some(Effect::Path) =>
        {
            *text = without_folder(text);
        }
        Value::Array(items) => {
            for item in items {
                hide_private(recipe, key, item);
            }
        }
        Value::Table(table) => {
            for (name, value) in table {
                hide_private(recipe, &format!("{key}.{name}"), value);
            }
        }
        _ => {}
    }
}

/// Cuts an absolute path to its last name, and leaves any other text as it is.
fn without_folder(text: &str) -> String {
    let path = Path::new(text);
    match path.file_name() {
        Some(name) if path.is_absolute() => name.to_string_lossy().into(),
        _ => text.into(),
    }
}
