//! PEFT's adapter_config.json, and zrl's own zrl_adapter.json beside it. A feature that zrl does not implement
//! is rejected by name.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{AtPath, Result, bad_input};
use crate::hub::Repo;
use crate::recipe::Quantize;
use crate::reporter::Silent;
use crate::storage::read_json;

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(in crate::model) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub(in crate::model) const ADAPTER_METADATA: &str = "zrl_adapter.json";
/// The prefix of every tensor name in a PEFT adapter.
pub(super) const PREFIX: &str = "base_model.model.";

/// Keys that do not change what a saved adapter computes. Any other key that zrl does not read must be null,
/// false or empty.
const HARMLESS: [&str; 17] = [
    "lora_dtype",
    "lorap_lr_ratio",
    "lorap_emb_lr",
    "modules_to_tie",
    "peft_type",
    "peft_version",
    "task_type",
    "auto_mapping",
    "inference_mode",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "ensure_weight_tying",
    "eva_config",
    "runtime_config",
];

/// The prefixes of keys with which other trainers record how they made an adapter.
const TRAINERS_NOTES: [&str; 1] = ["unsloth_"];

/// The contents of adapter_config.json.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::model) struct PeftConfig {
    pub base_model_name_or_path: Option<String>,
    pub revision: Option<String>,
    pub r: usize,
    pub lora_alpha: f64,
    #[serde(default)]
    pub lora_dropout: f64,
    #[serde(default)]
    pub use_rslora: bool,
    #[serde(default)]
    pub target_modules: Value,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    /// All other keys, which are checked and then written back unchanged.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl PeftConfig {
    pub fn new(
        r: usize,
        lora_alpha: f64,
        lora_dropout: f64,
        use_rslora: bool,
        modules: BTreeSet<String>,
        has_encoder: bool,
    ) -> Self {
        let fixed = [
            ("peft_type", json!("LORA")),
            ("task_type", json!(if has_encoder { "SEQ_2_SEQ_LM" } else { "CAUSAL_LM" })),
            ("bias", json!("none")),
        ];
        Self {
            base_model_name_or_path: None,
            revision: None,
            r,
            lora_alpha,
            lora_dropout,
            use_rslora,
            target_modules: json!(modules),
            rank_pattern: Some(Map::new()),
            alpha_pattern: Some(Map::new()),
            others: fixed.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        }
    }

    /// Reads and validates an adapter_config.json.
    pub fn read(path: &Path) -> Result<Self> {
        let json: Value = read_json(path)?;
        if json["peft_type"] != "LORA" {
            bad_input!(
                "{}: peft_type is {}, and only \"LORA\" is implemented",
                path.display(),
                json["peft_type"]
            );
        }
        let mut config: Self = serde_path_to_error::deserialize(json).reading(path)?;
        config.check().reading(path)?;
        // PEFT writes `target_modules` from a set, in any order.
        if let Some(names) = config.target_modules.as_array_mut() {
            names.sort_by_key(Value::to_string);
        }
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        let is_implemented = |key: &str, value: &Value| match key {
            "bias" => value == "none",
            "modules_to_save" | "target_parameters" => {
                value.is_null()
                    || value.as_array().is_some_and(|modules| modules.iter().all(Value::is_string))
            }
            "trainable_token_indices" => true,
            _ if TRAINERS_NOTES.iter().any(|prefix| key.starts_with(prefix)) => true,
            // The other ways to initialise an adapter change the base as well.
            "init_lora_weights" => {
                value.is_boolean() || ["gaussian", "eva", "orthogonal"].iter().any(|word| value == word)
            }
            _ => HARMLESS.contains(&key) || [json!(null), json!(false), json!([]), json!({})].contains(value),
        };
        if let Some((key, value)) = self.others.iter().find(|(key, value)| !is_implemented(key, value)) {
            return Err(format!("{key} = {value} is not implemented"));
        }

        for (pattern, value) in [&self.rank_pattern, &self.alpha_pattern].into_iter().flatten().flatten() {
            if matcher(pattern).is_none() || value.as_f64().is_none_or(|number| number <= 0.0) {
                return Err(format!("{pattern} = {value} is not a pattern with a positive number"));
            }
        }

        if self.r == 0 || !(0.0..1.0).contains(&self.lora_dropout) {
            return Err("r must be at least 1, and lora_dropout at least 0 and below 1".into());
        }
        self.check_dropout()
    }

    pub fn check_dropout(&self) -> Result<(), String> {
        if self.lora_dropout > 0.0 && !self.target_parameters().is_empty() {
            return Err(
                "as in PEFT, an adapter on experts or routers can have no dropout. Set the dropout to 0, or for a new adapter \
                 lora.target_parameters = [] to leave them as they are".into()
            );
        }
        Ok(())
    }

    /// Returns the names, or their ends, of the tensors that are adapted as parameters and not as modules.
    pub fn target_parameters(&self) -> BTreeSet<&str> {
        let listed = self.others.get("target_parameters").and_then(Value::as_array).into_iter().flatten();
        listed.filter_map(Value::as_str).collect()
    }

    pub fn targets_parameter(&self, name: &str) -> bool {
        let is_end = |target: &str| {
            name.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        self.target_parameters().into_iter().any(is_end)
    }

    pub fn set_target_parameters(&mut self, names: BTreeSet<String>) {
        if !names.is_empty() {
            self.others.insert("target_parameters".into(), json!(names));
        }
    }

    /// Returns whether the adapter belongs to a reward model, and so also holds the score head.
    pub fn classifies(&self) -> bool {
        self.others.get("task_type").is_some_and(|task| task == "SEQ_CLS")
    }

    /// Marks the adapter as a reward model's, with the score head among its saved modules.
    pub fn make_classifier(&mut self) {
        self.others.insert("task_type".into(), json!("SEQ_CLS"));
        let mut modules = self.modules_to_save();
        modules.push("score".into());
        self.set_modules_to_save(&modules);
    }

    /// Returns the modules that are trained in full, other than a reward model's head.
    pub fn modules_to_save(&self) -> Vec<String> {
        let listed = self.others.get("modules_to_save").and_then(Value::as_array).into_iter().flatten();
        let mut modules: Vec<String> = listed.filter_map(|module| Some(module.as_str()?.into())).collect();
        modules.retain(|module| module != "score" && module != "classifier");
        modules.sort();
        modules
    }

    pub fn set_modules_to_save(&mut self, modules: &[String]) {
        if !modules.is_empty() {
            self.others.insert("modules_to_save".into(), json!(modules));
        }
    }

    /// Takes a module out of the saved modules and the trainable tokens.
    pub fn forget_module(&mut self, module: &str) {
        if let Some(Value::Array(modules)) = self.others.get_mut("modules_to_save") {
            modules.retain(|saved| saved != module);
        }
        if let Some(Value::Object(by_module)) = self.others.get_mut("trainable_token_indices") {
            by_module.shift_remove(module);
        }
    }

    /// Returns whether a saved embedding and a saved head are to stay one parameter.
    pub fn ties_saved_modules(&self) -> bool {
        self.others.get("ensure_weight_tying").is_some_and(|ties| ties == true)
    }

    pub fn trainable_token_indices(&self) -> &Value {
        self.others.get("trainable_token_indices").unwrap_or_default()
    }

    pub fn set_trainable_token_indices(&mut self, indices: Value) {
        self.others.insert("trainable_token_indices".into(), indices);
    }

    pub fn remove_trainable_token_indices(&mut self) {
        self.others.shift_remove("trainable_token_indices");
    }

    /// Returns the tokens that have a trained row in any embedding matrix or LM head.
    pub fn trained_tokens(&self) -> BTreeSet<u32> {
        let indices = self.trainable_token_indices();
        let lists = indices.as_object().map_or(vec![indices], |by_module| by_module.values().collect());
        lists
            .into_iter()
            .filter_map(Value::as_array)
            .flatten()
            .filter_map(|id| id.as_u64()?.try_into().ok())
            .collect()
    }

    /// Doubles the rank of the experts' `gate_up_proj`, which stands for two layers, and multiplies its alpha by `alpha_factor`.
    pub fn join_gate_and_up(&mut self, alpha_factor: f64) {
        let pattern = r".*\.experts\.gate_up_proj";
        self.rank_pattern.get_or_insert_default().insert(pattern.into(), (2 * self.r).into());
        self.alpha_pattern
            .get_or_insert_default()
            .insert(pattern.into(), (alpha_factor * self.lora_alpha).into());
    }

    pub fn has_patterns(&self) -> bool {
        [&self.rank_pattern, &self.alpha_pattern].into_iter().flatten().any(|patterns| !patterns.is_empty())
    }

    /// Returns a module's LoRA rank, taking `rank_pattern` into account.
    pub fn rank_of(&self, module: &str) -> usize {
        pattern_value(&self.rank_pattern, module).map_or(self.r, |rank| rank.ceil() as usize)
    }

    /// Returns a module's `alpha / rank`, or `alpha / sqrt(rank)` with rsLoRA.
    pub fn scale_of(&self, module: &str) -> f64 {
        let rank = self.rank_of(module) as f64;
        pattern_value(&self.alpha_pattern, module).unwrap_or(self.lora_alpha)
            / if self.use_rslora { rank.sqrt() } else { rank }
    }

    pub fn to_json(&self) -> Value {
        let mut json = json!(self);
        // Readers such as vLLM require `lora_alpha` to be an integer.
        if self.lora_alpha.fract() == 0.0 {
            json["lora_alpha"] = json!(self.lora_alpha as i64);
        }
        json
    }
}

