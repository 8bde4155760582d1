//! One rank's share of one model.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use serde::Serialize;
use tch::{Kind, Tensor};

use super::layout::{Layout, Piece};
use super::{Engine, Placement};
use crate::error::{Result, bad_input};
use crate::model::{Blueprint, Companions, ModelSource, Param};
use crate::report::Silent;
use crate::torch::memory;

/// A model's shards, its persistent set and, if it is trained, its optimizer state. Dropping it frees them all.
///
/// It is not `Clone`, so no copy of it can exist without its shards.
pub struct Model {
    pub(crate) blueprint: Rc<Blueprint>,
    pub(crate) companions: Companions,
    pub(super) layout: Layout,
    pub(super) units: Vec<UnitState>,
    /// The number of updates so far. A persistent copy of another version is stale.
    pub(super) version: u64,
    /// Some pass since the last update had a loss that is not finite.
    pub(super) saw_bad_loss: bool,
    pub(super) counters: Counters,
    /// Last, so that it drops after the tensors.
    lease: Lease,
}

pub(super) struct UnitState {
    /// In the compute precision.
    pub shard: Tensor,
    pub training: Option<Training>,
    /// The gathered unit, if it persists, and its version.
    pub copy: Option<(u64, Tensor)>,
}

/// Shards in fp32. When passes are in fp32 too, `master` is the unit's shard itself.
pub(super) struct Training {
    pub master: Tensor,
    pub gradient: Tensor,
    pub moments: [Tensor; 2],
}

/// What one model's passes have moved to this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Units gathered.
    pub gathers: u64,
    /// Bytes of them that came from other ranks.
    pub gathered_bytes: u64,
    /// Gathers that a persistent copy saved.
    pub persistent_hits: u64,
}

impl Model {
    /// With all weights zero.
    pub(super) fn allocate(
        engine: &Engine,
        source: &ModelSource,
        placement: &Placement,
        trainable: bool,
    ) -> Result<Self> {
        let (kind, group) = (engine.compute.kind, &engine.group);
        let element_bytes = kind.elt_size_in_bytes();
        let layout = Layout::new(&source.blueprint, placement, element_bytes, group.rank, group.size);
        let (mut units, mut bytes) = (Vec::new(), 0);
        for (index, unit) in layout.units.iter().enumerate() {
            if unit.persistent && !layout.is_whole() {
                bytes += unit.len * element_bytes;
            }
            let mut zeros = |kind: Kind| {
                bytes += layout.shard_len(index) * kind.elt_size_in_bytes();
                Tensor::f_zeros([layout.shard_len(index) as i64], (kind, engine.compute.device))
            };
            let shard = zeros(kind)?;
            let training = match trainable {
                true => Some(Training {
                    master: if kind == Kind::Float { shard.shallow_clone() } else { zeros(Kind::Float)? },
                    gradient: zeros(Kind::Float)?,
                    moments: [zeros(Kind::Float)?, zeros(Kind::Float)?],
                }),
                false => None,
            };
            units.push(UnitState { shard, training, copy: None });
        }
        Ok(Self {
            blueprint: source.blueprint.clone(),
            companions: source.companions(&Silent)?,
            layout,
            units,
            version: 0,
            saw_bad_loss: false,
            counters: Counters::default(),
            lease: Lease::new(&engine.held, bytes),
        })
    }

    /// The names of the parameters that stay gathered.
    pub fn persistent_set(&self) -> Vec<&str> {
        self.persistent_params().map(|param| param.name.as_str()).collect()
    }

    /// Its transfers so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub(crate) fn persistent_params(&self) -> impl Iterator<Item = &Param> {
        let persistent = self.layout.units.iter().filter(|unit| unit.persistent);
        persistent.flat_map(|unit| &unit.params).map(|(id, _)| &self.blueprint.params[id.0])
    }

    pub(crate) fn updates(&self) -> u64 {
        self.version
    }

    pub(super) fn belongs_to(&self, engine: &Engine) -> bool {
        Rc::ptr_eq(&self.lease.held, &engine.held)
    }

    pub(super) fn require_trainable(&self) -> Result<()> {
        if self.units.iter().all(|unit| unit.training.is_none()) {
            bad_input!("this model is frozen; add it with `add_trainable` to train it");
        }
        Ok(())
    }

    /// Asks `read` for this rank's ranges, and for no others.
    pub(super) fn load_weights(&self, read: impl Fn(&Param, Range<usize>) -> Result<Tensor>) -> Result<()> {
        for (index, unit) in self.units.iter().enumerate() {
            self.fill(index, unit.exact(), &read)?;
            unit.round_master()?;
        }
        Ok(())
    }

    pub(super) fn fill(
        &self,
        unit: usize,
        shard: &Tensor,
        read: impl Fn(&Param, Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        for piece in self.layout.pieces(unit) {
            piece.within(shard)?.f_copy_(&read(&self.blueprint.params[piece.param.0], piece.elements)?)?;
        }
        Ok(())
    }
}

impl UnitState {
    /// The most precise form of the shard.
    pub fn exact(&self) -> &Tensor {
        self.training.as_ref().map_or(&self.shard, |training| &training.master)
    }

    /// Brings the shard up to date with its master.
    pub fn round_master(&self) -> Result<()> {
        if self.exact().f_kind()? != self.shard.f_kind()? {
            self.shard.shallow_clone().f_copy_(self.exact())?;
        }
        Ok(())
    }
}

impl Piece {
    pub fn within(&self, shard: &Tensor) -> Result<Tensor> {
        Ok(shard.f_narrow(0, self.start_in_shard as i64, self.elements.len() as i64)?)
    }
}

/// A model's entry in its engine's count of memory.
struct Lease {
    held: Rc<Cell<usize>>,
    bytes: usize,
}

impl Lease {
    fn new(held: &Rc<Cell<usize>>, bytes: usize) -> Self {
        held.set(held.get() + bytes);
        Self { held: held.clone(), bytes }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.held.set(self.held.get() - self.bytes);
        memory::trim();
    }
}
