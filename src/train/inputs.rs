//! Opens and checks all that a command reads, before any weights are loaded.

use std::path::PathBuf;
use std::rc::Rc;

use super::identity::{Identity, require_same_on_all_ranks};
use crate::data::{Preparer, Purpose, Split, Tokenizer};
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{Adapter, CHAT_TEMPLATE, Companions, ModelSource};
use crate::recipe::{HeldOut, ModelSettings, Precision, Recipe};
use crate::report::{Reporter, Silent};
use crate::storage::read_text;
use crate::torch::World;

/// Runs of row numbers that a warning lists.
const ROWS_NAMED: usize = 8;
const FILES_NAMED: usize = 5;

/// The recipe's data, as tokens.
pub(crate) struct Corpus {
    pub tokenizer: Rc<Tokenizer>,
    pub train: Split,
    pub held_out: Option<Split>,
    pub(super) template_fingerprint: String,
    /// The text of the template, if the recipe names a file.
    pub(super) own_template: Option<String>,
}

impl Corpus {
    pub fn open(recipe: &Recipe, purpose: Purpose, pins: &Pins, report: &dyn Reporter) -> Result<Self> {
        Self::with_tokenizer(
            Rc::new(tokenizer_of(&recipe.model, pins, report)?),
            recipe,
            purpose,
            pins,
            report,
        )
    }

    fn with_tokenizer(
        tokenizer: Rc<Tokenizer>,
        recipe: &Recipe,
        purpose: Purpose,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let preparer = Preparer {
            tokenizer: &tokenizer,
            settings: &recipe.data,
            purpose,
            cache_dir: recipe.cache_dir(),
            pins,
            report,
        };
        let whole = Split::whole(preparer.prepare(&recipe.data.train, &["train"])?);
        let (train, held_out) = match recipe.data.eval.as_ref().filter(|_| purpose != Purpose::Scoring) {
            None => (whole, None),
            Some(HeldOut::Files(files)) => {
                (whole, Some(Split::whole(preparer.prepare(files, &["validation", "test", "eval"])?)))
            }
            Some(HeldOut::Fraction(share)) => {
                whole.hold_out(*share, recipe.train.seed).map(|(left, held)| (left, Some(held)))?
            }
        };
        let own_template = preparer.template_file().map(read_text).transpose()?;
        let template_fingerprint = preparer.template_fingerprint()?;
        Ok(Self { tokenizer, train, held_out, template_fingerprint, own_template })
    }

    /// The training split, and the held-out one if it comes from other files.
    pub(super) fn sources(&self) -> impl Iterator<Item = &Split> {
        let apart = self.held_out.iter().filter(|held| !Rc::ptr_eq(&held.dataset, &self.train.dataset));
        [&self.train].into_iter().chain(apart)
    }

    /// What was read, and how.
    pub fn overview(&self) -> Vec<String> {
        let summaries = self.sources().map(|split| &split.dataset.summary);
        let read = summaries.flat_map(|summary| {
            summary.layouts.iter().take(FILES_NAMED).cloned().chain([summary.overview()])
        });
        let split = self
            .held_out
            .iter()
            .map(|held| format!("{} rows to train on, {} held out", self.train.len(), held.len()));
        read.chain(split).collect()
    }

    /// What was guessed, cut, dropped or leaked, naming at most `runs` runs of rows for each reason.
    pub fn warnings(&self, runs: usize) -> Vec<String> {
        let mut lines = Vec::new();
        for (split, prefix) in self.sources().zip(["", "in data.eval, "]) {
            let summary = &split.dataset.summary;
            lines.extend(
                summary.guesses.iter().chain(&summary.losses(runs)).map(|line| format!("{prefix}{line}")),
            );
        }
        if let Some(leaked @ 1..) = self.held_out.as_ref().map(|held| held.shared_prompts(&self.train)) {
            lines.push(format!("{leaked} held-out rows have a prompt that is also trained on"));
        }
        lines
    }
}

