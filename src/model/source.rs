//! Locates a model and its adapter, and builds its `ModelSpec` from config.json.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use serde_json::{Map, Value};
use tch::Kind;

use super::arch::{decoder, registry, t5};
use super::hf::config::{read_config, text_config, text_config_mut};
use super::hf::file_names::{CONFIG, GENERATION_CONFIG, TOKENIZER_FILES};
use super::lora::peft::{ADAPTER_CONFIG, AdapterMetadata, PeftConfig};
use super::{Adapter, Classifier, ModelSpec, NewRows, Param, WeightFiles, WeightReader};
use crate::data::{TemplateSources, Tokenizer};
use crate::error::{Error, Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::ops::BlockFormat;
use crate::recipe::{Init, ModelSettings, Quantize, word_for};
use crate::reporter::{Reporter, Silent};
use crate::storage::{fingerprint, read_json};

/// A model in a folder or on the Hub. Opening one reads no weights.
#[derive(Clone)]
pub struct ModelSource {
    pub(crate) repo: Rc<Repo>,
    /// The tokenizer's repository, if it is not the model's.
    pub(super) tokenizer: Option<Rc<Repo>>,
    /// The texts of `model.add_tokens`, which are added to the tokenizer when it is loaded.
    pub(super) added_tokens: Vec<String>,
    /// The full model, with the adapter's parameters and with frozen parameters marked.
    pub(crate) spec: Rc<ModelSpec>,
    /// The model without any adapter.
    pub(super) base: Rc<ModelSpec>,
    pub(crate) adapter: Option<Adapter>,
    /// The contents of config.json.
    pub(super) config: Value,
    pub(crate) init: Init,
    pub(crate) quantize: Quantize,
    /// The seed of a randomly initialised base.
    pub(crate) seed: u64,
    pub(crate) trained_chat: Option<Rc<TrainedChat>>,
}

/// The chat format in which a model is trained. Its exports carry it, since the model must be used in the same format.
pub(crate) struct TrainedChat {
    pub templates: TemplateSources,
    /// The token with which the template ends a turn, and its text.
    pub end_of_turn: Option<(u32, String)>,
    /// The recipe's `data.processor_kwargs`, which decide the tokens that an image becomes.
    pub processor_kwargs: Map<String, Value>,
}

impl ModelSource {
    /// Returns the number of parameters, counting tied ones once.
    pub fn parameters(&self) -> usize {
        self.spec.parameters()
    }

    /// Opens the model that `settings` name, with its adapter and its added tokens.
    pub(crate) fn of(
        settings: &ModelSettings,
        seed: u64,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let adapted = Self::base(settings, seed, pins, report)?.with_adapter(
            settings.adapter.as_deref(),
            pins,
            report,
        )?;
        adapted.with_added_tokens(&settings.add_tokens, report)
    }

    /// Opens the model that `settings` name, without its adapter.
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
        let mut json = read_config(&path)?;
        t5::resolve_tying(&mut json, || WeightFiles::has_lm_head(&repo));
        decoder::resolve_tying(&mut json, || WeightFiles::has_lm_head(&repo));
        let spec = build_spec(&repo, &path.to_string_lossy(), &json, settings.quantize, settings.init)?;

        let tokenizer =
            settings.tokenizer.as_ref().map(|name| Repo::model(name, None, TOKENIZER_FILES[0], pins, report));
        let spec = Rc::new(spec);
        Ok(Self {
            repo: Rc::new(repo),
            tokenizer: tokenizer.transpose()?.map(Rc::new),
            added_tokens: Vec::new(),
            base: spec.clone(),
            spec,
            adapter: None,
            config: json,
            init: settings.init,
            quantize: settings.quantize,
            seed,
            trained_chat: None,
        })
    }

    /// Returns this base with the saved adapter `name`, or with no adapter if `name` is `None`.
    pub(crate) fn with_adapter(
        &self,
        name: Option<&str>,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let Some(name) = name else { return Ok(self.adapted(None)) };
        let repo = Repo::model(name, None, ADAPTER_CONFIG, pins, report)?;
        let config = PeftConfig::read(&repo.require(ADAPTER_CONFIG, report)?)?;
        let metadata = AdapterMetadata::of(&repo)?;
        let may_hold_rows = !config.trained_tokens().is_empty() || !config.modules_to_save().is_empty();
        let new_tokens = match &metadata {
            Some(metadata) => metadata.new_tokens.clone().unwrap_or_default(),
            // As PEFT does, another trainer's adapter grows the base to the size of the adapter's own tokenizer.
            None if may_hold_rows && has_tokenizer(&repo) => {
                self.base.vocabulary..Tokenizer::load(&repo, self.family(), report)?.size()
            }
            None => 0..0,
        };
        let mut base = self.with_new_rows(new_tokens)?;
        if config.classifies() && base.base.classifier.is_none() {
            base = base.as_reward_model(metadata.and_then(|metadata| metadata.padding))?;
        }
        Ok(base.adapted(Some(Adapter::open(&base.base, config, repo, report)?)))
    }

    /// Returns this base with a row for each of `tokens` in its embedding and its head, which grow if they must.
    pub(crate) fn with_new_rows(&self, tokens: Range<usize>) -> Result<Self> {
        if tokens.is_empty() || tokens == self.new_tokens() {
            return Ok(self.clone());
        }
        let stored = self.base.new_rows.as_ref().map_or(self.base.vocabulary, |new_rows| new_rows.stored);
        let mut config = self.config.clone();
        text_config_mut(&mut config)["vocab_size"] = stored.max(tokens.end).into();
        let mut spec = build_spec(&self.repo, self.repo.name(), &config, self.quantize, self.init)?;
        spec.classifier = self.base.classifier;
        spec.new_rows = Some(NewRows { tokens: tokens.start.min(stored)..tokens.end, stored });
        let spec = Rc::new(spec);
        Ok(Self { base: spec.clone(), spec, config, adapter: None, ..self.clone() })
    }

    /// Returns the ids of the tokens that have no trained row in the base's files.
    pub(crate) fn new_tokens(&self) -> Range<usize> {
        self.base.new_rows.as_ref().map_or(0..0, |new_rows| new_rows.tokens.clone())
    }

    /// Returns this base as a reward model. The score head is new unless the base has one, and `padding`
    /// overrides the config's padding token.
    pub(crate) fn as_reward_model(&self, padding: Option<u32>) -> Result<Self> {
        let invalid = |reason| Error::Input(format!("{}: {reason}", self.repo.name()));
        let mut config = registry::classifier_config(&self.config).map_err(invalid)?;
        // As in TRL, the embedding keeps the padding token of the original config.
        let mut spec = build_spec(&self.repo, self.repo.name(), &config, self.quantize, self.init)?;

        let padding = padding.or(spec.classifier.and_then(|classifier| classifier.padding));
        let is_new = self.base.classifier.is_none_or(|classifier| classifier.is_new);
        spec.classifier = Some(Classifier { padding, is_new });
        spec.new_rows = self.base.new_rows.clone();
        text_config_mut(&mut config)["pad_token_id"] = padding.into();
        let spec = Rc::new(spec);
        Ok(Self { base: spec.clone(), spec, config, ..self.clone() })
    }

    /// Returns the model as `model.quantize = "nf4"` would have it.
    pub(crate) fn quantized(&self) -> Self {
        let mut source = Self { quantize: Quantize::Nf4, ..self.clone() };
        for param in
            Rc::make_mut(&mut source.spec).params.iter_mut().filter(|param| param.is_matrix_of_a_block())
        {
            param.quantized = Some(BlockFormat::Nf4);
        }
        source
    }

    /// Returns the model with the weights of a quantised checkpoint dequantised as they are read, so that they can change.
    pub(crate) fn dequantized(mut self) -> Self {
        for param in
            Rc::make_mut(&mut self.spec).params.iter_mut().filter(|param| param.published_format().is_some())
        {
            param.quantized = None;
        }
        self
    }

    /// Opens the tables that the model reads from its files in each pass.
    pub(crate) fn open_ngram_tables(&self) -> Result<()> {
        for table in &self.base.ngram_tables {
            let files = (self.init == Init::Pretrained)
                .then(|| WeightFiles::open(&self.repo, &self.base, &Silent))
                .transpose()?;
            table.open(files.map(|files| files.into_reader_of(table)).transpose()?);
        }
        Ok(())
    }

    /// Gives this model the same units as `leader`, so that it can be synced to `leader` shard by shard.
    pub(crate) fn laid_out_as(mut self, leader: &Self) -> Result<Self> {
        self = self.dequantized();
        let spec = Rc::make_mut(&mut self.spec);
        spec.is_synced_with_policy = true;
        let ours = &mut spec.params;
        let theirs = &leader.spec.params;
        let names_and_shapes = |params: &[Param]| {
            params.iter().map(|param| (param.name.clone(), param.shape.clone())).collect::<Vec<_>>()
        };
        if names_and_shapes(ours) != names_and_shapes(theirs) {
            bad_input!(
                "reference.sync_every needs a reference with the same parameters as {}",
                leader.repo.name()
            );
        }
        for (ours, theirs) in ours.iter_mut().zip(theirs) {
            ours.frozen = theirs.frozen;
        }
        Ok(self)
    }

    /// Rejects a reward model where a language model is needed.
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

    /// Returns the end-of-sequence tokens, from generation_config.json or else from config.json.
    pub(crate) fn end_tokens(&self, report: &dyn Reporter) -> Result<Vec<u32>> {
        let generation_config: Option<Value> =
            self.repo.find(GENERATION_CONFIG, report)?.map(|path| read_json(&path)).transpose()?;
        if generation_config.is_none() && self.spec.classifier.is_none() {
            self.repo.require_known_absent(GENERATION_CONFIG)?;
        }
        Ok(end_tokens_in(&generation_config.unwrap_or_default(), &self.config))
    }

    /// Returns this base with the adapter that the checkpoint in `folder` describes, and that has these
    /// `tensors`.
    pub(crate) fn with_adapter_of_checkpoint(
        &self,
        folder: &Path,
        tensors: &[String],
        seed: u64,
    ) -> Result<Self> {
        Ok(self.adapted(Some(Adapter::from_tensor_names(&self.base, folder, tensors, seed)?)))
    }

    /// Returns this base with `adapter` in place of any that it has.
    pub(super) fn adapted(&self, adapter: Option<Adapter>) -> Self {
        let spec =
            adapter.as_ref().map_or(self.base.clone(), |adapter| Rc::new(adapter.attached_to(&self.base)));
        Self { spec, adapter, ..self.clone() }
    }

    /// Returns a reader of the model's initial weights.
    pub(crate) fn values(&self) -> WeightReader<'_> {
        WeightReader::new(&self.repo, &self.base, self.adapter.as_ref(), &self.config, self.init, self.seed)
    }

    /// Opens the base's weights, if an export of the whole model takes tensors or the spelling of names from them.
    pub(crate) fn carried_from(&self) -> Result<Option<WeightFiles>> {
        let is_needed = self.base.may_carry_tensors() && self.init == Init::Pretrained;
        let files = is_needed.then(|| WeightFiles::open(&self.repo, &self.base, &Silent)).transpose()?;
        Ok(files.filter(WeightFiles::shapes_export))
    }

    /// Returns the size of the weights in an export of `kind`.
    pub(crate) fn export_bytes(&self, kind: Kind) -> Result<u64> {
        let base = if self.spec.has_adapter() { None } else { self.carried_from()? };
        let carried = base.map_or(Ok(0), |base| base.carried_bytes(kind))?;
        Ok((self.spec.exported().map(Param::len).sum::<usize>() * kind.elt_size_in_bytes() + carried) as u64)
    }

    /// Returns the name of the quantised format in which the base's weights are published, if they are.
    pub(crate) fn published_format(&self) -> Option<&'static str> {
        self.base.stored_as.filter(|_| self.init == Init::Pretrained).map(|format| format.name())
    }

    /// Returns the config's `model_type`.
    pub(crate) fn family(&self) -> &str {
        self.config["model_type"].as_str().unwrap_or_default()
    }

    pub(crate) fn adapter_repo(&self) -> Option<&Repo> {
        self.adapter.as_ref()?.repo()
    }

    /// Returns whether the tokenizer is the adapter's, as it is if the adapter has one and the settings name no other.
    pub(crate) fn has_adapters_tokenizer(&self) -> bool {
        self.tokenizer.is_none() && self.adapter_repo().is_some_and(has_tokenizer)
    }

    pub(crate) fn tokenizer_repo(&self) -> &Repo {
        let of_adapter = self.adapter_repo().filter(|_| self.has_adapters_tokenizer());
        of_adapter.unwrap_or(self.tokenizer.as_ref().unwrap_or(&self.repo))
    }

    /// Returns a warning if the adapter was trained on a base other than this one, which has `base_fingerprint`.
    ///
    /// For an adapter among `on_unnamed_bases`, other weights are an error: the user has asked for the model that was
    /// trained, and its base has been replaced since.
    pub(crate) fn adapter_warning(
        &self,
        base_fingerprint: &str,
        on_unnamed_bases: &[String],
    ) -> Result<Option<String>> {
        let Some(repo) = self.adapter_repo() else { return Ok(None) };
        let Some(metadata) = AdapterMetadata::of(repo)? else { return Ok(None) };
        let name = repo.name();
        // A reward model has another config than the language model whose adapter it starts from, and so another hash.
        let is_converted = self.spec.classifier.is_some()
            && !PeftConfig::read(&repo.require(ADAPTER_CONFIG, &Silent)?)?.classifies();
        // A quantised base's hash is made from the plain one's, so the weights can be compared if only one is quantised.
        let has_same_weights = |known: &str| {
            known == base_fingerprint
                || known == fingerprint(&(base_fingerprint, metadata.quantize))
                || base_fingerprint == fingerprint(&(known, self.quantize))
        };
        if is_converted || metadata.base_fingerprint.as_deref().is_none_or(has_same_weights) {
            if metadata.quantize == self.quantize {
                return Ok(None);
            }
            let word = word_for(metadata.quantize);
            return Ok(Some(format!("the adapter {name} was trained with model.quantize = \"{word}\"")));
        }
        let warning =
            format!("the adapter {name} was trained on other weights than {} has", self.repo.name());
        if on_unnamed_bases.iter().any(|unnamed| unnamed == name) {
            bad_input!(
                "{warning}. Name the base to use it with: by --base, or in a recipe as the path, beside adapter = {name:?}"
            );
        }
        Ok(Some(warning))
    }

    /// Returns a hash that changes whenever the base would compute something else. This downloads and validates
    /// the weights.
    pub(crate) fn base_fingerprint(&self, cache_dir: &Path, report: &dyn Reporter) -> Result<String> {
        let weights = match self.init {
            Init::Pretrained => WeightFiles::open(&self.repo, &self.base, report)?.fingerprint(cache_dir)?,
            Init::Random => format!("random {}", self.seed),
        };
        let weights =
            if self.new_tokens().is_empty() { weights } else { format!("{weights} {:?}", self.new_tokens()) };
        let plain = fingerprint(&(&self.config, weights));
        Ok(if self.quantize == Quantize::None { plain } else { fingerprint(&(plain, self.quantize)) })
    }

    /// Downloads and checks the base's weights with a progress report, which loading them would not give.
    pub(crate) fn download_weights(&self, report: &dyn Reporter) -> Result<()> {
        if self.init == Init::Random {
            return Ok(());
        }
        WeightFiles::open(&self.repo, &self.base, report).map(drop)
    }

    /// Returns a hash of the whole model, which extends `base_fingerprint` with the adapter.
    pub(crate) fn fingerprint(&self, base_fingerprint: &str, cache_dir: &Path) -> Result<String> {
        let Some(adapter) = &self.adapter else { return Ok(base_fingerprint.into()) };
        Ok(match adapter.fingerprint(&self.base, cache_dir)? {
            Some(adapter_fingerprint) => fingerprint(&(base_fingerprint, adapter_fingerprint)),
            None => base_fingerprint.into(),
        })
    }
}

