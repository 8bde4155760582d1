//! Writes a folder that transformers or PEFT loads, one parameter at a time. The folder appears only once it is
//! complete.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};
use tch::{Kind, Tensor};

use super::file_names::{CONFIG, GENERATION_CONFIG, TOKENIZER_FILES};
use super::peft::{ADAPTER_CONFIG, ADAPTER_METADATA, ADAPTER_WEIGHTS};
use super::tensor_file::TensorFile;
use super::weights::{INDEX, SINGLE_FILE};
use super::{HfAssets, Param};
use crate::data::ADDITIONAL_TEMPLATES;
use crate::error::{Error, Result, bad_input};
use crate::storage::{StagedDir, names_in, read_json, write_json};

/// The default size limit of one exported safetensors file.
pub(crate) const SHARD_BYTES: usize = 5_000_000_000;

/// Returns whether an export could have written a file of this name. The model card is recognised by its
/// content instead.
pub(crate) fn is_exported_file(name: &str) -> bool {
    let is_shard = name.starts_with("model-") && name.ends_with(".safetensors");
    is_shard
        || [CONFIG, GENERATION_CONFIG, SINGLE_FILE, INDEX].contains(&name)
        || [ADAPTER_CONFIG, ADAPTER_METADATA, ADAPTER_WEIGHTS].contains(&name)
        || TOKENIZER_FILES.contains(&name)
        || name == ADDITIONAL_TEMPLATES
}

/// Fails if a file of the export in `folder` is missing or cut short. A user may edit the files, so their content is free.
pub(crate) fn check_export(folder: &Path) -> Result<()> {
    let names = names_in(folder)?;
    let has = |name: &str| names.iter().any(|own| own == name);
    let mut needed: Vec<String> = match (has(ADAPTER_CONFIG) || has(ADAPTER_WEIGHTS), has(INDEX)) {
        (true, _) => vec![ADAPTER_CONFIG.into(), ADAPTER_WEIGHTS.into()],
        (false, true) => vec![CONFIG.into()],
        (false, false) => vec![CONFIG.into(), SINGLE_FILE.into()],
    };
    if has(INDEX) {
        let index: Value = read_json(&folder.join(INDEX))?;
        let shards = index["weight_map"].as_object().into_iter().flatten();
        needed.extend(shards.filter_map(|(_, file)| file.as_str().map(String::from)));
    }
    let files: BTreeSet<_> =
        needed.iter().chain(names.iter().filter(|name| is_exported_file(name))).collect();
    for name in files {
        if name.ends_with(".safetensors") {
            TensorFile::open(&folder.join(name))?;
        } else if name.ends_with(".json") {
            read_json::<serde::de::IgnoredAny>(&folder.join(name))?;
        }
    }
    Ok(())
}

/// An export in progress, in a temporary folder.
pub(crate) struct Exporter {
    folder: StagedDir,
    kind: Kind,
    files: Vec<TensorFile>,
    /// The index in `files` of the file that holds each tensor.
    file_indices: BTreeMap<String, usize>,
}

impl Exporter {
    /// Writes the assets and the safetensors headers. The caller then passes each of `params` to `write`, and
    /// calls `commit`.
    pub fn begin(
        target: &Path,
        params: &[&Param],
        assets: &HfAssets,
        kind: Kind,
        shard_bytes: usize,
    ) -> Result<Self> {
        // The folder gets its name by a rename, which follows no link and crosses no mount point.
        let target = &target.canonicalize().unwrap_or(target.into());
        check_target(target)?;
        let folder = StagedDir::new(target)?;
        let is_adapter = params.iter().any(|param| param.is_adapter());
        assets.write_for_export(folder.path(), kind, is_adapter)?;

        let bytes = |param: &Param| param.len() * kind.elt_size_in_bytes();
        // PEFT reads an adapter from a single file.
        let shards = split_into_files(params, bytes, if is_adapter { usize::MAX } else { shard_bytes });
        let name_of = |index: usize| match shards.len() {
            1 if is_adapter => ADAPTER_WEIGHTS.into(),
            1 => SINGLE_FILE.into(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };

        let mut files = Vec::new();
        let mut file_indices = BTreeMap::new();
        for (index, shard) in shards.iter().enumerate() {
            let shape = |param: &Param| param.shape.iter().map(|&size| size as usize).collect();
            let tensors = shard.iter().map(|param| (param.name.clone(), shape(param)));
            files.push(TensorFile::create(&folder.path().join(name_of(index)), kind, tensors)?);
            file_indices.extend(shard.iter().map(|param| (param.name.clone(), index)));
        }

        if shards.len() > 1 {
            let weight_map: BTreeMap<_, _> =
                file_indices.iter().map(|(name, &index)| (name, name_of(index))).collect();
            let metadata = json!({ "total_size": params.iter().copied().map(bytes).sum::<usize>() });
            write_json(
                &folder.path().join(INDEX),
                &json!({ "metadata": metadata, "weight_map": weight_map }),
            )?;
        }
        Ok(Self { folder, kind, files, file_indices })
    }

    /// Writes all values of one parameter, cast to the export's dtype.
    pub fn write(&self, param: &Param, values: &Tensor) -> Result<()> {
        let name = &param.name;
        let values = values.f_to_kind(self.kind)?;
        if self.kind == Kind::Half && bool::try_from(values.f_isinf()?.f_any()?)? {
            return Err(Error::Failure(format!(
                "{name} has values too large for fp16; export as bf16 or fp32"
            )));
        }

        self.files[self.file_indices[name]].write(name, 0, &values)
    }

    /// Gives the finished folder its final name.
    pub fn commit(self) -> Result<()> {
        self.folder.commit()
    }
}

/// Rejects a target that a rename could not replace.
fn check_target(target: &Path) -> Result<()> {
    if target.is_file() || !names_in(target)?.is_empty() {
        bad_input!("{} exists already; export to a new or empty folder", target.display());
    }
    let device_id = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    if target.exists() && device_id(target) != device_id(&target.join("..")) {
        bad_input!("{} is a mount point; export to a new folder inside it", target.display());
    }
    Ok(())
}

/// Groups consecutive parameters into files of at most `max_bytes`. A larger parameter gets a file of its own.
fn split_into_files<'spec>(
    params: &[&'spec Param],
    bytes: impl Fn(&Param) -> usize,
    max_bytes: usize,
) -> Vec<Vec<&'spec Param>> {
    let mut files: Vec<Vec<&Param>> = Vec::new();
    let mut filled = 0;
    for &param in params {
        filled += bytes(param);
        match files.last_mut() {
            Some(file) if filled <= max_bytes => file.push(param),
            _ => {
                files.push(vec![param]);
                filled = bytes(param);
            }
        }
    }
    files
}
