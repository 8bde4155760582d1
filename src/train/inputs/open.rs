//! Opens and checks all that a command reads, before any weights are loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;

use super::python_functions::{functions_of_every_rank, load_functions};
use super::trusted_code::NamedCode;
use crate::activity::interruptible;
use crate::checkpoint::{FingerprintedModel, RunFingerprint};
use crate::data::{DataKind, Tokenizer, is_template_keyword, read_templates};
use crate::distributed::World;
use crate::error::{Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{ModelSource, Vision};
use crate::objective::{FrozenRole, FrozenUse, RolloutSettings};
use crate::old_runs::OldRule;
use crate::python::Worker;
use crate::recipe::{ModelRole, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::storage::fingerprint;
use crate::train::{Datasets, PolicyUse, SourceOpener};

/// The inputs that a command asks for.
#[derive(Clone, Copy)]
pub(crate) struct InputNeeds<'run> {
    pub data: DataKind,
    pub policy: Option<PolicyUse>,
    pub frozen: &'run [FrozenRole],
    /// The rollouts whose rewards must be able to grade every row.
    pub rollouts: Option<&'run RolloutSettings>,
    pub shared_base: Option<&'run OpenBase>,
    /// Token ids that override those which `lora.train_tokens = "auto"` would choose from the data.
    pub trained_tokens: Option<&'run BTreeSet<u32>>,
}

/// The files of a base model that were opened and checked once, for many runs.
pub(crate) struct OpenBase {
    pub(in crate::train) model: FingerprintedModel,
    pub(in crate::train) tokenizer: Rc<Tokenizer>,
    pub(super) tokens_with_zero_rows: BTreeSet<u32>,
}

pub(crate) struct FrozenInput {
    pub declared: FrozenRole,
    pub model: FingerprintedModel,
    /// The model's own tokenizer, if it reads text and not the policy's tokens.
    pub tokenizer: Option<Tokenizer>,
    /// The images that the model reads, which are the policy's unless it has a tokenizer of its own.
    pub vision: Rc<Vision>,
}

pub(crate) struct Inputs {
    pub datasets: Datasets,
    pub(in crate::train) policy: Option<FingerprintedModel>,
    pub frozen: BTreeMap<ModelRole, FrozenInput>,
    pub pins: Pins,
    /// The worker that has the user's Python functions.
    pub python: Worker,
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
        world.enter("the reading of inputs");
        let python = Worker::default();
        let rewards = needs.rollouts.map_or(&[][..], |settings| &settings.rewards);
        let is_trained = needs.policy.is_some_and(|usage| usage.is_trained);
        let others = functions_of_every_rank(recipe, is_trained, needs.rollouts);
        world.agree(interruptible(
            || report.wants_stop(),
            || load_functions(&python, world, rewards, &others),
        ))?;
        if is_trained && needs.rollouts.is_some() {
            NamedCode::all_in(&recipe.grpo).iter().for_each(NamedCode::trust);
        }
        let open = |pins: &Pins| {
            interruptible(|| report.wants_stop(), || Self::open_on_this_rank(recipe, needs, pins, report))
        };
        let inputs = Self { python, ..first_rank_first(world, pins, open)? };
        RunFingerprint::default()
            .with_contents(inputs.content_hashes(recipe))
            .require_same_on_all_ranks(world)?;

        inputs.datasets.report(report);
        for line in world.agree(inputs.adapter_warnings(recipe))? {
            report.warn_of("adapter", &line);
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
        let model = opener.model()?;
        let tokenizer = match needs.shared_base {
            Some(shared) => shared.tokenizer.clone(),
            None => Rc::new(model.load_tokenizer(report)?),
        };

        let mut policy = match needs.policy {
            Some(usage) if usage.is_classifier => Some(opener.classifier(&model, tokenizer.padding())?),
            Some(_) => model.require_language_model().map(|()| Some(model.clone()))?,
            None => None,
        };
        // The data decides which tokens' rows are trained, so this first form of the policy only checks the recipe.
        let is_trained = needs.policy.is_some_and(|usage| usage.is_trained);
        let checked = policy
            .as_ref()
            .filter(|_| is_trained)
            .map(|policy| policy.for_training(recipe, &BTreeSet::new()))
            .transpose()?;
        let mut frozen_sources = Vec::new();
        for &declared in needs.frozen {
            let source = opener.frozen(declared, &model, checked.as_ref())?;
            if declared.reads_policy_tokens() {
                require_same_tokens(declared, &source, &model, &tokenizer, report)?;
            }
            frozen_sources.push((declared, source));
        }

        let episodes = needs.rollouts.and_then(|settings| settings.episodes.as_ref());
        // Only a server shares a base, and its rows may come from anyone who has its key.
        let vision = Rc::new(Vision::new(&model, recipe, needs.shared_base.is_none()));
        let datasets = Datasets::open((tokenizer, vision), recipe, needs.data, episodes, pins, report)?;
        match needs.rollouts.map(|settings| datasets.require_gradable(settings, recipe)) {
            Some(Err(error)) if pins.keeps(OldRule::UngradableRows) => {
                report.warn_of("ungradable_rows", &format!("{error}. Such rows get a reward of 0"))
            }
            checked => checked.unwrap_or(Ok(()))?,
        }
        if let Some(policy) = policy.as_mut().filter(|_| is_trained) {
            *policy = with_trained_tokens(policy, recipe, &datasets, needs, pins, report)?;
        }

        let cache_dir = recipe.cache_dir();
        let gets_score_head =
            needs.policy.is_some_and(|usage| usage.is_classifier) && model.spec.classifier.is_none();
        if gets_score_head && model.adapter.is_some() && !pins.keeps(OldRule::NoNewChecks) {
            let as_language_model = model.base_fingerprint(&cache_dir, report)?;
            if let Some(warning) =
                model.adapter_warning(&as_language_model, &recipe.adapters_on_unnamed_bases)?
            {
                report.warn_of("adapter", &warning);
            }
        }
        let hash_language_model = |source: ModelSource| {
            datasets.require_known_tokens(&source)?;
            datasets.vision.show_to(&source)?;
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
            let input = if declared.reads_policy_tokens() {
                FrozenInput {
                    declared,
                    model: hash_language_model(source)?,
                    tokenizer: None,
                    vision: datasets.vision.clone(),
                }
            } else {
                let tokenizer = Some(source.load_tokenizer(report)?);
                FrozenInput {
                    declared,
                    vision: Rc::new(Vision::of_reward_model(&source, recipe, datasets.vision.has_images())?),
                    model: FingerprintedModel::new(source, &cache_dir, report)?,
                    tokenizer,
                }
            };
            frozen.insert(declared.role, input);
        }
        Ok(Self { datasets, policy, frozen, pins: pins.clone(), python: Worker::default() })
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
    pub fn content_hashes(&self, recipe: &Recipe) -> BTreeMap<String, String> {
        let datasets = &self.datasets;
        let mut hashes: BTreeMap<_, _> =
            datasets.content_hashes(recipe).map(|(key, hash)| (key.to_owned(), hash)).collect();
        hashes.insert("data.template".into(), datasets.templates.fingerprint());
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
            let repos = [&*source.repo, source.tokenizer_repo()].into_iter().chain(source.adapter_repo());
            paths.extend(repos.filter_map(Repo::folder).map(PathBuf::from));
        }
        for split in self.datasets.splits_by_source() {
            paths.extend(split.dataset.source_paths.iter().cloned());
        }
        paths
            .extend(Some(&recipe.data.template).filter(|name| !is_template_keyword(name)).map(PathBuf::from));
        paths.extend(recipe.train.init_from.clone());
        paths
    }

    /// Says how this use of an adapter differs from the way in which it was trained.
    fn adapter_warnings(&self, recipe: &Recipe) -> Result<Vec<String>> {
        // A stored run has its base in its fingerprint, and so goes on with the one that it has had.
        let unnamed =
            if self.pins.keeps(OldRule::NoNewChecks) { &[][..] } else { &recipe.adapters_on_unnamed_bases };
        let mut warnings = Vec::new();
        for (_, model) in self.models() {
            warnings.extend(model.source.adapter_warning(&model.base_fingerprint, unnamed)?);
        }
        warnings.dedup();
        warnings
            .extend(self.models().next().and_then(|(_, first)| self.other_template_warning(&first.source)));
        Ok(warnings)
    }

    fn other_template_warning(&self, source: &ModelSource) -> Option<String> {
        let adapter = source.adapter_repo()?;
        let trained_with = read_templates(adapter, &Silent).ok()?.remove("default")?;
        let in_use = self.datasets.templates.sources.get("default");
        (Some(trained_with.trim()) != in_use.map(|source| source.trim())).then(|| {
            format!(
                "the adapter has another chat template. To use it, set data.template to {}",
                adapter.name()
            )
        })
    }
}

/// Refuses a frozen model that would read the policy's tokens as other text.
pub(crate) fn require_same_tokens(
    FrozenRole { role, usage, .. }: FrozenRole,
    frozen: &ModelSource,
    base: &ModelSource,
    tokenizer: &Tokenizer,
    report: &dyn Reporter,
) -> Result<()> {
    frozen.require_language_model()?;
    if frozen.spec.has_encoder() != base.spec.has_encoder() {
        bad_input!("of the model and its {role}, one has an encoder and the other has none");
    }
    if matches!(usage, FrozenUse::Teacher { .. }) && frozen.spec.vocabulary != base.spec.vocabulary {
        bad_input!(
            "the {role} {} has another vocabulary than {}: {} tokens against {}",
            frozen.repo.name(),
            base.repo.name(),
            frozen.spec.vocabulary,
            base.spec.vocabulary
        );
    }
    // A frozen model needs no tokenizer of its own, so one that does not load is no fault.
    if frozen.repo.name() != base.repo.name()
        && let Ok(own) = frozen.load_tokenizer(report)
        && !tokenizer.agrees_with(&own)
    {
        bad_input!("the {role} {} has another vocabulary than {}", frozen.repo.name(), base.repo.name());
    }
    Ok(())
}

/// Returns the policy as the recipe trains it, and refuses untrained tokens in the data that it leaves frozen unasked.
fn with_trained_tokens(
    policy: &ModelSource,
    recipe: &Recipe,
    datasets: &Datasets,
    needs: InputNeeds,
    pins: &Pins,
    report: &dyn Reporter,
) -> Result<ModelSource> {
    let with_zero_rows = needs.shared_base.map(|base| &base.tokens_with_zero_rows);
    let format = datasets.chat_format();
    let untrained = format.untrained_tokens(policy, with_zero_rows, report)?;

    // A run that starts from a checkpoint must have that checkpoint's parameters, and version 0.1.0 trained no rows.
    let none = BTreeSet::new();
    let fixed = needs.trained_tokens.or(pins.keeps(OldRule::NoTokenRows).then_some(&none));
    let policy = policy.for_training(recipe, fixed.unwrap_or(&untrained))?;
    policy.check_groups(recipe)?;

    let frozen = untrained.iter().filter(|&&token| !policy.spec.trains_token(token));
    let frozen: Vec<_> = frozen.map(|&token| datasets.tokenizer.decode(&[token])).collect();
    if !frozen.is_empty() {
        let fault = format!(
            "the data has the untrained tokens {frozen:?}, whose rows stay frozen in this run, so the model may never learn \
             to write them. A new adapter trains them with lora.train_tokens = \"auto\""
        );
        let is_chosen = recipe
            .lora
            .as_ref()
            .is_some_and(|lora| lora.train_tokens.as_ref().is_some_and(|tokens| tokens.0.is_some()));
        if recipe.train.health_check && !is_chosen && fixed.is_none() && !pins.keeps(OldRule::NoNewChecks) {
            bad_input!("{fault}. To train without them, set train.health_check = false");
        }
        report.warn_of("frozen_tokens", &fault);
    }
    Ok(format.applied_to(policy))
}

/// Collective. Runs `open` on rank 0, which fills the caches and pins the Hub commits, and then on the other ranks.
pub(crate) fn first_rank_first<T>(world: &World, pins: Pins, open: impl Fn(&Pins) -> Result<T>) -> Result<T> {
    let mut opened = None;
    let pins = world.on_first_rank(|| {
        opened = Some(open(&pins)?);
        Ok(pins)
    })?;
    world.agree(opened.map_or_else(|| open(&pins), Ok))
}
