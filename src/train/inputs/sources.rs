//! Opens the configs of a recipe's models, each as its role needs it. No weights are read.

use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::objective::FrozenRole;
use crate::recipe::{ModelSettings, Recipe};
use crate::reporter::Reporter;

/// What a command does with the policy.
#[derive(Clone, Copy)]
pub(crate) struct PolicyUse {
    /// Whether the policy is a classifier, or is to become one.
    pub is_classifier: bool,
    pub is_trained: bool,
}

pub(crate) struct SourceOpener<'run> {
    pub recipe: &'run Recipe,
    /// A base that is open already, and stands for the `path` of every language model.
    pub shared_base: Option<&'run ModelSource>,
    /// Whether to look for the tokenizers that the recipe names, which can cost a download.
    pub finds_tokenizers: bool,
    pub pins: &'run Pins,
    pub report: &'run dyn Reporter,
}

impl SourceOpener<'_> {
    /// Opens the model of the recipe's `[model]`, with its adapter and its added tokens.
    pub fn model(&self) -> Result<ModelSource> {
        let settings = &self.recipe.model;
        let adapted =
            self.base(settings)?.with_adapter(settings.adapter.as_deref(), self.pins, self.report)?;
        // A shared base has its added tokens already.
        if self.shared_base.is_some() {
            Ok(adapted)
        } else {
            adapted.with_added_tokens(&settings.add_tokens, self.report)
        }
    }

    fn base(&self, settings: &ModelSettings) -> Result<ModelSource> {
        if let Some(base) = self.shared_base {
            return Ok(base.clone());
        }
        let tokenizer =
            settings.tokenizer.clone().filter(|_| self.finds_tokenizers || !settings.add_tokens.is_empty());
        let settings = ModelSettings { tokenizer, ..settings.clone() };
        ModelSource::base(&settings, self.recipe.train.seed, self.pins, self.report)
    }

    /// Gives `model` a reward model's head, which scores the last token of a sequence that is not `padding`.
    pub fn classifier(&self, model: &ModelSource, padding: Option<u32>) -> Result<ModelSource> {
        model.as_reward_model(padding)?.with_adapter(
            self.recipe.model.adapter.as_deref(),
            self.pins,
            self.report,
        )
    }

    /// Opens a frozen model. One that scores the policy's tokens gets rows for the new tokens of `model`, and one that
    /// is synced with `trained_policy` is sharded as that is.
    pub fn frozen(
        &self,
        declared: FrozenRole,
        model: &ModelSource,
        trained_policy: Option<&ModelSource>,
    ) -> Result<ModelSource> {
        let settings = (declared.settings)(self.recipe);
        let mut base = self.base(&settings)?;
        let new_tokens = model.new_tokens();
        if declared.reads_policy_tokens()
            && (base.repo.name() == model.repo.name() || base.spec.vocabulary < new_tokens.end)
        {
            base = base.with_new_rows(new_tokens)?;
        }
        let source = base.with_adapter(settings.adapter.as_deref(), self.pins, self.report)?;
        if !declared.reads_policy_tokens() && source.spec.classifier.is_none() {
            bad_input!(
                "{} is {}, a language model. `zrl reward` makes a reward model of it",
                declared.role.key("path"),
                settings.path
            );
        }
        match trained_policy {
            Some(policy) if declared.sync().is_some() => source.laid_out_as(policy),
            _ => Ok(source),
        }
    }
}
