//! Writes a folder that transformers or PEFT loads, one parameter at a time. The folder appears only once it is
//! complete.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::data::ADDITIONAL_TEMPLATES;
use crate::error::{Error, Result, bad_input};
use crate::model::hf::file_names::{CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, TOKENIZER_FILES};
use crate::model::hf::tensor_file::{TensorFile, TensorHeader};
use crate::model::hf::tensor_set::{INDEX, SINGLE_FILE, TensorSet};
use crate::model::lora::peft::{ADAPTER_CONFIG, ADAPTER_METADATA, ADAPTER_WEIGHTS};
use crate::model::param::ExpertSlice;
use crate::model::{HfAssets, Param, WeightFiles};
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
        || PROCESSOR_FILES.contains(&name)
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
pub(crate) struct Exporter<'base> {
    folder: StagedDir,
    kind: Kind,
    files: TensorSet,
    base: Option<&'base WeightFiles>,
}

impl<'base> Exporter<'base> {
    /// Writes the assets and the safetensors headers. The caller then passes each of `params` to `write`, and
    /// calls `commit`. If there is a `base`, the export spells names as that does, and holds its carried tensors too.
    pub fn begin(
        target: &Path,
        params: &[&Param],
        assets: &HfAssets,
        base: Option<&'base WeightFiles>,
        kind: Kind,
        shard_bytes: usize,
    ) -> Result<Self> {
        // The folder gets its name by a rename, which follows no link and crosses no mount point.
        let target = &target.canonicalize().unwrap_or(target.into());
        check_export_target(target)?;
        let folder = StagedDir::new(target)?;
        let is_adapter = params.iter().any(|param| param.is_adapter());
        assets.write_for_export(folder.path(), kind, is_adapter)?;

        let mut headers = Vec::new();
        for param in params {
            let shape = match exported_slice(param) {
                Some(slice) if slice.offset() > 0 => continue,
                Some(slice) => slice.fused.stored_shape(),
                None => param.shape.clone(),
            };
            let shape = shape.into_iter().map(|size| size as usize).collect();
            headers.push(TensorHeader::new(exported_name(param, base), param.exported_kind(kind), shape)?);
        }
        if let Some(base) = base {
            headers.extend(base.carried(kind)?);
        }
        let files = if is_adapter {
            // PEFT reads an adapter from a single file.
            vec![TensorFile::create(&folder.path().join(ADAPTER_WEIGHTS), headers)?]
        } else {
            create_shards(folder.path(), headers, shard_bytes)?
        };
        Ok(Self { folder, kind, files: TensorSet::new(files), base })
    }

    /// Writes all values of one parameter, cast to the export's dtype.
    pub fn write(&self, param: &Param, values: &Tensor) -> Result<()> {
        let mut values = values.f_to_kind(param.exported_kind(self.kind))?;
        if self.kind == Kind::Half && bool::try_from(values.f_isinf()?.f_any()?)? {
            return Err(Error::Failure(format!(
                "{} has values too large for fp16; export as bf16 or fp32",
                param.name
            )));
        }

        let slice = exported_slice(param);
        if slice.is_some_and(|slice| slice.fused.is_transposed) {
            values = values.f_view(&param.shape[..])?.f_tr()?;
        }
        let name = exported_name(param, self.base);
        self.files.file_of(&name)?.write(&name, slice.map_or(0, ExpertSlice::offset), &values)
    }

    /// Copies the carried tensors, and gives the finished folder its final name.
    pub fn commit(self) -> Result<()> {
        if let Some(base) = self.base {
            for header in base.carried(self.kind)? {
                let file = self.files.file_of(&header.name)?;
                base.copy_carried(&header, self.kind, |first, values| {
                    file.write(&header.name, first, values)
                })?;
            }
        }
        self.folder.commit()
    }
}

/// Returns an expert's place in its fused tensor, if an export holds that tensor.
fn exported_slice(param: &Param) -> Option<&ExpertSlice> {
    param.slice.as_ref().filter(|slice| slice.fused.is_exported)
}

fn exported_name(param: &Param, base: Option<&WeightFiles>) -> String {
    let name = exported_slice(param).map_or(&param.name, |slice| &slice.fused.name);
    base.map_or_else(|| name.clone(), |base| base.stored_name(name))
}

/// Creates a model's safetensors files, with an index if there are several.
fn create_shards(folder: &Path, headers: Vec<TensorHeader>, shard_bytes: usize) -> Result<Vec<TensorFile>> {
    let total_size: usize = headers.iter().map(TensorHeader::bytes).sum();
    let shards = split_into_files(headers, shard_bytes);
    let count = shards.len();
    let mut files = Vec::new();
    let mut weight_map = BTreeMap::new();
    for (number, shard) in (1..).zip(shards) {
        let name = if count == 1 {
            SINGLE_FILE.into()
        } else {
            format!("model-{number:05}-of-{count:05}.safetensors")
        };
        weight_map.extend(shard.iter().map(|header| (header.name.clone(), name.clone())));
        files.push(TensorFile::create(&folder.join(name), shard)?);
    }
    if count > 1 {
        write_json(
            &folder.join(INDEX),
            &json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }),
        )?;
    }
    Ok(files)
}

/// Rejects a target that a rename could not replace.
pub(crate) fn check_export_target(target: &Path) -> Result<()> {
    if target.is_file() || !names_in(target)?.is_empty() {
        bad_input!("{} exists already; export to a new or empty folder", target.display());
    }
    let device_id = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    if target.exists() && device_id(target) != device_id(&target.join("..")) {
        bad_input!("{} is a mount point; export to a new folder inside it", target.display());
    }
    Ok(())
}

/// Groups consecutive tensors into files of at most `max_bytes`. A larger tensor gets a file of its own.
fn split_into_files(headers: Vec<TensorHeader>, max_bytes: usize) -> Vec<Vec<TensorHeader>> {
    let mut files: Vec<Vec<TensorHeader>> = Vec::new();
    let mut filled = 0;
    for header in headers {
        filled += header.bytes();
        match files.last_mut() {
            Some(file) if filled <= max_bytes => file.push(header),
            _ => {
                filled = header.bytes();
                files.push(vec![header]);
            }
        }
    }
    files
}
