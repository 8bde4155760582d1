//! Loads a model's tokenizer from its files, as transformers does.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::jinja::files::{CHAT_TEMPLATE, TemplateSources, read_templates};
use crate::error::{AtPath, Error, Result};
use crate::hub::Repo;
use crate::pack::image_number;
use crate::reporter::Reporter;
use crate::storage::{fingerprint, read_json};

/// The model families for which transformers ignores the class that tokenizer_config.json names, and uses
/// tokenizer.json as written.
const FAMILIES_WITHOUT_REBUILD: [&str; 11] = [
    "mistral",
    "mixtral",
    "ministral",
    "ministral3",
    "mistral3",
    "phi3",
    "granite",
    "olmo2",
    "olmo3",
    "glm4_moe",
    "glm4_moe_lite",
];

/// This is one of Unicode's noncharacters, which are reserved for a program's own use.
const BREAK: char = '\u{fdd0}';

/// A model's tokenizer, with its special tokens and chat templates.
pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The special tokens by name, such as `eos_token`. Chat templates read them as variables.
    pub(in crate::data) named_tokens: BTreeMap<String, String>,
    pub(super) special_tokens: Vec<String>,
    /// The ids that the tokenizer puts before any text, such as BOS.
    prefix_ids: Vec<u32>,
    /// The sources of the chat templates by name: `default`, and perhaps `tool_use`.
    pub templates: TemplateSources,
    /// The error for a run that wants the model's own template, if there is none at hand but the Hub may have one.
    pub(super) uncached_template: Option<Error>,
    /// Whether prompts and completions are tokenised as separate texts, each with the special tokens that surround
    /// one.
    pub(in crate::data) is_encoder_decoder: bool,
    /// The most tokens in a sequence that the tokenizer's model was made for, if that is known.
    pub context: Option<usize>,
    /// A hash of all that decides how text is tokenised, for the keys of caches.
    pub fingerprint: String,
}

impl Tokenizer {
    pub fn default_template(&self) -> Option<&str> {
        self.templates.get("default").map(String::as_str)
    }

