//! A model's safetensors files, validated against its `ModelSpec`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use tch::Tensor;

use super::spec::HEAD;
use super::tensor_file::TensorFile;
use super::{ModelSpec, Param};
use crate::error::{Error, Result, bad_input};
use crate::hub::Repo;
use crate::reporter::{Reporter, Silent};
use crate::storage::{fingerprint, fingerprint_file, read_json};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// The open safetensors files of one model.
pub(super) struct WeightFiles {
    files: Vec<TensorFile>,
    /// The index in `files` of the file that holds each tensor.
    file_indices: BTreeMap<String, usize>,
}

/// The contents of model.safetensors.index.json.
#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl WeightFiles {
    pub(super) fn open(repo: &Repo, spec: &ModelSpec, report: &dyn Reporter) -> Result<Self> {
        let weights = Self::unchecked(repo, report)?;
        weights.check(repo.name(), spec)?;
        Ok(weights)
    }

    /// Returns whether the weights include an LM head of their own, or `None` for a folder without weights. A
    /// Hub model is assumed to have one, since checking would cost a download.
    pub(super) fn has_lm_head(repo: &Repo) -> Option<bool> {
        let in_folder =
            |_| Self::unchecked(repo, &Silent).ok().map(|weights| weights.file_indices.contains_key(HEAD));
        repo.folder().map_or(Some(true), in_folder)
    }

    /// Opens the files without validating them against a model.
    fn unchecked(repo: &Repo, report: &dyn Reporter) -> Result<Self> {
        let paths = match repo.find(SINGLE_FILE, report)? {
            Some(path) => vec![path],
            None => {
                let index: ShardIndex =
                    read_json(&repo.find(INDEX, report)?.ok_or_else(|| no_safetensors(repo))?)?;
                let names: BTreeSet<_> = index.weight_map.into_values().collect();
                names.iter().map(|name| repo.require(name, report)).collect::<Result<_>>()?
            }
        };
        let files = paths.iter().map(|path| TensorFile::open(path)).collect::<Result<Vec<_>>>()?;
        let mut file_indices = BTreeMap::new();
        for (index, file) in files.iter().enumerate() {
            file_indices.extend(file.names().into_iter().map(|name| (name, index)));
        }
        Ok(Self { files, file_indices })
    }

    /// Returns a range of the flattened parameter, in the file's dtype.
    pub fn read(&self, param: &Param, elements: Range<usize>) -> Result<Tensor> {
        self.file_of(&param.name)?.read(&param.name, elements)
    }

    pub fn fingerprint(&self, cache_dir: &Path) -> Result<String> {
        let file_hashes = self.files.iter().map(|file| fingerprint_file(file.path(), cache_dir));
        Ok(fingerprint(&file_hashes.collect::<Result<Vec<_>>>()?))
    }

    fn file_of(&self, name: &str) -> Result<&TensorFile> {
        match self.file_indices.get(name) {
            Some(&index) => Ok(&self.files[index]),
            None => bad_input!("the weights lack {name}, which config.json calls for"),
        }
    }

    /// Checks that every parameter is present with the right shape, and that the files hold no unknown tensor.
    fn check(&self, model: &str, spec: &ModelSpec) -> Result<()> {
        for param in spec.params.iter().filter(|param| !spec.is_new(param)) {
            let name = &param.name;
            let shape = spec.stored_shape(param);
            let Ok(file) = self.file_of(name) else {
                bad_input!("the weights of {model} lack {name}, which its config.json calls for");
            };
            let (found, _) = file.describe(name)?;
            if !found.iter().map(|&size| size as i64).eq(shape.iter().copied()) {
                bad_input!(
                    "{name} in {} is {found:?}, but config.json makes it {shape:?}",
                    file.path().display()
                );
            }
        }

        let known: BTreeSet<_> = spec.params.iter().map(|param| param.name.as_str()).collect();
        // Old checkpoints store the rotary frequencies, which follow from the config.
        let is_ignored = |name: &str| name.ends_with(".inv_freq") || spec.unused == Some(name);
        for name in
            self.file_indices.keys().filter(|name| !known.contains(name.as_str()) && !is_ignored(name))
        {
            let Some((_, original)) = spec.copies.iter().find(|(copy, _)| copy == name) else {
                bad_input!("the weights of {model} hold {name}, which its config.json has no use for");
            };
            if !self.are_equal(name, original)? {
                let advice =
                    if name == HEAD { ": set tie_word_embeddings to false in its config.json" } else { "" };
                bad_input!("{model} has a {name} that differs from its {original}{advice}");
            }
        }
        Ok(())
    }

    /// Compares two tensors in chunks, so that neither is ever in memory whole.
    fn are_equal(&self, one: &str, other: &str) -> Result<bool> {
        const CHUNK_ELEMENTS: usize = 1 << 22;
        let ours = self.file_of(one)?;
        let theirs = self.file_of(other)?;
        if ours.describe(one)? != theirs.describe(other)? {
            return Ok(false);
        }

        let len: usize = ours.describe(one)?.0.iter().product();
        for part in (0..len).step_by(CHUNK_ELEMENTS).map(|start| start..len.min(start + CHUNK_ELEMENTS)) {
            if !ours.read(one, part.clone())?.f_equal(&theirs.read(other, part)?)? {
                return Ok(false);
            }
        }
        Ok(true)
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
