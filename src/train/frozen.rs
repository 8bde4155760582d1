//! A frozen model in a run. Its log-probs come from the cache if they can, and it is loaded only if they cannot.

use serde_json::{Value, json};

use super::inputs::open::FrozenInput;
use crate::checkpoint::FingerprintedModel;
use crate::data::{Example, MicroBatch, ScoreCache};
use crate::engine::{Engine, LoadRequest, Model, Placement, SavedState};
use crate::error::Result;
use crate::logging::describe_model;
use crate::model::{ModelSource, Vision};
use crate::objective::{FrozenRole, FrozenUse};
use crate::recipe::Recipe;
use crate::reporter::Reporter;

pub(crate) struct FrozenModel<'run> {
    pub declared: FrozenRole,
    /// Whether the model has the weights that the policy starts with.
    pub is_policy_at_start: bool,
    source: &'run ModelSource,
    vision: &'run Vision,
    placement: Placement,
    model: Option<Model>,
    /// Whether the base weights are another model's. This one then holds at most an adapter, and stays loaded.
    shares_base: bool,
    /// Whether the weights have been synced with the policy, and so differ from their files.
    has_changed: bool,
    cache: Option<ScoreCache>,
    report: &'run dyn Reporter,
    /// The model's entry in run.json at the time when it was last freed.
    run_json_when_freed: Option<Value>,
    cached_batches: u64,
}

/// A frozen model's log-probs for one batch. Every rank has all of them.
pub(crate) struct FrozenScores {
    /// For each example of the batch, the log-prob of each scored token.
    pub by_example: Vec<Vec<f32>>,
    pub from_cache: bool,
}

impl<'run> FrozenModel<'run> {
    /// Loads no weights yet.
    pub fn new(
        input: &'run FrozenInput,
        placement: Placement,
        recipe: &Recipe,
        engine: &Engine,
        report: &'run dyn Reporter,
    ) -> Self {
        let computed_by = format!("{} {}", input.model.fingerprint, engine.compute.arithmetic());
        let has_cache = matches!(input.declared.usage, FrozenUse::LogProbs { cache: true, .. });
        Self {
            declared: input.declared,
            is_policy_at_start: false,
            source: &input.model.source,
            vision: &input.vision,
            placement,
            model: None,
            shares_base: false,
            has_changed: false,
            cache: has_cache.then(|| ScoreCache::open(&recipe.cache_dir(), &computed_by)),
            report,
            run_json_when_freed: None,
            cached_batches: 0,
        }
    }

    /// Collective. Shares the base of a loaded policy where the model can, and loads a model that grades rollouts.
    pub(super) fn join_policy(
        &mut self,
        input: &FrozenInput,
        policy_files: &FingerprintedModel,
        policy: &Model,
        recipe: &Recipe,
        engine: &mut Engine,
    ) -> Result<()> {
        self.is_policy_at_start = policy_files.fingerprint == input.model.fingerprint;
        if self.declared.can_share_base(&policy.spec, input.model.has_base_of(policy_files), recipe) {
            self.share_base_of(engine, policy)?;
        } else if !self.declared.reads_policy_tokens() {
            self.load(engine)?;
        }
        Ok(())
    }

    /// Collective. Loads the model on the frozen base that `other` has loaded.
    pub fn share_base_of(&mut self, engine: &mut Engine, other: &Model) -> Result<()> {
        self.model = Some(engine.add(LoadRequest { base: Some(other), ..self.load_request() })?);
        self.shares_base = true;
        Ok(())
    }

    /// Collective. Loads the weights that a checkpoint holds of a model that was synced with the policy.
    pub(super) fn restore(&mut self, engine: &mut Engine, state: &SavedState) -> Result<()> {
        self.model = Some(engine.add_resumed(self.load_request(), state, 0)?);
        self.has_changed = true;
        Ok(())
    }

