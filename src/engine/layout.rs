//! How a model's parameters lie in units, and the units in shards.

use std::ops::Range;

use tch::Kind;

use crate::model::{ModelSpec, Param};
use crate::ops::{ParamId, nf4};
use crate::recipe::{ModelSettings, Offload, PERSIST_BELOW, Recipe, Sharding};

/// In elements: 16 bytes of the narrowest type.
const ALIGNMENT: usize = 8;
/// The most elements that are read, converted or written at once. It is a multiple of a quantised block.
pub(super) const WINDOW: usize = 1 << 22;

/// Where one model's parameters live.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Placement {
    /// Whether the ranks share the model or each hold all of it.
    pub sharding: Sharding,
    /// Parameters of at most this many elements stay gathered.
    pub persist_below: usize,
    /// Whole units stay gathered too, up to this many bytes.
    pub persist_budget: u64,
    /// Where the weights that do not stay gathered are kept, and their gradients.
    pub offload: Offload,
    /// Where master weights and AdamW's moments are kept. If offloaded, they are updated on the host.
    pub optimizer_offload: Offload,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            sharding: Sharding::Full,
            persist_below: PERSIST_BELOW,
            persist_budget: 0,
            offload: Offload::None,
            optimizer_offload: Offload::None,
        }
    }
}

impl Placement {
    pub(crate) fn of(settings: &ModelSettings) -> Self {
        let ModelSettings { sharding, persist_below, persist_budget, offload, .. } = *settings;
        Self { sharding, persist_below, persist_budget: persist_budget.0, offload, ..Self::default() }
    }

    /// One that follows the policy has masters, which lie where the policy's do.
    pub(crate) fn of_reference(recipe: &Recipe) -> Self {
        Self { optimizer_offload: recipe.optimizer.offload, ..Self::of(&recipe.reference_model()) }
    }

    pub(crate) fn of_policy(recipe: &Recipe) -> Self {
        Self { optimizer_offload: recipe.optimizer.offload, ..Self::of(&recipe.model) }
    }
}

/// Parameters share a unit only if they agree in all of this.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct UnitClass {
    /// The first stage that reads them. Small parameters of all stages go together, and have none.
    pub stage: Option<usize>,
    pub trained: bool,
    /// It would not be trained even if its model were.
    frozen: bool,
    pub quantized: bool,
    pub of_adapter: bool,
}

/// Parameters that travel together, as one flat buffer. Lengths and places count parameters' elements.
pub(super) struct UnitLayout {
    pub class: UnitClass,
    pub params: Vec<(ParamId, Range<usize>)>,
    /// Padded at the tail, so that it splits into equal, aligned shards.
    pub len: usize,
    /// Of the buffer.
    pub kind: Kind,
    /// Its weights move in steps that the compute precision would round away.
    moves: bool,
    pub persistent: bool,
    pub replicated: bool,
    pub offload: Offload,
    pub optimizer_offload: Offload,
    shards: usize,
    own_shard: usize,
}

/// The part of a parameter that lies in this rank's shard.
pub(super) struct Piece {
    pub param: ParamId,
    /// Of the flattened parameter.
    pub elements: Range<usize>,
    pub in_shard: Range<usize>,
}

/// All that a layout depends on beside the model.
#[derive(Clone, Copy)]
pub(super) struct Setting<'placement> {
    pub placement: &'placement Placement,
    pub trains: bool,
    pub kind: Kind,
    pub rank: usize,
    pub ranks: usize,
}

