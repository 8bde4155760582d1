//! How images become embeddings.
//!
//! transformers' own processor and vision tower do it, in a Python process beside each rank (processor.rs). The tower is frozen, so an
//! image's embeddings are computed once and cached by content (embeddings.rs). `Vision` (handle.rs) is a command's handle on all that.

mod embeddings;
mod handle;
mod processor;

pub(crate) use handle::Vision;
