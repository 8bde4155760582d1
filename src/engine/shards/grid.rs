//! The grid of ranks on which a unit lies.

use serde::Serialize;

/// How one model lies on the ranks. Each number divides the number of ranks, and one of the two divides the other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Arrangement {
    /// The ranks over which one copy of the model is sharded. The copies are replicas, as in FSDP's hybrid sharding.
    pub shard_ranks: usize,
    /// The ranks among which the experts are divided. If `shard_ranks` is larger, the ranks that own the same experts shard those.
    pub expert_ranks: usize,
}

impl Arrangement {
    pub const WHOLE: Self = Self { shard_ranks: 1, expert_ranks: 1 };
}

/// The dimensions of the ranks for one unit. Neighbouring ranks differ in their owner, then in their shard, and then in their replica.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) struct RankGrid {
    /// The number of parts into which the unit's experts are divided, which is 1 for any other unit.
    pub owners: usize,
    /// The number of shards of each part.
    pub shards: usize,
    /// The number of ranks that hold each shard.
    pub replicas: usize,
}

impl RankGrid {
    pub fn new(
        Arrangement { shard_ranks, expert_ranks }: Arrangement,
        of_experts: bool,
        ranks: usize,
    ) -> Self {
        let owners = if of_experts { expert_ranks } else { 1 };
        let ranks_of_a_copy = shard_ranks.max(owners);
        Self { owners, shards: ranks_of_a_copy / owners, replicas: ranks / ranks_of_a_copy }
    }
}