pub(super) fn tokenizer_of(model: &ModelSettings, pins: &Pins, report: &dyn Reporter) -> Result<Tokenizer> {
    let repo = match &model.tokenizer {
        Some(name) => Repo::model(name, None, "tokenizer.json", pins, report)?,
        None => Repo::model(&model.path, model.revision.as_deref(), "config.json", pins, report)?,
    };
    let tokenizer = Tokenizer::load(&repo, report)?;
    // A config that cannot be read is reported by whatever needs the model.
    let has_encoder =
        ModelSource::base(&ModelSettings { tokenizer: None, ..model.clone() }, 0, pins, &Silent)
            .is_ok_and(|source| source.blueprint.has_encoder());
    Ok(if has_encoder { tokenizer.for_an_encoder() } else { tokenizer })
}

/// A model whose files are at hand and sound.
pub(super) struct Checked {
    pub source: ModelSource,
    pub base_fingerprint: String,
    pub fingerprint: String,
}

/// A base that was opened and checked once, for many runs.
pub(super) struct OpenBase {
    pub source: ModelSource,
    pub fingerprint: String,
    pub tokenizer: Rc<Tokenizer>,
}

/// What a command needs.
#[derive(Clone, Copy)]
pub(super) struct Needs<'base> {
    pub purpose: Purpose,
    pub policy: bool,
    pub trains: bool,
    pub reference: bool,
    /// It stands for both models' `path`.
    pub base: Option<&'base OpenBase>,
}

impl<'base> Needs<'base> {
    pub fn to_score(base: Option<&'base OpenBase>) -> Self {
        Self { purpose: Purpose::Scoring, policy: false, trains: false, reference: true, base }
    }
}

pub(super) struct Inputs {
    pub corpus: Corpus,
    pub policy: Option<Checked>,
    pub reference: Option<Checked>,
    pub pins: Pins,
}

impl Inputs {
    /// Rank 0 goes first. It fills the caches and settles which commits are meant, and the others follow it.
    pub fn open(
        world: &World,
        command: &str,
        recipe: &Recipe,
        needs: Needs,
        pins: Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        require_same_on_all_ranks(world, &Identity::of_settings(command, recipe))?;
        let mut first = None;
        let pins = world
            .on_first_rank(|| Ok(first.insert(Self::open_here(recipe, needs, pins, report)?).pins.clone()))?;
        let inputs = first.map_or_else(|| Self::open_here(recipe, needs, pins, report), Ok);
        world.share(inputs.as_ref().map(drop).map_err(Clone::clone))?;
        let inputs = inputs?;
        require_same_on_all_ranks(world, &Identity::of_inputs(&inputs))?;
        inputs.corpus.overview().iter().for_each(|line| report.note(line));
        inputs.corpus.warnings(ROWS_NAMED).iter().for_each(|line| report.warn(line));
        inputs.doubts_about_adapter().iter().for_each(|line| report.warn(line));
        Ok(inputs)
    }

    /// How this use of an adapter differs from the way it was trained.
    fn doubts_about_adapter(&self) -> Vec<String> {
        let Some(Checked { source, base_fingerprint, .. }) = self.policy.as_ref().or(self.reference.as_ref())
        else {
            return Vec::new();
        };
        let theirs =
            source.adapter.as_ref().and_then(|adapter| adapter.repo()?.find(CHAT_TEMPLATE, &Silent).ok()?);
        let ours = self.corpus.own_template.as_deref().or(self.corpus.tokenizer.default_template());
        let other =
            theirs.filter(|path| read_text(path).is_ok_and(|text| Some(text.trim()) != ours.map(str::trim)));
        let of_template = other.map(|path| {
            format!(
                "the adapter has another chat template. To use it, set data.template to {}",
                path.display()
            )
        });
        source.doubt_about_adapter(base_fingerprint).ok().flatten().into_iter().chain(of_template).collect()
    }

