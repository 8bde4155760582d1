//! Opens and checks all that a command reads, before any weights are loaded.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use super::{Datasets, PolicyUse, SourceOpener};
use crate::checkpoint::{FingerprintedModel, RunFingerprint};
use crate::data::{DataKind, Tokenizer};
use crate::distributed::World;
use crate::error::{Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{Adapter, CHAT_TEMPLATE, ModelSource, TokenizerChoice};
use crate::objective::{FrozenRole, RolloutSettings};
use crate::recipe::{ModelRole, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::rollout::{Rewards, check_rows};
use crate::storage::{fingerprint, read_text};

/// The inputs that a command asks for.
#[derive(Clone, Copy)]
pub(crate) struct InputNeeds<'run> {
    pub data: DataKind,
    pub policy: Option<PolicyUse>,
    pub frozen: &'run [FrozenRole],
    /// The rollouts whose rewards must be able to grade every row.
    pub rollouts: Option<&'run RolloutSettings>,
    pub shared_base: Option<&'run OpenBase>,
}

/// The files of a base model that were opened and checked once, for many runs.
pub(crate) struct OpenBase {
    pub(super) model: FingerprintedModel,
    pub(super) tokenizer: Rc<Tokenizer>,
}

pub(crate) struct FrozenInput {
    pub declared: FrozenRole,
    pub model: FingerprintedModel,
    /// The model's own tokenizer, if it reads text and not the policy's tokens.
    pub tokenizer: Option<Tokenizer>,
}

pub(crate) struct Inputs {
    pub datasets: Datasets,
    pub(super) policy: Option<FingerprintedModel>,
    pub frozen: BTreeMap<ModelRole, FrozenInput>,
    pub pins: Pins,
}

impl Inputs {
    /// Collective. Opens the inputs on every rank, checks that all ranks have the same, and reports what was read.
    pub fn open(
        world: &World,
        command: &str,
        recipe: &Recipe,
        needs: InputNeeds,
        pins: Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        RunFingerprint::of_job(command, recipe).require_same_on_all_ranks(world)?;
        let inputs =
            first_rank_first(world, pins, |pins| Self::open_on_this_rank(recipe, needs, pins, report))?;
        RunFingerprint::default().with_contents(inputs.content_hashes()).require_same_on_all_ranks(world)?;

        inputs.datasets.report(report);
        for line in inputs.adapter_warnings() {
            report.warn(&line);
        }
        Ok(inputs)
    }

    /// Configs and data come before any weights, so that a mistake in them costs no large download.
    fn open_on_this_rank(
        recipe: &Recipe,
        needs: InputNeeds,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let shared_base = needs.shared_base.map(|base| &base.model.source);
        let opener = SourceOpener { recipe, shared_base, finds_tokenizers: true, pins, report };
        let base = opener.base(&recipe.model)?;
        let tokenizer = match needs.shared_base {
            Some(shared) => shared.tokenizer.clone(),
            None => Rc::new(base.load_tokenizer(TokenizerChoice::Configured, report)?),
        };

        let mut policy = None;
        if let Some(usage) = needs.policy {
            let source = policy.insert(opener.policy(base.clone(), usage, tokenizer.padding())?);
            if !usage.is_classifier {
                source.require_language_model()?;
            }
        }
        let trained_policy = policy.as_ref().filter(|_| needs.policy.is_some_and(|usage| usage.is_trained));
        let mut frozen_sources = Vec::new();
        for &declared in needs.frozen {
            let source = opener.frozen(declared, trained_policy)?;
            if declared.gives_logprobs() {
                require_same_tokens(declared.role, &source, &base, &tokenizer, report)?;
            }
            frozen_sources.push((declared, source));
        }

        let datasets = Datasets::open(tokenizer, recipe, needs.data, pins, report)?;
        if let Some(settings) = needs.rollouts {
            let rewards = Rewards::new(settings, recipe.generation.max_tokens, None)?;
            check_rows(&rewards, &datasets.train, "data.train")?;
            if let Some(held_out) = &datasets.held_out {
                check_rows(&rewards, held_out, "data.eval")?;
            }
        }

        let cache_dir = recipe.cache_dir();
        let hash_language_model = |source: ModelSource| {
            require_known_tokens(&source, &datasets)?;
            match needs.shared_base {
                Some(base) => {
                    FingerprintedModel::on_base(source, base.model.base_fingerprint.clone(), &cache_dir)
                }
                None => FingerprintedModel::new(source, &cache_dir, report),
            }
        };
        let policy = policy.map(hash_language_model).transpose()?;
        let mut frozen = BTreeMap::new();
        for (declared, source) in frozen_sources {
            let input = if declared.gives_logprobs() {
                FrozenInput { declared, model: hash_language_model(source)?, tokenizer: None }
            } else {
                let tokenizer = Some(source.load_tokenizer(TokenizerChoice::LastTrained, report)?);
                FrozenInput {
                    declared,
                    model: FingerprintedModel::new(source, &cache_dir, report)?,
                    tokenizer,
                }
            };
            frozen.insert(declared.role, input);
        }
        Ok(Self { datasets, policy, frozen, pins: pins.clone() })
    }

    pub fn policy(&self) -> Result<&FingerprintedModel> {
        self.policy.as_ref().ok_or_else(|| Error::Failure("this command opened no policy".into()))
    }

    /// Yields the policy, and then the frozen models.
    fn models(&self) -> impl Iterator<Item = (ModelRole, &FingerprintedModel)> {
        let frozen = self.frozen.iter().map(|(role, input)| (*role, &input.model));
        self.policy.iter().map(|policy| (ModelRole::POLICY, policy)).chain(frozen)
    }

    /// Returns a hash of each input's content, under the recipe key that names the input.
    pub(super) fn content_hashes(&self) -> BTreeMap<String, String> {
        let datasets = &self.datasets;
        let mut hashes = BTreeMap::new();
        for (key, split) in ["data.train", "data.eval"].into_iter().zip(datasets.splits_by_source()) {
            hashes.insert(key.into(), split.dataset.source_fingerprint.clone());
        }
        hashes.insert("data.template".into(), datasets.template_fingerprint.clone());
        hashes.insert("model.tokenizer".into(), datasets.tokenizer.fingerprint.clone());
        for (role, model) in self.models() {
            hashes.insert(role.key("path"), model.fingerprint.clone());
        }
        for (role, input) in &self.frozen {
            if let Some(tokenizer) = &input.tokenizer {
                let hash = fingerprint(&(&tokenizer.fingerprint, tokenizer.default_template()));
                hashes.insert(role.key("tokenizer"), hash);
            }
        }
        hashes
    }

    /// Returns the files and folders that are read, so that no output replaces them.
    pub fn paths(&self, recipe: &Recipe) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (_, FingerprintedModel { source, .. }) in self.models() {
            let adapter = source.adapter.as_ref().and_then(Adapter::repo);
            let repos = [&*source.repo, source.tokenizer_repo()].into_iter().chain(adapter);
            paths.extend(repos.filter_map(Repo::folder).map(PathBuf::from));
        }
        for split in self.datasets.splits_by_source() {
            paths.extend(split.dataset.source_paths.iter().cloned());
        }
        if self.datasets.own_template.is_some() {
            paths.push(PathBuf::from(&recipe.data.template));
        }
        paths
    }

    /// Says how this use of an adapter differs from the way in which it was trained.
    fn adapter_warnings(&self) -> Vec<String> {
        let other_base =
            |model: &FingerprintedModel| model.source.adapter_warning(&model.base_fingerprint).ok()?;
        let mut warnings = Vec::new();
        if let Some((_, first)) = self.models().next() {
            warnings.extend(other_base(first));
            warnings.extend(self.other_template_warning(&first.source));
        }
        let classifiers = self.frozen.values().filter(|input| !input.declared.gives_logprobs());
        warnings.extend(classifiers.filter_map(|input| other_base(&input.model)));
        warnings
    }

    fn other_template_warning(&self, source: &ModelSource) -> Option<String> {
        let path = source.adapter.as_ref()?.repo()?.find(CHAT_TEMPLATE, &Silent).ok()??;
        let in_use = self.datasets.own_template.as_deref().or(self.datasets.tokenizer.default_template());
        let differs = Some(read_text(&path).ok()?.trim()) != in_use.map(str::trim);
        differs.then(|| {
            format!(
                "the adapter has another chat template. To use it, set data.template to {}",
                path.display()
            )
        })
    }
}

