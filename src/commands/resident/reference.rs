//! The reference model of a loop, which is loaded when the loop first asks for its log-probs.

use crate::checkpoint::FingerprintedModel;
use crate::engine::{Engine, LoadRequest, Model};
use crate::error::Result;
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::objective::FrozenRole;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::train::{SourceOpener, require_same_tokens};

pub(super) struct Reference<'run> {
    opener: SourceOpener<'run>,
    /// The recipe's `[model]` as it is before any training.
    start: &'run ModelSource,
    model: Option<Model>,
}

impl<'run> Reference<'run> {
    pub fn new(
        recipe: &'run Recipe,
        start: &'run ModelSource,
        pins: &'run Pins,
        report: &'run dyn Reporter,
    ) -> Self {
        let opener = SourceOpener { recipe, shared_base: None, finds_tokenizers: true, pins, report };
        Self { opener, start, model: None }
    }

    /// Collective. Returns the recipe's `[reference]`. Beside a `policy` that trains an adapter, it shares that one's base.
    pub fn load(&mut self, engine: &mut Engine, policy: &Model) -> Result<&mut Model> {
        let model = match self.model.take() {
            Some(model) => model,
            None => {
                let declared = FrozenRole::reference(self.opener.recipe);
                let (source, shares_base) = engine.world.agree(self.open(declared, policy))?;
                let placement = &declared.placement(self.opener.recipe);
                let base = if shares_base { Some(policy) } else { None };
                engine.add(LoadRequest { source: &source, placement, trains: false, base })?
            }
        };
        Ok(self.model.insert(model))
    }

    /// Returns the reference's files, and whether it can share the policy's base.
    fn open(&self, declared: FrozenRole, policy: &Model) -> Result<(ModelSource, bool)> {
        let SourceOpener { recipe, report, .. } = self.opener;
        let source = self.opener.frozen(declared, self.start, None)?;
        require_same_tokens(declared, &source, self.start, &self.start.load_tokenizer(report)?, report)?;
        let hash = |source| FingerprintedModel::new(source, &recipe.cache_dir(), report);
        let (reference, of_policy) = (hash(source)?, hash(policy.source.clone())?);
        let shares_base = declared.can_share_base(&policy.spec, reference.has_base_of(&of_policy), recipe);
        if shares_base {
            report.note("the reference shares the policy's base weights");
        }
        Ok((reference.source, shares_base))
    }
}
