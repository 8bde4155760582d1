//! A frozen base that stays loaded, on which adapters are trained and scored one after another.

use std::path::Path;
use std::rc::Rc;

use crate::distributed::World;
use crate::engine::{Engine, Model, Placement};
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::model::{HfAssets, ModelSource};
use crate::recipe::{Method, Recipe};
use crate::reporter::Reporter;
use crate::train::fingerprint::{RunFingerprint, require_same_on_all_ranks};
use crate::train::inputs::{OpenBase, engine_for, first_rank_first, tokenizer_of};
use crate::train::plan::{Machine, Workload};
use crate::train::score::score_rows;
use crate::train::sizing::{least_machine, require_fit};
use crate::train::start::train;
use crate::train::{Metrics, Outcome};

/// Gets a turn on every rank after each step of a run.
pub(crate) trait StepHook {
    fn after_step(&self, engine: &mut Engine, step: u64, steps: u64, metrics: &Metrics) -> Result<()>;
}

pub(crate) struct SharedBase {
    pub(crate) opened: OpenBase,
    pub(crate) model: Model,
    /// As it was before the base took its room.
    pub(crate) machine: Machine,
}

/// What a run is given in place of an engine and a base of its own.
pub(crate) struct Host<'server> {
    pub(crate) engine: &'server mut Engine,
    pub(crate) base: &'server SharedBase,
    pub(crate) hook: &'server dyn StepHook,
}

impl SharedBase {
    /// Collective. `accept` sees the base's fingerprint on rank 0, before any weights are loaded.
    pub fn load(
        world: &World,
        recipe: &Recipe,
        pins: Pins,
        accept: impl FnOnce(&str, &Pins) -> Result<()>,
        report: &dyn Reporter,
    ) -> Result<(Self, Engine)> {
        require_same_on_all_ranks(world, &RunFingerprint::of_settings("serve", recipe))?;
        let open = |pins: &Pins| {
            let source = ModelSource::base(&recipe.model, recipe.train.seed, pins, report)?;
            let tokenizer = Rc::new(tokenizer_of(&recipe.model, source.spec.has_encoder(), pins, report)?);
            source.require_language_model()?;
            HfAssets::read(&source, report)?;
            let fingerprint = source.base_fingerprint(&recipe.cache_dir(), report)?;
            Ok((OpenBase { fingerprint, source, tokenizer }, pins.clone()))
        };
        let (opened, pins) = first_rank_first(world, pins, open)?;
        world.on_first_rank(|| accept(&opened.fingerprint, &pins))?;
        let fingerprints = world.all_gather_object(Ok(opened.fingerprint.clone()))?;
        if let Some(rank) = fingerprints.iter().position(|other| *other != fingerprints[0]) {
            bad_input!("rank {rank} has another model at {} than rank 0", recipe.model.path);
        }
        let machine = least_machine(world, recipe)?;
        // If the smallest job does not fit, none will.
        let smallest = recipe.with(&[("lora.rank".into(), 1.into())].into())?;
        let policy = &opened.source.for_training(&smallest)?;
        let work = Workload {
            policy,
            reference: Some((&opened.source, true)),
            reward_model: None,
            samples: None,
            largest_example: 1,
            precision: None,
        };
        let mut engine = engine_for(world, recipe, require_fit(&smallest, work, machine)?.precision)?;
        let model = engine.add_frozen(&opened.source, &Placement::of(&recipe.model))?;
        Ok((Self { opened, model, machine }, engine))
    }

    /// As `zrl dpo` or `zrl sft` with this recipe, which must train an adapter.
    pub fn train(
        &self,
        world: &World,
        engine: &mut Engine,
        method: Method,
        recipe: Recipe,
        hook: &dyn StepHook,
        report: &dyn Reporter,
    ) -> Result<(Outcome, Option<Metrics>)> {
        let ending = train(world, method, recipe, false, Some(Host { engine, base: self, hook }), report)?;
        Ok((ending.outcome, ending.evaluation))
    }

    /// As `zrl logprobs` with this recipe.
    pub fn write_logprobs(
        &self,
        world: &World,
        engine: &mut Engine,
        recipe: &Recipe,
        output: &Path,
        report: &dyn Reporter,
    ) -> Result<()> {
        score_rows(world, Some((engine, self)), recipe, output, report).map(drop)
    }
}
