//! Checkpoints, and the output folder that holds them.

pub(crate) mod fingerprint;
pub(crate) mod manifest;
pub(crate) mod output;
pub(crate) mod resume;
pub(crate) mod retention;
