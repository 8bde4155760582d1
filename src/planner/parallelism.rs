//! The sizes of groups that the search tries, for those of `context_ranks`, `expert_ranks` and `shard_ranks` that are on "auto".

use serde::Serialize;

use super::{Machine, Workload};
use crate::engine::{Placement, context_ranks_among};
use crate::error::Result;
use crate::model::ModelSpec;
use crate::recipe::{Recipe, ShardRanks, Sharding};

/// A rank's part of the longest row is never made shorter than this, since the row is then not what takes the memory.
const FEWEST_TOKENS_OF_A_PART: usize = 512;

/// One choice of the sizes of groups.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Parallelism {
    pub context_ranks: usize,
    /// A model on "auto" is sharded over this many ranks.
    #[serde(skip)]
    pub(super) shard_ranks: usize,
    /// A model on "auto" divides its experts among as many ranks as it can, up to this number.
    #[serde(skip)]
    pub(super) most_expert_ranks: usize,
}

impl Parallelism {
    /// Returns plain ZeRO-3 for each number of ranks that may share a pack, in ascending order.
    pub(super) fn starting_points(recipe: &Recipe, work: &Workload, machine: &Machine) -> Result<Vec<Self>> {
        let sizes = match recipe.train.context_ranks.0 {
            Some(wanted) => vec![context_ranks_among(wanted, machine.ranks)?],
            // A server has connected its groups before it measured the memory that its jobs plan with.
            None if work.base_is_loaded || work.specs().any(ModelSpec::has_encoder) => vec![1],
            None => {
                let largest = work.rows.largest.max(work.rows.largest_held_out.unwrap_or(0));
                let most = (largest / FEWEST_TOKENS_OF_A_PART).clamp(1, machine.ranks);
                (1..=most).filter(|&size| machine.ranks.is_multiple_of(size)).collect()
            }
        };
        let plain = |context_ranks| Self { context_ranks, shard_ranks: machine.ranks, most_expert_ranks: 1 };
        Ok(sizes.into_iter().map(plain).collect())
    }

    /// Returns this choice with the experts divided within each machine, and among all ranks.
    pub(super) fn with_divided_experts(self, work: &Workload, machine: &Machine) -> Vec<Self> {
        let experts = work.specs().filter_map(ModelSpec::experts).max().unwrap_or(1);
        let mut sizes =
            [machine.ranks_per_machine.unwrap_or(1), machine.ranks].map(|ranks| ranks.min(experts)).to_vec();
        sizes.dedup();
        sizes.retain(|&size| size > 1 && !work.base_is_loaded);
        sizes.into_iter().map(|most_expert_ranks| Self { most_expert_ranks, ..self }).collect()
    }

    /// Returns this choice with each model sharded over fewer whole machines, in ascending order of their number.
    pub(super) fn with_hybrid_sharding(self, work: &Workload, machine: &Machine) -> Vec<Self> {
        let Some(of_a_machine) = machine.ranks_per_machine.filter(|_| !work.base_is_loaded) else {
            return Vec::new();
        };
        let sizes = (of_a_machine..machine.ranks)
            .step_by(of_a_machine)
            .filter(|&size| machine.ranks.is_multiple_of(size));
        sizes.map(|shard_ranks| Self { shard_ranks, ..self }).collect()
    }

    /// Returns `placement` with this choice for the keys that it has on "auto".
    pub(super) fn fill_in(self, mut placement: Placement, spec: &ModelSpec, machine: &Machine) -> Placement {
        if placement.sharding == Sharding::Full {
            placement.shard_ranks.get_or_insert(ShardRanks::Count(self.shard_ranks));
        }
        if placement.expert_ranks.is_some() {
            return placement;
        }
        placement.with_most_expert_ranks(
            self.most_expert_ranks,
            spec,
            machine.ranks,
            machine.ranks_per_machine,
        )
    }
}
