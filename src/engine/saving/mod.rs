//! A model's state on its way to disk and back.
//!
//! snapshot.rs writes a rank's part of a checkpoint, and state.rs reads one on any number of ranks. export.rs gathers the weights for an
//! export. finite.rs keeps infinite weights out of both.

pub(super) mod export;
mod finite;
pub(super) mod snapshot;
pub(super) mod state;
