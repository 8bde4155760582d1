//! The process group that each kind of transfer takes, and the number of ranks that share a pack.

use std::rc::Rc;

use super::arrangement::context_ranks_among;
use crate::distributed::ProcessGroup;
use crate::engine::shards::layout::UnitLayout;
use crate::engine::{Engine, Model};
use crate::error::Result;

impl Engine {
    /// Collective. Makes groups of so many consecutive ranks share each pack from now on.
    pub(in crate::engine) fn share_packs_among(&mut self, context_ranks: usize) -> Result<()> {
        self.context_ranks = context_ranks_among(context_ranks, self.group.size)?;
        self.subgroups.connect_tokens(&self.world, &self.group, self.context_ranks)
    }

    /// Returns the number of ranks that share each pack.
    pub(crate) fn context_ranks(&self) -> usize {
        self.context_ranks
    }

    /// Returns whether this rank is the first of those that share a pack, or has the pack to itself. What is done once for a pack,
    /// such as its loss, is done by that rank.
    pub(in crate::engine) fn is_first_of_its_pack(&self) -> bool {
        self.group.rank.is_multiple_of(self.context_ranks)
    }

    /// Returns how many of a pack's `tokens` one rank computes on. That is also its limit for a prefill, which no ranks share.
    pub(crate) fn own_part_of_a_pack(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.context_ranks)
    }

    /// Returns the number of packs in a pass, which is that of the ranks unless they share packs.
    pub(crate) fn packs_of_a_pass(&self) -> usize {
        self.group.size / self.context_ranks
    }

    /// Returns the group that all-gathers and reduce-scatters a unit of several shards.
    pub(in crate::engine) fn shard_group(&self, unit: &UnitLayout) -> &ProcessGroup {
        self.subgroups.of_shards(unit.grid).unwrap_or(&self.group)
    }

    /// Returns the group that all-reduces the gradient of a unit of several replicas.
    pub(in crate::engine) fn replica_group(&self, unit: &UnitLayout) -> &ProcessGroup {
        self.subgroups.of_replicas(unit.grid).unwrap_or(&self.group)
    }

    /// Returns the ranks among which the model's experts are divided, if there are several.
    pub(in crate::engine) fn expert_group(&self, model: &Model) -> Option<Rc<ProcessGroup>> {
        self.subgroups.of_tokens(model.arrangement.expert_ranks)
    }

    /// Returns the ranks that share this rank's packs, if there are several.
    pub(in crate::engine) fn context_group(&self) -> Option<Rc<ProcessGroup>> {
        self.subgroups.of_tokens(self.context_ranks)
    }
}
