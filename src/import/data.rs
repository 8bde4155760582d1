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
    draft.carry(trl, &[("chat_template_path", "data.template"), ("chat_template", "data.template")]);
    let variables = trl.take_table("chat_template_kwargs");
    if !variables.is_empty() {
        draft.set("chat_template_kwargs", "data.chat_template_kwargs", variables);
    }
    if let Some(column) = trl.take_text("dataset_text_field").filter(|column| column != "text") {
        draft.set("dataset_text_field", "data.columns.text", column);
    }

    // TRL puts only messages through the chat template, and by default trains on all of a conversation.
    // Open R1's scripts, which add these two keys, make a user's message of each prompt.
    let open_r1_keys =
        [("system_prompt", "data.system_prompt"), ("dataset_prompt_column", "data.columns.prompt")];
    draft.set("dataset_name", "data.wrap_plain_prompts", open_r1_keys.iter().any(|(key, _)| trl.has(key)));
    draft.carry(trl, &open_r1_keys);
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
    } else if let shares @ [_, ..] = &Vec::from_iter(trl.take_table("dataset_mixer"))[..] {
        return mixer(shares, trl, draft);
    } else {
        let has_splits = trl
            .keys
            .get("dataset_name")
            .and_then(Value::as_str)
            .is_some_and(|name| !has_data_extension(name));
        let written = has_splits.then(|| trl.take_text("dataset_train_split").unwrap_or("train".into()));
        let split = written.map(|written| split_and_limit(&written, "dataset_train_split", draft));
        if let Some((_, Some(limit))) = split {
            let path = trl.take("dataset_name");
            draft.set("dataset_name", "data.train", json!([{ "path": path, "limit": limit }]));
        }
        draft.carry(trl, &[("dataset_name", "data.train"), ("dataset_config", "data.subset")]);
        if let Some((split, _)) = split {
            draft.set("dataset_train_split", "data.split", split);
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
    let written = entry.shift_remove("split").unwrap_or_default();
    let (split, limit) = split_and_limit(written.as_str().unwrap_or("train"), "datasets.split", draft);
    let mut sources = Vec::new();
    if FORMATS.iter().any(|format| path == *format) {
        let files = entry.shift_remove("data_files").unwrap_or_default();
        let files = files.get(&split).unwrap_or(&files);
        sources = files.as_array().cloned().unwrap_or(vec![files.clone()]);
        match (limit, &mut sources[..]) {
            (Some(limit), [only]) => *only = json!({ "path": only, "limit": limit }),
            (Some(_), _) => {
                draft.lose("datasets.split", "a limit holds for one source, and not across several files")
            }
            (None, _) => {}
        }
    } else {
        let mut source = Map::from_iter([("path".into(), path)]);
        source.extend(entry.shift_remove("name").map(|name| ("subset".into(), name)));
        source.insert("split".into(), split.into());
        source.extend(limit.map(|limit| ("limit".into(), limit.into())));
        sources.push(source.into());
    }
    for key in entry.keys() {
        draft.lose(&format!("datasets.{key}"), "zrl has no such setting");
    }
    sources
}

/// Splits a slice such as `train[:2000]` into its split and its number of rows.
fn split_and_limit(written: &str, source: &str, draft: &mut Draft) -> (String, Option<u64>) {
    let Some((split, slice)) = written.split_once('[') else { return (written.into(), None) };
    let limit =
        slice.trim_start_matches('0').strip_prefix(':').and_then(|end| end.strip_suffix(']')?.parse().ok());
    if limit.is_none() {
        draft.lose(source, "of slices, only the first so many rows carry over, so all of the split is used");
    }
    (split.into(), limit)
}

/// Translates the Alignment Handbook's `dataset_mixer`, which has the share of each data set's rows to train on.
fn mixer(shares: &[(String, Value)], trl: &mut Settings, draft: &mut Draft) {
    let splits = trl.take_list("dataset_splits");
    let split_with = |word: &str| splits.iter().filter_map(Value::as_str).find(|split| split.contains(word));
    let train = |(path, share): &(String, Value)| json!({ "path": path, "split": split_with("train").unwrap_or("train"), "weight": share });
    draft.set("dataset_mixer", "data.train", shares.iter().map(train).collect::<Vec<_>>());
    if let Some(split) = split_with("test") {
        let held_out = |(path, _): &(String, Value)| json!({ "path": path, "split": split });
        draft.set("dataset_splits", "data.eval", shares.iter().map(held_out).collect::<Vec<_>>());
    }
}
