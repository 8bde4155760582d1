//! Decides what a recipe trains of a model: all of it or an adapter, and which tokens' rows.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::lora::targets::Targets;
use super::{Adapter, ModelSource};
use crate::error::{Result, bad_input};
use crate::old_runs::OldRule;
use crate::recipe::{Init, LoraSettings, Patterns, Quantize, Recipe, TokenName};
use crate::reporter::{Reporter, Silent};

/// A row with no element larger than this was never trained. Some bases hold 1e-21 in place of zero.
const ZERO: f64 = 1e-12;

impl ModelSource {
    /// Returns this model as `recipe` trains it: with a new adapter if the recipe asks for one, and with the chosen
    /// parameters frozen. `untrained_tokens` are those whose rows `lora.train_tokens = "auto"` takes beside new ones.
    pub(crate) fn for_training(&self, recipe: &Recipe, untrained_tokens: &BTreeSet<u32>) -> Result<Self> {
        self.refuse_tower_patterns(recipe)?;
        let first_stage = self.base.first_of_last_layers(recipe.train.last_layers)?;
        let adapter = match (self.adapter.clone(), &recipe.lora) {
            (Some(saved), Some(settings)) => {
                let listed = self.listed_tokens(settings)?.unwrap_or_default();
                Some(saved.continued(&self.base, settings, first_stage, &listed)?)
            }
            (None, Some(settings)) => {
                let automatic =
                    || if self.base.has_encoder() { BTreeSet::new() } else { untrained_tokens.clone() };
                let mut tokens = self.listed_tokens(settings)?.unwrap_or_else(automatic);
                // The base has no rows for new tokens, so PEFT can get them only from the adapter.
                tokens.extend(self.new_tokens().map(|token| token as u32));
                let targets =
                    Targets::choose(&self.base, settings, !recipe.release.keeps(OldRule::LinearTargets))?;
                Some(Adapter::new(&self.base, settings, targets, first_stage, &tokens, recipe.train.seed)?)
            }
            (None, None) if self.quantize != Quantize::None => {
                bad_input!(
                    "quantised weights cannot be trained: add a [lora] section, or remove model.quantize"
                )
            }
            (saved, None) => saved,
        };

        let mut source = self.adapted(adapter);
        if source.adapter.is_none() {
            source = source.dequantized();
        }
        Rc::make_mut(&mut source.spec).freeze(&recipe.train.freeze, first_stage)?;
        Ok(source)
    }

    /// Such a pattern would otherwise be refused for matching nothing, with no word of the reason.
    fn refuse_tower_patterns(&self, recipe: &Recipe) -> Result<()> {
        let Some(images) = &self.base.images else { return Ok(()) };
        let of_lora = recipe.lora.iter().flat_map(|lora| {
            let targets = lora.targets.iter().flat_map(Patterns::written);
            targets.chain(lora.modules_to_save.iter().flatten().map(String::as_str))
        });
        let of_groups = recipe.optimizer.groups.iter().flat_map(|group| group.params.written());
        let names_tower =
            |pattern: &&str| pattern.split(['.', '*']).any(|part| images.modules.contains(&part));
        match of_lora.chain(of_groups).chain(recipe.train.freeze.written()).find(names_tower) {
            Some(pattern) => bad_input!(
                "`{pattern}` names the vision tower or its projector, which zrl always keeps frozen. Remove it from the recipe"
            ),
            None => Ok(()),
        }
    }

    /// Returns this model with no token rows in its new adapter.
    pub(crate) fn without_token_rows(&self) -> Result<Self> {
        match self.adapter.clone() {
            Some(adapter) if adapter.saved.is_none() && !adapter.config.trained_tokens().is_empty() => {
                Ok(self.adapted(Some(adapter.without_token_rows(&self.base)?)))
            }
            _ => Ok(self.clone()),
        }
    }

    /// Refuses an optimizer group that matches no trained parameter.
    pub(crate) fn check_groups(&self, recipe: &Recipe) -> Result<()> {
        let trained: Vec<_> = self.spec.unfrozen().map(|param| param.name.as_str()).collect();
        for group in &recipe.optimizer.groups {
            group.params.require_used("optimizer.groups", "trained parameter", &trained)?;
        }
        Ok(())
    }

    /// Returns the ids of the tokens that `lora.train_tokens` lists, or `None` if it is "auto".
    fn listed_tokens(&self, settings: &LoraSettings) -> Result<Option<BTreeSet<u32>>> {
        let Some(names) = settings.train_tokens.as_ref().and_then(|tokens| tokens.0.as_ref()) else {
            return Ok(None);
        };
        let has_texts = names.iter().any(|name| matches!(name, TokenName::Text(_)));
        let tokenizer = has_texts.then(|| self.load_tokenizer(&Silent)).transpose()?;
        let id_of = |name: &TokenName| match name {
            TokenName::Id(id) => Ok(*id),
            TokenName::Text(text) => {
                match tokenizer.as_ref().and_then(|tokenizer| tokenizer.single_token(text)) {
                    Some(id) => Ok(id),
                    None => bad_input!(
                        "lora.train_tokens has {text:?}, which is not one token. Add it with model.add_tokens"
                    ),
                }
            }
        };
        names.iter().map(id_of).collect::<Result<_>>().map(Some)
    }

    /// Returns those of `tokens` whose row is all zeros in the base's embedding or head. This downloads the weights.
    pub(crate) fn tokens_with_zero_rows(
        &self,
        tokens: impl IntoIterator<Item = u32>,
        report: &dyn Reporter,
    ) -> Result<BTreeSet<u32>> {
        let mut zero = BTreeSet::new();
        if self.init == Init::Random {
            return Ok(zero);
        }
        self.download_weights(report)?;
        let values = self.values();
        for token in tokens.into_iter().filter(|&token| (token as usize) < self.base.vocabulary) {
            for (_, vocab_matrix) in self.base.vocab_matrices() {
                if values.rows(vocab_matrix, &[token])?.f_abs()?.f_max()?.f_double_value(&[])? <= ZERO {
                    zero.insert(token);
                }
            }
        }
        Ok(zero)
    }
}
