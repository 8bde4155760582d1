//! Models: what they consist of, where their weights come from, and how they are exported.
//!
//! A `ModelSpec` (spec.rs) is a model without its weights: its `Param`s (param.rs), and its `Stage`s, such as the embedding, each block and
//! the LM head. That is all that the engine knows of an architecture. A `ModelSource` (source.rs) is a spec together with its files, and
//! `WeightReader` (values.rs) reads any range of any parameter from it. training.rs decides what a recipe trains.
//!
//! | folder | holds |
//! | --- | --- |
//! | arch/ | the architectures, which build specs |
//! | hf/ | Hugging Face's files, and the names of tensors in them |
//! | images/ | the place where stages take the embeddings of images |
//! | vision/ | the frozen vision tower that computes them, and their cache |
//! | lora/ | adapters |
//! | export/ | the writing of a trained model |

mod arch;
mod export;
mod flops;
mod generation_size;
mod hf;
mod images;
mod lora;
mod ngram_table;
mod param;
mod prepare;
mod source;
mod spec;
#[cfg(test)]
mod tests;
mod tokenizer;
mod training;
mod values;
mod vision;

pub(crate) use export::assets::HfAssets;
pub(crate) use export::merge_rounding::{KeptShare, Rounding};
pub(crate) use export::writer::{Exporter, SHARD_BYTES, check_export, check_export_target, is_exported_file};
pub(crate) use flops::{ModelMatmuls, StageMatmuls};
pub(crate) use generation_size::GenerationSize;
pub(crate) use hf::file_names::CARD;
pub(crate) use hf::tensor_file::TensorFile;
pub(crate) use hf::weights::WeightFiles;
pub(crate) use lora::adapter::Adapter;
pub(crate) use lora::peft::ADAPTER_CONFIG;
use param::Fill;
pub(crate) use param::{Param, ParamRole};
pub use source::ModelSource;
pub(crate) use source::TrainedChat;
pub(crate) use source::{base_of_adapter, trained_tokens_in};
pub(crate) use spec::{Classifier, Footprint, ModelSpec, NewRows, Stage};
pub(crate) use values::WeightReader;
pub(crate) use vision::Vision;