    /// Loads the tokenizer of a folder or Hub repository. `family` is the model's type, which is used if there is no
    /// config.json to give it.
    pub fn load(repo: &Repo, family: &str, report: &dyn Reporter) -> Result<Self> {
        let optional = |name| repo.find(name, report)?.map_or(Ok(Value::Null), |path| read_json(&path));
        let config = optional("tokenizer_config.json")?;
        let special_tokens_map = optional("special_tokens_map.json")?;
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
        override_named_tokens(&mut named_tokens, &config);
        // The older special_tokens_map.json counts only where tokenizer_config.json has no list of added tokens.
        if config["added_tokens_decoder"].is_null() {
            override_named_tokens(&mut named_tokens, &special_tokens_map);
        }

        let text = definition.to_string();
        // The `tokenizers` crate panics on some damaged definitions.
        let parsed = std::panic::catch_unwind(|| text.parse::<tokenizers::Tokenizer>());
        let mut inner = parsed.map_err(|_| "it is damaged").reading(&path)?.reading(&path)?;
        inner.with_padding(None).with_truncation(None).reading(&path)?;
        let added = added_tokens(&inner, &config, &named_tokens);
        let fingerprint = fingerprint(&(&text, &named_tokens, &added));
        inner.add_tokens(added).reading(&path)?;

        // The special tokens that precede a one-letter text precede every text.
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
            templates: read_templates(repo, report)?,
            uncached_template: repo.require_known_absent(CHAT_TEMPLATE).err(),
            inner,
            named_tokens,
            is_encoder_decoder: false,
            context: None,
            fingerprint,
        })
    }

    /// Adds those of `texts` that are not added tokens yet. One that is written as `<|name|>` is special, which hides
    /// it in decoded completions.
    pub fn add_tokens(&mut self, texts: &[String]) -> Result<()> {
        let known = self.inner.get_added_vocabulary().get_vocab();
        let is_special = |text: &str| text.starts_with("<|") && text.ends_with("|>");
        let new = texts.iter().filter(|text| !known.contains_key(*text));
        let new: Vec<_> =
            new.map(|text| AddedToken::from(text, is_special(text)).normalized(false)).collect();
        if !new.is_empty() {
            self.fingerprint = fingerprint(&(&self.fingerprint, &new));
            self.special_tokens
                .extend(new.iter().filter(|token| token.special).map(|token| token.content.clone()));
            self.inner.add_tokens(new).map_err(|error| Error::Input(format!("model.add_tokens: {error}")))?;
        }
        Ok(())
    }

    /// Returns one more than the largest id.
    pub fn size(&self) -> usize {
        let largest_added = self.added_tokens().into_keys().next_back();
        self.inner.get_vocab_size(false).max(largest_added.map_or(0, |id| id as usize + 1))
    }

    pub fn most_bytes_in_a_token(&self) -> usize {
        self.inner.get_vocab(true).keys().map(String::len).max().unwrap_or(1)
    }

    /// Returns the tokens that are matched as wholes before any other tokenising, such as `<|im_start|>`, by id.
    pub fn added_tokens(&self) -> BTreeMap<u32, AddedToken> {
        self.inner.get_added_tokens_decoder().into_iter().collect()
    }

    /// Returns this tokenizer, set up for an encoder-decoder model.
    pub fn for_an_encoder(self) -> Self {
        Self { is_encoder_decoder: true, fingerprint: fingerprint(&(&self.fingerprint, "encoder")), ..self }
    }

    /// Returns the text's ids with the special tokens that the tokenizer puts around a text, and one EOS at the end.
    pub(super) fn encode_whole(&self, text: &str) -> Result<Vec<u32>, String> {
        let mut ids = self.inner.encode_fast(text, true).map_err(cannot_tokenise)?.get_ids().to_vec();
        if let Some(eos) = self.eos()
            && ids.last() != Some(&eos)
        {
            ids.push(eos);
        }
        Ok(ids)
    }

    /// Returns the text's ids, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        Ok(self.inner.encode_fast(text, false).map_err(cannot_tokenise)?.get_ids().into())
    }

    /// Returns `text` with a `BREAK` inside each special token that it holds.
    pub(super) fn with_breaks(&self, text: &str) -> String {
        let text = text.replace(BREAK, "");
        self.special_tokens.iter().fold(text, |text, token| {
            let (first, rest) = token.split_at(token.ceil_char_boundary(1));
            if text.contains(token) { text.replace(token, &format!("{first}{BREAK}{rest}")) } else { text }
        })
    }

    /// Returns the text's ids, of which none spans a `BREAK`. A special token with one inside it is so spelt out as text.
    pub(super) fn encode_between_breaks(&self, text: &str) -> Result<Vec<u32>, String> {
        Ok(text.split(BREAK).map(|part| self.encode(part)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// Returns the text's ids after the tokenizer's prefix, such as BOS, unless the text begins with that already.
    pub fn encode_from_start(&self, text: &str) -> Result<Vec<u32>, String> {
        let ids = self.encode(text)?;
        Ok(if ids.starts_with(&self.prefix_ids) { ids } else { [self.prefix_ids.clone(), ids].concat() })
    }

    /// Returns each token's id, with its range of bytes in the text. A token that would span one of the `boundaries` is
    /// replaced by the tokens of its two parts.
    pub(super) fn encode_with_offsets(
        &self,
        text: &str,
        boundaries: &[usize],
    ) -> Result<Vec<(u32, Range<usize>)>, String> {
        let encoding = self.inner.encode(text, false).map_err(cannot_tokenise)?;
        let mut tokens = Vec::new();
        let mut previous_end = 0;
        for (&id, &(start, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            match boundaries.iter().find(|&&boundary| previous_end < boundary && boundary < end) {
                Some(&boundary) => {
                    for part in [previous_end..boundary, boundary..end] {
                        tokens.extend(
                            self.encode(&text[part.clone()])?.into_iter().map(|id| (id, part.clone())),
                        );
                    }
                }
                None => tokens.push((id, start..end)),
            }
            previous_end = end;
        }
        Ok(tokens)
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }

    /// Does as `decode`, which leaves out the tokens of images, but says how many stand in each place.
    pub fn decode_with_images(&self, ids: &[u32]) -> String {
        let is_image = |&id: &u32| image_number(id).is_some();
        let text = |run: &[u32]| {
            if is_image(&run[0]) { format!("[{} image tokens]", run.len()) } else { self.decode(run) }
        };
        ids.chunk_by(|one, next| is_image(one) == is_image(next)).map(text).collect()
    }

    /// Decodes a completion without its special tokens, as TRL does for a reward function.
    pub fn decode_completion(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, true).unwrap_or_default()
    }

    /// Returns the bytes in which `text` first spells a special token.
    pub(super) fn first_special_token_in(&self, text: &str) -> Option<Range<usize>> {
        let found = self
            .special_tokens
            .iter()
            .filter_map(|token| text.find(token).map(|start| start..start + token.len()));
        found.min_by_key(|bytes| bytes.start)
    }

    pub(super) fn without_special_tokens(&self, text: &str) -> String {
        let present = self.special_tokens.iter().filter(|token| text.contains(*token));
        present.fold(text.into(), |text, token| text.replace(token, ""))
    }

    /// Returns the id of `text` if it is one token, either by its name in the vocabulary or once tokenised.
    pub fn single_token(&self, text: &str) -> Option<u32> {
        let written = || <[u32; 1]>::try_from(self.encode(text).ok()?).ok().map(|[token]| token);
        self.inner.token_to_id(text).or_else(written)
    }

    pub fn eos(&self) -> Option<u32> {
        self.named("eos_token")
    }

    /// Returns the id of the pad token, or else of EOS, as in TRL.
    pub fn padding(&self) -> Option<u32> {
        self.named("pad_token").or(self.eos())
    }

    fn named(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.named_tokens.get(name)?)
    }

    pub fn bos(&self) -> Option<u32> {
        self.prefix_ids.first().copied().or(self.named("bos_token"))
    }

    /// Returns whether every token of this vocabulary, apart from added tokens, has the same id in `other`.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let ours = self.inner.get_vocab(false);
        let theirs = other.inner.get_vocab(true);
        ours.iter().all(|(token, id)| theirs.get(token) == Some(id))
    }
}

fn cannot_tokenise(error: tokenizers::Error) -> String {
    format!("the text cannot be tokenised: {error}")
}

/// Sets each `*_token` that `config` gives as text, and removes each that it gives as anything else, such as null.
fn override_named_tokens(named_tokens: &mut BTreeMap<String, String>, config: &Value) {
    for (name, value) in config.as_object().into_iter().flatten() {
        match value.as_str().or(value["content"].as_str()) {
            Some(token) if name.ends_with("_token") => named_tokens.insert(name.clone(), token.into()),
            _ => named_tokens.remove(name),
        };
    }
}

/// Rewrites `definition` for the classes of tokenizer that transformers builds from the vocabulary alone, whatever
/// else tokenizer.json says. Returns the class's default special tokens, by name.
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

/// Returns the tokens that the config adds to those of tokenizer.json, in order of id.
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
