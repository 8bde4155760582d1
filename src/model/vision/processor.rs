//! Runs a model's image processor, in a Python process that starts when the first image needs it.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::data::{ImageCatalog, ImageLayout, ImageProcessor};
use crate::error::{Result, bad_input};
use crate::model::ModelSource;
use crate::model::export::tokenizer_files::TokenizerFiles;
use crate::model::hf::file_names::{CONFIG, IMAGE_PROCESSOR_FILES};
use crate::python::Worker;
use crate::recipe::Recipe;
use crate::reporter::Silent;
use crate::storage::{InUse, StagedDir, cache_key, fingerprint, write_bytes, write_json};

/// The folder in the cache for processors and for embeddings.
pub(super) const CACHE_KIND: &str = "images";
/// A call handles a few dozen images, but a large tower on a CPU takes a minute for one.
const PATIENCE: Duration = Duration::from_secs(3600);

pub(super) struct Processor {
    pub model: ModelSource,
    pub kwargs: Map<String, Value>,
    pub cache_dir: PathBuf,
    reads_paths: bool,
    catalog: ImageCatalog,
    pub python: Worker,
    files: OnceCell<TokenizerFiles>,
    folder: OnceCell<(PathBuf, InUse)>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Described {
    Layout(ImageLayout),
    Fault(String),
}

impl Processor {
    pub fn new(model: &ModelSource, kwargs: Map<String, Value>, recipe: &Recipe, reads_paths: bool) -> Self {
        Self {
            model: model.clone(),
            kwargs,
            cache_dir: recipe.cache_dir().join(CACHE_KIND),
            reads_paths,
            catalog: ImageCatalog::default(),
            python: Worker::for_images(),
            files: OnceCell::new(),
            folder: OnceCell::new(),
        }
    }

    /// Calls Python with these `images`, and with all that it needs to load the processor.
    pub fn call<T: DeserializeOwned>(&self, name: &str, images: &[&[u8]], mut arguments: Value) -> Result<T> {
        arguments["processor"] = json!({
            "folder": self.folder()?,
            "kwargs": self.kwargs,
            "placeholder": self.model.spec.images.as_ref().map(|input| input.placeholder),
        });
        arguments["threads"] = tch::get_num_threads().into();
        arguments["images"] = images.iter().map(|bytes| BASE64_STANDARD.encode(bytes)).collect();
        self.python.call(name, arguments, PATIENCE)
    }

    fn files(&self) -> Result<&TokenizerFiles> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let mut files = TokenizerFiles::read(&self.model, &Silent)?;
        if !IMAGE_PROCESSOR_FILES.iter().any(|name| files.files.contains_key(*name)) {
            bad_input!(
                "{} has no {}, so it cannot read images",
                self.model.repo.name(),
                IMAGE_PROCESSOR_FILES.join(" or ")
            );
        }
        files.set_processor_kwargs(&self.kwargs);
        Ok(self.files.get_or_init(|| files))
    }

    /// Returns a folder from which transformers loads the processor. Its files may come from a model, its adapter and a tokenizer.
    fn folder(&self) -> Result<&PathBuf> {
        if let Some((folder, _)) = self.folder.get() {
            return Ok(folder);
        }
        let files = &self.files()?.files;
        let hashes: Vec<_> =
            files.iter().map(|(name, bytes)| (name, xxhash_rust::xxh3::xxh3_128(bytes))).collect();
        let folder = self.cache_dir.join(cache_key(&(hashes, &self.model.config)));
        let in_use = InUse::mark(&folder);
        if !folder.exists() {
            let staged = StagedDir::new(&folder)?;
            write_json(&staged.path().join(CONFIG), &self.model.config)?;
            for (name, bytes) in files {
                write_bytes(&staged.path().join(name), bytes)?;
            }
            // Another rank may have written the same folder first.
            staged.commit().or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
        }
        Ok(&self.folder.get_or_init(|| (folder, in_use)).0)
    }
}

impl ImageProcessor for Processor {
    fn catalog(&self) -> &ImageCatalog {
        &self.catalog
    }

    fn reads_paths(&self) -> bool {
        self.reads_paths
    }

    fn fingerprint(&self) -> Result<String> {
        let files = &self.files()?.files;
        let parsed = |name: &str| serde_json::from_slice::<Value>(files.get(name)?).ok();
        Ok(fingerprint(&IMAGE_PROCESSOR_FILES.map(parsed)))
    }

    fn layouts(&self, images: &[&[u8]]) -> Result<Vec<Result<ImageLayout, String>>> {
        let described: Vec<Described> = self.call("describe_images", images, json!({}))?;
        let as_result = |own| match own {
            Described::Layout(layout) => Ok(layout),
            Described::Fault(reason) => Err(reason),
        };
        Ok(described.into_iter().map(as_result).collect())
    }
}
