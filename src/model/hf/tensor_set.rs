//! The safetensors files of one model, as a single set of named tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use tch::Tensor;

use super::tensor_file::TensorFile;
use crate::error::{Error, Result, bad_input};
use crate::hub::Repo;
use crate::reporter::{Reporter, Silent};
use crate::storage::{fingerprint, fingerprint_file, read_json};
use crate::torch::UninitTensor;

pub(in crate::model) const SINGLE_FILE: &str = "model.safetensors";
pub(in crate::model) const INDEX: &str = "model.safetensors.index.json";
/// `read_scattered` uses up to this many threads, to keep a disk's queue full. It is also the size of a thread's smallest batch of
/// reads, so that a few reads start few threads.
const READERS: usize = 32;

pub(in crate::model) struct TensorSet {
    files: Vec<TensorFile>,
    /// The index in `files` of the file that holds each tensor.
    file_indices: BTreeMap<String, usize>,
}

/// The contents of model.safetensors.index.json.
#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl TensorSet {
    /// Opens a model's files, after downloading them if they are on the Hub.
    pub fn open(repo: &Repo, report: &dyn Reporter) -> Result<Self> {
        let paths = match repo.find(SINGLE_FILE, report)? {
            Some(path) => vec![path],
            None => {
                let index: ShardIndex =
                    read_json(&repo.find(INDEX, report)?.ok_or_else(|| no_safetensors(repo))?)?;
                let names: BTreeSet<_> = index.weight_map.into_values().collect();
                names.iter().map(|name| repo.require(name, report)).collect::<Result<_>>()?
            }
        };
        Ok(Self::new(paths.iter().map(|path| TensorFile::open(path)).collect::<Result<_>>()?))
    }

    /// Returns the names of a model's tensors, if they are known without a download of its weights.
    pub fn listed_names(repo: &Repo) -> Result<Option<BTreeSet<String>>> {
        if repo.folder().is_some()
            && let Some(path) = repo.find(SINGLE_FILE, &Silent)?
        {
            // A plan needs no weights, and loading them reports a damaged file.
            return Ok(TensorFile::open(&path).ok().map(|file| file.names().into_iter().collect()));
        }
        let index: Option<ShardIndex> =
            repo.find(INDEX, &Silent)?.map(|path| read_json(&path)).transpose()?;
        Ok(index.map(|index| index.weight_map.into_keys().collect()))
    }

    pub fn new(files: Vec<TensorFile>) -> Self {
        let mut file_indices = BTreeMap::new();
        for (index, file) in files.iter().enumerate() {
            file_indices.extend(file.names().into_iter().map(|name| (name, index)));
        }
        Self { files, file_indices }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.file_indices.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.file_indices.contains_key(name)
    }

    pub fn file_of(&self, name: &str) -> Result<&TensorFile> {
        match self.file_indices.get(name) {
            Some(&index) => Ok(&self.files[index]),
            None => bad_input!("the weights lack {name}, which config.json calls for"),
        }
    }

    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.file_of(name)?.info(name)?.shape)
    }

    /// Returns `len` elements from each of `places`, which is a tensor's name and an index in it. All have the dtype of the tensor `like`.
    pub fn read_scattered(&self, like: &str, places: &[(&str, usize)], len: usize) -> Result<Tensor> {
        let kind = self.file_of(like)?.describe(like)?.1;
        let (bytes, share) = (len * kind.elt_size_in_bytes(), places.len().div_ceil(READERS).max(READERS));
        let read = |(places, rows): (&[(&str, usize)], &mut [u8])| {
            let mut pairs = places.iter().zip(rows.chunks_mut(bytes));
            pairs.try_for_each(|(&(name, first), row)| {
                self.file_of(name)?.read_bytes(name, first * kind.elt_size_in_bytes(), row)
            })
        };
        UninitTensor::new(places.len() * len, kind)?.fill(|all| {
            std::thread::scope(|scope| {
                let shares = places.chunks(share).zip(all.chunks_mut(share * bytes));
                let readers: Vec<_> =
                    shares.map(|own| std::thread::Builder::new().spawn_scoped(scope, || read(own))).collect();
                let failed = || Error::Failure("a thread that reads weights has failed".into());
                readers.into_iter().try_for_each(|reader| {
                    reader.ok().and_then(|reader| reader.join().ok()).ok_or_else(failed)?
                })
            })
        })
    }

    pub fn fingerprint(&self, cache_dir: &Path) -> Result<String> {
        let file_hashes = self.files.iter().map(|file| fingerprint_file(file.path(), cache_dir));
        Ok(fingerprint(&file_hashes.collect::<Result<Vec<_>>>()?))
    }
}

fn no_safetensors(repo: &Repo) -> Error {
    Error::Input(format!(
        "{}. Pickled weights such as pytorch_model.bin can run code, and are not read. If you trust them, convert them:\n  \
         python -c \"import transformers as t; t.pipeline('text-generation', '{}').save_pretrained('converted')\"\n  \
         For T5, load it with AutoModelForSeq2SeqLM and AutoTokenizer, and call save_pretrained on both",
        repo.lacks("model.safetensors or index of shards"),
        repo.name()
    ))
}
