//! The process groups of some of the ranks, which an engine connects as its models need them.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::arrangement::context_ranks_among;
use super::grid::{Arrangement, RankGrid};
use crate::distributed::{ProcessGroup, World};
use crate::engine::collective_checks::{check_all_to_all, check_collectives, require_working};
use crate::engine::shards::layout::UnitLayout;
use crate::engine::{Engine, Model};
use crate::error::Result;

/// A way to split all ranks into groups of equal size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Split {
    /// The groups carry weights and gradients, and their members are `stride` ranks apart.
    Weights { size: usize, stride: usize },
    /// The groups are consecutive ranks that exchange tokens. NCCL runs one communicator's collectives in order, so in a group of
    /// `Weights` the tokens would queue behind the next stage's all-gather.
    Tokens { size: usize },
}

/// This rank's group in each split.
#[derive(Default)]
pub(in crate::engine) struct Subgroups(BTreeMap<Split, Rc<ProcessGroup>>);

impl Split {
    fn of_shards(grid: RankGrid) -> Self {
        Self::Weights { size: grid.shards, stride: grid.owners }
    }

    fn of_replicas(grid: RankGrid) -> Self {
        Self::Weights { size: grid.replicas, stride: grid.owners * grid.shards }
    }
}

impl Subgroups {
    /// Collective. Connects the groups that a model needs, beside that of `all` ranks.
    pub fn connect_model(
        &mut self,
        world: &World,
        all: &ProcessGroup,
        arrangement: Arrangement,
    ) -> Result<()> {
        for of_experts in [false, true] {
            let grid = RankGrid::new(arrangement, of_experts, all.size);
            self.connect(world, all, Split::of_shards(grid))?;
            self.connect(world, all, Split::of_replicas(grid))?;
        }
        self.connect_tokens(world, all, arrangement.expert_ranks)
    }

    /// Collective. Connects the groups of `size` ranks that exchange tokens.
    pub fn connect_tokens(&mut self, world: &World, all: &ProcessGroup, size: usize) -> Result<()> {
        self.connect(world, all, Split::Tokens { size })
    }

    fn connect(&mut self, world: &World, all: &ProcessGroup, split: Split) -> Result<()> {
        let (size, stride) = match split {
            Split::Weights { size, .. } if size == all.size => return Ok(()),
            Split::Weights { size, stride } => (size, stride),
            Split::Tokens { size } => (size, 1),
        };
        if size == 1 || self.0.contains_key(&split) {
            return Ok(());
        }
        let group = world.split(all.device, |rank| rank / (size * stride) * stride + rank % stride)?;
        require_working(world, &group, |group| {
            let mut results = check_collectives(group)?;
            if let Split::Tokens { .. } = split {
                results.push(check_all_to_all(group)?);
            }
            Ok(results)
        })?;
        self.0.insert(split, Rc::new(group));
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn are_idle(&self) -> bool {
        self.0.values().all(|group| group.is_idle())
    }
}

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
        self.subgroups.0.get(&Split::of_shards(unit.grid)).map_or(&self.group, |group| group)
    }

    /// Returns the group that all-reduces the gradient of a unit of several replicas.
    pub(in crate::engine) fn replica_group(&self, unit: &UnitLayout) -> &ProcessGroup {
        self.subgroups.0.get(&Split::of_replicas(unit.grid)).map_or(&self.group, |group| group)
    }

    /// Returns the ranks among which the model's experts are divided, if there are several.
    pub(in crate::engine) fn expert_group(&self, model: &Model) -> Option<Rc<ProcessGroup>> {
        self.subgroups.0.get(&Split::Tokens { size: model.arrangement.expert_ranks }).cloned()
    }

    /// Returns the ranks that share this rank's packs, if there are several.
    pub(in crate::engine) fn context_group(&self) -> Option<Rc<ProcessGroup>> {
        self.subgroups.0.get(&Split::Tokens { size: self.context_ranks }).cloned()
    }
}
