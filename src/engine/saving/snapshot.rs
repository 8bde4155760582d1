//! Writes one rank's file of a checkpoint, straight from the model or from a copy in host memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use tch::{Device, Kind, Tensor};

use super::state::RankFile;
use crate::engine::shards::layout::windows;
use crate::engine::shards::unit::{StateArray, Unit};
use crate::engine::{Engine, Model};
use crate::error::Result;
use crate::model::TensorFile;

/// One rank's part of a model's state, which still lies in the model.
pub(crate) struct RankState<'model> {
    layout: FileLayout,
    /// The place of each of the file's tensors.
    places: Vec<(&'model Unit, StateArray, Range<usize>)>,
}

/// A copy of a `RankState` in host memory, which another thread can write while the model trains on.
pub(crate) struct Snapshot {
    layout: FileLayout,
    parts: Vec<Tensor>,
}

#[derive(Clone)]
struct FileLayout {
    file: RankFile,
    /// The name and the shape of each tensor, in the file's order.
    tensors: Vec<(String, Vec<usize>)>,
}

/// A file that has been written and synced, with its checksum.
pub(crate) type WrittenFile = (RankFile, String);

impl Engine {
    /// Returns what this rank saves of `model`. A trained model's frozen parameters are left out. A frozen model is
    /// saved whole, as one that has been synced with the policy must be.
    pub(crate) fn state_of<'model>(&self, model: &'model Model, file_suffix: &str) -> RankState<'model> {
        let rank = self.group.rank;
        let is_frozen = model.first_trained_stage().is_err();
        let mut elements = BTreeMap::new();
        let mut tensors = Vec::new();
        let mut places = Vec::new();
        for (index, unit) in model.units.iter().enumerate() {
            // Replicas take turns, so that each unit is written once.
            let is_own = index % unit.layout.grid.replicas == unit.layout.own_replica();
            if !is_own || !(is_frozen || unit.training.is_some()) {
                continue;
            }
            for piece in unit.layout.pieces() {
                let name = &model.spec.params[piece.param.0].name;
                for (prefix, array) in unit.saved_arrays() {
                    tensors.push((format!("{prefix}/{name}"), vec![piece.elements.len()]));
                    places.push((&**unit, array, piece.in_shard.clone()));
                }
                elements.insert(name.clone(), piece.elements);
            }
        }
        let file = RankFile { file: format!("rank-{rank:05}{file_suffix}.safetensors"), elements };
        RankState { layout: FileLayout { file, tensors }, places }
    }
}

impl RankState<'_> {
    pub fn bytes(&self) -> u64 {
        self.places.iter().map(|(_, _, place)| 4 * place.len() as u64).sum()
    }

    pub fn write(&self, folder: &Path) -> Result<WrittenFile> {
        self.layout.write(folder, self.parts())
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        let copy = |part: Result<Tensor>| Ok(part?.f_to_device_(Device::Cpu, Kind::Float, false, true)?);
        Ok(Snapshot { layout: self.layout.clone(), parts: self.parts().map(copy).collect::<Result<_>>()? })
    }

    /// Yields the file's values in order, a window at a time.
    fn parts(&self) -> impl Iterator<Item = Result<Tensor>> {
        self.places.iter().flat_map(|(unit, array, place)| {
            windows(place.len())
                .map(|window| unit.read(*array, place.start + window.start..place.start + window.end))
        })
    }
}

impl Snapshot {
    /// Frees each part of the copy as soon as it is written.
    pub fn write(self, folder: &Path) -> Result<WrittenFile> {
        self.layout.write(folder, self.parts.into_iter().map(Ok))
    }
}

impl FileLayout {
    fn write(&self, folder: &Path, parts: impl Iterator<Item = Result<Tensor>>) -> Result<WrittenFile> {
        let checksum =
            TensorFile::write_whole(&folder.join(&self.file.file), Kind::Float, self.tensors.clone(), parts)?;
        Ok((self.file.clone(), checksum))
    }
}
