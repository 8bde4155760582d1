//! How a model's parameters are grouped into flat units, and how each unit is split into one shard for each rank.
//!
//! A unit is what FSDP calls a parameter group: it is all-gathered, reduce-scattered and freed as a whole.

use std::ops::Range;

use tch::Kind;

use crate::activity;
use crate::engine::shards::grid::{Arrangement, RankGrid};
use crate::model::{ModelSpec, Param, ParamRole};
use crate::ops::{BlockFormat, Compute, MOMENT_BLOCK, ParamId};
use crate::recipe::{ModelSettings, Offload, OptimizerState, PERSIST_BELOW, Recipe, ShardRanks, Sharding};

/// Each parameter starts at a multiple of this many elements, which is 16 bytes in the narrowest type.
const ALIGNMENT: usize = 8;
/// At most this many elements are read, converted or written at once. The number is a multiple of every quantised block.
pub(in crate::engine) const WINDOW: usize = 1 << 22;

/// Where one model's parameters live.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Placement {
    /// Whether the model is sharded over the ranks, as in ZeRO-3, or replicated on each.
    pub sharding: Sharding,
    /// Parameters of at most this many elements stay gathered.
    pub persist_below: usize,
    /// Whole units stay gathered too, up to this many bytes.
    pub persist_budget: u64,
    /// Where the weights that do not stay gathered are kept, and their gradients.
    pub offload: Offload,
    /// Where master weights and AdamW's moments are kept.
    pub optimizer_offload: Offload,
    /// The ranks over which one copy is sharded, if those are not all.
    pub(crate) shard_ranks: Option<ShardRanks>,
    /// The ranks among which the experts are divided, if that has been chosen.
    pub(crate) expert_ranks: Option<usize>,
    /// Whole gradients stay unreduced until a step's last pass, up to this many bytes. FSDP calls that `no_sync`.
    pub(crate) gradient_budget: u64,
    /// Up to this many bytes of the optimizer's state are exempt from `optimizer_offload`.
    pub(crate) optimizer_budget: u64,
    pub(crate) optimizer_state: OptimizerState,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            sharding: Sharding::Full,
            persist_below: PERSIST_BELOW,
            persist_budget: 0,
            offload: Offload::None,
            optimizer_offload: Offload::None,
            shard_ranks: None,
            expert_ranks: None,
            gradient_budget: 0,
            optimizer_budget: 0,
            optimizer_state: OptimizerState::Fp32,
        }
    }
}

impl Placement {
    /// A key on "auto" takes the value that holds no more than the shards, from which the planner starts.
    pub(crate) fn of(settings: &ModelSettings) -> Self {
        let ModelSettings {
            sharding, shard_ranks, expert_ranks, persist_below, persist_budget, offload, ..
        } = *settings;
        Self {
            sharding,
            shard_ranks: shard_ranks.0,
            expert_ranks: expert_ranks.0,
            persist_below,
            persist_budget: persist_budget.0.map_or(0, |bytes| bytes.0),
            offload,
            ..Self::default()
        }
    }

    /// Adds the recipe's `optimizer.offload`, for a model that may have fp32 master weights: the policy, or a frozen
    /// model that is synced with it.
    pub(crate) fn with_optimizer(settings: &ModelSettings, recipe: &Recipe) -> Self {
        Self {
            optimizer_offload: recipe.optimizer.offload.0.unwrap_or(Offload::None),
            optimizer_state: recipe.optimizer.state,
            ..Self::of(settings)
        }
    }
}

/// The properties that parameters must have in common to share a unit.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) struct UnitClass {
    /// The first stage that reads the parameters. Small parameters of all stages go together, and have none.
    pub stage: Option<usize>,
    pub trained: bool,
    /// Whether the parameters would stay as they are even in a model that is trained.
    frozen: bool,
    pub quantized: Option<BlockFormat>,
    pub is_adapter: bool,
    /// Whether the tensors are buffers, which stay in fp32.
    pub is_buffer: bool,
    /// Whether the parameters are experts that are divided among ranks, so that each rank's unit has only its own.
    pub is_divided: bool,
}

