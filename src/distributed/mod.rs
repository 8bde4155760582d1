//! Ranks: how they are launched and find each other, their process groups, and their heartbeats.

mod rank_info;
mod rendezvous;
mod world;

pub(crate) use rank_info::RankInfo;
pub use world::World;

pub(crate) use crate::torch::{Collective, ProcessGroup};
