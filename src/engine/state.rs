//! A trained model's masters and moments on disk.
//!
//! Each rank writes the ranges of parameters that it holds. Nothing of units or shards is stored, so any number of
//! ranks, with any placement, can read the ranges that it needs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::buffer::Buffer;
use super::layout::Piece;
use super::unit::{Training, Unit};
use super::{Engine, LoadRequest, Model};
use crate::error::{Result, bad_input};
use crate::model::{Param, TensorFile};
use crate::storage::sync;

/// The prefixes of the tensors' names.
const ROLES: [&str; 3] = ["master", "first_moment", "second_moment"];

/// One rank's file, and the elements of each flattened parameter that it holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankFile {
    pub file: String,
    elements: BTreeMap<String, Range<usize>>,
}

impl Unit {
    /// In the order of `ROLES`.
    fn saved(&self, with_frozen: bool) -> Vec<&Buffer> {
        match &self.training {
            Some(Training { moments, .. }) => vec![self.exact(), &moments[0], &moments[1]],
            None => Vec::from_iter(with_frozen.then_some(self.exact())),
        }
    }
}

impl Engine {
    /// Writes and syncs this rank's part, with no collective. Of a trained model, what is frozen is left out. A
    /// frozen model is saved whole, as one that has been blended must be.
    pub(crate) fn save_state(&self, model: &Model, folder: &Path) -> Result<RankFile> {
        let (rank, ranks, is_frozen) =
            (self.group.rank, self.group.size, model.first_trained_stage().is_err());
        // Replicas take turns, so that each unit is written once.
        let units = model
            .units
            .iter()
            .enumerate()
            .filter(|(index, unit)| !unit.layout.replicated || index % ranks == rank);
        let mut units: Vec<_> = units.map(|(_, unit)| (&unit.layout, unit.saved(is_frozen))).collect();
        units.retain(|(_, stored)| !stored.is_empty());
        let (roles, suffix) = if is_frozen { (&ROLES[..1], "-frozen") } else { (&ROLES[..], "") };
        let name_of = |piece: &Piece| &model.spec.params[piece.param.0].name;
        let pieces = units.iter().flat_map(|(layout, _)| layout.pieces());
        let elements = pieces.map(|piece| (name_of(&piece).clone(), piece.elements)).collect();
        let part = RankFile { file: format!("rank-{rank:05}{suffix}.safetensors"), elements };
        let shapes = |(name, held): (_, &Range<usize>)| {
            roles.iter().map(|role| (format!("{role}/{name}"), vec![held.len()])).collect::<Vec<_>>()
        };
        let file =
            TensorFile::create(&folder.join(&part.file), Kind::Float, part.elements.iter().flat_map(shapes))?;
        for (layout, stored) in units {
            for piece in layout.short_pieces() {
                let name = name_of(&piece);
                let first = piece.elements.start - part.elements[name].start;
                for (role, buffer) in roles.iter().zip(&stored) {
                    file.write(&format!("{role}/{name}"), first, &buffer.read(piece.in_shard.clone())?)?;
                }
            }
        }
        sync(file.path())?;
        Ok(part)
    }

    /// As `add`, but with the weights and optimizer state after `updates` updates.
    pub(crate) fn add_resumed(
        &mut self,
        request: LoadRequest,
        state: &SavedState,
        updates: u64,
    ) -> Result<Model> {
        let (spec, values) = (&request.source.spec, request.source.values());
        let mut model = self.load(request, |unit| {
            let Some(Training { moments, .. }) = &unit.training else {
                return unit.load(spec, |param, elements| match request.trains {
                    true => values.read(param, elements),
                    false => state.read(ROLES[0], param, elements),
                });
            };
            for piece in unit.layout.short_pieces() {
                for (role, moment) in ROLES[1..].iter().zip(moments) {
                    let saved = state.read(role, &spec.params[piece.param.0], piece.elements.clone())?;
                    moment.write(piece.in_shard.start, &saved)?;
                }
            }
            unit.load(spec, |param, elements| state.read(ROLES[0], param, elements))
        })?;
        model.updates = updates;
        Ok(model)
    }
}

pub(crate) struct SavedState<'manifest> {
    folder: &'manifest Path,
    /// Each is opened when first needed, so a rank touches only the files that overlap its own ranges.
    parts: Vec<(&'manifest RankFile, std::cell::OnceCell<Result<TensorFile>>)>,
}

impl<'manifest> SavedState<'manifest> {
    pub fn new(folder: &'manifest Path, parts: &'manifest [RankFile]) -> Self {
        Self { folder, parts: parts.iter().map(|part| (part, Default::default())).collect() }
    }

    /// It does unless the parameter was frozen.
    pub fn holds(&self, param: &Param) -> bool {
        self.parts.iter().any(|(part, _)| part.elements.contains_key(&param.name))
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
