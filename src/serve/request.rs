//! Turns a client's request for a job into recipe keys, and checks them against the server's limits.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::data::is_template_keyword;
use crate::error::{Result, bad_input};
use crate::objective;
use crate::recipe::{Keys, Method, Recipe, dotted};

/// The keys that a job may set. An entry that ends in a dot stands for every key directly below it. None of these
/// keys is a path, and none changes the base model or its placement.
const JOB_KEYS: [&str; 35] = [
    "lora.",
    "dpo.",
    "data.chat_template_kwargs.",
    "data.columns.",
    "data.encoding",
    "data.eval",
    "data.keep_eval_overlap",
    "data.languages",
    "data.max_length",
    "data.min_prompt_length",
    "data.overlong",
    "data.shuffle",
    "data.skip_bad_rows",
    "data.source_prefix",
    "data.system_prompt",
    "data.template",
    "optimizer.betas",
    "optimizer.clip",
    "optimizer.epsilon",
    "optimizer.groups",
    "optimizer.lr",
    "optimizer.min_lr_rate",
    "optimizer.schedule",
    "optimizer.warmup",
    "optimizer.weight_decay",
    "train.batch_size",
    "train.dropout",
    "train.epochs",
    "train.eval_every",
    "train.eval_on_start",
    "train.health_check",
    "train.last_layers",
    "train.max_steps",
    "train.router_aux_loss",
    "train.seed",
];
/// The keys that a job cannot set but still stores, because its run could not be resumed if they changed.
const FIXED_KEYS: [&str; 2] = ["train.freeze", "train.precision"];
/// The keys that a job takes over from the job whose adapter it starts from.
const INHERITED_KEYS: [&str; 4] = ["lora.rank", "lora.alpha", "lora.rslora", "data.template"];
const MAX_SUFFIX_LEN: usize = 64;

/// The JSON body of `POST /v1/fine_tuning/jobs`: OpenAI's fields, and zrl's own `settings`.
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
    /// The deprecated place for hyperparameters, which counts only if `method` has none.
    hyperparameters: Option<Hyperparameters>,
    integrations: Option<Vec<Value>>,
    /// Recipe keys, given as nested objects or with dotted names.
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

/// OpenAI's hyperparameters. Each is a number, or "auto" for the value in the server's recipe.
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

    /// Returns the job's settings and its learning-rate multiplier, which the settings already include. `parent` has
    /// the settings of the job whose adapter this one starts from.
    pub fn resolve(&self, server: &Recipe, parent: Option<&Keys>) -> Result<(Keys, f64)> {
        self.check_suffix_and_integrations()?;
        let requested = self.requested_keys()?;
        let multiplier = self.learning_rate_multiplier()?;

        let changes = self.recipe_changes(server, parent, requested);
        let (mut recipe, _) = objective::resolve(self.method(), server.with(&changes)?)?;
        let optimizer = &mut recipe.optimizer;
        let group_rates = optimizer.groups.iter_mut().map(|group| &mut group.lr);
        for lr in group_rates.chain([&mut optimizer.lr]).flatten() {
            *lr *= multiplier;
        }
        check_limits(&recipe, server)?;

        let mut settings = recipe.keys();
        settings.retain(|key, _| is_job_key(key) || FIXED_KEYS.contains(&key.as_str()));
        if self.validation_file.is_some() {
            settings.remove("data.eval");
        }
        Ok((settings, multiplier))
    }

    /// Returns the keys that turn the server's recipe into this job's. A null value unsets a key.
    fn recipe_changes(&self, server: &Recipe, parent: Option<&Keys>, mut requested: Keys) -> Keys {
        let mut changes = server.lora.clone().unwrap_or_default().resolved();
        let mut unset = vec!["train.keep_best", "output.report_to", "output.push_to_hub"];
        if let Some(parent) = parent {
            for key in INHERITED_KEYS {
                if let Some(value) = parent.get(key) {
                    changes.insert(key.into(), value.clone());
                }
            }
            unset.push("lora.targets");
        }
        if requested.contains_key("train.epochs") {
            unset.push("train.max_steps");
        }
        if self.validation_file.is_some() {
            // This placeholder lets the recipe be checked. The real path is filled in when the job starts.
            requested.insert("data.eval".into(), json!("validation_file"));
        } else if !requested.get("data.eval").unwrap_or(&json!(server.data.eval)).is_f64() {
            // A job may hold out a fraction of its own data, but never uses the server's evaluation files.
            unset.extend(["data.eval", "train.eval_every", "train.eval_on_start"]);
        }

        changes.extend(unset.into_iter().map(|key| (key.into(), Value::Null)));
        changes.extend(requested);
        changes
    }

    fn check_suffix_and_integrations(&self) -> Result<()> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        if let Some(suffix) = &self.suffix
            && (suffix.len() > MAX_SUFFIX_LEN || !suffix.chars().all(is_plain))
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

    /// Returns the recipe keys that the request sets, through `settings` or through OpenAI's fields.
    fn requested_keys(&self) -> Result<Keys> {
        let mut keys = dotted(self.settings.clone().unwrap_or_default().into());
        if let Some(key) = keys.keys().find(|key| !is_job_key(key)) {
            let allowed = JOB_KEYS.map(|key| key.trim_end_matches('.')).join(", ");
            bad_input!("a job cannot set {key}. It can set {allowed}");
        }
        if let Some(eval) = keys.get("data.eval")
            && (self.validation_file.is_some() || !(eval.is_f64() || eval.is_null()))
        {
            bad_input!("data.eval must be a fraction, and cannot be combined with a validation_file");
        }
        if keys.get("data.template").is_some_and(|name| !is_builtin_template(name)) {
            bad_input!(
                "data.template must be \"auto\", \"chat\" or \"none\", or a bundled one such as \"chatml\""
            );
        }

        let openai_fields = [
            ("train.epochs", self.hyperparameter(|all| &all.n_epochs)),
            ("train.batch_size", self.hyperparameter(|all| &all.batch_size)),
            ("dpo.beta", self.hyperparameter(|all| &all.beta)),
            ("train.seed", self.seed.map(Value::from)),
        ];
        for (key, value) in openai_fields {
            let Some(value) = value else { continue };
            if keys.get(key).is_some_and(|in_settings| *in_settings != value) {
                bad_input!("{key} is given twice, with different values");
            }
            keys.insert(key.into(), value);
        }
        Ok(keys)
    }

    fn learning_rate_multiplier(&self) -> Result<f64> {
        let Some(value) = self.hyperparameter(|all| &all.learning_rate_multiplier) else { return Ok(1.0) };
        match value.as_f64() {
            Some(multiplier) if multiplier > 0.0 && multiplier <= 1e4 => Ok(multiplier),
            _ => bad_input!("learning_rate_multiplier must be \"auto\", or more than 0 and at most 10000"),
        }
    }

    /// Returns the hyperparameter that `field` selects, or `None` if it is absent or "auto".
    fn hyperparameter(&self, field: fn(&Hyperparameters) -> &Option<Value>) -> Option<Value> {
        let options = match &self.method {
            Some(MethodRequest::Supervised { supervised }) => supervised.as_ref(),
            Some(MethodRequest::Dpo { dpo }) => dpo.as_ref(),
            None => None,
        };
        let in_method = options.and_then(|options| options.hyperparameters.as_ref());
        let hyperparameters = in_method.or(self.hyperparameters.as_ref())?;
        field(hyperparameters).clone().filter(|value| value != "auto")
    }
}

