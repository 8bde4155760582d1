//! A model's published weights, validated against its `ModelSpec`. This file knows under which names they are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use tch::{Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::ngram_file::row_reader;
use super::quantized::{StoredTensor, stored_tensors};
use super::spelling::Spelling;
use super::tensor_file::TensorHeader;
use super::tensor_set::TensorSet;
use crate::activity;
use crate::error::{Result, bad_input};
use crate::hub::Repo;
use crate::model::ngram_table::{NgramTable, RowReader};
use crate::model::param::ExpertSlice;
use crate::model::spec::HEAD;
use crate::model::{ModelSpec, Param};
use crate::ops::BlockFormat;
use crate::reporter::{Reporter, Silent};
use crate::torch::bytes_of;

/// Tensors are compared and copied in chunks of this many elements, so that none is ever in memory whole.
const CHUNK_ELEMENTS: usize = 1 << 22;

/// The open weights of one model.
pub(crate) struct WeightFiles {
    files: TensorSet,
    tensors: BTreeMap<String, StoredTensor>,
    spelling: Spelling,
    /// The tensors that belong to the `ModelSpec`'s carried modules.
    carried: Vec<String>,
}

impl WeightFiles {
    pub(in crate::model) fn open(repo: &Repo, spec: &ModelSpec, report: &dyn Reporter) -> Result<Self> {
        let files = TensorSet::open(repo, report)?;
        let tensors = stored_tensors(&files, spec.stored_as)?;
        let spelling = Spelling::of_weights(spec, &tensors.keys().cloned().collect());
        let mut weights = Self { files, tensors, spelling, carried: Vec::new() };
        weights.carried = weights.check(repo.name(), spec)?;
        Ok(weights)
    }

    /// Returns whether the weights include an LM head of their own, or `None` for a folder without weights. A
    /// Hub model is assumed to have one, since checking would cost a download.
    pub(in crate::model) fn has_lm_head(repo: &Repo) -> Option<bool> {
        let has_head = |files: TensorSet| Spelling::head_names().iter().any(|name| files.has(name));
        repo.folder().map_or(Some(true), |_| TensorSet::open(repo, &Silent).ok().map(has_head))
    }

    /// Returns the files' spelling of a name in the `ModelSpec`.
    pub(in crate::model) fn stored_name(&self, name: &str) -> String {
        self.spelling.stored_name(name)
    }

    /// Returns whether an export would differ without these files, in its tensors or in their names.
    pub(in crate::model) fn shapes_export(&self) -> bool {
        self.spelling.differs() || !self.carried.is_empty()
    }

    /// Returns a range of the flattened parameter, in the file's dtype or dequantised.
    pub(in crate::model) fn read(&self, param: &Param, elements: Range<usize>) -> Result<Tensor> {
        let (name, slice) = self.locate(param);
        let Some(slice) = slice else { return self.read_stored(&name, elements) };
        let offset = slice.offset();
        if !self.is_transposed(&name, slice) {
            return self.read_stored(&name, offset + elements.start..offset + elements.end);
        }
        let matrix = self
            .read_stored(&name, offset..offset + param.len())?
            .f_view([param.shape[1], param.shape[0]])?;
        Ok(matrix.f_tr()?.f_reshape([-1])?.f_narrow(0, elements.start as i64, elements.len() as i64)?)
    }

    /// Returns the bytes of the blocks that hold a range of a parameter in its published format.
    pub(in crate::model) fn read_blocks(
        &self,
        param: &Param,
        format: BlockFormat,
        elements: Range<usize>,
    ) -> Result<Tensor> {
        let (name, slice) = self.locate(param);
        let offset = slice.map_or(0, ExpertSlice::offset);
        self.tensors[&name].read_blocks(
            &self.files,
            &name,
            format,
            offset + elements.start..offset + elements.end,
        )
    }

