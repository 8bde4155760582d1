//! Where a model comes from.

use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use super::config::ConfigResult;
use super::file_names::{CONFIG, GENERATION_CONFIG, TOKENIZER_FILES};
use super::peft::{ADAPTER_CONFIG, AdapterNote, PeftConfig};
use super::{Adapter, Classifier, ModelSpec, Param, WeightFiles, WeightReader, registry, t5};
use crate::error::{Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::recipe::{Init, ModelSettings, Quantize, Recipe, word_for};
use crate::reporter::{Reporter, Silent};
use crate::storage::{fingerprint, read_json};

/// A model in a folder or on the Hub. Opening one reads config.json and no weights.
#[derive(Clone)]
pub struct ModelSource {
    pub(crate) repo: Rc<Repo>,
    /// Set if the tokenizer lies elsewhere.
    tokenizer: Option<Rc<Repo>>,
    /// With the adapter, and with what is frozen marked.
    pub(crate) spec: Rc<ModelSpec>,
    pub(super) base: Rc<ModelSpec>,
    pub(crate) adapter: Option<Adapter>,
    pub(super) config: Value,
    pub(super) init: Init,
    pub(super) quantize: Quantize,
    /// Of a random base.
    pub(super) seed: u64,
}

impl ModelSource {
    /// `path` is a folder or a Hub id.
    pub fn open(path: &str) -> Result<Self> {
        let settings = ModelSettings { path: path.into(), ..ModelSettings::default() };
        Self::base(&settings, 0, &Pins::default(), &Silent)
    }

    /// The number of parameters, counting tied ones once.
    pub fn parameters(&self) -> usize {
        self.spec.parameters()
    }

    /// The model that `settings` name.
    pub(crate) fn of(
        settings: &ModelSettings,
        seed: u64,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        Self::base(settings, seed, pins, report)?.with_adapter(settings.adapter.as_deref(), pins, report)
    }

    /// The model that `settings` name, without its adapter.
    pub(crate) fn base(
        settings: &ModelSettings,
        seed: u64,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let folder = Path::new(&settings.path);
        if folder.join(ADAPTER_CONFIG).exists() && !folder.join(CONFIG).exists() {
            bad_input!(
                "{} is an adapter: name it as the section's adapter, and its base as the path, as in model.adapter and model.path",
                settings.path
            );
        }
        let repo = Repo::model(&settings.path, settings.revision.as_deref(), CONFIG, pins, report)?;
        let path = repo.require(CONFIG, report)?;
        let mut json = read_json(&path)?;
        t5::settle_tying(&mut json, || WeightFiles::holds_head(&repo));
        let spec = described(&json, settings.quantize)
            .map_err(|reason| Error::Input(format!("{}: {reason}", path.display())))?;
        let tokenizer =
            settings.tokenizer.as_ref().map(|name| Repo::model(name, None, TOKENIZER_FILES[0], pins, report));
        let spec = Rc::new(spec);
        Ok(Self {
            repo: Rc::new(repo),
            tokenizer: tokenizer.transpose()?.map(Rc::new),
            base: spec.clone(),
            spec,
            adapter: None,
            config: json,
            init: settings.init,
            quantize: settings.quantize,
            seed,
        })
    }

    /// This base with a saved adapter, if one is named.
    pub(crate) fn with_adapter(
        &self,
        name: Option<&str>,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let Some(name) = name else { return Ok(self.adapted(None)) };
        let repo = Repo::model(name, None, ADAPTER_CONFIG, pins, report)?;
        let config = PeftConfig::read(&repo.require(ADAPTER_CONFIG, report)?)?;
        let base = match config.classifies() && self.base.classifier.is_none() {
            true => self.as_reward_model(AdapterNote::of(&repo)?.and_then(|note| note.padding))?,
            false => self.clone(),
        };
        Ok(base.adapted(Some(Adapter::open(&base.base, config, repo, report)?)))
    }

    /// This base with a head of one score, which is new unless it has one. `padding` replaces its config's.
    pub(crate) fn as_reward_model(&self, padding: Option<u32>) -> Result<Self> {
        let unfit = |reason| Error::Input(format!("{}: {reason}", self.repo.name()));
        let mut config = registry::of_classifier(&self.config).map_err(unfit)?;
        // As in TRL, the embedding goes on by the padding of the config as it was.
        let mut spec = described(&config, self.quantize).map_err(unfit)?;
        let padding = padding.or(spec.classifier.and_then(|classifier| classifier.padding));
        let is_new = self.base.classifier.is_none_or(|classifier| classifier.is_new);
        (spec.classifier, config["pad_token_id"]) = (Some(Classifier { padding, is_new }), padding.into());
        let spec = Rc::new(spec);
        Ok(Self { base: spec.clone(), spec, config, ..self.clone() })
    }

    /// With its parameters in the same units as `leader`'s, so that it can follow that shard by shard.
    pub(crate) fn laid_out_as(mut self, leader: &Self) -> Result<Self> {
        let spec = Rc::make_mut(&mut self.spec);
        spec.follows = true;
        let (ours, theirs) = (&mut spec.params, &leader.spec.params);
        let facts = |params: &[Param]| {
            params.iter().map(|param| (param.name.clone(), param.shape.clone())).collect::<Vec<_>>()
        };
        if facts(ours) != facts(theirs) {
            bad_input!(
                "reference.sync_every needs a reference with the same parameters as {}",
                leader.repo.name()
            );
        }
        ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| ours.frozen = theirs.frozen);
        Ok(self)
    }

    pub(crate) fn require_language_model(&self) -> Result<()> {
        let name = self
            .adapter
            .as_ref()
            .filter(|adapter| adapter.config.classifies())
            .and_then(Adapter::repo)
            .unwrap_or(&self.repo)
            .name();
        match self.spec.classifier {
            Some(_) => bad_input!("{name} is a reward model, which gives scores and no tokens"),
            None => Ok(()),
        }
    }

    /// The tokens with which it ends an answer.
    pub(crate) fn end_tokens(&self, report: &dyn Reporter) -> Result<Vec<u32>> {
        let own: Option<Value> =
            self.repo.find(GENERATION_CONFIG, report)?.map(|path| read_json(&path)).transpose()?;
        let own = own.as_ref().map(|config| &config["eos_token_id"]).filter(|ids| !ids.is_null());
        let ids = own.unwrap_or(&self.config["eos_token_id"]);
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        Ok(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }

    /// This base with the adapter that a checkpoint in `folder` describes, and that has these tensors.
    pub(crate) fn with_adapter_of_checkpoint(
        &self,
        folder: &Path,
        tensors: &[String],
        seed: u64,
    ) -> Result<Self> {
        Ok(self.adapted(Some(Adapter::of_names(&self.base, folder, tensors, seed)?)))
    }

    /// This model as `recipe` trains it: with a new adapter if it asks for one, and with some parts frozen.
    pub(crate) fn for_training(&self, recipe: &Recipe) -> Result<Self> {
        let first_stage = self.base.first_of_last_layers(recipe.train.last_layers)?;
        let adapter = match (self.adapter.clone(), &recipe.lora) {
            (Some(saved), Some(settings)) => Some(saved.continued(&self.base, settings, first_stage)?),
            (None, Some(settings)) => {
                Some(Adapter::new(&self.base, settings, first_stage, recipe.train.seed)?)
            }
            (None, None) if self.quantize != Quantize::None => {
                bad_input!(
                    "quantised weights cannot be trained: add a [lora] section, or remove model.quantize"
                )
            }
            (saved, None) => saved,
        };
        let mut source = self.adapted(adapter);
        Rc::make_mut(&mut source.spec).freeze(&recipe.train.freeze, first_stage)?;
        let trained: Vec<_> = source.spec.unfrozen().map(|param| param.name.as_str()).collect();
        for group in &recipe.optimizer.groups {
            group.params.require_used("optimizer.groups", "trained parameter", &trained)?;
        }
        Ok(source)
    }

    fn adapted(&self, adapter: Option<Adapter>) -> Self {
        let spec =
            adapter.as_ref().map_or(self.base.clone(), |adapter| Rc::new(adapter.attached_to(&self.base)));
        Self { spec, adapter, ..self.clone() }
    }

    pub(crate) fn values(&self) -> WeightReader<'_> {
        WeightReader::new(&self.repo, &self.base, self.adapter.as_ref(), &self.config, self.init, self.seed)
    }

    pub(crate) fn family(&self) -> &str {
        self.config["model_type"].as_str().unwrap_or_default()
    }

    /// Where the tokenizer and the template are that it was last trained with, unless others are named.
    pub(crate) fn trained_tokenizer_repo(&self) -> &Repo {
        let has_one = |repo: &&Repo| {
            self.tokenizer.is_none() && matches!(repo.find(TOKENIZER_FILES[0], &Silent), Ok(Some(_)))
        };
        self.adapter.as_ref().and_then(Adapter::repo).filter(has_one).unwrap_or(self.tokenizer_repo())
    }

    pub(crate) fn tokenizer_repo(&self) -> &Repo {
        self.tokenizer.as_ref().unwrap_or(&self.repo)
    }

    /// A warning if the adapter was trained on another base than this, whose fingerprint is given.
    pub(crate) fn adapter_warning(&self, base_fingerprint: &str) -> Result<Option<String>> {
        let Some(repo) = self.adapter.as_ref().and_then(Adapter::repo) else { return Ok(None) };
        let how = AdapterNote::of(repo)?.and_then(|note| match note.base_fingerprint {
            _ if note.quantize != self.quantize => {
                Some(format!("with model.quantize = \"{}\"", word_for(note.quantize)))
            }
            known => known
                .filter(|known| known != base_fingerprint)
                .map(|_| format!("on other weights than {} has", self.repo.name())),
        });
        Ok(how.map(|how| format!("the adapter {} was trained {how}", repo.name())))
    }

    /// Differs whenever the base would compute something else. It downloads and checks the weights.
    pub(crate) fn base_fingerprint(&self, cache_dir: &Path, report: &dyn Reporter) -> Result<String> {
        let weights = match self.init {
            Init::Pretrained => WeightFiles::open(&self.repo, &self.base, report)?.fingerprint(cache_dir)?,
            Init::Random => format!("random {}", self.seed),
        };
        let plain = fingerprint(&(&self.config, weights));
        Ok(if self.quantize == Quantize::None { plain } else { fingerprint(&(plain, self.quantize)) })
    }

    /// The same for the whole model.
    pub(crate) fn fingerprint(&self, of_base: &str, cache_dir: &Path) -> Result<String> {
        let of_adapter = self.adapter.as_ref().map(|adapter| adapter.fingerprint(&self.base, cache_dir));
        Ok(of_adapter
            .transpose()?
            .flatten()
            .map_or(of_base.into(), |adapter| fingerprint(&(of_base, adapter))))
    }
}

fn described(config: &Value, quantize: Quantize) -> ConfigResult<ModelSpec> {
    let mut spec = registry::spec(config)?;
    for param in spec.params.iter_mut().filter(|param| param.is_matrix_of_a_block()) {
        param.quantized = quantize == Quantize::Nf4;
    }
    Ok(spec)
}

/// The base that an adapter was trained on, as far as its files tell, unless it has `moved`.
pub(crate) fn base_of_adapter(adapter: &Repo, moved: Option<&str>) -> Result<ModelSettings> {
    let config = PeftConfig::read(&adapter.require(ADAPTER_CONFIG, &Silent)?)?;
    let Some(path) =
        moved.map(String::from).or(config.base_model_name_or_path).filter(|path| !path.is_empty())
    else {
        bad_input!("{} does not name its base model: give it with --base", adapter.name());
    };
    Ok(ModelSettings {
        path,
        revision: config.revision.filter(|_| moved.is_none()),
        quantize: AdapterNote::of(adapter)?.map_or(Quantize::None, |note| note.quantize),
        ..ModelSettings::default()
    })
}
