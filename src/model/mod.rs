//! Model architectures as lists of stages, LoRA adapters, and the Hugging Face files that both are loaded from
//! and exported to.

mod adapted;
mod adapter;
mod adapter_file;
mod assets;
mod config;
mod decoder;
mod encodings;
mod export;
mod extras;
mod file_names;
mod flops;
mod merge;
mod merge_rounding;
mod param;
mod peft;
mod registry;
mod rope;
mod source;
mod spec;
mod spelling;
mod t5;
mod targets;
mod tensor_file;
mod tensor_set;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tokenizer_files;
mod training;
mod values;
mod weights;

pub(crate) use adapter::Adapter;
pub(crate) use assets::HfAssets;
pub(crate) use export::{Exporter, SHARD_BYTES, check_export, is_exported_file};
pub(crate) use file_names::CARD;
pub(crate) use flops::{ModelMatmuls, StageMatmuls};
pub(crate) use merge_rounding::{KeptShare, Rounding};
use param::Fill;
pub(crate) use param::{Param, ParamRole};
pub(crate) use peft::ADAPTER_CONFIG;
pub use source::ModelSource;
pub(crate) use source::TrainedChat;
pub(crate) use source::{base_of_adapter, trained_tokens_in};
pub(crate) use spec::{Classifier, Footprint, ModelSpec, NewRows, Stage};
pub(crate) use tensor_file::TensorFile;
pub(crate) use values::WeightReader;
pub(crate) use weights::WeightFiles;
