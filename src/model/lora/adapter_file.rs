//! The tensors of a saved adapter, under the names and in the layout that zrl computes with.
//!
//! An adapter from before transformers 5 has a `lora_A` and a `lora_B` for each expert's layer. They are joined here as PEFT
//! joins them: the gate's and up's updates become one of twice the rank, whose `lora_B` is block-diagonal.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use tch::{Device, Kind, Tensor};

use super::peft::{PREFIX, PeftConfig};
use super::weights::{MIXTRAL_MLP, parameter_targets, target_name, tensor_names, tensor_shapes};
use crate::error::{Result, bad_input};
use crate::model::hf::spelling::Spelling;
use crate::model::{ModelSpec, Param, TensorFile};
use crate::ops::moe::expert_lora::{down_by_expert, up_by_expert};

pub(in crate::model) struct AdapterFile {
    file: TensorFile,
    tensors: BTreeMap<String, StoredTensor>,
}

enum StoredTensor {
    /// The file holds the tensor under this name.
    Named(String),
    /// The tensor is zero but for these blocks.
    Joined { shape: [i64; 2], experts: i64, is_lora_a: bool, blocks: Vec<Block> },
}

/// One expert's matrix, and its place in that expert's part of a joined tensor.
struct Block {
    name: String,
    expert: i64,
    first_row: i64,
    first_column: i64,
}

impl AdapterFile {
    /// Opens the file of the adapter `name`. If it has an update for each expert, `config` comes to describe the joined ones.
    pub fn open(path: &Path, base: &ModelSpec, config: &mut PeftConfig, name: &str) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let names = decoder_tensors(base, &file, name)?;
        let has_layers =
            |prefix: &str| names.iter().any(|name| name.starts_with(&format!("{PREFIX}{prefix}layers.")));
        let spelling = Spelling::detect(base.prefix, has_layers);
        if spelling.differs() && config.has_patterns() {
            bad_input!(
                "the adapter {name} has a rank_pattern or an alpha_pattern for another class of this model"
            );
        }
        let own_name = |stored: &str| match stored.strip_prefix(PREFIX) {
            Some(rest) => format!("{PREFIX}{}", spelling.own_name(rest)),
            None => stored.into(),
        };
        let tensors = names.iter().map(|stored| (own_name(stored), StoredTensor::Named(stored.clone())));
        let mut opened = Self { tensors: tensors.collect(), file };
        opened.join_experts(base, config, name)?;
        let of_router = |name: &str| name.replace(&format!("{MIXTRAL_MLP}gate.lora_"), ".mlp.gate.lora_");
        opened.tensors =
            opened.tensors.into_iter().map(|(name, tensor)| (of_router(&name), tensor)).collect();
        Ok(opened)
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn shapes(&self) -> Result<BTreeMap<String, Vec<usize>>> {
        let shape_of = |tensor: &StoredTensor| match tensor {
            StoredTensor::Named(stored) => self.file.describe(stored).map(|(shape, _)| shape.to_vec()),
            StoredTensor::Joined { shape, .. } => Ok(shape.map(|size| size as usize).into()),
        };
        self.tensors.iter().map(|(name, tensor)| Ok((name.clone(), shape_of(tensor)?))).collect()
    }

    /// Returns a range of the flattened tensor `name`.
    pub fn read(&self, name: &str, elements: Range<usize>) -> Result<Tensor> {
        let (shape, experts, is_lora_a, blocks) = match self.tensors.get(name) {
            Some(StoredTensor::Joined { shape, experts, is_lora_a, blocks }) => {
                (shape, *experts, *is_lora_a, blocks)
            }
            Some(StoredTensor::Named(stored)) => return self.file.read(stored, elements),
            None => return self.file.read(name, elements),
        };
        let joined = Tensor::f_zeros(shape, (Kind::Float, Device::Cpu))?;
        let by_expert =
            if is_lora_a { down_by_expert(&joined, experts)? } else { up_by_expert(&joined, experts)? };
        for block in blocks {
            let &[rows, columns] = self.file.describe(&block.name)?.0 else { continue };
            let values =
                self.file.read(&block.name, 0..rows * columns)?.f_view([rows as i64, columns as i64])?;
            by_expert
                .f_select(0, block.expert)?
                .f_narrow(0, block.first_row, rows as i64)?
                .f_narrow(1, block.first_column, columns as i64)?
                .f_copy_(&values)?;
        }
        Ok(joined.f_view([-1])?.f_narrow(0, elements.start as i64, elements.len() as i64)?)
    }

