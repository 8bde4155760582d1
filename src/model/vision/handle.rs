//! A command's images: the processor that reads them, and each model's embeddings of them.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use serde_json::{Map, Value};

use super::embeddings::{CacheBudget, Embeddings};
use super::processor::Processor;
use crate::data::{Example, ImageCatalog, ImageProcessor};
use crate::error::{Result, bad_input};
use crate::model::ModelSource;
use crate::recipe::{Init, Recipe};

/// The models can read the images for as long as this lives. For text alone it opens no file and starts no process.
#[derive(Default)]
pub(crate) struct Vision {
    /// A model without a vision tower has no processor.
    processor: Option<(Rc<Processor>, Rc<CacheBudget>)>,
    embeddings: RefCell<Vec<Rc<Embeddings>>>,
}

impl Vision {
    /// Uses the processor of `model`, with the recipe's `data.processor_kwargs`. Rows may name files only with `reads_paths`.
    pub fn new(model: &ModelSource, recipe: &Recipe, reads_paths: bool) -> Self {
        let open = |_| {
            let kwargs = recipe.data.processor_kwargs.clone().unwrap_or_default();
            let processor = Processor::new(model, kwargs, recipe, reads_paths);
            (Rc::new(processor), Rc::new(CacheBudget::new(recipe.output.cache_limit.0)))
        };
        Self { processor: model.spec.images.as_ref().map(open), embeddings: RefCell::default() }
    }

    /// Does as `new` for a reward model, which reads images as it was trained to, whatever the policy does.
    /// Its images are found batch by batch, so the caller says whether there will be any.
    pub fn of_reward_model(model: &ModelSource, recipe: &Recipe, has_images: bool) -> Result<Self> {
        let mut recipe = recipe.clone();
        recipe.data.processor_kwargs = None;
        let vision = Self::new(model, &recipe, true);
        if has_images {
            vision.connect(model)?;
        }
        Ok(vision)
    }

    pub fn processor(&self) -> Option<&dyn ImageProcessor> {
        self.processor.as_ref().map(|(processor, _)| &**processor as &dyn ImageProcessor)
    }

    /// Returns the settings that the processor has beyond its files.
    pub fn processor_kwargs(&self) -> Map<String, Value> {
        self.processor.as_ref().map(|(processor, _)| processor.kwargs.clone()).unwrap_or_default()
    }

    /// Returns `tokens` as transformers has them, with the same placeholder for every image.
    pub fn with_placeholders(&self, tokens: &[u32]) -> Vec<u32> {
        self.processor
            .as_ref()
            .map_or(tokens.into(), |(processor, _)| processor.model.spec.with_placeholders(tokens))
    }

    /// Returns the key of an example in a cache of log-probs.
    pub fn key_of(&self, example: &Example) -> u128 {
        example.key(self.processor().map_or(&ImageCatalog::default(), ImageProcessor::catalog))
    }

    pub fn has_images(&self) -> bool {
        self.processor().is_some_and(|processor| !processor.catalog().is_empty())
    }

    /// Lets `model` read the images that have been found so far, through its own tower.
    pub fn show_to(&self, model: &ModelSource) -> Result<()> {
        if self.has_images() { self.connect(model) } else { Ok(()) }
    }

    /// Ends the Python process, which starts again if another image needs it.
    pub fn free_towers(&self) {
        self.processor.iter().for_each(|(processor, _)| processor.python.close());
    }

    fn connect(&self, model: &ModelSource) -> Result<()> {
        let name = model.repo.name();
        let (Some((processor, budget)), Some(input)) = (&self.processor, &model.spec.images) else {
            bad_input!("the rows have images, and {name} has no vision tower that zrl can use");
        };
        if model.init == Init::Random {
            bad_input!(
                "the rows have images, and the vision tower of {name} is frozen, so its init cannot be \"random\""
            );
        }
        let embeddings = Rc::new(Embeddings::new(processor.clone(), model, input.clone(), budget.clone()));
        input.read_from(Rc::downgrade(&embeddings) as Weak<Embeddings>);
        self.embeddings.borrow_mut().push(embeddings);
        Ok(())
    }
}
