//! What a model remembers of its sequences during generation.
//!
//! Each stage has a `StageCache` (stage.rs). It holds an attention layer's KV cache (kv.rs), or a recurrent layer's states
//! (recurrent.rs), with one slot for each sequence.

pub(super) mod kv;
pub(super) mod recurrent;
pub(super) mod stage;
