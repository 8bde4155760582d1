//! Opens and checks all that a command reads, before any weights are loaded.

use std::path::PathBuf;
use std::rc::Rc;

use crate::data::{DataKind, Tokenizer};
use crate::distributed::World;
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{Adapter, CHAT_TEMPLATE, HfAssets, ModelSource};
use crate::recipe::{ModelSettings, Precision, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::storage::read_text;
use crate::train::fingerprint::{RunFingerprint, require_same_on_all_ranks};
use crate::train::{Datasets, rewards};

/// Runs of row numbers that a warning lists.
const ROWS_NAMED: usize = 8;

pub(crate) fn tokenizer_of(
    model: &ModelSettings,
    has_encoder: bool,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Tokenizer> {
    let repo = match &model.tokenizer {
        Some(name) => Repo::model(name, None, "tokenizer.json", pins, report)?,
        None => Repo::model(&model.path, model.revision.as_deref(), "config.json", pins, report)?,
    };
    let tokenizer = Tokenizer::load(&repo, "", report)?;
    Ok(if has_encoder { tokenizer.for_an_encoder() } else { tokenizer })
}

/// For a model that is used as it is, and so needs the tokens that it was trained on.
pub(crate) fn trained_tokenizer(source: &ModelSource, report: &dyn Reporter) -> Result<Tokenizer> {
    let tokenizer = Tokenizer::load(source.trained_tokenizer_repo(), source.family(), report)?;
    Ok(if source.spec.has_encoder() { tokenizer.for_an_encoder() } else { tokenizer })
}

/// A model whose files are at hand and sound.
pub(crate) struct OpenModel {
    pub source: ModelSource,
    pub base_fingerprint: String,
    pub fingerprint: String,
}

impl OpenModel {
    fn warning(&self) -> Option<String> {
        self.source.adapter_warning(&self.base_fingerprint).ok().flatten()
    }

    fn new(
        source: ModelSource,
        base: Option<&OpenBase>,
        recipe: &Recipe,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let base_fingerprint = match base {
            Some(base) => base.fingerprint.clone(),
            None => HfAssets::read(&source, report)
                .and_then(|_| source.base_fingerprint(&recipe.cache_dir(), report))?,
        };
        Ok(Self {
            fingerprint: source.fingerprint(&base_fingerprint, &recipe.cache_dir())?,
            base_fingerprint,
            source,
        })
    }
}

/// The one that `[reward_model]` names, if it names one.
pub(crate) fn reward_model_of(
    recipe: &Recipe,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<Option<ModelSource>> {
    let settings = &recipe.reward_model;
    let source =
        (!settings.path.is_empty()).then(|| ModelSource::of(settings, recipe.train.seed, pins, report));
    match source.transpose()? {
        Some(source) if source.spec.classifier.is_none() => {
            bad_input!(
                "reward_model.path is {}, a language model. `zrl reward` makes a reward model of it",
                settings.path
            )
        }
        source => Ok(source),
    }
}

/// A base that was opened and checked once, for many runs.
pub(crate) struct OpenBase {
    pub source: ModelSource,
    pub fingerprint: String,
    pub tokenizer: Rc<Tokenizer>,
}

/// What a command needs.
#[derive(Clone, Copy)]
pub(crate) struct Needs<'base> {
    pub purpose: DataKind,
    pub policy: bool,
    /// The policy is a reward model, or is to become one.
    pub classifies: bool,
    pub trains: bool,
    pub reference: bool,
    /// It stands for both models' `path`.
    pub base: Option<&'base OpenBase>,
}

pub(crate) struct Inputs {
    pub datasets: Datasets,
    pub policy: Option<OpenModel>,
    pub reference: Option<OpenModel>,
    pub reward_model: Option<(OpenModel, Tokenizer)>,
    pub pins: Pins,
}

impl Inputs {
    pub fn open(
        world: &World,
        command: &str,
        recipe: &Recipe,
        needs: Needs,
        pins: Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        require_same_on_all_ranks(world, &RunFingerprint::of_settings(command, recipe))?;
        let inputs = first_rank_first(world, pins, |pins| Self::open_here(recipe, needs, pins, report))?;
        require_same_on_all_ranks(world, &RunFingerprint::of_inputs(&inputs))?;
        inputs.datasets.overview().iter().for_each(|line| report.note(line));
        inputs.datasets.warnings(ROWS_NAMED).iter().for_each(|line| report.warn(line));
        let of_reward_model = inputs.reward_model.iter().filter_map(|(model, _)| model.warning());
        inputs.adapter_warnings().into_iter().chain(of_reward_model).for_each(|line| report.warn(&line));
        Ok(inputs)
    }

    /// How this use of an adapter differs from the way it was trained.
    fn adapter_warnings(&self) -> Vec<String> {
        let Some(model @ OpenModel { source, .. }) = self.policy.as_ref().or(self.reference.as_ref()) else {
            return Vec::new();
        };
        let theirs =
            source.adapter.as_ref().and_then(|adapter| adapter.repo()?.find(CHAT_TEMPLATE, &Silent).ok()?);
        let ours = self.datasets.own_template.as_deref().or(self.datasets.tokenizer.default_template());
        let other =
            theirs.filter(|path| read_text(path).is_ok_and(|text| Some(text.trim()) != ours.map(str::trim)));
        let of_template = other.map(|path| {
            format!(
                "the adapter has another chat template. To use it, set data.template to {}",
                path.display()
            )
        });
        model.warning().into_iter().chain(of_template).collect()
    }

    fn open_here(recipe: &Recipe, needs: Needs, pins: &Pins, report: &dyn Reporter) -> Result<Self> {
        // Configs and data come first, so that a mistake in them costs no download of weights.
        let (ours, theirs, seed) = (&recipe.model, &recipe.reference_model(), recipe.train.seed);
        let base = |settings: &ModelSettings| match needs.base {
            Some(base) => Ok(base.source.clone()),
            None => ModelSource::base(settings, seed, pins, report),
        };
        let policy = needs.policy.then(|| base(ours)).transpose()?;
        let reference = needs
            .reference
            .then(|| base(theirs)?.with_adapter(theirs.adapter.as_deref(), pins, report))
            .transpose()?;
        let has_encoder =
            policy.as_ref().or(reference.as_ref()).is_some_and(|source| source.spec.has_encoder());
        let tokenizer = match needs.base {
            Some(base) => base.tokenizer.clone(),
            None => Rc::new(tokenizer_of(ours, has_encoder, pins, report)?),
        };
        let as_policy = |base: ModelSource| {
            let base = if needs.classifies { base.as_reward_model(tokenizer.padding())? } else { base };
            let source = base.with_adapter(ours.adapter.as_deref(), pins, report)?;
            if needs.trains { source.for_training(recipe) } else { Ok(source) }
        };
        let policy = policy.map(as_policy).transpose()?;
        policy
            .iter()
            .filter(|_| !needs.classifies)
            .chain(&reference)
            .try_for_each(ModelSource::require_language_model)?;
        let reference = match (reference, &policy) {
            (Some(reference), _) if reference.spec.has_encoder() != has_encoder => {
                bad_input!("of the model and its reference, one has an encoder and the other has none")
            }
            (Some(reference), Some(policy)) if needs.trains && recipe.reference.sync_every.is_some() => {
                Some(reference.laid_out_as(policy)?)
            }
            (reference, _) => reference,
        };
        if needs.reference
            && theirs.path != ours.path
            && tokenizer_of(theirs, has_encoder, pins, report)
                .is_ok_and(|theirs| !tokenizer.agrees_with(&theirs))
        {
            bad_input!("the reference {} has another vocabulary than {}", theirs.path, ours.path);
        }
        let datasets = Datasets::with_tokenizer(tokenizer, recipe, needs.purpose, pins, report)?;
        let mut reward_model = None;
        if needs.purpose == DataKind::Prompts {
            rewards::check_rows(recipe, &datasets)?;
            if let Some(source) = reward_model_of(recipe, pins, report)? {
                let tokenizer = trained_tokenizer(&source, report)?;
                reward_model = Some((OpenModel::new(source, None, recipe, report)?, tokenizer));
            }
        }
        let largest_token =
            datasets.sources().map(|split| split.dataset.summary.largest_token).max().unwrap_or(0);
        let check = |source: ModelSource| {
            let (name, vocabulary) = (source.repo.name(), source.spec.vocabulary);
            if largest_token as usize >= vocabulary {
                bad_input!(
                    "the tokenizer gives the token {largest_token}, but {name} has a vocabulary of {vocabulary}"
                );
            }
            OpenModel::new(source, needs.base, recipe, report)
        };
        let (policy, reference) = (policy.map(check).transpose()?, reference.map(check).transpose()?);
        Ok(Self { policy, reference, reward_model, datasets, pins: pins.clone() })
    }

    pub fn policy(&self) -> Result<&OpenModel> {
        self.policy.as_ref().ok_or_else(|| Error::Failure("this command opened no policy".into()))
    }

    pub fn reference(&self) -> Result<&OpenModel> {
        self.reference.as_ref().ok_or_else(|| Error::Failure("this command opened no reference".into()))
    }

    /// The files and folders that are read.
    pub fn paths(&self, recipe: &Recipe) -> Vec<PathBuf> {
        let sources = self
            .policy
            .iter()
            .chain(&self.reference)
            .chain(self.reward_model.iter().map(|(model, _)| model))
            .map(|model| &model.source);
        let repos = sources.flat_map(|source| {
            [&*source.repo, source.tokenizer_repo()]
                .into_iter()
                .chain(source.adapter.as_ref().and_then(Adapter::repo))
        });
        let folders = repos.filter_map(Repo::folder);
        let data = self.datasets.sources().flat_map(|split| split.dataset.source_paths.iter().cloned());
        let template = self.datasets.own_template.as_ref().map(|_| PathBuf::from(&recipe.data.template));
        folders.map(PathBuf::from).chain(data).chain(template).collect()
    }
}

/// Rank 0 fills the caches and settles which commits are meant, and the others follow it.
pub(crate) fn first_rank_first<T>(world: &World, pins: Pins, open: impl Fn(&Pins) -> Result<T>) -> Result<T> {
    let mut first = None;
    let pins = world.on_first_rank(|| open(&pins).map(|opened| first = Some(opened)).map(|()| pins))?;
    world.agree(first.map_or_else(|| open(&pins), Ok))
}

pub(crate) fn engine_for(world: &World, recipe: &Recipe, precision: Precision) -> Result<Engine> {
    let train = &recipe.train;
    let options = EngineOptions {
        device: train.device,
        precision,
        recompute: train.recompute.0,
        offload_activations: train.offload_activations,
        offload_dir: recipe.offload_dir(),
    };
    Engine::new(world, &options)
}
