//! From what a client asks for to a job's recipe keys, within the server's limits.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Result, bad_input};
use crate::recipe::{Keys, Method, Recipe, dotted};

/// The keys that a job may set, by their start. None of them is a path, and none moves the base.
const JOB_KEYS: [&str; 28] = [
    "lora.",
    "dpo.",
    "data.columns.",
    "data.eval",
    "data.languages",
    "data.max_length",
    "data.min_prompt_length",
    "data.overlong",
    "data.shuffle",
    "data.skip_bad_rows",
    "data.source_prefix",
    "data.template",
    "optimizer.betas",
    "optimizer.clip",
    "optimizer.epsilon",
    "optimizer.groups",
    "optimizer.lr",
    "optimizer.schedule",
    "optimizer.warmup",
    "optimizer.weight_decay",
    "train.batch_size",
    "train.dropout",
    "train.epochs",
    "train.eval_every",
    "train.last_layers",
    "train.max_steps",
    "train.router_aux_loss",
    "train.seed",
];
/// A job cannot set these, but they are part of what makes its run the same run.
const FIXED_KEYS: [&str; 2] = ["train.freeze", "train.precision"];
const INHERITED_KEYS: [&str; 4] = ["lora.rank", "lora.alpha", "lora.rslora", "data.template"];
const MAX_SUFFIX_LEN: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct JobRequest {
    pub model: String,
    pub training_file: String,
    pub validation_file: Option<String>,
    pub suffix: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    seed: Option<u64>,
    method: Option<MethodRequest>,
    /// The older place for them.
    hyperparameters: Option<Hyperparameters>,
    integrations: Option<Vec<Value>>,
    /// Recipe keys, nested or dotted.
    settings: Option<serde_json::Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
enum MethodRequest {
    Supervised { supervised: Option<MethodOptions> },
    Dpo { dpo: Option<MethodOptions> },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MethodOptions {
    hyperparameters: Option<Hyperparameters>,
}

/// Each is a number or "auto".
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Hyperparameters {
    n_epochs: Option<Value>,
    batch_size: Option<Value>,
    learning_rate_multiplier: Option<Value>,
    beta: Option<Value>,
}

impl JobRequest {
    pub fn method(&self) -> Method {
        if matches!(self.method, Some(MethodRequest::Dpo { .. })) { Method::Dpo } else { Method::Sft }
    }

    /// The job's settings and its multiplier of the learning rate. `parent` has those of the adapter it starts from.
    pub fn resolve(&self, server: &Recipe, parent: Option<&Keys>) -> Result<(Keys, f64)> {
        self.check_extras()?;
        let (mut requested_keys, multiplier) = self.requested_keys()?;
        let mut changes = server.lora.clone().unwrap_or_default().resolved();
        changes.extend(
            parent
                .into_iter()
                .flatten()
                .filter(|(key, _)| INHERITED_KEYS.contains(&key.as_str()))
                .map(|(key, value)| (key.clone(), value.clone())),
        );
        let mut unset = |keys: &[&str]| changes.extend(keys.iter().map(|key| ((*key).into(), Value::Null)));
        unset(&["train.keep_best"]);
        if parent.is_some() {
            unset(&["lora.targets"]);
        }
        if requested_keys.contains_key("train.epochs") {
            unset(&["train.max_steps"]);
        }
        if self.validation_file.is_some() {
            requested_keys.insert("data.eval".into(), json!("validation_file"));
        } else if !requested_keys.get("data.eval").unwrap_or(&json!(server.data.eval)).is_f64() {
            unset(&["data.eval", "train.eval_every"]);
        }
        changes.extend(requested_keys);
        let mut recipe = server.with(&changes)?.resolved_for(self.method())?;
        let rates =
            recipe.optimizer.groups.iter_mut().map(|group| &mut group.lr).chain([&mut recipe.optimizer.lr]);
        rates.flatten().for_each(|lr| *lr *= multiplier);
        check_limits(&recipe, server)?;
        let mut settings = recipe.keys();
        settings.retain(|key, _| is_job_key(key) || FIXED_KEYS.contains(&key.as_str()));
        if self.validation_file.is_some() {
            settings.remove("data.eval");
        }
        Ok((settings, multiplier))
    }

    fn check_extras(&self) -> Result<()> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        if self
            .suffix
            .as_ref()
            .is_some_and(|suffix| suffix.len() > MAX_SUFFIX_LEN || !suffix.chars().all(is_plain))
        {
            bad_input!(
                "suffix may have up to {MAX_SUFFIX_LEN} letters, digits, dots, dashes and underscores"
            );
        }
        if self.integrations.as_ref().is_some_and(|integrations| !integrations.is_empty()) {
            bad_input!("integrations are not implemented");
        }
        Ok(())
    }

    fn requested_keys(&self) -> Result<(Keys, f64)> {
        let mut requested_keys = dotted(self.settings.clone().unwrap_or_default().into());
        if let Some(key) = requested_keys.keys().find(|key| !is_job_key(key)) {
            bad_input!(
                "a job cannot set {key}. It can set {}",
                JOB_KEYS.map(|key| key.trim_end_matches('.')).join(", ")
            );
        }
        if requested_keys
            .get("data.eval")
            .is_some_and(|eval| self.validation_file.is_some() || !(eval.is_f64() || eval.is_null()))
        {
            bad_input!("data.eval must be a fraction, and cannot go with a validation_file");
        }
        if requested_keys.get("data.template").is_some_and(|name| !is_builtin_template(name)) {
            bad_input!("data.template must be \"auto\", \"chat\" or \"none\"");
        }
        let tuning = self.method.as_ref().and_then(
            |(MethodRequest::Supervised { supervised: own } | MethodRequest::Dpo { dpo: own })| own.as_ref(),
        );
        let given =
            tuning.and_then(|tuning| tuning.hyperparameters.as_ref()).or(self.hyperparameters.as_ref());
        let number = |pick: fn(&Hyperparameters) -> &Option<Value>| {
            given.and_then(|given| pick(given).clone()).filter(|value| value != "auto")
        };
        let named = [
            ("train.epochs", number(|given| &given.n_epochs)),
            ("train.batch_size", number(|given| &given.batch_size)),
            ("dpo.beta", number(|given| &given.beta)),
            ("train.seed", self.seed.map(Value::from)),
        ];
        for (key, value) in named.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            if requested_keys.insert(key.into(), value.clone()).is_some_and(|other| other != value) {
                bad_input!("{key} is given twice, with different values");
            }
        }
        match number(|given| &given.learning_rate_multiplier).map_or(Some(1.0), |value| value.as_f64()) {
            Some(multiplier) if multiplier > 0.0 && multiplier <= 1e4 => Ok((requested_keys, multiplier)),
            _ => bad_input!("learning_rate_multiplier must be \"auto\", or more than 0 and at most 10000"),
        }
    }
}

