//! LoRA adapters, in PEFT's format.
//!
//! An `Adapter` (adapter.rs) adds its parameters to a base's `ModelSpec`. targets.rs chooses the weights that a new one updates, and
//! weights.rs names and shapes their matrices. extras.rs covers saved modules and trained token rows. peft.rs is
//! adapter_config.json, adapter_file.rs reads a saved adapter's tensors, and merge.rs adds an adapter into its base. The matmuls are in
//! ops/linear/lora.rs and ops/moe/expert_lora.rs.

pub(super) mod adapter;
mod adapter_file;
mod extras;
mod merge;
pub(super) mod peft;
pub(super) mod targets;
mod weights;