/// The layout of parameters that travel together as one flat buffer. Lengths and ranges count the parameters'
/// elements, even in a quantised unit.
#[derive(Clone)]
pub(in crate::engine) struct UnitLayout {
    pub class: UnitClass,
    /// For each owner of divided experts, its parameters with their places. Any other unit has one such list.
    pub params_by_owner: Vec<Vec<(ParamId, Range<usize>)>>,
    /// The length, with the padding at the end that lets the unit split into equal, aligned shards. It is the same for
    /// all owners, so that every rank places the unit alike.
    pub len: usize,
    unpadded_len: usize,
    /// Each parameter and each shard begins at a multiple of this, so a block of weights or of moments is the same on any ranks.
    alignment: usize,
    /// The type of the buffer's elements.
    pub kind: Kind,
    /// Whether the weights are trained or synced with the policy, and so need fp32 master weights in bf16.
    is_updated: bool,
    /// Whether the unit is trained with the compact state of `ops/compact_state.rs`.
    pub is_compact: bool,
    /// Whether every gradient of the unit is the result of a matmul, which can add it to a sum in its own dtype.
    has_only_matmuls: bool,
    /// Whether the unit stays gathered between passes.
    pub persistent: bool,
    /// Whether the whole gradient accumulates over a step's passes, and is reduce-scattered only in the last.
    pub defers_reduction: bool,
    pub offload: Offload,
    pub optimizer_offload: Offload,
    pub grid: RankGrid,
    rank: usize,
}

/// The part of a parameter that lies in this rank's shard.
pub(in crate::engine) struct ShardPiece {
    pub param: ParamId,
    /// The range within the flattened parameter.
    pub elements: Range<usize>,
    /// The range of the same elements within the shard.
    pub in_shard: Range<usize>,
}

/// All that a layout depends on beside the model.
#[derive(Clone, Copy)]
pub(in crate::engine) struct LayoutOptions<'placement> {
    pub placement: &'placement Placement,
    pub trains: bool,
    pub kind: Kind,
    pub rank: usize,
    pub ranks: usize,
    pub arrangement: Arrangement,
}

impl UnitLayout {
    /// Lays out the parameters that are `wanted` in units.
    pub fn of_model(spec: &ModelSpec, wanted: impl Fn(&Param) -> bool, options: LayoutOptions) -> Vec<Self> {
        let mut units: Vec<Self> = Vec::new();
        let mut params: Vec<_> = spec.params.iter().enumerate().filter(|(_, param)| wanted(param)).collect();
        // A stage's `lora_A` are neighbours, and so are its `lora_B`, so that layers on one input can share their matmuls.
        params.sort_by_key(|(_, param)| {
            param.is_adapter().then_some((param.stage, param.role != ParamRole::Down))
        });
        for (index, param) in params {
            let is_divided = param.role == ParamRole::Expert && options.arrangement.expert_ranks > 1;
            let class = UnitClass {
                stage: (is_divided || param.len() > options.placement.persist_below).then_some(param.stage),
                trained: options.trains && !param.frozen,
                frozen: param.frozen,
                quantized: param.quantized,
                is_adapter: param.is_adapter(),
                is_buffer: param.is_buffer(),
                is_divided,
            };
            let unit_index = units.iter().rposition(|unit| unit.class == class).unwrap_or_else(|| {
                units.push(Self::empty(class, spec.is_synced_with_policy, options));
                units.len() - 1
            });
            let unit = &mut units[unit_index];
            let neighbours = &mut unit.params_by_owner[param.owner(unit.grid.owners)];
            let start = neighbours.last().map_or(0, |(_, place)| place.end.next_multiple_of(unit.alignment));
            neighbours.push((ParamId(index), start..start + param.len()));
            // An LM head that is tied to the embedding belongs to the first stage.
            unit.has_only_matmuls &=
                param.role == ParamRole::Linear || (param.role == ParamRole::VocabMatrix && param.stage > 0);
            unit.len = unit.len.max((start + param.len()).next_multiple_of(unit.alignment));
        }

        for unit in &mut units {
            unit.unpadded_len = unit.len;
            unit.len = unit.len.next_multiple_of(unit.alignment * unit.grid.shards);
        }
        Self::place(&mut units, options.placement);
        units
    }