/// Returns whether a value of `data.template` is a keyword or a bundled template. Any other value names a file on
/// the server, or a model that it would have to download.
pub(super) fn is_builtin_template(name: &Value) -> bool {
    name.as_str().is_some_and(is_template_keyword)
}

fn is_job_key(key: &str) -> bool {
    JOB_KEYS.iter().any(|allowed| {
        if allowed.ends_with('.') {
            key.strip_prefix(allowed).is_some_and(|name| !name.is_empty() && !name.contains('.'))
        } else {
            key == *allowed
        }
    })
}

/// Rejects a job that exceeds one of the server's limits.
fn check_limits(job: &Recipe, server: &Recipe) -> Result<()> {
    let train = &job.train;
    let limits = &server.serve;
    let rank = job.lora.as_ref().and_then(|lora| lora.rank).unwrap_or(0);
    let saved_modules = |recipe: &Recipe| {
        recipe.lora.as_ref().and_then(|lora| lora.modules_to_save.clone()).unwrap_or_default()
    };
    if saved_modules(job) != saved_modules(server) {
        bad_input!(
            "a job cannot set lora.modules_to_save, since whole modules would pass any limit on an adapter's size"
        );
    }
    let experts =
        |recipe: &Recipe| serde_json::json!(recipe.lora.as_ref().map(|lora| &lora.target_parameters));
    if experts(job) != experts(server) {
        bad_input!(
            "a job cannot set lora.target_parameters, since an update for each expert would pass serve.max_rank"
        );
    }
    let tokens =
        job.lora.as_ref().and_then(|lora| lora.train_tokens.as_ref()?.0.as_ref()).map_or(0, Vec::len);
    let max_length = |recipe: &Recipe| recipe.data.max_length.0.map_or(f64::INFINITY, |most| most as f64);
    let amounts = [
        ("the length of lora.train_tokens", tokens as f64, "serve.max_rank", limits.max_rank as f64),
        ("lora.rank", rank as f64, "serve.max_rank", limits.max_rank as f64),
        ("train.batch_size", train.batch_size as f64, "serve.max_batch_size", limits.max_batch_size as f64),
        ("train.epochs", train.epochs, "serve.max_epochs", limits.max_epochs),
        ("train.max_steps", train.max_steps.unwrap_or(0) as f64, "serve.max_steps", limits.max_steps as f64),
        ("data.max_length", max_length(job), "the server's own", max_length(server)),
    ];
    for (key, amount, limit_name, limit) in amounts {
        if amount > limit {
            bad_input!("{key} is {amount}, and the limit is {limit} ({limit_name})");
        }
    }
    Ok(())
}
