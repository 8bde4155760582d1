//! The state of sampling that rank 0's store holds: the models' names (names.rs), their weights and formats (catalog.rs), and the
//! completions that are in progress (queue.rs).

pub(super) mod catalog;
pub(super) mod names;
pub(super) mod queue;
