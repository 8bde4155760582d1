//! One rank's share of a model.
//!
//! layout.rs groups parameters into flat units, as FSDP does, and splits each into shards. A `Model` (model.rs) holds its `Unit`s (unit.rs),
//! whose weights, gradients and optimizer state are `Buffer`s (buffer.rs) on the device, in host memory or in a file. grid.rs says which ranks hold
//! which shards.

pub(super) mod buffer;
pub(super) mod grid;
pub(super) mod layout;
pub(super) mod model;
pub(super) mod unit;