    fn load_request(&self) -> LoadRequest<'_> {
        LoadRequest { source: self.source, placement: &self.placement, trains: false, base: None }
    }

    /// Collective. Returns the model, which is loaded first if it is not in memory.
    pub fn load(&mut self, engine: &mut Engine) -> Result<&mut Model> {
        let model = match self.model.take() {
            Some(model) => model,
            None => engine.add(self.load_request())?,
        };
        Ok(self.model.insert(model))
    }

    /// Collective. Loads the model if any rank's cache lacks one of `examples`, and frees it otherwise. Deciding ahead
    /// means that a model which does not fit fails now, and not hours later.
    pub fn prepare_for(
        &mut self,
        engine: &mut Engine,
        mut examples: impl Iterator<Item = Example>,
    ) -> Result<()> {
        if self.shares_base || self.has_changed || !self.declared.reads_policy_tokens() {
            return Ok(());
        }
        let lacks_some = examples.any(|example| !self.is_cached(&example));
        if engine.world.all_gather_object(Ok(lacks_some))?.contains(&true) {
            return self.load(engine).map(drop);
        }
        if self.run_json_when_freed.is_none() || self.model.is_some() {
            let role = self.declared.role;
            self.report.note(&format!("the {role}'s log-probs are all in the cache, so it takes no memory"));
            self.free();
        }
        Ok(())
    }

    fn free(&mut self) {
        self.run_json_when_freed = Some(self.model.take().as_ref().map_or(json!({}), describe_model));
    }

    /// Frees a model that was placed as if it were alone. If its cache is lost, it comes back beside the others.
    pub(super) fn free_after_scoring(&mut self) {
        self.free();
        self.placement.persist_budget = 0;
    }

    /// Collective. Returns the batch's log-probs, from the cache if every rank has all of them there.
    pub fn score(
        &mut self,
        engine: &mut Engine,
        batch: &[Example],
        micro_batches: &[MicroBatch],
    ) -> Result<FrozenScores> {
        let keys: Vec<_> = batch.iter().map(|example| self.vision.key_of(example)).collect();
        let cached: Vec<_> = keys.iter().map(|&key| self.cache.as_mut()?.get(key)).collect();
        let lacks_some = cached.contains(&None);
        let flush_is_due = self.cache.as_ref().is_some_and(ScoreCache::is_due);
        // Without a cache the ranks have nothing to agree on, and agreeing would wait for the device.
        let [computes, flushes] = if self.cache.is_some() {
            engine.group.any([lacks_some, flush_is_due])?
        } else {
            [lacks_some, false]
        };
        if flushes {
            self.flush_cache(engine)?;
        }

        let mut by_example = vec![Vec::new(); batch.len()];
        if computes {
            let model = self.load(engine)?;
            by_example = engine.score_batch(model, batch, micro_batches)?;
        } else {
            self.cached_batches += 1;
        }
        if let Some(cache) = &mut self.cache {
            for ((&key, logprobs), cached) in keys.iter().zip(&mut by_example).zip(cached) {
                // Cached values win over fresh ones, so that a resumed run sees what an unbroken one would. That holds
                // for a row that a batch has twice, too.
                match cached.or_else(|| cache.get(key)) {
                    Some(cached) => *logprobs = cached,
                    None => cache.insert(key, logprobs),
                }
            }
        }
        Ok(FrozenScores { by_example, from_cache: !computes })
    }

    pub(super) fn is_cached(&self, example: &Example) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.contains(self.vision.key_of(example)))
    }

    /// Collective. Writes new log-probs to disk. A cache that cannot be written only costs time, so that is a warning.
    pub fn flush_cache(&mut self, engine: &Engine) -> Result<()> {
        let Some(cache) = &mut self.cache else { return Ok(()) };
        // A machine's first rank writes the file, and its other ranks then find it there.
        let is_first = engine.world.rank_info.local_rank == 0;
        for is_own_turn in [is_first, !is_first] {
            if is_own_turn && let Err(error) = cache.flush() {
                self.report.warn_of(
                    "cache",
                    &format!("{} log-probs are not being cached: {error}", self.declared.role),
                );
            }
            engine.world.agree(Ok(()))?;
        }
        Ok(())
    }

    /// Collective. Moves the weights towards the policy's, if the model is synced and that is due after `step`.
    pub(super) fn sync_if_due(&mut self, engine: &mut Engine, policy: &Model, step: u64) -> Result<()> {
        if let Some(sync) = self.declared.sync().filter(|sync| step.is_multiple_of(sync.every_steps)) {
            let model = self.load(engine)?;
            engine.blend(model, policy, sync.alpha)?;
            self.has_changed = true;
        }
        Ok(())
    }

    /// Returns the model if a checkpoint must hold it, because its files no longer have its weights.
    pub(super) fn changed_model(&self) -> Option<&Model> {
        self.model.as_ref().filter(|_| self.has_changed)
    }

    /// Returns the model's entry in run.json.
    pub(super) fn describe(&self) -> Value {
        let mut facts =
            self.model.as_ref().map(describe_model).or(self.run_json_when_freed.clone()).unwrap_or(json!({}));
        facts["loaded"] = json!(facts.get("gathers").is_some());
        facts["shares_base"] = json!(self.shares_base);
        facts["parameters"] = json!(self.source.parameters());
        facts["cached_batches"] = json!(self.cached_batches);
        facts
    }
}
