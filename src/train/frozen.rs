//! The frozen reference: its log-probs come from the cache if they can, and it is loaded only if they cannot.

use serde_json::{Value, json};

use crate::data::{Example, MicroBatch, ScoreCache};
use crate::distributed::World;
use crate::engine::{Engine, LoadRequest, Model, Placement, SavedState};
use crate::error::Result;
use crate::model::ModelSource;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::train::inputs::{Inputs, OpenModel};
use crate::train::micro_batches;
use crate::train::record::describe_model;

pub(crate) struct Reference<'run> {
    source: &'run ModelSource,
    placement: Placement,
    model: Option<Model>,
    /// It holds only an adapter of its own, if that, so it stays loaded.
    shares_base: bool,
    has_moved: bool,
    cache: Option<ScoreCache>,
    /// It has the weights that the policy starts with.
    pub is_policy_at_start: bool,
    leads_machine: bool,
    report: &'run dyn Reporter,
    /// What the model had done when it was last released.
    released: Option<Value>,
    cached_batches: u64,
}

pub(crate) struct Scores {
    /// For each example of the batch, a log-prob for each scored token.
    pub by_example: Vec<Vec<f32>>,
    pub from_cache: bool,
}

impl<'run> Reference<'run> {
    pub fn new(
        checked: &'run OpenModel,
        policy: Option<&OpenModel>,
        recipe: &Recipe,
        engine: &Engine,
        leads_machine: bool,
        report: &'run dyn Reporter,
    ) -> Self {
        let computed_by = format!(
            "{} {:?} gpu={}",
            checked.fingerprint,
            engine.compute.precision(),
            engine.compute.device.is_cuda()
        );
        Self {
            source: &checked.source,
            placement: Placement::of_reference(recipe),
            model: None,
            shares_base: false,
            has_moved: false,
            cache: recipe.reference.cache.then(|| ScoreCache::open(&recipe.cache_dir(), &computed_by)),
            is_policy_at_start: policy.is_some_and(|policy| policy.fingerprint == checked.fingerprint),
            leads_machine,
            report,
            released: None,
            cached_batches: 0,
        }
    }

    /// The reference of `policy`, if the command has one.
    pub fn beside(
        world: &World,
        engine: &mut Engine,
        policy: &Model,
        inputs: &'run Inputs,
        recipe: &Recipe,
        report: &'run dyn Reporter,
    ) -> Result<Option<Self>> {
        let Some(checked) = &inputs.reference else { return Ok(None) };
        let mut reference = Self::new(
            checked,
            inputs.policy.as_ref(),
            recipe,
            engine,
            world.rank_info.local_rank == 0,
            report,
        );
        let OpenModel { source, base_fingerprint, .. } = inputs.policy()?;
        if can_share_base(source, *base_fingerprint == checked.base_fingerprint, recipe) {
            reference.share_base_of(engine, policy)?;
        }
        Ok(Some(reference))
    }

    /// Puts it on the frozen base that `other` has loaded.
    pub fn share_base_of(&mut self, engine: &mut Engine, other: &Model) -> Result<()> {
        let request =
            LoadRequest { source: self.source, placement: &self.placement, trains: false, base: Some(other) };
        (self.model, self.shares_base) = (Some(engine.add(request)?), true);
        Ok(())
    }

    /// Loads the model if any rank lacks one of these examples, and releases it otherwise. Deciding ahead means
    /// that a model which does not fit fails now, and not hours later.
    pub fn prepare_for(
        &mut self,
        engine: &mut Engine,
        mut examples: impl Iterator<Item = Example>,
    ) -> Result<()> {
        if self.shares_base || self.has_moved {
            return Ok(());
        }
        let lacks = examples.any(|example| !self.is_cached(example.key()));
        if engine.world.all_gather_object(Ok(lacks))?.contains(&true) {
            return self.loaded(engine).map(drop);
        }
        if self.released.is_none() || self.model.is_some() {
            self.report.note("the reference's log-probs are all in the cache, so it takes no memory");
            self.released = Some(self.model.take().as_ref().map_or(json!({}), describe_model));
        }
        Ok(())
    }