    fn open_here(recipe: &Recipe, needs: Needs, pins: Pins, report: &dyn Reporter) -> Result<Self> {
        // Configs and data come first, so that a mistake in them costs no download of weights.
        let reference_settings = recipe.reference_model();
        let source = |settings: &ModelSettings| {
            let opened = needs.base.map(|base| Ok(base.source.clone()));
            let base =
                opened.unwrap_or_else(|| ModelSource::base(settings, recipe.train.seed, &pins, report))?;
            base.with_adapter(settings.adapter.as_deref(), &pins, report)
        };
        let policy = needs.policy.then(|| source(&recipe.model)).transpose()?;
        let policy = policy
            .map(|policy| if needs.trains { policy.for_training(recipe) } else { Ok(policy) })
            .transpose()?;
        let reference = needs.reference.then(|| source(&reference_settings)).transpose()?;
        let corpus = match needs.base {
            Some(base) => {
                Corpus::with_tokenizer(base.tokenizer.clone(), recipe, needs.purpose, &pins, report)?
            }
            None => Corpus::open(recipe, needs.purpose, &pins, report)?,
        };
        if needs.reference && reference_settings.path != recipe.model.path {
            let theirs = tokenizer_of(&reference_settings, &pins, report);
            if theirs.is_ok_and(|theirs| !corpus.tokenizer.agrees_with(&theirs)) {
                bad_input!(
                    "the reference {} has another vocabulary than {}",
                    reference_settings.path,
                    recipe.model.path
                );
            }
        }
        if policy
            .as_ref()
            .zip(reference.as_ref())
            .is_some_and(|(one, other)| one.blueprint.has_encoder() != other.blueprint.has_encoder())
        {
            bad_input!("of the model and its reference, one has an encoder and the other has none");
        }
        let largest_token =
            corpus.sources().map(|split| split.dataset.summary.largest_token).max().unwrap_or(0);
        let check = |source: ModelSource| {
            let (name, vocabulary) = (source.repo.name(), source.blueprint.vocabulary);
            if largest_token as usize >= vocabulary {
                bad_input!(
                    "the tokenizer gives the token {largest_token}, but {name} has a vocabulary of {vocabulary}"
                );
            }
            let base_fingerprint = match needs.base {
                Some(base) => base.fingerprint.clone(),
                None => Companions::read(&source, report)
                    .and_then(|_| source.base_fingerprint(&recipe.cache_dir(), report))?,
            };
            Ok(Checked {
                fingerprint: source.fingerprint(&base_fingerprint, &recipe.cache_dir())?,
                base_fingerprint,
                source,
            })
        };
        Ok(Self {
            policy: policy.map(check).transpose()?,
            reference: reference.map(check).transpose()?,
            corpus,
            pins,
        })
    }

    pub fn policy(&self) -> Result<&Checked> {
        self.policy.as_ref().ok_or_else(|| Error::Failure("this command opened no policy".into()))
    }

    pub fn reference(&self) -> Result<&Checked> {
        self.reference.as_ref().ok_or_else(|| Error::Failure("this command opened no reference".into()))
    }

    /// The files and folders that are read.
    pub fn paths(&self, recipe: &Recipe) -> Vec<PathBuf> {
        let sources = [&self.policy, &self.reference].into_iter().flatten().map(|model| &model.source);
        let repos = sources.flat_map(|source| {
            [&*source.repo, source.tokenizer_repo()]
                .into_iter()
                .chain(source.adapter.as_ref().and_then(Adapter::repo))
        });
        let folders = repos.filter_map(Repo::folder);
        let data = self.corpus.sources().flat_map(|split| split.dataset.source_paths.iter().cloned());
        let template = self.corpus.own_template.as_ref().map(|_| PathBuf::from(&recipe.data.template));
        folders.map(PathBuf::from).chain(data).chain(template).collect()
    }
}

pub(super) fn engine_for(world: &World, recipe: &Recipe, precision: Precision) -> Result<Engine> {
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