    /// Marks the weights that can stay in memory as `repo` has quantised them. A folder without weights is taken to have all of
    /// them so, for a plan. A model that is a single file on the Hub is dequantised, since only a download would list its tensors.
    pub(in crate::model) fn keep_published_format(repo: &Repo, spec: &mut ModelSpec) -> Result<()> {
        let Some(quantization) = spec.stored_as else { return Ok(()) };
        let names = TensorSet::listed_names(repo)?;
        let spelling = names.as_ref().map(|names| Spelling::of_weights(spec, names)).unwrap_or_default();
        for param in &mut spec.params {
            let Some((format, suffix)) = quantization.in_memory(param) else { continue };
            let own_names =
                [&param.name].into_iter().chain(param.slice.as_ref().map(|slice| &slice.fused.name));
            let mut markers = own_names.map(|name| spelling.stored_name(name) + suffix);
            if names
                .as_ref()
                .map_or(repo.folder().is_some(), |names| markers.any(|marker| names.contains(&marker)))
            {
                param.quantized = Some(format);
            }
        }
        Ok(())
    }

    /// Keeps the files open for a table that stays in them.
    pub(in crate::model) fn into_reader_of(self, table: &NgramTable) -> Result<RowReader> {
        let module = self.stored_name(&table.module);
        row_reader(self.files, &module, table.shape)
    }

    pub(in crate::model) fn fingerprint(&self, cache_dir: &Path) -> Result<String> {
        self.files.fingerprint(cache_dir)
    }

    /// Returns a hash of the carried tensors that lie in these `modules`. transformers will read them, so none may be quantised.
    pub(in crate::model) fn fingerprint_of_modules(&self, modules: &[&str]) -> Result<u128> {
        let mut hasher = Xxh3::new();
        let is_within =
            |name: &&String| modules.iter().any(|module| format!(".{name}").contains(&format!(".{module}.")));
        for name in self.carried.iter().filter(is_within) {
            if self.tensors[name].is_quantized() {
                bad_input!(
                    "the vision tower's {name} is quantised, which zrl does not read. Use the model in bf16"
                );
            }
            let file = self.files.file_of(name)?;
            let (start, end) = file.info(name)?.data_offsets;
            for chunk in chunks(end - start) {
                bytes_of(&file.read_as(name, Kind::Uint8, chunk)?, |bytes| {
                    hasher.update(bytes);
                    Ok(())
                })?;
            }
        }
        Ok(hasher.digest128())
    }

    /// Describes the carried tensors as an export holds them. Those that are quantised become `kind`.
    pub(in crate::model) fn carried(&self, kind: Kind) -> Result<Vec<TensorHeader>> {
        let describe = |name: &String| {
            let tensor = &self.tensors[name];
            if tensor.is_quantized() {
                return TensorHeader::new(name.clone(), kind, tensor.shape.clone());
            }
            let dtype = self.files.file_of(name)?.info(name)?.dtype;
            Ok(TensorHeader { name: name.clone(), dtype, shape: tensor.shape.clone() })
        };
        self.carried.iter().map(describe).collect()
    }

    /// Returns the size of the carried tensors in an export.
    pub(in crate::model) fn carried_bytes(&self, kind: Kind) -> Result<usize> {
        Ok(self.carried(kind)?.iter().map(TensorHeader::bytes).sum())
    }

    /// Passes the chunks of a tensor from `carried` to `write`, each with its place in elements of its own dtype.
    pub(in crate::model) fn copy_carried(
        &self,
        header: &TensorHeader,
        kind: Kind,
        write: impl Fn(usize, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let name = &header.name;
        if self.tensors[name].is_quantized() {
            for chunk in chunks(header.shape.iter().product()) {
                write(chunk.start, &self.read_stored(name, chunk)?.f_to_kind(kind)?)?;
            }
        } else {
            for chunk in chunks(header.bytes()) {
                write(chunk.start, &self.files.file_of(name)?.read_as(name, Kind::Uint8, chunk)?)?;
            }
        }
        Ok(())
    }

    /// Returns the name of the tensor that holds a parameter, with the parameter's place if that is a tensor of all experts.
    fn locate<'param>(&self, param: &'param Param) -> (String, Option<&'param ExpertSlice>) {
        let fused = param.slice.as_ref().map(|slice| (self.stored_name(&slice.fused.name), Some(slice)));
        fused
            .filter(|(name, _)| self.tensors.contains_key(name))
            .unwrap_or_else(|| (self.stored_name(&param.name), None))
    }

