//! Architectures as lists of stages, and the Hugging Face files that they are read from and written to.

mod blueprint;
mod config;
mod decoder;
mod export;
mod rope;
mod source;
mod tensor_file;
mod weights;

pub(crate) use blueprint::{Blueprint, Param, Stage};
pub(crate) use export::{Exporter, SHARD_BYTES, is_exported_file};
pub(crate) use source::Companions;
pub use source::ModelSource;
pub(crate) use tensor_file::TensorFile;
use weights::WeightFiles;