/// Returns the value of the first pattern that matches the end of the module's name.
fn pattern_value(patterns: &Option<Map<String, Value>>, module: &str) -> Option<f64> {
    let matches = |pattern: &str| matcher(pattern).is_some_and(|matcher| matcher.is_match(module));
    patterns.iter().flatten().find(|(pattern, _)| matches(pattern))?.1.as_f64()
}

fn matcher(pattern: &str) -> Option<Regex> {
    Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok()
}

/// The contents of zrl_adapter.json, which holds the facts that PEFT's files have no key for.
#[derive(Serialize, Deserialize)]
pub(in crate::model) struct AdapterMetadata {
    format: u64,
    /// The quantisation of the base while the adapter was trained.
    pub quantize: Quantize,
    pub base_fingerprint: Option<String>,
    /// The padding token, which a reward model skips when it looks for the last token to score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub padding: Option<u32>,
    /// The ids of the tokens that were added to the base's vocabulary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_tokens: Option<Range<usize>>,
}

impl AdapterMetadata {
    const FORMAT: u64 = 1;

    pub fn new(quantize: Quantize, padding: Option<u32>, new_tokens: Option<Range<usize>>) -> Self {
        Self { format: Self::FORMAT, quantize, base_fingerprint: None, padding, new_tokens }
    }

    /// Reads an adapter's zrl_adapter.json. Returns `None` for an adapter that zrl did not train.
    pub fn of(adapter: &Repo) -> Result<Option<Self>> {
        let Some(path) = adapter.find(ADAPTER_METADATA, &Silent)? else { return Ok(None) };
        match read_json::<Self>(&path)? {
            metadata if metadata.format > Self::FORMAT => bad_input!("{} needs a newer zrl", path.display()),
            metadata => Ok(Some(metadata)),
        }
    }
}
