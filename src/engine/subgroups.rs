//! The process groups of some of the ranks, which an engine connects as its models need them.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::collective_checks::{check_all_to_all, check_collectives, require_working};
use super::shards::grid::{Arrangement, RankGrid};
use crate::distributed::{ProcessGroup, World};
use crate::error::{Error, Result};
use crate::torch::memory::gpu_memory;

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
pub(super) struct Subgroups {
    groups: BTreeMap<Split, Rc<ProcessGroup>>,
    /// The GPU memory that NCCL has taken for the groups that were connected since this was last reset.
    pub taken_bytes: u64,
}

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
        if size == 1 || self.groups.contains_key(&split) {
            return Ok(());
        }
        let beside_nccl = || Ok::<_, Error>(gpu_memory(all.device)?.map_or(0, |gpu| gpu.free + gpu.reserved));
        let before = beside_nccl()?;
        let group = world.split(all.device, |rank| rank / (size * stride) * stride + rank % stride)?;
        require_working(world, &group, |group| {
            let mut results = check_collectives(group)?;
            if let Split::Tokens { .. } = split {
                results.push(check_all_to_all(group)?);
            }
            Ok(results)
        })?;
        self.taken_bytes += before.saturating_sub(beside_nccl()?);
        self.groups.insert(split, Rc::new(group));
        Ok(())
    }

    /// Returns the ranks with the other shards of a unit, unless those are all ranks or none.
    pub fn of_shards(&self, grid: RankGrid) -> Option<&ProcessGroup> {
        self.groups.get(&Split::of_shards(grid)).map(Rc::as_ref)
    }

    /// Returns the ranks with the same shard of a unit, unless those are all ranks or none.
    pub fn of_replicas(&self, grid: RankGrid) -> Option<&ProcessGroup> {
        self.groups.get(&Split::of_replicas(grid)).map(Rc::as_ref)
    }

    /// Returns the group of `size` ranks that exchange tokens, if that is more than one.
    pub fn of_tokens(&self, size: usize) -> Option<Rc<ProcessGroup>> {
        self.groups.get(&Split::Tokens { size }).cloned()
    }

    pub fn count(&self) -> usize {
        self.groups.len()
    }

    pub fn are_idle(&self) -> bool {
        self.groups.values().all(|group| group.is_idle())
    }
}
