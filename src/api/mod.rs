//! The parts of the public Rust API that span several layers: data, LoRA, generation and checkpoints.

mod checkpoints;
mod generation;
mod lora;
mod tokenizer;

pub use checkpoints::Checkpoints;
pub use generation::GenerationOptions;
pub use lora::Lora;
pub use tokenizer::{Row, Tokenizer};
