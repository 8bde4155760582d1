//! Ranks: how they are launched and find each other, their process groups, and their heartbeats.

mod process_group;
mod rank_info;
mod rendezvous;
mod retired_groups;
mod world;

pub(crate) use process_group::{Collective, ProcessGroup};
pub(crate) use rank_info::RankInfo;
pub(crate) use retired_groups::RetiredGroups;
pub use world::World;