    fn join_experts(&mut self, base: &ModelSpec, config: &mut PeftConfig, adapter: &str) -> Result<()> {
        let mut updated: BTreeMap<usize, Vec<&Param>> = BTreeMap::new();
        for param in &base.params {
            if let Some(slice) =
                param.slice.as_ref().filter(|_| self.tensors.contains_key(&layer_names(param)[0]))
            {
                updated.entry(slice.fused.first.0).or_default().push(param);
            }
        }
        if updated.is_empty() {
            return Ok(());
        }

        let rank = config.r as i64;
        let as_stored = config.clone();
        let is_updated = |(index, param): &(usize, &Param)| {
            updated.contains_key(index) || self.tensors.contains_key(&layer_names(param)[0])
        };
        let targets: BTreeSet<_> =
            parameter_targets(base).filter(is_updated).map(|(_, param)| target_name(param)).collect();
        config.set_target_parameters(targets);
        config.join_gate_and_up(if config.use_rslora { 2_f64.sqrt() } else { 2.0 });

        for (first, matrices) in updated {
            let first = &base.params[first];
            let mut blocks = [Vec::new(), Vec::new()];
            for (matrix, slice) in matrices.iter().filter_map(|matrix| Some((matrix, matrix.slice.as_ref()?)))
            {
                if as_stored.scale_of(matrix.name.trim_end_matches(".weight")) != config.scale_of("") {
                    bad_input!("the adapter {adapter} gives {} a rank or an alpha of its own", matrix.name);
                }
                let [name_a, name_b] = layer_names(matrix);
                let first_rank = if slice.first_row > 0 { rank } else { 0 };
                let name = self.take(&name_a, [rank, matrix.shape[1]], adapter)?;
                blocks[0].push(Block { name, expert: slice.expert, first_row: first_rank, first_column: 0 });
                let name = self.take(&name_b, [matrix.shape[0], rank], adapter)?;
                blocks[1].push(Block {
                    name,
                    expert: slice.expert,
                    first_row: slice.first_row,
                    first_column: first_rank,
                });
            }
            let experts = first.slice.as_ref().map_or(1, |slice| slice.fused.shape[0]);
            let shapes = tensor_shapes(first, config.rank_of(&target_name(first)));
            for ((name, shape), blocks) in tensor_names(first, config).into_iter().zip(shapes).zip(blocks) {
                let is_lora_a = name.ends_with(".lora_A.weight");
                self.tensors.insert(name, StoredTensor::Joined { shape, experts, is_lora_a, blocks });
            }
        }
        Ok(())
    }

    /// Removes a tensor that must have `shape`, and returns its name in the file.
    fn take(&mut self, name: &str, shape: [i64; 2], adapter: &str) -> Result<String> {
        match self.tensors.remove(name) {
            Some(StoredTensor::Named(stored))
                if self.file.describe(&stored)?.0 == shape.map(|size| size as usize) =>
            {
                Ok(stored)
            }
            _ => bad_input!(
                "the adapter {adapter} lacks {name} with the shape {shape:?}. Is it another model's?"
            ),
        }
    }
}

/// Returns the names of `lora_A` and `lora_B` in an adapter that treats `weight` as a linear layer's.
fn layer_names(weight: &Param) -> [String; 2] {
    ["lora_A", "lora_B"]
        .map(|matrix| format!("{PREFIX}{}.{matrix}.weight", weight.name.trim_end_matches(".weight")))
}

/// Returns the names in an adapter's file, without the updates of a vision or audio tower. Training on text leaves those
/// at zero, and any other is refused, since a merge would lose it.
fn decoder_tensors(base: &ModelSpec, file: &TensorFile, adapter: &str) -> Result<Vec<String>> {
    let is_of_tower = |name: &String| {
        name.contains(".lora_")
            && base.carried_modules.iter().any(|module| name.contains(&format!(".{module}.")))
    };
    let (of_towers, names): (Vec<_>, Vec<_>) = file.names().into_iter().partition(is_of_tower);
    for name in of_towers.iter().filter(|name| name.contains(".lora_B.")) {
        let values = file.read(name, 0..file.describe(name)?.0.iter().product())?;
        if bool::try_from(values.f_any()?)? {
            bad_input!(
                "the adapter {adapter} has trained {name}, which lies outside the language model. Merge it with PEFT first"
            );
        }
    }
    Ok(names)
}