impl UnitLayout {
    /// The units of those parameters that are `wanted`.
    pub fn of_model(spec: &ModelSpec, wanted: impl Fn(&Param) -> bool, setting: Setting) -> Vec<Self> {
        let mut units: Vec<Self> = Vec::new();
        for (index, param) in spec.params.iter().enumerate().filter(|(_, param)| wanted(param)) {
            let class = UnitClass {
                stage: (param.len() > setting.placement.persist_below).then_some(param.stage),
                trained: setting.trains && !param.frozen,
                frozen: param.frozen,
                quantized: param.quantized,
                of_adapter: param.is_adapter(),
            };
            let home = units.iter().rposition(|unit| unit.class == class).unwrap_or_else(|| {
                units.push(Self::empty(class, spec.follows, setting));
                units.len() - 1
            });
            let unit = &mut units[home];
            unit.params.push((ParamId(index), unit.len..unit.len + param.len()));
            unit.len += param.len().next_multiple_of(unit.alignment());
        }
        let mut budget = setting.placement.persist_budget;
        for unit in &mut units {
            let bytes = unit.bytes(unit.len) as u64;
            if unit.class.stage.is_some() && bytes <= budget {
                (unit.persistent, unit.offload) = (true, Offload::None);
                budget -= bytes;
            }
            unit.len = unit.len.next_multiple_of(unit.alignment() * unit.shards);
        }
        units
    }

    fn empty(class: UnitClass, follows: bool, Setting { placement, kind, rank, ranks, .. }: Setting) -> Self {
        let replicated = placement.sharding == Sharding::Replicated;
        let (own_shard, shards) = if replicated { (0, 1) } else { (rank, ranks) };
        // An adapter is too small for offloading to repay its traffic.
        let offload =
            if class.stage.is_none() || class.of_adapter { Offload::None } else { placement.offload };
        Self {
            class,
            params: Vec::new(),
            len: 0,
            kind: if class.quantized { Kind::Uint8 } else { kind },
            moves: class.trained || follows,
            persistent: class.stage.is_none() || (replicated && offload == Offload::None),
            replicated,
            offload,
            optimizer_offload: placement.optimizer_offload,
            shards,
            own_shard,
        }
    }

    fn alignment(&self) -> usize {
        if self.class.quantized { nf4::BLOCK } else { ALIGNMENT }
    }

    /// The buffer's elements that hold this many of the parameters'.
    pub fn stored(&self, elements: usize) -> usize {
        if self.class.quantized { elements.div_ceil(nf4::BLOCK) * nf4::BLOCK_BYTES } else { elements }
    }

    pub fn bytes(&self, elements: usize) -> usize {
        self.stored(elements) * self.kind.elt_size_in_bytes()
    }

    pub fn shard_len(&self) -> usize {
        self.len / self.shards
    }

    /// Whether the shard is all of it.
    pub fn is_whole(&self) -> bool {
        self.shards == 1
    }

    /// In fp32 passes the shard is its own master.
    pub fn has_master(&self) -> bool {
        self.moves && self.kind != Kind::Float
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.pieces_in(0..self.shard_len())
    }

    /// Those in a part of the shard.
    pub fn pieces_in(&self, part: Range<usize>) -> impl Iterator<Item = Piece> {
        let shard_start = self.own_shard * self.shard_len();
        self.params.iter().filter_map(move |(param, place)| {
            let (start, end) =
                (place.start.max(shard_start + part.start), place.end.min(shard_start + part.end));
            (start < end).then(|| Piece {
                param: *param,
                elements: start - place.start..end - place.start,
                in_shard: start - shard_start..end - shard_start,
            })
        })
    }

    /// The same, cut so that none is longer than a window.
    pub fn short_pieces(&self) -> impl Iterator<Item = Piece> {
        windows(self.shard_len()).flat_map(|window| self.pieces_in(window))
    }
}

pub(super) fn windows(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(WINDOW).map(move |start| start..len.min(start + WINDOW))
}

/// For each stage, the units that it reads.
pub(super) fn units_of_stages<'units>(
    spec: &ModelSpec,
    units: impl Iterator<Item = &'units UnitLayout>,
) -> Vec<Vec<usize>> {
    let mut homes = vec![0; spec.params.len()];
    for (index, unit) in units.enumerate() {
        unit.params.iter().for_each(|(id, _)| homes[id.0] = index);
    }
    let of_stage = |params: &[ParamId]| {
        let mut read: Vec<_> = params.iter().map(|id| homes[id.0]).collect();
        read.sort_unstable();
        read.dedup();
        read
    };
    spec.stages.iter().map(|(_, params)| of_stage(params)).collect()
}
