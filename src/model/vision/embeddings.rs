//! One tower's embeddings of images. They come from the cache, and are computed when a pass first lacks them.
//!
//! So a run pays only for the images that it reaches, and a file that is damaged or has been pruned is merely computed again. A file
//! holds the tensor's bytes, and then their hash.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use serde_json::json;
use tch::{Device, Kind, Tensor};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_128;

use super::processor::Processor;
use crate::data::ImageProcessor;
use crate::error::{AtPath, Error, Result};
use crate::model::hf::file_names::CONFIG;
use crate::model::images::input::{EmbeddingSource, ImageInput};
use crate::model::{ModelSource, WeightFiles};
use crate::ops::Compute;
use crate::pack::PackedImage;
use crate::reporter::Silent;
use crate::storage::{STAGING_PREFIX, cache_key, free_space, read_bytes};
use crate::torch::UninitTensor;

/// Beyond its budget, the cache still has the latest embeddings, since several models read each image within one step.
const BYTES_BEYOND_BUDGET: u64 = 1 << 30;
const IMAGES_IN_A_CALL: usize = 8;

pub(super) struct Embeddings {
    processor: Rc<Processor>,
    model: ModelSource,
    input: Rc<ImageInput>,
    budget: Rc<CacheBudget>,
    /// A hash of the tower.
    key: OnceCell<String>,
}

/// The bytes that this rank may still add to the cache.
pub(super) struct CacheBudget {
    limit: u64,
    left: Cell<u64>,
    free_at_start: OnceCell<Option<u64>>,
    /// The files that were written beyond the budget, the oldest first, each with its size.
    beyond: RefCell<VecDeque<(PathBuf, u64)>>,
}

impl CacheBudget {
    pub fn new(limit: u64) -> Self {
        Self { limit, left: Cell::new(limit), free_at_start: OnceCell::new(), beyond: RefCell::default() }
    }

    /// Counts a new file. Other ranks fill the same disk, and checkpoints need room there too. So once half of the space that
    /// was free has gone, whoever has taken it, nothing more is kept.
    fn count(&self, path: &Path, bytes: u64) {
        let left = self.left.get();
        let free = free_space(path);
        if bytes <= left && free >= self.free_at_start.get_or_init(|| free).map(|free| free / 2) {
            return self.left.set(left - bytes);
        }
        let beyond = &mut *self.beyond.borrow_mut();
        beyond.push_back((path.into(), bytes));
        while beyond.iter().map(|(_, bytes)| bytes).sum::<u64>() > BYTES_BEYOND_BUDGET.min(self.limit) {
            let _ = beyond.pop_front().map(|(path, _)| fs::remove_file(path));
        }
    }
}

impl Drop for CacheBudget {
    fn drop(&mut self) {
        self.beyond.take().into_iter().for_each(|(path, _)| drop(fs::remove_file(path)));
    }
}

impl Embeddings {
    pub fn new(
        processor: Rc<Processor>,
        model: &ModelSource,
        input: Rc<ImageInput>,
        budget: Rc<CacheBudget>,
    ) -> Self {
        Self { processor, model: model.clone(), input, budget, key: OnceCell::new() }
    }

