//! Ranks: how they are launched and find each other, their process groups, and their heartbeats.

mod exchange;
mod heartbeat;
pub(crate) mod launcher;
mod liveness;
mod network;
mod peers;
mod process_group;
mod program_group;
mod rank_info;
mod rendezvous;
mod retired_groups;
mod session;
mod world;

pub(crate) use exchange::Exchange;
pub(crate) use heartbeat::{FailureHandler, Heartbeat};
pub(crate) use process_group::{Collective, ProcessGroup};
pub(crate) use program_group::ProgramGroup;
pub(crate) use rank_info::RankInfo;
pub use world::World;
