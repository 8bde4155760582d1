//! A trained model's masters and moments on disk.
//!
//! Each rank writes the ranges of parameters that it holds. Nothing of units or shards is stored, so any number of
//! ranks, with any placement, can read the ranges that it needs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::model::Training;
use super::{Engine, Model, Placement};
use crate::error::{Result, bad_input};
use crate::model::{ModelSource, Param, TensorFile};
use crate::storage::sync;

/// The prefixes of the tensors' names.
const ROLES: [&str; 3] = ["master", "first_moment", "second_moment"];

/// One rank's file, and the elements of each flattened parameter that it holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub file: String,
    elements: BTreeMap<String, Range<usize>>,
}

impl Training {
    fn saved(&self) -> [&Tensor; 3] {
        [&self.master, &self.moments[0], &self.moments[1]]
    }
}

impl Engine {
    /// Writes and syncs this rank's part, with no collective.
    pub(crate) fn save_state(&self, model: &Model, folder: &Path) -> Result<Part> {
        let (rank, ranks) = (self.group.rank, self.group.size);
        let (mut elements, mut tensors) = (BTreeMap::new(), Vec::new());
        for (index, unit) in model.units.iter().enumerate() {
            // Replicas take turns, so that each unit is written once.
            let Some(training) =
                unit.training.as_ref().filter(|_| !model.layout.replicated || index % ranks == rank)
            else {
                continue;
            };
            for piece in model.layout.pieces(index) {
                let name = &model.blueprint.params[piece.param.0].name;
                for (role, shard) in ROLES.iter().zip(training.saved()) {
                    tensors.push((format!("{role}/{name}"), piece.within(shard)?));
                }
                elements.insert(name.clone(), piece.elements);
            }
        }
        let part = Part { file: format!("rank-{rank:05}.safetensors"), elements };
        let shapes = tensors.iter().map(|(name, values)| (name.clone(), vec![values.numel()]));
        let file = TensorFile::create(&folder.join(&part.file), Kind::Float, shapes)?;
        tensors.iter().try_for_each(|(name, values)| file.write(name, values))?;
        sync(file.path())?;
        Ok(part)
    }

    /// As `add_trainable`, but with the weights and optimizer state after `updates` updates.
    pub(crate) fn add_resumed(
        &mut self,
        source: &ModelSource,
        placement: &Placement,
        state: &SavedState,
        updates: u64,
    ) -> Result<Model> {
        let loaded = Model::allocate(self, source, placement, true).and_then(|mut model| {
            for (index, unit) in model.units.iter().enumerate() {
                for (role, shard) in ROLES.iter().zip(unit.training.iter().flat_map(Training::saved)) {
                    model.fill(index, shard, |param, elements| state.read(role, param, elements))?;
                }
                unit.round_master()?;
            }
            model.version = updates;
            Ok(model)
        });
        self.group.agree(loaded)
    }
}

pub(crate) struct SavedState<'manifest> {
    folder: &'manifest Path,
    /// Each is opened when first needed, so a rank touches only the files that overlap its own ranges.
    parts: Vec<(&'manifest Part, std::cell::OnceCell<Result<TensorFile>>)>,
}

impl<'manifest> SavedState<'manifest> {
    pub fn new(folder: &'manifest Path, parts: &'manifest [Part]) -> Self {
        Self { folder, parts: parts.iter().map(|part| (part, Default::default())).collect() }
    }

    pub fn master(&self, param: &Param) -> Result<Tensor> {
        self.read(ROLES[0], param, 0..param.len())
    }

    fn read(&self, role: &str, param: &Param, wanted: Range<usize>) -> Result<Tensor> {
        let mut pieces = Vec::new();
        for (part, file) in &self.parts {
            let Some(held) = part.elements.get(&param.name) else { continue };
            let (start, end) = (held.start.max(wanted.start), held.end.min(wanted.end));
            if start < end {
                let file = file.get_or_init(|| TensorFile::open(&self.folder.join(&part.file)));
                let file = file.as_ref().map_err(Clone::clone)?;
                pieces.push(
                    file.read(&format!("{role}/{}", param.name), start - held.start..end - held.start)?,
                );
            }
        }
        if pieces.iter().map(Tensor::numel).sum::<usize>() != wanted.len() {
            bad_input!("{} does not hold all of {}", self.folder.display(), param.name);
        }
        // Parts are listed by rank, which is the order of their ranges.
        Ok(if pieces.len() == 1 { pieces.remove(0) } else { Tensor::f_cat(&pieces, 0)? })
    }
}
