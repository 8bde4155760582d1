//! A rank's process groups, which are connected before anything is planned or loaded.
//!
//! NCCL makes a communicator only at its first collective. It takes its buffers then, and finds a wrong network only then.
//! So each group on a GPU runs a checked collective of every kind as soon as it is made.

use std::collections::BTreeMap;

use tch::{Device, Kind, Tensor};

use super::Placement;
use crate::distributed::{HybridGroups, ProcessGroup, World};
use crate::error::{Error, Result};
use crate::ops::check::{CheckResult, relative_error};
use crate::ops::random;
use crate::recipe::{DeviceChoice, ShardRanks};
use crate::torch::{Hardware, catch_out_of_memory, memory};

const CHECKED_ELEMENTS: usize = 100_008;

/// The process groups from which an engine is made.
pub(crate) struct Connections {
    /// The group of all ranks.
    pub(super) group: ProcessGroup,
    pub(super) hybrid_groups: HybridGroupsByShards,
    /// This field follows the groups, which must be retired before the last handle to the world closes it.
    pub(super) world: World,
}

/// The groups of hybrid sharding, by the number of shards.
#[derive(Default)]
pub(super) struct HybridGroupsByShards(pub BTreeMap<usize, HybridGroups>);

impl Connections {
    /// Collective. Picks this rank's device, and connects and checks all groups that models with these `placements` need.
    pub fn open(world: &World, device: DeviceChoice, placements: &[Placement]) -> Result<Self> {
        let mut connections = Self::unchecked(world, device)?;
        require_working(world, &connections.group)?;
        for placement in placements {
            connections.hybrid_groups.connect(world, connections.group.device, placement)?;
        }
        Ok(connections)
    }

    /// Collective. Connects only the group of all ranks, and leaves its check to the caller.
    pub(super) fn unchecked(world: &World, device: DeviceChoice) -> Result<Self> {
        memory::use_caching_allocator();
        world.enter("the connecting of ranks");
        let hardware =
            world.agree(Hardware::select(device, world.rank_info.local_rank, world.rank_info.local_size))?;
        let group = world.new_group(hardware.device)?;
        Ok(Self { group, hybrid_groups: HybridGroupsByShards::default(), world: world.handle() })
    }
}

impl HybridGroupsByShards {
    /// Collective. Returns the number of shards that `placement` asks for, and connects the groups that those need.
    pub fn connect(&mut self, world: &World, device: Device, placement: &Placement) -> Result<usize> {
        let is_by_machine = placement.shard_ranks == Some(ShardRanks::Node);
        let ranks_per_machine = if is_by_machine { world.ranks_per_machine()? } else { None };
        let shards = placement.shards(world.size(), ranks_per_machine)?;
        if shards > 1 && shards < world.size() && !self.0.contains_key(&shards) {
            let groups = HybridGroups::connect(world, device, shards)?;
            require_working(world, &groups.shards)?;
            require_working(world, &groups.replicas)?;
            self.0.insert(shards, groups);
        }
        Ok(shards)
    }
}

/// Collective. Refuses an NCCL group whose collectives give wrong results.
fn require_working(world: &World, group: &ProcessGroup) -> Result<()> {
    if !group.device.is_cuda() || group.size == 1 {
        return Ok(());
    }
    let wrong =
        catch_out_of_memory(|| check_collectives(group))?.into_iter().find(|result| !result.is_good());
    world.agree(wrong.map_or(Ok(()), |result| {
        Err(Error::Failure(format!(
            "the {} between these GPUs is wrong: {}. Nothing was trained. Try NCCL_P2P_DISABLE=1, and `zrl doctor`",
            result.name,
            result.describe()
        )))
    }))
}

/// Collective. Runs each kind of collective on `group`, and compares its result with the exact one.
pub(super) fn check_collectives(group: &ProcessGroup) -> Result<[CheckResult; 3]> {
    let device = group.device;
    // The values are whole numbers below 256, which every type holds and fp32 sums exactly.
    let values_of_rank = |rank: usize, len: usize| {
        Ok(random::uniform_tensor(rank as u64, 0..len, 100.0)?.f_abs()?.f_floor()?)
    };
    let all = |len| (0..group.size).map(|rank| values_of_rank(rank, len)).collect::<Result<Vec<Tensor>>>();
    let mut all_gather_error = 0.0;
    for kind in [Kind::Float, Kind::BFloat16, Kind::Uint8] {
        let own = values_of_rank(group.rank, CHECKED_ELEMENTS)?.f_to_kind(kind)?.f_to_device(device)?;
        all_gather_error +=
            relative_error(&group.all_gather(&own)?.wait()?, &Tensor::f_cat(&all(CHECKED_ELEMENTS)?, 0)?)?;
    }
    let len = CHECKED_ELEMENTS.next_multiple_of(group.size);
    let own = values_of_rank(group.rank, len)?.f_to_device(device)?;
    let sum = Tensor::f_stack(&all(len)?, 0)?.f_sum_dim_intlist(0, false, None)?;
    let shard = sum.f_view([group.size as i64, -1])?.f_select(0, group.rank as i64)?;
    Ok([
        CheckResult::new("all-gather", Ok(all_gather_error), 0.0),
        CheckResult::new("reduce-scatter", relative_error(&group.reduce_scatter(&own)?.wait()?, &shard), 0.0),
        CheckResult::new("all-reduce", relative_error(&group.all_reduce(&own)?.wait()?, &sum), 0.0),
    ])
}
