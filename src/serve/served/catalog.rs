//! The models that can be sampled beside the jobs' adapters, and the tokenizer and the chat template of each.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::queue::ServedWeights;
use crate::data::{Templates, Tokenizer, TurnFormat};
use crate::error::Result;
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::recipe::{DataSettings, ModelSettings, Recipe};
use crate::reporter::Silent;
use crate::rollout::end_tokens;
use crate::serve::api_error::ApiError;

/// A tokenizer takes up to a few hundred megabytes, so only this many stay open.
const MOST_OPEN_FORMATS: usize = 4;
const MOST_NAMED_MODELS: usize = 64;

pub(in crate::serve) struct Catalog {
    named: Mutex<Vec<NamedModel>>,
    /// The formats of the latest requests by their adapters, the least recently used first.
    formats: Mutex<VecDeque<(Option<PathBuf>, Arc<TextFormat>)>>,
}

/// Weights that the server was started with, or that a client has had it load.
#[derive(Clone)]
pub(in crate::serve) struct NamedModel {
    pub name: String,
    pub weights: ServedWeights,
    /// Whether a client has loaded it. It then has the base model's tokenizer and chat template, as in vLLM.
    pub is_loaded: bool,
}

/// All that turns a request into tokens, and tokens into a reply.
pub(in crate::serve) struct TextFormat {
    pub tokenizer: Tokenizer,
    pub templates: Templates,
    pub turn: TurnFormat,
    pub end_tokens: Vec<u32>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Catalog {
    pub fn new(model: Option<NamedModel>) -> Self {
        Self { named: Mutex::new(Vec::from_iter(model)), formats: Mutex::default() }
    }

    pub fn models(&self) -> Vec<NamedModel> {
        locked(&self.named).clone()
    }

    pub fn find(&self, name: &str) -> Option<NamedModel> {
        locked(&self.named).iter().find(|model| model.name == name).cloned()
    }

    /// Adds a model, in place of any that a client has loaded under the same name.
    pub fn add(&self, model: NamedModel) -> Result<(), ApiError> {
        self.unload(&model.name);
        let mut named = locked(&self.named);
        // A trainer that was killed never unloads its last version, whose folder its next start removes.
        named.retain(|known| !known.is_loaded || known.weights.folder().is_some_and(Path::exists));
        if named.len() >= MOST_NAMED_MODELS {
            return Err(ApiError::busy(format!("{MOST_NAMED_MODELS} models are loaded already")));
        }
        named.push(model);
        Ok(())
    }

    /// Removes a model that a client has loaded, and returns whether there was one.
    pub fn unload(&self, name: &str) -> bool {
        locked(&self.named).extract_if(.., |model| model.is_loaded && model.name == name).count() > 0
    }

    /// Returns the format of the recipe's model, with `adapter` if there is one. `data` chooses the chat template.
    pub fn format(
        &self,
        recipe: &Recipe,
        adapter: Option<&Path>,
        data: &DataSettings,
        pins: impl FnOnce() -> Result<Pins>,
    ) -> Result<Arc<TextFormat>> {
        // The lock is held while a format opens, so that many requests for a new adapter load one tokenizer.
        let mut formats = locked(&self.formats);
        let known = formats.iter().position(|(own, _)| own.as_deref() == adapter);
        let format = match known.and_then(|index| formats.remove(index)) {
            Some((_, format)) => format,
            None => Arc::new(TextFormat::open(recipe, adapter, data, &pins()?)?),
        };
        formats.push_back((adapter.map(Into::into), format.clone()));
        if formats.len() > MOST_OPEN_FORMATS {
            formats.pop_front();
        }
        Ok(format)
    }
}

impl ServedWeights {
    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Base => None,
            Self::Adapter(folder) | Self::Whole(folder) => Some(folder),
        }
    }
}

impl TextFormat {
    fn open(recipe: &Recipe, adapter: Option<&Path>, data: &DataSettings, pins: &Pins) -> Result<Self> {
        let adapter = adapter.map(|folder| folder.to_string_lossy().into());
        let source = ModelSource::of(&ModelSettings { adapter, ..recipe.model.clone() }, 0, pins, &Silent)?;
        let tokenizer = source.load_tokenizer(&Silent)?;
        let templates = Templates::chosen(&tokenizer, data, pins, &Silent)?;
        let turn = templates.turn_format(&tokenizer, &Pins::default());
        let end_tokens = end_tokens(&source, &tokenizer, &turn, &Silent)?;
        Ok(Self { tokenizer, templates, turn, end_tokens })
    }
}
