//! Parses TOML and overrides into a recipe, with errors that name the key.

use std::path::Path;

use toml::{Table, Value};

use super::{Keys, Recipe};
use crate::error::{Error, Result, bad_input};
use crate::storage::{read_text_or_pipe, with_newlines};

pub(super) fn read(path: &Path, overrides: &[String]) -> Result<Recipe> {
    let text = with_newlines(&read_text_or_pipe(path)?);
    with_overrides(text.parse().map_err(|error| syntax_error(path, &text, &error))?, overrides)
}

pub(super) fn with_overrides(mut table: Table, overrides: &[String]) -> Result<Recipe> {
    let mut written = Vec::new();
    for assignment in overrides {
        let Some((key, text)) = assignment.split_once('=').map(|(key, text)| (key.trim(), text)) else {
            bad_input!("--set {assignment}: write it as section.key=value");
        };
        set(&mut table, key, text.parse().unwrap_or_else(|_| Value::from(text)))?;
        written.push((key, text));
    }
    interpret(table, written)
}

pub(super) fn change(mut table: Table, changes: &Keys) -> Result<Recipe> {
    for (key, value) in changes {
        if value.is_null() {
            let (section, name) = section_of(&mut table, key)?;
            section.remove(name);
        } else {
            let value = Value::try_from(value).map_err(|error| Error::Input(format!("{key}: {error}")))?;
            set(&mut table, key, value)?;
        }
    }
    interpret(table, Vec::new())
}

/// Deserialises the table. `written` has the text of each key that was set on the command line.
fn interpret(mut table: Table, mut written: Vec<(&str, &str)>) -> Result<Recipe> {
    refuse_unknown_keys(&table, "", &known_keys())?;
    loop {
        let error = match serde_path_to_error::deserialize(table.clone()) {
            Ok(recipe) => return Ok(Recipe { written: table, ..recipe }),
            Err(error) => error,
        };
        let key = error.path().to_string();
        let reason = error.inner().message().trim();
        // A bare string may look like a number or a date, as in `--set output.dir=2024`.
        match written.iter().rposition(|(written, _)| *written == key) {
            Some(at) if reason.ends_with("string") => set(&mut table, &key, written.remove(at).1.into())?,
            _ => bad_input!("{key}: {}", in_plain_words(reason)),
        }
    }
}

fn in_plain_words(reason: &str) -> String {
    let words = [
        ("unknown variant", "unknown value"),
        ("expected usize", "expected a whole number, 0 or more"),
        ("expected u64", "expected a whole number, 0 or more"),
        ("expected f64", "expected a number"),
    ];
    words.iter().fold(reason.into(), |reason, (serdes, ours)| reason.replace(serdes, ours))
}

fn syntax_error(path: &Path, text: &str, error: &toml::de::Error) -> Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let index = before.matches('\n').count();
    let line = text.lines().nth(index).unwrap_or_default().trim();
    let hint = if line.contains('\\') {
        ". Write paths with / or in 'single quotes'"
    } else if line.contains(['“', '”', '‘', '’']) {
        ". Use straight quotes"
    } else if line.contains('\u{a0}') {
        ". It has a no-break space: type an ordinary one"
    } else {
        ""
    };
    let line: String = line.chars().take(120).collect();
    Error::Input(format!(
        "{}, line {}: {}, in `{line}`{hint}",
        path.display(),
        index + 1,
        error.message().trim()
    ))
}

fn set(table: &mut Table, key: &str, value: Value) -> Result<()> {
    let (section, name) = section_of(table, key)?;
    section.insert(name.into(), value);
    Ok(())
}

