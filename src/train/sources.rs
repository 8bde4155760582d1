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
    /// Opens a model without its adapter.
    pub fn base(&self, settings: &ModelSettings) -> Result<ModelSource> {
        if let Some(base) = self.shared_base {
            return Ok(base.clone());
        }
        let tokenizer = settings.tokenizer.clone().filter(|_| self.finds_tokenizers);
        let settings = ModelSettings { tokenizer, ..settings.clone() };
        ModelSource::base(&settings, self.recipe.train.seed, self.pins, self.report)
    }

    /// Makes the policy from its base. A classifier scores the last token of a sequence that is not `padding`.
    pub fn policy(
        &self,
        mut base: ModelSource,
        usage: PolicyUse,
        padding: Option<u32>,
    ) -> Result<ModelSource> {
        if usage.is_classifier {
            base = base.as_reward_model(padding)?;
        }
        let source = base.with_adapter(self.recipe.model.adapter.as_deref(), self.pins, self.report)?;
        if usage.is_trained { source.for_training(self.recipe) } else { Ok(source) }
    }

    /// Opens a frozen model. If it is synced with `trained_policy`, it is sharded as that is.
    pub fn frozen(&self, declared: FrozenRole, trained_policy: Option<&ModelSource>) -> Result<ModelSource> {
        let settings = (declared.settings)(self.recipe);
        let source =
            self.base(&settings)?.with_adapter(settings.adapter.as_deref(), self.pins, self.report)?;
        if !declared.gives_logprobs() && source.spec.classifier.is_none() {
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
