//! Writes a folder that transformers or PEFT loads.
//!
//! `Exporter` (writer.rs) writes the weights one parameter at a time. `HfAssets` (assets.rs) holds the config, the model card and the
//! tokenizer's files (tokenizer_files.rs). merge_rounding.rs keeps a merged LoRA update from being rounded away.

pub(super) mod assets;
pub(super) mod merge_rounding;
pub(super) mod tokenizer_files;
pub(super) mod writer;
