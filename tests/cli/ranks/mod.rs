//! Jobs of several processes: how they start, and how they end when one dies or sticks.

mod faults;
mod launchers;
pub(super) mod liveness;
mod many_ranks;
mod parallelism;
