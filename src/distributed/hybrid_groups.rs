//! The process groups of hybrid sharding.

use tch::Device;

use super::{ProcessGroup, World};
use crate::error::Result;

/// This rank's two groups, for models that are sharded over runs of consecutive ranks.
pub(crate) struct HybridGroups {
    /// The ranks that hold the other shards of this rank's copy of the model.
    pub shards: ProcessGroup,
    /// The ranks that hold the same shard as this one.
    pub replicas: ProcessGroup,
}

impl HybridGroups {
    /// Collective. Connects the groups for models of this many `shards`.
    pub fn connect(world: &World, device: Device, shards: usize) -> Result<Self> {
        Ok(Self {
            shards: world.split(device, |rank| rank / shards)?,
            replicas: world.split(device, |rank| rank % shards)?,
        })
    }

    pub fn are_idle(&self) -> bool {
        self.shards.is_idle() && self.replicas.is_idle()
    }
}
