//! Reads the files of a Hugging Face model.
//!
//! config.rs gives checked access to config.json. `WeightFiles` (weights.rs) finds each parameter among the published tensors, under
//! any spelling of its name (spelling.rs) and in any quantised format (quantized.rs). It reads through tensor_set.rs and
//! tensor_file.rs, a range at a time. ngram_file.rs reads single rows of a table that stays in its files.

pub(super) mod config;
pub(super) mod file_names;
mod ngram_file;
pub(super) mod quantized;
pub(super) mod spelling;
pub(super) mod tensor_file;
pub(super) mod tensor_set;
pub(super) mod weights;