    /// The key has only the tower's weights, so a model and what is trained from it share their embeddings.
    fn key(&self) -> Result<&String> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let ModelSource { repo, base, config, .. } = &self.model;
        let weights = WeightFiles::open(repo, base, &Silent)?.fingerprint_of_modules(self.input.modules)?;
        let mut settings = config["vision_config"].clone();
        settings["projector"] = json!([&config["vision_feature_layer"], &config["projector_hidden_act"]]);
        let key = cache_key(&(weights, settings));
        Ok(self.key.get_or_init(|| key))
    }

    fn path_of(&self, compute: Compute, number: u32) -> Result<PathBuf> {
        let image = self.processor.catalog().key(number);
        let name = cache_key(&(self.key()?, image, format!("{:?}", compute.kind), compute.device.is_cuda()));
        Ok(self.processor.cache_dir.join(name))
    }

    /// Runs the tower on some images, caches the results, and returns their bytes.
    fn compute(&self, compute: Compute, numbers: &[u32]) -> Result<Vec<Vec<u8>>> {
        let folder = &self.processor.cache_dir;
        fs::create_dir_all(folder).writing(folder)?;
        let new_file = |_| NamedTempFile::with_prefix_in(STAGING_PREFIX, folder).writing(folder);
        let files = numbers.iter().map(new_file).collect::<Result<Vec<_>>>()?;
        let images = numbers.iter().map(|&number| self.processor.catalog().bytes(number));
        let images = images.collect::<Result<Vec<_>>>()?;
        let tower = json!({
            "key": self.key()?,
            "folder": self.model.repo.require(CONFIG, &Silent)?.parent(),
            "dtype": if compute.kind == Kind::Float { "float32" } else { "bfloat16" },
            "gpu": if let Device::Cuda(index) = compute.device { Some(index) } else { None },
        });
        let outputs: Vec<_> = files.iter().map(NamedTempFile::path).collect();
        let images: Vec<_> = images.iter().map(Vec::as_slice).collect();
        self.processor.call::<()>("embed_images", &images, json!({ "tower": tower, "outputs": outputs }))?;

        let mut all = Vec::new();
        for (file, &number) in files.into_iter().zip(numbers) {
            let path = self.path_of(compute, number)?;
            let bytes = read_bytes(file.path()).reading(file.path())?;
            let hash = xxh3_128(&bytes).to_le_bytes();
            std::os::unix::fs::FileExt::write_all_at(file.as_file(), &hash, bytes.len() as u64)
                .writing(&path)?;
            file.persist(&path).writing(&path)?;
            self.budget.count(&path, bytes.len() as u64);
            all.push(bytes);
        }
        Ok(all)
    }

    fn as_tensor(&self, compute: Compute, bytes: &[u8], tokens: usize) -> Result<Tensor> {
        let shape = [1 + self.input.feature_layers as i64, tokens as i64, self.input.hidden_size];
        let elements = shape.iter().product::<i64>() as usize;
        if elements * compute.kind.elt_size_in_bytes() != bytes.len() {
            return Err(Error::Input(format!(
                "the vision tower of {} does not give an image the {tokens} tokens that the processor has given it",
                self.model.repo.name()
            )));
        }
        let fill = |tensor: &mut [u8]| {
            tensor.copy_from_slice(bytes);
            Ok(())
        };
        Ok(UninitTensor::new(elements, compute.kind)?.fill(fill)?.f_view(shape)?)
    }
}

impl EmbeddingSource for Embeddings {
    fn embeddings(&self, compute: Compute, images: &[PackedImage]) -> Result<Vec<Tensor>> {
        let mut by_number = BTreeMap::new();
        for image in images {
            by_number.insert(image.number, cached(&self.path_of(compute, image.number)?));
        }
        let missing: Vec<_> =
            by_number.iter().filter(|(_, bytes)| bytes.is_none()).map(|(&number, _)| number).collect();
        for numbers in missing.chunks(IMAGES_IN_A_CALL) {
            by_number
                .extend(numbers.iter().copied().zip(self.compute(compute, numbers)?.into_iter().map(Some)));
        }
        let tensor_of = |image: &PackedImage| {
            self.as_tensor(compute, by_number[&image.number].as_deref().unwrap_or_default(), image.rows.len())
        };
        images.iter().map(tensor_of).collect()
    }

    fn most_tokens(&self) -> usize {
        self.processor.catalog().most_tokens()
    }
}

/// Returns the tensor's bytes, if the file exists and is intact.
fn cached(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = read_bytes(path).ok()?;
    let hash = bytes.split_off(bytes.len().checked_sub(size_of::<u128>())?);
    // The cache is pruned by the time of last use.
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
    (hash == xxh3_128(&bytes).to_le_bytes()).then_some(bytes)
}