/// Anything else is one of the server's files.
pub(super) fn is_builtin_template(name: &Value) -> bool {
    ["auto", "chat", "none"].iter().any(|word| name == word)
}

fn is_job_key(key: &str) -> bool {
    JOB_KEYS.iter().any(|start| {
        key.strip_prefix(start)
            .is_some_and(|rest| rest.is_empty() != start.ends_with('.') && !rest.contains('.'))
    })
}

fn check_limits(job: &Recipe, server: &Recipe) -> Result<()> {
    let (train, limits) = (&job.train, &server.serve);
    let rank = job.lora.as_ref().and_then(|lora| lora.rank).unwrap_or(0);
    let amounts = [
        ("lora.rank", rank as f64, "serve.max_rank", limits.max_rank as f64),
        ("train.batch_size", train.batch_size as f64, "serve.max_batch_size", limits.max_batch_size as f64),
        ("train.epochs", train.epochs, "serve.max_epochs", limits.max_epochs),
        ("train.max_steps", train.max_steps.unwrap_or(0) as f64, "serve.max_steps", limits.max_steps as f64),
        ("data.max_length", job.data.max_length as f64, "the server's own", server.data.max_length as f64),
    ];
    match amounts.into_iter().find(|(_, amount, _, limit)| amount > limit) {
        Some((key, amount, name, limit)) => {
            bad_input!("{key} is {amount}, and the limit is {limit} ({name})")
        }
        None => Ok(()),
    }
}
