//! A model's tokenizer, put together from its files as transformers does it.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use crate::error::{AtPath, Result};
use crate::hub::Repo;
use crate::reporter::Reporter;
use crate::storage::{fingerprint, read_json, read_text};

/// For these families transformers ignores the class that tokenizer_config.json names.
const FAMILIES_WITHOUT_REBUILD: [&str; 3] = ["mistral", "mixtral", "phi3"];

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Such as `eos_token`. Templates read them.
    pub(in crate::data) named_tokens: BTreeMap<String, String>,
    pub(super) special_tokens: Vec<String>,
    /// What it puts before any text, such as BOS.
    prefix_ids: Vec<u32>,
    /// By name: `default`, and perhaps `tool_use`.
    pub(in crate::data) templates: BTreeMap<String, String>,
    /// Prompts and answers are separate texts, each with the tokens that the tokenizer puts around one.
    pub(in crate::data) is_encoder_decoder: bool,
    pub fingerprint: String,
}

impl Tokenizer {
    pub fn default_template(&self) -> Option<&str> {
        self.templates.get("default").map(String::as_str)
    }

    /// `family` is the model's type, for a folder that has no config.json to say so.
    pub fn load(repo: &Repo, family: &str, report: &dyn Reporter) -> Result<Self> {
        let optional = |name| repo.find(name, report)?.map_or(Ok(Value::Null), |path| read_json(&path));
        let (config, older_names) =
            (optional("tokenizer_config.json")?, optional("special_tokens_map.json")?);
        let path = repo.require("tokenizer.json", report)?;
        let mut definition: Value = read_json(&path)?;
        if !definition["model"].is_object() {
            return Err("it defines no tokenizer").reading(&path);
        }
        let model_config = optional("config.json").unwrap_or_default();
        let is_rebuilt =
            !FAMILIES_WITHOUT_REBUILD.contains(&model_config["model_type"].as_str().unwrap_or(family));
        let mut named_tokens =
            if is_rebuilt { apply_class(&mut definition, &config) } else { BTreeMap::new() };
        // The older file counts only where the newer one has no list of added tokens.
        let sources = [Some(&config), config["added_tokens_decoder"].is_null().then_some(&older_names)];
        for (name, value) in sources.into_iter().flatten().filter_map(Value::as_object).flatten() {
            match value.as_str().or(value["content"].as_str()) {
                Some(token) if name.ends_with("_token") => {
                    drop(named_tokens.insert(name.clone(), token.into()))
                }
                _ => drop(named_tokens.remove(name)),
            }
        }

        let text = definition.to_string();
        // The crate panics on some damaged parts.
        let parsed = std::panic::catch_unwind(|| text.parse::<tokenizers::Tokenizer>());
        let mut inner = parsed.map_err(|_| "it is damaged").reading(&path)?.reading(&path)?;
        inner.with_padding(None).with_truncation(None).reading(&path)?;
        let added = added_tokens(&inner, &config, &named_tokens);
        let fingerprint = fingerprint(&(&text, &named_tokens, &added));
        inner.add_tokens(added).reading(&path)?;
        let probe = inner.encode_fast("a", true).reading(&path)?;
        let prefix_ids =
            probe.get_ids().iter().zip(probe.get_special_tokens_mask()).take_while(|(_, added)| **added == 1);
        let special = inner
            .get_added_tokens_decoder()
            .into_values()
            .filter(|token| token.special && !token.content.is_empty());
        Ok(Self {
            prefix_ids: prefix_ids.map(|(id, _)| *id).collect(),
            special_tokens: special.map(|token| token.content).collect(),
            templates: templates(repo, &config, report)?,
            inner,
            named_tokens,
            is_encoder_decoder: false,
            fingerprint,
        })
    }

    pub fn for_an_encoder(self) -> Self {
        Self { is_encoder_decoder: true, fingerprint: fingerprint(&(&self.fingerprint, "encoder")), ..self }
    }

    /// With what the tokenizer puts around a text, and one EOS at its end.
    pub(super) fn encode_whole(&self, text: &str) -> Result<Vec<u32>, String> {
        let mut ids = self.inner.encode_fast(text, true).map_err(cannot_tokenise)?.get_ids().to_vec();
        ids.extend(self.eos().filter(|eos| ids.last() != Some(eos)));
        Ok(ids)
    }