/// Returns the key's section, which is created if it is missing, and the key's name within it.
fn section_of<'table, 'key>(
    mut table: &'table mut Table,
    key: &'key str,
) -> Result<(&'table mut Table, &'key str)> {
    // No key is deeper than `data.columns.prompt`, and a very deep one would overflow the stack.
    let Some((sections, last)) = key.rsplit_once('.').filter(|_| key.matches('.').count() <= 3) else {
        bad_input!("--set {}", unknown_key(key, &known_keys()));
    };
    for section in sections.split('.') {
        match table.entry(section).or_insert_with(|| Table::new().into()) {
            Value::Table(inner) => table = inner,
            _ => bad_input!("--set {key}: {section} is not a section"),
        }
    }
    Ok((table, last))
}

/// Returns the dotted name of every section and key.
fn known_keys() -> Vec<String> {
    let keys = Recipe { lora: Some(Default::default()), ..Recipe::default() }.keys().into_keys();
    keys.flat_map(|key| key.rsplit_once('.').map(|(section, _)| section.to_owned()).into_iter().chain([key]))
        .chain(["sft".into()])
        .collect()
}

fn refuse_unknown_keys(table: &Table, prefix: &str, known: &[String]) -> Result<()> {
    for (name, value) in table {
        let key = format!("{prefix}{name}");
        if !known.contains(&key) || name.contains('.') {
            return Err(Error::Input(unknown_key(&key, known)));
        }
        let section = format!("{key}.");
        match (known.iter().any(|known| known.starts_with(&section)), value) {
            (true, Value::Table(inner)) => refuse_unknown_keys(inner, &section, known)?,
            (true, _) => bad_input!("{key} is a section: write [{key}], with its keys below"),
            (false, _) => {}
        }
    }
    Ok(())
}

/// Names that people bring from TRL, with the key that means the same here.
const TRL_NAMES: &[(&str, &str)] = &[
    ("sync_ref_model", "reference.sync_every"),
    ("ref_model_sync_steps", "reference.sync_every"),
    ("ref_model_mixup_alpha", "reference.sync_alpha"),
    ("center_rewards_coefficient", "reward.center"),
    ("num_generations", "grpo.samples"),
    ("num_iterations", "grpo.iterations"),
    ("max_completion_length", "generation.max_tokens"),
    ("max_new_tokens", "generation.max_tokens"),
    ("teacher_model_name_or_path", "teacher.path"),
    ("router_aux_loss_coef", "train.router_aux_loss"),
    ("r", "lora.rank"),
    ("lora_r", "lora.rank"),
    ("lora_alpha", "lora.alpha"),
    ("lora_dropout", "lora.dropout"),
    ("target_modules", "lora.targets"),
    ("trainable_token_indices", "lora.train_tokens"),
    ("dataset_name", "data.train"),
    ("dataset_config", "data.subset"),
    ("dataset_train_split", "data.split"),
    ("dataset_test_split", "data.eval_split"),
    ("chat_template_path", "data.template"),
    ("use_rslora", "lora.rslora"),
    ("load_in_4bit", "model.quantize"),
    ("learning_rate", "optimizer.lr"),
    ("lr_scheduler_type", "optimizer.schedule"),
    ("max_grad_norm", "optimizer.clip"),
    ("num_train_epochs", "train.epochs"),
    ("per_device_train_batch_size", "train.batch_size"),
    ("gradient_checkpointing", "train.recompute"),
    ("model_name_or_path", "model.path"),
    ("output_dir", "output.dir"),
    ("eval_steps", "train.eval_every"),
];

fn unknown_key(key: &str, known: &[String]) -> String {
    let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_lowercase();
    let similarity = |other: &&String| {
        let of_names = strsim::jaro_winkler(&last(key), &last(other));
        (1000.0 * (3.0 * of_names + strsim::normalized_levenshtein(key, other))) as u32
    };
    let from_trl = TRL_NAMES.iter().find(|(name, _)| *name == last(key)).map(|(_, ours)| *ours);
    let nearest =
        from_trl.or(known.iter().rev().max_by_key(similarity).map(String::as_str)).unwrap_or_default();
    format!("unknown key `{key}`; the nearest is `{nearest}`")
}