    /// Decides where each unit's memory lies. Each of the placement's budgets goes to the first units that it covers.
    pub fn place(units: &mut [Self], placement: &Placement) {
        let Placement { mut persist_budget, mut gradient_budget, mut optimizer_budget, .. } = *placement;
        let take = |budget: &mut u64, bytes: usize| {
            budget.checked_sub(bytes as u64).map(|left| *budget = left).is_some()
        };
        for unit in units {
            // A rank's own experts need no all-gather, and so no budget.
            let is_own = unit.class.is_divided && unit.is_whole() && placement.offload == Offload::None;
            let is_kept = unit.class.stage.is_none()
                || is_own
                || take(&mut persist_budget, unit.bytes(unit.unpadded_len));
            // An adapter is too small for offloading to repay its traffic.
            unit.offload = if is_kept || unit.class.is_adapter { Offload::None } else { placement.offload };
            unit.persistent =
                is_kept || (placement.sharding == Sharding::Replicated && unit.offload == Offload::None);
            unit.defers_reduction =
                unit.class.trained && !unit.is_whole() && take(&mut gradient_budget, 4 * unit.len);
            let is_exempt = take(&mut optimizer_budget, unit.optimizer_bytes());
            unit.optimizer_offload = if is_exempt { Offload::None } else { placement.optimizer_offload };
        }
    }

    fn empty(
        class: UnitClass,
        is_synced: bool,
        LayoutOptions { placement, kind, rank, ranks, arrangement, .. }: LayoutOptions,
    ) -> Self {
        let grid = RankGrid::new(arrangement, class.is_divided, ranks);
        Self {
            class,
            params_by_owner: vec![Vec::new(); grid.owners],
            len: 0,
            unpadded_len: 0,
            // A reference that is synced with the policy must be laid out as that is.
            alignment: match placement.optimizer_state {
                _ if let Some(format) = class.quantized => format.values(),
                OptimizerState::Compact => MOMENT_BLOCK,
                OptimizerState::Fp32 => ALIGNMENT,
            },
            kind: match class {
                UnitClass { quantized: Some(_), .. } => Kind::Uint8,
                UnitClass { is_buffer: true, .. } => Kind::Float,
                _ => kind,
            },
            is_updated: class.trained || is_synced,
            is_compact: class.trained && placement.optimizer_state == OptimizerState::Compact,
            has_only_matmuls: true,
            persistent: false,
            defers_reduction: false,
            offload: Offload::None,
            optimizer_offload: Offload::None,
            grid,
            rank,
        }
    }

    /// Returns the parameters of this rank's unit, with their places.
    pub fn params(&self) -> &[(ParamId, Range<usize>)] {
        &self.params_by_owner[self.rank % self.grid.owners]
    }

    /// Yields the parameters of all owners' units.
    pub fn all_params(&self) -> impl Iterator<Item = &(ParamId, Range<usize>)> {
        self.params_by_owner.iter().flatten()
    }

    /// Returns which copy of the unit this rank's shard belongs to.
    pub fn own_replica(&self) -> usize {
        self.rank / (self.grid.owners * self.grid.shards)
    }

    /// Returns how many of the buffer's elements hold this many of the parameters' elements.
    pub fn stored_len(&self, elements: usize) -> usize {
        self.class.quantized.map_or(elements, |format| elements.div_ceil(format.values()) * format.bytes())
    }

    pub fn bytes(&self, elements: usize) -> usize {
        self.stored_len(elements) * self.kind.elt_size_in_bytes()
    }

