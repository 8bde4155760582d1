//! A frozen base model that stays loaded, on which the server trains and scores adapters one after another.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::open::{OpenBase, first_rank_first};
use crate::checkpoint::{FingerprintedModel, RunFingerprint};
use crate::data::DataKind;
use crate::distributed::World;
use crate::engine::{Connections, Engine, Model, Placement, context_ranks_among};
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::objective::FrozenRole;
use crate::planner::{FrozenWorkload, Machine, RowSizes, Workload, require_fit};
use crate::recipe::{Precision, Recipe};
use crate::reporter::Reporter;

pub(crate) struct SharedBase {
    pub files: OpenBase,
    pub model: Model,
    /// The memory that was free before the base was loaded. Every job is planned against it.
    pub(in crate::train) machine: Machine,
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
        RunFingerprint::of_job("serve", recipe).require_same_on_all_ranks(world)?;
        let open = |pins: &Pins| {
            let source = ModelSource::of(&recipe.model, recipe.train.seed, pins, report)?;
            let tokenizer = Rc::new(source.load_tokenizer(report)?);
            source.require_language_model()?;
            let tokens_with_zero_rows =
                source.tokens_with_zero_rows(tokenizer.added_tokens().into_keys(), report)?;
            let model = FingerprintedModel::new(source, &recipe.cache_dir(), report)?;
            Ok((OpenBase { model, tokenizer, tokens_with_zero_rows }, pins.clone()))
        };
        let (files, pins) = first_rank_first(world, pins, open)?;

        let FingerprintedModel { source, base_fingerprint, .. } = &files.model;
        world.on_first_rank(|| accept(base_fingerprint, &pins))?;
        let fingerprints = world.all_gather_object(Ok(base_fingerprint.clone()))?;
        if let Some(rank) = fingerprints.iter().position(|other| *other != fingerprints[0]) {
            bad_input!("rank {rank} has another model at {} than rank 0", recipe.model.path);
        }

        let placement = Placement::of(&recipe.model);
        let arrangement = placement.arrangement(&source.spec, world.size(), world.ranks_per_machine()?)?;
        let mut connections = Connections::open(world, recipe.train.device)?;
        connections.connect(
            [arrangement].into_iter(),
            context_ranks_among(recipe.train.context_ranks.0.unwrap_or(1), world.size())?,
        )?;
        let machine = Machine::least_of_ranks(world, recipe)?;
        let precision = precision_of_smallest_job(recipe, source, &machine)?;
        let mut engine = Engine::for_plan(connections, recipe, precision)?;
        let model = engine.add_frozen(source, &placement)?;
        Ok((Self { files, model, machine }, engine))
    }

    pub fn source(&self) -> &ModelSource {
        &self.files.model.source
    }

    pub fn base_fingerprint(&self) -> &str {
        &self.files.model.base_fingerprint
    }

    /// Returns the most tokens that the model can read, if its config says.
    pub fn context(&self) -> Option<usize> {
        self.files.tokenizer.context
    }
}

/// Plans a job with an adapter of rank 1 and rows of one token. If that does not fit, no job will.
fn precision_of_smallest_job(recipe: &Recipe, base: &ModelSource, machine: &Machine) -> Result<Precision> {
    let mut smallest = recipe.with(&[("lora.rank".into(), 1.into())].into())?;
    smallest.data.max_length.0 = Some(1);
    let reference =
        FrozenWorkload { declared: FrozenRole::reference(&smallest), source: base, has_policys_base: true };
    let work = Workload {
        policy: &base.for_training(&smallest, &BTreeSet::new())?,
        frozen: vec![reference],
        rollouts: None,
        prescores: false,
        rows: &RowSizes::longest(&smallest, DataKind::Completions, false),
        precision: None,
        base_is_loaded: true,
    };
    Ok(require_fit(&smallest, &work, machine)?.precision)
}
