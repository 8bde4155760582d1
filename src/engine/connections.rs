//! A rank's process groups, which are connected before anything is loaded, so that a plan can see the memory that NCCL has left.

use super::Arrangement;
use super::collective_checks::{check_collectives, require_working};
use super::subgroups::Subgroups;
use crate::distributed::{ProcessGroup, World};
use crate::error::Result;
use crate::recipe::DeviceChoice;
use crate::torch::{Hardware, memory};

/// The process groups from which an engine is made.
pub(crate) struct Connections {
    /// The group of all ranks.
    pub(super) group: ProcessGroup,
    pub(super) subgroups: Subgroups,
    /// This field follows the groups, which must be retired before the last handle to the world closes it.
    pub(super) world: World,
}

impl Connections {
    /// Collective. Picks this rank's device, and connects and checks the group of all ranks.
    pub fn open(world: &World, device: DeviceChoice) -> Result<Self> {
        let connections = Self::unchecked(world, device)?;
        require_working(world, &connections.group, check_collectives)?;
        Ok(connections)
    }

    /// Collective. Connects only the group of all ranks, and leaves its check to the caller.
    pub(super) fn unchecked(world: &World, device: DeviceChoice) -> Result<Self> {
        memory::use_caching_allocator();
        world.enter("the connecting of ranks");
        let hardware =
            world.agree(Hardware::select(device, world.rank_info.local_rank, world.rank_info.local_size))?;
        let group = world.new_group(hardware.device)?;
        Ok(Self { group, subgroups: Subgroups::default(), world: world.handle() })
    }

    /// Collective. Connects the groups for models with these `arrangements`, and for packs that `context_ranks` ranks share. Returns
    /// whether any of them is new and has taken a GPU's memory.
    pub fn connect(
        &mut self,
        arrangements: impl Iterator<Item = Arrangement>,
        context_ranks: usize,
    ) -> Result<bool> {
        let before = self.subgroups.count();
        for arrangement in arrangements {
            self.subgroups.connect_model(&self.world, &self.group, arrangement)?;
        }
        self.subgroups.connect_tokens(&self.world, &self.group, context_ranks)?;
        Ok(self.group.device.is_cuda() && self.subgroups.count() > before)
    }
}
