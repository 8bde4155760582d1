//! Hybrid sharding: a model is sharded within each group of consecutive ranks, and replicated across the groups.

use super::shards::layout::UnitLayout;
use super::{Engine, Placement};
use crate::distributed::ProcessGroup;
use crate::error::{Result, bad_input};
use crate::recipe::{ShardRanks, Sharding};

impl Placement {
    /// Returns the number of shards that each unit has. `ranks_per_machine` is `None` if the machines differ.
    pub(crate) fn shards(&self, ranks: usize, ranks_per_machine: Option<usize>) -> Result<usize> {
        let shards = match (self.shard_ranks, ranks_per_machine) {
            _ if self.sharding == Sharding::Replicated => 1,
            (None, _) => ranks,
            (Some(ShardRanks::Count(count)), _) | (Some(ShardRanks::Node), Some(count)) => count.min(ranks),
            (Some(ShardRanks::Node), None) => bad_input!(
                "shard_ranks = \"node\" needs equally many ranks on each machine, with consecutive numbers"
            ),
        };
        if !ranks.is_multiple_of(shards) {
            bad_input!(
                "{ranks} ranks do not split into groups of {shards}. Set shard_ranks to a divisor of {ranks}, as in \
                 --set model.shard_ranks={ranks}"
            );
        }
        Ok(shards)
    }
}

impl Engine {
    /// Returns the group that all-gathers and reduce-scatters a unit of several shards.
    pub(super) fn shard_group(&self, unit: &UnitLayout) -> &ProcessGroup {
        self.hybrid_groups.0.get(&unit.shards).map_or(&self.group, |groups| &groups.shards)
    }

    /// Returns the group that all-reduces the gradient of a unit of several replicas.
    pub(super) fn replica_group(&self, unit: &UnitLayout) -> &ProcessGroup {
        self.hybrid_groups.0.get(&unit.shards).map_or(&self.group, |groups| &groups.replicas)
    }
}