/// Refuses a frozen model that would read the policy's tokens as other text.
fn require_same_tokens(
    role: ModelRole,
    frozen: &ModelSource,
    base: &ModelSource,
    tokenizer: &Tokenizer,
    report: &dyn Reporter,
) -> Result<()> {
    frozen.require_language_model()?;
    if frozen.spec.has_encoder() != base.spec.has_encoder() {
        bad_input!("of the model and its {role}, one has an encoder and the other has none");
    }
    // A frozen model needs no tokenizer of its own, so one that does not load is no fault.
    if frozen.repo.name() != base.repo.name()
        && let Ok(own) = frozen.load_tokenizer(TokenizerChoice::Configured, report)
        && !tokenizer.agrees_with(&own)
    {
        bad_input!("the {role} {} has another vocabulary than {}", frozen.repo.name(), base.repo.name());
    }
    Ok(())
}

fn require_known_tokens(source: &ModelSource, datasets: &Datasets) -> Result<()> {
    let largest =
        datasets.splits_by_source().map(|split| split.dataset.summary.largest_token).max().unwrap_or(0);
    let vocabulary = source.spec.vocabulary;
    if largest as usize >= vocabulary {
        bad_input!(
            "the tokenizer gives the token {largest}, but {} has a vocabulary of {vocabulary}",
            source.repo.name()
        );
    }
    Ok(())
}

/// Collective. Runs `open` on rank 0, which fills the caches and pins the Hub commits, and then on the other ranks.
pub(super) fn first_rank_first<T>(world: &World, pins: Pins, open: impl Fn(&Pins) -> Result<T>) -> Result<T> {
    let mut opened = None;
    let pins = world.on_first_rank(|| {
        opened = Some(open(&pins)?);
        Ok(pins)
    })?;
    world.agree(opened.map_or_else(|| open(&pins), Ok))
}
