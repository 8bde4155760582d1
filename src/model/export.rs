//! Writes a folder that transformers or PEFT loads, one parameter at a time. The folder appears only once it is
//! complete.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;
use tch::{Kind, Tensor};

use super::file_names::{CONFIG, GENERATION_CONFIG, TOKENIZER_FILES};
use super::peft::{ADAPTER_CONFIG, ADAPTER_METADATA, ADAPTER_WEIGHTS};
use super::tensor_file::TensorFile;
use super::weights::{INDEX, SINGLE_FILE};
use super::{HfAssets, Param};
use crate::data::ADDITIONAL_TEMPLATES;
use crate::error::{Error, Result, bad_input};
use crate::storage::{StagedDir, names_in, sync, write_json};

/// The default size limit of one exported safetensors file.
pub(crate) const SHARD_BYTES: usize = 5_000_000_000;
/// A parameter with more elements than this is synced to disk as soon as it is written.
const SYNCED_AT_ONCE: usize = 1 << 24;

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

        let file = &self.files[self.file_indices[name]];
        file.write(name, 0, &values)?;
        // Other ranks wait in a collective during the export, so no single sync may take long.
        if values.numel() > SYNCED_AT_ONCE { sync(file.path()) } else { Ok(()) }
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