    /// The text's own tokens, and no others.
    pub(super) fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        Ok(self.inner.encode_fast(text, false).map_err(cannot_tokenise)?.get_ids().into())
    }

    /// With what the tokenizer puts in front, unless the text has that already.
    pub(super) fn encode_from_start(&self, text: &str) -> Result<Vec<u32>, String> {
        let ids = self.encode(text)?;
        Ok(if ids.starts_with(&self.prefix_ids) { ids } else { [self.prefix_ids.clone(), ids].concat() })
    }

    /// Each token, with its bytes in the text.
    pub(super) fn encode_with_offsets(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>, String> {
        let encoding = self.inner.encode(text, false).map_err(cannot_tokenise)?;
        Ok(encoding
            .get_ids()
            .iter()
            .zip(encoding.get_offsets())
            .map(|(&id, &(start, end))| (id, start..end))
            .collect())
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }

    /// As TRL gives an answer to a reward: without special tokens.
    pub fn decode_completion(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, true).unwrap_or_default()
    }

    /// The token that is this text, by its name in the vocabulary or as it is written.
    pub fn single_token(&self, text: &str) -> Option<u32> {
        let written = || <[u32; 1]>::try_from(self.encode(text).ok()?).ok().map(|[token]| token);
        self.inner.token_to_id(text).or_else(written)
    }

    pub fn eos(&self) -> Option<u32> {
        self.named("eos_token")
    }

    /// As in TRL, it is EOS unless there is one of its own.
    pub fn padding(&self) -> Option<u32> {
        self.named("pad_token").or(self.eos())
    }

    fn named(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.named_tokens.get(name)?)
    }

    pub(in crate::data) fn bos(&self) -> Option<u32> {
        self.prefix_ids.first().copied().or(self.named("bos_token"))
    }

    /// Whether every token that both have has the same id in each.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.inner.get_vocab(false), other.inner.get_vocab(true));
        ours.iter().all(|(token, id)| theirs.get(token) == Some(id))
    }
}

fn cannot_tokenise(error: tokenizers::Error) -> String {
    format!("the text cannot be tokenised: {error}")
}

/// transformers builds some classes of tokenizer from the vocabulary alone, whatever else tokenizer.json says.
/// Returns the class's default names for special tokens.
fn apply_class(definition: &mut Value, config: &Value) -> BTreeMap<String, String> {
    let class = config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast");
    let prefix_space = config["add_prefix_space"].as_bool();
    let (splitter, defaults) = match class {
        "GPT2Tokenizer" => {
            let prefix_space = prefix_space.unwrap_or(false);
            (
                json!({ "type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true }),
                ["<|endoftext|>"; 3],
            )
        }
        "LlamaTokenizer" if definition["model"]["byte_fallback"] == true => {
            let scheme = match (prefix_space, config["legacy"] == true) {
                (Some(false), _) => "never",
                (_, true) => "always",
                (_, false) => "first",
            };
            let splitter =
                json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
            (splitter, ["<s>", "</s>", "<unk>"])
        }
        "T5Tokenizer" => {
            let pieces =
                json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true });
            definition["pre_tokenizer"] =
                json!({ "type": "Sequence", "pretokenizers": [{ "type": "WhitespaceSplit" }, pieces] });
            return BTreeMap::new();
        }
        _ => return BTreeMap::new(),
    };
    definition["normalizer"] = Value::Null;
    definition["pre_tokenizer"] = splitter;
    ["bos_token", "eos_token", "unk_token"]
        .into_iter()
        .zip(defaults)
        .map(|(name, token)| (name.into(), token.into()))
        .collect()
}

/// The tokens that the config adds to those of tokenizer.json, in order of id.
fn added_tokens(
    inner: &tokenizers::Tokenizer,
    config: &Value,
    named: &BTreeMap<String, String>,
) -> Vec<AddedToken> {
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed = listed
        .filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?)));
    let mut tokens: Vec<AddedToken> = listed.collect::<BTreeMap<u32, _>>().into_values().collect();
    let extra = ["additional_special_tokens", "extra_special_tokens"].map(|key| config[key].as_array());
    let extra = extra.into_iter().flatten().flatten().filter_map(Value::as_str);
    for name in named.values().map(String::as_str).chain(extra) {
        if tokens.iter().all(|token| token.content != name) {
            tokens.push(AddedToken::from(name, true));
        }
    }
    let known = inner.get_added_vocabulary().get_vocab();
    tokens.retain(|token| !known.contains_key(&token.content));
    tokens
}

fn templates(repo: &Repo, config: &Value, report: &dyn Reporter) -> Result<BTreeMap<String, String>> {
    let own_file = repo.find("chat_template.jinja", report)?.map(|path| read_text(&path)).transpose()?;
    if let Some(template) = own_file.or(config["chat_template"].as_str().map(Into::into)) {
        return Ok([("default".into(), template)].into());
    }
    if config["chat_template"].is_null() && repo.may_have("chat_template.jinja") {
        report.warn(&format!(
            "no chat template of {} is in the Hub cache, and the Hub cannot be asked for one",
            repo.name()
        ));
    }
    let named = config["chat_template"].as_array().into_iter().flatten();
    Ok(named
        .filter_map(|entry| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into())))
        .collect())
}