    fn is_transposed(&self, name: &str, slice: &ExpertSlice) -> bool {
        slice.fused.is_transposed && !self.tensors[name].is_never_transposed()
    }

    fn read_stored(&self, name: &str, elements: Range<usize>) -> Result<Tensor> {
        match self.tensors.get(name) {
            Some(tensor) => tensor.read(&self.files, name, elements),
            None => bad_input!("the weights lack {name}, which config.json calls for"),
        }
    }

    /// Checks that every parameter is present with the right shape, and that the files hold no unknown tensor. Returns the
    /// names of the carried tensors.
    fn check(&self, model: &str, spec: &ModelSpec) -> Result<Vec<String>> {
        let mut known = BTreeSet::new();
        for param in spec.params.iter().filter(|param| !spec.is_new(param)) {
            known.insert(self.check_param(model, spec, param)?);
        }
        known.extend(spec.unused.map(|name| self.stored_name(name)));

        let modules: Vec<_> =
            spec.carried_modules.iter().map(|module| format!(".{}.", self.stored_name(module))).collect();
        let mut carried = Vec::new();
        // Old checkpoints store the rotary frequencies, which follow from the config.
        for name in self.tensors.keys().filter(|name| !known.contains(*name) && !name.ends_with(".inv_freq"))
        {
            let dotted = format!(".{name}");
            if modules.iter().any(|module| dotted.contains(module)) {
                carried.push(name.clone());
                continue;
            }
            let Some((copy, original)) = spec.copies.iter().find(|(copy, _)| self.stored_name(copy) == *name)
            else {
                bad_input!("the weights of {model} hold {name}, which its config.json has no use for");
            };
            if !self.are_equal(name, &self.stored_name(original))? {
                let advice =
                    if copy == HEAD { ": set tie_word_embeddings to false in its config.json" } else { "" };
                bad_input!("{model} has a {name} that differs from its {original}{advice}");
            }
        }
        Ok(carried)
    }

    /// Checks the tensor that holds a parameter, and returns its name.
    fn check_param(&self, model: &str, spec: &ModelSpec, param: &Param) -> Result<String> {
        let (name, slice) = self.locate(param);
        let Some(tensor) = self.tensors.get(&name) else {
            let fused = param.slice.as_ref().filter(|slice| slice.fused.is_exported);
            let name = fused.map_or(name, |slice| self.stored_name(&slice.fused.name));
            bad_input!("the weights of {model} lack {name}, which its config.json calls for");
        };
        let shape = match slice {
            Some(slice) if self.is_transposed(&name, slice) => slice.fused.stored_shape(),
            Some(slice) => slice.fused.shape.into(),
            None => spec.stored_shape(param),
        };
        let mut place = model.into();
        if !tensor.is_quantized() {
            // This refuses a dtype that is no floating-point type.
            let file = self.files.file_of(&name)?;
            file.describe(&name)?;
            place = file.path().to_string_lossy();
        }
        if !tensor.shape.iter().map(|&size| size as i64).eq(shape.iter().copied()) {
            bad_input!("{name} in {place} is {:?}, but config.json makes it {shape:?}", tensor.shape);
        }
        Ok(name)
    }

    fn are_equal(&self, one: &str, other: &str) -> Result<bool> {
        let shape = &self.tensors[one].shape;
        if *shape != self.tensors[other].shape {
            return Ok(false);
        }
        for chunk in chunks(shape.iter().product()) {
            let ours = self.read_stored(one, chunk.clone())?;
            let theirs = self.read_stored(other, chunk)?;
            if ours.f_kind()? != theirs.f_kind()? || !ours.f_equal(&theirs)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..len).step_by(CHUNK_ELEMENTS).inspect(|_| activity::advance());
    starts.map(move |start| start..len.min(start + CHUNK_ELEMENTS))
}
