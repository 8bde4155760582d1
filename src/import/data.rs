//! Translates the keys that say which rows TRL reads, and how it turns them into tokens.

use serde_json::{Map, Value, json};

use super::draft::Draft;
use super::files::Settings;
use crate::hub::has_data_extension;
use crate::recipe::Method;

/// In `datasets`, these paths name a file format, and the files are in `data_files`.
const FORMATS: [&str; 5] = ["json", "csv", "parquet", "arrow", "text"];

pub(super) fn translate(trl: &mut Settings, method: Option<Method>, draft: &mut Draft) {
    sources(trl, draft);
    draft.carry(trl, &[("chat_template_path", "data.template")]);
    let variables = trl.take_table("chat_template_kwargs");
    if !variables.is_empty() {
        draft.set("chat_template_kwargs", "data.chat_template_kwargs", variables);
    }
    if let Some(column) = trl.take_text("dataset_text_field").filter(|column| column != "text") {
        draft.set("dataset_text_field", "data.columns.text", column);
    }

    // TRL puts only messages through the chat template, and by default trains on all of a conversation.
    draft.set("dataset_name", "data.wrap_plain_prompts", false);
    if method.is_none_or(|method| method == Method::Sft) {
        draft.carry_or(trl, "assistant_only_loss", "data.assistant_only_loss", false);
    }
    for (key, usual) in [
        ("completion_only_loss", json!(true)),
        ("truncation_mode", json!("keep_start")),
        ("packing", json!(false)),
    ] {
        trl.take_as(key, |value| (*value == usual).then_some(()));
    }
    if trl.take("packing").is_some() {
        draft.lose(
            "packing",
            "zrl never pads, but its train.batch_size counts rows where TRL's counts packs, so raise it",
        );
    }

    let is_sampled = matches!(method, Some(Method::Grpo | Method::Distill));
    let is_sequential = trl.take_as("train_sampling_strategy", |strategy| {
        ["random", "sequential"]
            .into_iter()
            .find(|known| strategy == known)
            .map(|known| known == "sequential")
    });
    let shuffles = trl.take_flag("shuffle_dataset");
    let keeps_order = if is_sampled {
        shuffles == Some(false)
    } else {
        is_sequential.unwrap_or(method == Some(Method::Kto)) && shuffles != Some(true)
    };
    if keeps_order {
        draft.set("train_sampling_strategy", "data.shuffle", false);
    }
    if !is_sampled {
        length(trl, method, draft);
    }
}

fn length(trl: &mut Settings, method: Option<Method>, draft: &mut Draft) {
    let max_length = trl.take_count("max_length").or(trl.take_count("max_seq_length")).unwrap_or(1024);
    if trl.take_as("max_length", Value::as_null).is_some() {
        return draft.set("max_length", "data.max_length", "auto");
    }
    draft.set("max_length", "data.max_length", max_length);
    if method == Some(Method::Reward) {
        draft.set("max_length", "data.overlong", "drop");
    } else {
        // TRL cuts a long row's end, where zrl would first cut its prompt.
        draft.set("max_length", "data.min_prompt_length", max_length - 1);
    }
}

fn sources(trl: &mut Settings, draft: &mut Draft) {
    let mixture: Vec<_> =
        trl.take_list("datasets").iter().flat_map(|entry| sources_of(entry, draft)).collect();
    let is_mixture = !mixture.is_empty();
    if is_mixture {
        draft.set("datasets", "data.train", mixture);
    } else {
        let has_splits = trl
            .keys
            .get("dataset_name")
            .and_then(Value::as_str)
            .is_some_and(|name| !has_data_extension(name));
        draft.carry(trl, &[("dataset_name", "data.train"), ("dataset_config", "data.subset")]);
        if has_splits {
            draft.carry_or(trl, "dataset_train_split", "data.split", "train");
        }
    }

    let held_out_split = trl.take_text("dataset_test_split").unwrap_or("test".into());
    let evaluates =
        trl.keys.get("eval_strategy").is_some_and(|strategy| strategy != "no" && strategy != false);
    if is_mixture {
        draft.carry(trl, &[("test_split_size", "data.eval")]);
    } else if evaluates && draft.sets("data", "train") {
        draft.set("dataset_test_split", "data.eval_split", held_out_split);
    }
}

/// Returns the sources for one entry of TRL's `datasets`.
fn sources_of(entry: &Value, draft: &mut Draft) -> Vec<Value> {
    let mut entry = entry.as_object().cloned().unwrap_or_default();
    entry.retain(|_, value| !value.is_null());
    let path = entry.shift_remove("path").unwrap_or_default();
    let mut sources = Vec::new();
    if FORMATS.iter().any(|format| path == *format) {
        let split = entry.shift_remove("split").unwrap_or(json!("train"));
        let files = entry.shift_remove("data_files").unwrap_or_default();
        let files = files.get(split.as_str().unwrap_or_default()).unwrap_or(&files);
        sources = files.as_array().cloned().unwrap_or(vec![files.clone()]);
    } else {
        let mut source = Map::from_iter([("path".into(), path)]);
        entry.entry("split").or_insert("train".into());
        for (theirs, ours) in [("name", "subset"), ("split", "split")] {
            source.extend(entry.shift_remove(theirs).map(|value| (ours.into(), value)));
        }
        sources.push(source.into());
    }
    for key in entry.keys() {
        draft.lose(&format!("datasets.{key}"), "zrl has no such setting");
    }
    sources
}