fn has_tokenizer(repo: &Repo) -> bool {
    matches!(repo.find(TOKENIZER_FILES[0], &Silent), Ok(Some(_)))
}

/// Returns the `eos_token_id` of a generation config, or else of the model's config.
pub(super) fn end_tokens_in(generation_config: &Value, config: &Value) -> Vec<u32> {
    let configs = [generation_config, config, text_config(config)];
    let ids = configs
        .into_iter()
        .map(|config| &config["eos_token_id"])
        .find(|ids| !ids.is_null())
        .unwrap_or_default();
    let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// Returns the tokens whose rows are trained by the adapter in `folder`, or none if it holds no adapter.
pub(crate) fn trained_tokens_in(folder: &Path) -> Result<Vec<u32>> {
    let path = folder.join(ADAPTER_CONFIG);
    Ok(if path.exists() {
        PeftConfig::read(&path)?.trained_tokens().into_iter().collect()
    } else {
        Vec::new()
    })
}

/// Builds the model that `config` describes, and marks the weights that stay quantised. An error in the config names its `place`.
fn build_spec(repo: &Repo, place: &str, config: &Value, quantize: Quantize, init: Init) -> Result<ModelSpec> {
    let mut spec = registry::spec(config).map_err(|reason| Error::Input(format!("{place}: {reason}")))?;
    if quantize == Quantize::Nf4 {
        for param in spec.params.iter_mut().filter(|param| param.is_matrix_of_a_block()) {
            param.quantized = Some(BlockFormat::Nf4);
        }
    } else if init == Init::Pretrained {
        WeightFiles::keep_published_format(repo, &mut spec)?;
    }
    Ok(spec)
}

/// Returns the settings of the base that an adapter was trained on, as far as its files tell. `moved` overrides
/// the base's path.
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
        quantize: AdapterMetadata::of(adapter)?.map_or(Quantize::None, |metadata| metadata.quantize),
        ..ModelSettings::default()
    })
}