    /// The same values on every rank.
    pub fn score(
        &mut self,
        engine: &mut Engine,
        batch: &[Example],
        micro_batches: &[MicroBatch],
    ) -> Result<Scores> {
        let keys: Vec<_> = batch.iter().map(Example::key).collect();
        let lacks = !keys.iter().all(|&key| self.is_cached(key));
        let [computes, flushes] =
            engine.group.any([lacks, self.cache.as_ref().is_some_and(ScoreCache::is_due)])?;
        if flushes {
            self.flush(engine)?;
        }
        let mut by_example = vec![Vec::new(); batch.len()];
        if computes {
            let model = self.loaded(engine)?;
            by_example = micro_batches::score(engine, model, batch, micro_batches)?;
        }
        self.cached_batches += u64::from(!computes);
        if let Some(cache) = &mut self.cache {
            for (&key, logprobs) in keys.iter().zip(&mut by_example) {
                cache.insert(key, logprobs);
                // Values that are cached win over fresh ones, so a resumed run sees what an unbroken one would.
                if let Some(cached) = cache.get(key) {
                    *logprobs = cached.into();
                }
            }
        }
        Ok(Scores { by_example, from_cache: !computes })
    }

    /// A cache that cannot be written costs time and nothing else.
    pub fn flush(&mut self, engine: &Engine) -> Result<()> {
        // A machine's leader writes the part, and its other ranks then find it there.
        for leaders_turn in [true, false] {
            if let Some(Err(error)) =
                self.cache.as_mut().filter(|_| self.leads_machine == leaders_turn).map(ScoreCache::flush)
            {
                self.report.warn(&format!("reference log-probs are not being cached: {error}"));
            }
            engine.world.agree(Ok(()))?;
        }
        Ok(())
    }

    pub fn describe(&self) -> Value {
        let mut facts =
            self.model.as_ref().map(describe_model).or(self.released.clone()).unwrap_or(json!({}));
        facts["loaded"] = json!(facts.get("gathers").is_some());
        facts["shares_base"] = json!(self.shares_base);
        facts["parameters"] = json!(self.source.parameters());
        facts["cached_batches"] = json!(self.cached_batches);
        facts
    }

    fn is_cached(&self, key: u128) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.get(key).is_some())
    }

    pub fn loaded(&mut self, engine: &mut Engine) -> Result<&mut Model> {
        let model = self.model.take().map_or_else(|| engine.add_frozen(self.source, &self.placement), Ok)?;
        Ok(self.model.insert(model))
    }

    /// Moves it towards the policy. Such a reference has no cache, since its log-probs do not last.
    pub fn follow(&mut self, engine: &mut Engine, policy: &Model, share: f64) -> Result<()> {
        let model = self.loaded(engine)?;
        engine.blend(model, policy, share)?;
        self.has_moved = true;
        Ok(())
    }

    /// The model, if its files no longer have its weights.
    pub fn moved(&self) -> Option<&Model> {
        self.model.as_ref().filter(|_| self.has_moved)
    }

    pub fn restore(&mut self, engine: &mut Engine, state: &SavedState) -> Result<()> {
        let request =
            LoadRequest { source: self.source, placement: &self.placement, trains: false, base: None };
        (self.model, self.has_moved) = (Some(engine.add_resumed(request, state, 0)?), true);
        Ok(())
    }
}

/// Whether the two are one frozen base in one place, with different adapters or none.
pub(crate) fn can_share_base(policy: &ModelSource, has_same_base: bool, recipe: &Recipe) -> bool {
    policy.spec.has_adapter()
        && has_same_base
        && Placement::of(&recipe.model) == Placement::of(&recipe.reference_model())
}
