//! How a model's parameters lie in units, and the units in shards.

use std::ops::Range;

use crate::model::Blueprint;
use crate::ops::ParamId;
use crate::recipe::{ModelSettings, PERSIST_BELOW, Sharding};

/// In elements: 16 bytes of the narrowest type.
const ALIGNMENT: usize = 8;

/// Where one model's parameters live.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// Whether the ranks share the model or each hold all of it.
    pub sharding: Sharding,
    /// Parameters of at most this many elements stay gathered.
    pub persist_below: usize,
    /// Whole units stay gathered too, up to this many bytes.
    pub persist_budget: u64,
}

impl Default for Placement {
    fn default() -> Self {
        Self { sharding: Sharding::Full, persist_below: PERSIST_BELOW, persist_budget: 0 }
    }
}

impl Placement {
    pub(crate) fn of(settings: &ModelSettings) -> Self {
        let ModelSettings { sharding, persist_below, persist_budget, .. } = *settings;
        Self { sharding, persist_below, persist_budget: persist_budget.0 }
    }
}

/// Parameters that travel together, as one flat buffer.
#[derive(Default)]
pub(super) struct Unit {
    pub params: Vec<(ParamId, Range<usize>)>,
    /// Padded at the tail, so that it splits into equal, aligned shards.
    pub len: usize,
    pub persistent: bool,
}

/// The part of a parameter that lies in this rank's shard.
pub(super) struct Piece {
    pub param: ParamId,
    /// Of the flattened parameter.
    pub elements: Range<usize>,
    pub start_in_shard: usize,
}

pub(super) struct Layout {
    pub units: Vec<Unit>,
    /// The units that each stage reads.
    pub stage_units: Vec<Vec<usize>>,
    /// The unit that holds the small parameters of all stages.
    pub small_unit: Option<usize>,
    pub replicated: bool,
    shards: usize,
    own_shard: usize,
}

impl Layout {
    /// A parameter goes into the unit of the first stage that reads it, unless it is small.
    pub fn new(
        blueprint: &Blueprint,
        placement: &Placement,
        element_bytes: usize,
        rank: usize,
        ranks: usize,
    ) -> Self {
        let replicated = placement.sharding == Sharding::Replicated;
        let (own_shard, shards) = if replicated { (0, 1) } else { (rank, ranks) };
        let (mut units, mut small_unit) = (Vec::<Unit>::new(), None);
        let mut homes = vec![None; blueprint.params.len()];
        let mut stage_units = Vec::new();
        for (_, params) in &blueprint.stages {
            let (mut own_unit, mut read) = (None, Vec::new());
            for &id in params {
                let home = *homes[id.0].get_or_insert_with(|| {
                    let len = blueprint.params[id.0].len();
                    let home = if len <= placement.persist_below { &mut small_unit } else { &mut own_unit };
                    let home = *home.get_or_insert(units.len());
                    units.resize_with(units.len().max(home + 1), Unit::default);
                    let unit = &mut units[home];
                    unit.params.push((id, unit.len..unit.len + len));
                    unit.len += len.next_multiple_of(ALIGNMENT);
                    home
                });
                if !read.contains(&home) {
                    read.push(home);
                }
            }
            stage_units.push(read);
        }
        let mut budget = placement.persist_budget;
        for (index, unit) in units.iter_mut().enumerate() {
            let bytes = (unit.len * element_bytes) as u64;
            let is_small = small_unit == Some(index);
            unit.persistent = replicated || is_small || bytes <= budget;
            if unit.persistent && !is_small {
                budget = budget.saturating_sub(bytes);
            }
            unit.len = unit.len.next_multiple_of(ALIGNMENT * shards);
        }
        Self { units, stage_units, small_unit, replicated, shards, own_shard }
    }

    pub fn shard_len(&self, unit: usize) -> usize {
        self.units[unit].len / self.shards
    }

    /// Whether a unit's shard is all of it.
    pub fn is_whole(&self) -> bool {
        self.shards == 1
    }

    pub fn pieces(&self, unit: usize) -> impl Iterator<Item = Piece> {
        let shard = self.own_shard * self.shard_len(unit)..(self.own_shard + 1) * self.shard_len(unit);
        self.units[unit].params.iter().filter_map(move |(param, place)| {
            let (start, end) = (place.start.max(shard.start), place.end.min(shard.end));
            (start < end).then(|| Piece {
                param: *param,
                elements: start - place.start..end - place.start,
                start_in_shard: start - shard.start,
            })
        })
    }
}
