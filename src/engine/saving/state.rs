//! A trained model's master weights and AdamW moments on disk.
//!
//! Each rank writes the ranges of parameters that it holds. Nothing of units or shards is stored, so any number of
//! ranks, with any placement, can read the ranges that it needs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::engine::shards::unit::{StateArray, Unit};
use crate::engine::{Engine, LoadRequest, Model};
use crate::error::{Result, bad_input};
use crate::model::{Param, TensorFile};
use crate::ops::Moment;

/// These are the prefixes of the saved tensors' names.
const MASTER: &str = "master";
const MOMENTS: [(&str, Moment); 2] = [("first_moment", Moment::First), ("second_moment", Moment::Second)];

/// One rank's file in a checkpoint, and the elements of each flattened parameter that it holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankFile {
    pub file: String,
    pub(in crate::engine) elements: BTreeMap<String, Range<usize>>,
}

impl Unit {
    /// Returns each array that a checkpoint holds of this unit, with its prefix.
    pub(super) fn saved_arrays(&self) -> Vec<(&'static str, StateArray)> {
        let moments = MOMENTS.into_iter().filter(|_| self.training.is_some());
        [(MASTER, StateArray::Master)]
            .into_iter()
            .chain(moments.map(|(prefix, moment)| (prefix, StateArray::Moment(moment))))
            .collect()
    }
}

impl Engine {
    /// Loads a model as `add` does, but with the weights and the optimizer state that it had after `updates` updates.
    pub(crate) fn add_resumed(
        &mut self,
        request: LoadRequest,
        state: &SavedState,
        updates: u64,
    ) -> Result<Model> {
        let spec = &request.source.spec;
        let original = request.source.values();
        let mut model = self.load(request, |unit| {
            if request.trains && unit.training.is_none() {
                return unit.load(spec, |param, elements| original.read_for_shard(param, elements));
            }
            for (prefix, moment) in MOMENTS.into_iter().filter(|_| unit.training.is_some()) {
                for piece in unit.layout.short_pieces() {
                    let saved = state.read(prefix, &spec.params[piece.param.0], piece.elements)?;
                    unit.write_moment(moment, piece.in_shard.start, &saved)?;
                }
            }
            unit.load(spec, |param, elements| state.read(MASTER, param, elements))
        })?;
        model.updates = updates;
        Ok(model)
    }
}

/// A reader of one model's state in a checkpoint.
pub(crate) struct SavedState<'manifest> {
    folder: PathBuf,
    /// Each file is opened when it is first needed, so a rank touches only the files that overlap its own ranges.
    parts: Vec<(&'manifest RankFile, std::cell::OnceCell<Result<TensorFile>>)>,
}

impl<'manifest> SavedState<'manifest> {
    pub fn new(folder: &Path, parts: &'manifest [RankFile]) -> Self {
        Self { folder: folder.into(), parts: parts.iter().map(|part| (part, Default::default())).collect() }
    }

    /// Returns whether the checkpoint has the parameter, which it does unless that was frozen.
    pub fn holds(&self, param: &Param) -> bool {
        self.parts.iter().any(|(part, _)| part.elements.contains_key(&param.name))
    }

    /// Returns the number of elements that the checkpoint has of each parameter, by name.
    pub fn sizes(&self) -> BTreeMap<&str, usize> {
        let mut sizes = BTreeMap::new();
        for (name, elements) in self.parts.iter().flat_map(|(part, _)| &part.elements) {
            *sizes.entry(name.as_str()).or_default() += elements.len();
        }
        sizes
    }

    pub fn master(&self, param: &Param) -> Result<Tensor> {
        self.read(MASTER, param, 0..param.len())
    }

    fn read(&self, prefix: &str, param: &Param, wanted: Range<usize>) -> Result<Tensor> {
        let mut pieces = Vec::new();
        for (part, file) in &self.parts {
            let Some(held) = part.elements.get(&param.name) else { continue };
            let start = held.start.max(wanted.start);
            let end = held.end.min(wanted.end);
            if start < end {
                let file = file.get_or_init(|| TensorFile::open(&self.folder.join(&part.file)));
                let file = file.as_ref().map_err(Clone::clone)?;
                pieces.push(
                    file.read(&format!("{prefix}/{}", param.name), start - held.start..end - held.start)?,
                );
            }
        }
        if pieces.iter().map(Tensor::numel).sum::<usize>() != wanted.len() {
            bad_input!("{} does not hold all of {}", self.folder.display(), param.name);
        }
        // Files are listed by rank, which is the order of their ranges.
        Ok(if pieces.len() == 1 { pieces.remove(0) } else { Tensor::f_cat(&pieces, 0)? })
    }
}