    pub fn shard_len(&self) -> usize {
        self.len / self.grid.shards
    }

    /// Returns whether this rank's shard is the whole unit.
    pub fn is_whole(&self) -> bool {
        self.grid.shards == 1
    }

    /// Returns whether a backward pass can add to the unit's own gradient, once that is on the device. Otherwise it needs an fp32 buffer.
    pub fn accumulates_in_place(&self, compute: Compute) -> bool {
        let kind = self.gradient_kind();
        self.is_whole() && (kind == Kind::Float || (self.has_only_matmuls && kind == compute.matmul_kind))
    }

    /// Returns whether the host makes the update, since it has both the gradient and the optimizer's state.
    pub fn is_updated_on_host(&self) -> bool {
        self.offload != Offload::None && self.optimizer_offload != Offload::None
    }

    /// Returns the bytes of this rank's master weights and AdamW moments.
    pub fn optimizer_bytes(&self) -> usize {
        let len = self.shard_len();
        if self.is_compact {
            return 2 * (len + 4 * len / MOMENT_BLOCK) + 2 * len * usize::from(self.has_master());
        }
        4 * len * (2 * usize::from(self.class.trained) + usize::from(self.has_master()))
    }

    /// Returns the dtype in which this rank's shard of the gradient is summed over a step's passes.
    pub fn gradient_kind(&self) -> Kind {
        if self.is_compact { self.kind } else { Kind::Float }
    }

    /// Returns the bytes of this rank's shard of the gradient.
    pub fn gradient_bytes(&self) -> usize {
        usize::from(self.class.trained) * self.shard_len() * self.gradient_kind().elt_size_in_bytes()
    }

    /// Returns whether the unit needs fp32 master weights. In fp32 passes the shard is its own master.
    pub fn has_master(&self) -> bool {
        self.is_updated && self.kind != Kind::Float
    }

    /// Yields the part of each parameter that lies in this rank's shard.
    pub fn pieces(&self) -> impl Iterator<Item = ShardPiece> {
        self.pieces_in(0..self.shard_len())
    }

    /// Yields the pieces that lie in a part of the shard.
    pub fn pieces_in(&self, part: Range<usize>) -> impl Iterator<Item = ShardPiece> {
        let shard_start = self.rank / self.grid.owners % self.grid.shards * self.shard_len();
        self.params().iter().filter_map(move |(param, place)| {
            let start = place.start.max(shard_start + part.start);
            let end = place.end.min(shard_start + part.end);
            (start < end).then(|| ShardPiece {
                param: *param,
                elements: start - place.start..end - place.start,
                in_shard: start - shard_start..end - shard_start,
            })
        })
    }

    /// Yields the pieces of the shard, cut so that none is longer than `WINDOW`.
    pub fn short_pieces(&self) -> impl Iterator<Item = ShardPiece> {
        windows(self.shard_len()).flat_map(|window| self.pieces_in(window))
    }
}

/// Splits `0..len` into ranges of at most `WINDOW` elements.
pub(in crate::engine) fn windows(len: usize) -> impl Iterator<Item = Range<usize>> {
    // Every long loop over a unit takes its windows from here, so each counts as progress.
    (0..len).step_by(WINDOW).inspect(|_| activity::advance()).map(move |start| start..len.min(start + WINDOW))
}

/// Returns, for each stage, the indices of the units that it reads.
pub(in crate::engine) fn units_of_stages(spec: &ModelSpec, units: &[&UnitLayout]) -> Vec<Vec<usize>> {
    let mut unit_of_param = vec![0; spec.params.len()];
    for (index, unit) in units.iter().enumerate() {
        for (id, _) in unit.all_params() {
            unit_of_param[id.0] = index;
        }
    }
    let read_by = |params: &[ParamId]| {
        let mut read: Vec<_> = params.iter().map(|id| unit_of_param[id.0]).collect();
        read.sort_unstable();
        read.dedup();
        read
    };
    spec.stages.iter().map(|(_, params)| read_by(params)).collect()
}
