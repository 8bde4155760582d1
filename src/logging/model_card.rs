//! The model card that an export carries.

use std::path::Path;

use toml::Value;

use crate::checkpoint::names::card_with_checksum;
use crate::model::{CARD, ModelSource};
use crate::objective::Objective;
use crate::recipe::{Effect, Recipe};
use crate::storage::read_string;

/// The keys that may hold a path, although their effect is not `Effect::Path`.
const KEYS_WITH_PATHS: [&str; 5] =
    ["data.eval", "grpo.rewards.function", "grpo.tools", "grpo.environment", "train.loss"];
const OBJECTIVE: &str = "- Objective: ";
const EARLIER_STAGE: &str = "- Earlier stage: ";

pub(crate) fn model_card(objective: &dyn Objective, recipe: &Recipe, policy: &ModelSource) -> String {
    let base = code_span(&without_folder(&recipe.model.path));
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
    let earlier_stages = earlier_stages(policy);
    card_with_checksum(&format!(
        "---\n{base_model}library_name: {library}\npipeline_tag: {task}\ntags:\n- zrl\n- {command}\n---\n\n\
         # {base}, trained with `zrl {command}`\n\n\
         - Base model: {base}{revision}. Its licence applies to this model too.\n\
         {earlier_stages}\
         {OBJECTIVE}{description}{how}.\n\
         - Recipe: below. All other keys have the defaults of zrl {version}.\n\n\
         {fence}toml\n{recipe_text}{fence}\n"
    ))
}

/// Returns a line for each run that has made the model or the adapter that `policy` begins with, the oldest first.
fn earlier_stages(policy: &ModelSource) -> String {
    let repo = policy.adapter_repo().unwrap_or(&policy.repo);
    // A run is not held up by the download of a card, so only a folder's is read.
    let card = repo.folder().and_then(|folder| read_string(&folder.join(CARD)).ok());
    let card = card.filter(|card| card.contains("\n- zrl\n")).unwrap_or_default();
    let summary = card.lines().take_while(|line| !line.starts_with("````"));
    let after = |start: &'static str| summary.clone().filter_map(move |line| line.strip_prefix(start));
    let latest = after("# ").zip(after(OBJECTIVE)).map(|(title, objective)| format!("{title}: {objective}"));
    let mut stages: Vec<_> = after(EARLIER_STAGE).map(String::from).chain(latest).collect();
    if stages.is_empty() && policy.adapter_repo().is_some() {
        stages.push(format!("the adapter {}.", code_span(&without_folder(repo.name()))));
    }
    stages.iter().map(|stage| format!("{EARLIER_STAGE}{stage}\n")).collect()
}

/// Quotes a path. It is the user's text, so it stays on one line and inside its code span.
fn code_span(path: &str) -> String {
    let path = path.replace(char::is_control, " ");
    let quote = backticks_beyond(&path, 1);
    let padding = if quote.len() > 1 { " " } else { "" };
    format!("{quote}{padding}{path}{padding}{quote}")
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
        _ if ["generation.server", "grpo.rewards.url"].contains(&key) => *value = "(not shown)".into(),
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
