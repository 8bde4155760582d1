//! Finds the tokenizer that goes with a model, and grows the model by the tokens that are added to it.

use serde_json::Value;

use super::ModelSource;
use super::hf::config::text_config;
use crate::data::{Tokenizer, read_templates};
use crate::error::{Result, bad_input};
use crate::reporter::Reporter;

impl ModelSource {
    /// Loads the tokenizer and the chat template that the model was last trained with, which may be its adapter's.
    pub(crate) fn load_tokenizer(&self, report: &dyn Reporter) -> Result<Tokenizer> {
        // An adapter's folder has no config.json, so the base's family must be passed on.
        let family = if self.has_adapters_tokenizer() { self.family() } else { "" };
        let mut tokenizer = Tokenizer::load(self.tokenizer_repo(), family, report)?;
        // An adapter may bring a template without a tokenizer, or a tokenizer without a template.
        if let Some(adapter) = self.adapter_repo().filter(|_| self.tokenizer.is_none()) {
            let own = read_templates(adapter, report)?;
            tokenizer.templates = if own.is_empty() { read_templates(&self.repo, report)? } else { own };
        }
        tokenizer.add_tokens(&self.added_tokens)?;
        tokenizer.context = context_length(text_config(&self.config));
        Ok(if self.spec.has_encoder() { tokenizer.for_an_encoder() } else { tokenizer })
    }

    /// Returns this model with `texts` added to its tokenizer, and a row for each in its embedding and its head.
    pub(crate) fn with_added_tokens(self, texts: &[String], report: &dyn Reporter) -> Result<Self> {
        if texts.is_empty() {
            return Ok(self);
        }
        let mut tokenizer = self.load_tokenizer(report)?;
        // A token that the tokenizer has but the embedding lacks, as a pad token may be, gets its row too.
        let first_new = tokenizer.size().min(self.spec.vocabulary);
        tokenizer.add_tokens(texts)?;
        let new_tokens = first_new..tokenizer.size();
        if !new_tokens.is_empty() && self.adapter.is_some() {
            bad_input!(
                "model.add_tokens has tokens for which model.adapter has no rows. Merge the adapter with \
                 `zrl export --merge`, and add them to the result"
            );
        }
        Ok(Self { added_tokens: texts.into(), ..self.with_new_rows(new_tokens)? })
    }
}

/// Returns `max_position_embeddings`, or the length to which RoPE's scaling stretches the context if that is more. Qwen's
/// users turn YaRN on and leave that key as it is.
fn context_length(config: &Value) -> Option<usize> {
    let stated = config["max_position_embeddings"].as_f64()?;
    let stretched = |scaling: &Value| {
        Some(
            scaling["factor"].as_f64()?
                * scaling["original_max_position_embeddings"].as_f64().unwrap_or(stated),
        )
    };
    let lengths = [&config["rope_scaling"], &config["rope_parameters"]].into_iter().filter_map(stretched);
    Some(lengths.fold(stated, f64::max) as usize).filter(|&length| length >= 2)
}
