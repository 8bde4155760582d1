//! Linear layers and embeddings, with LoRA and quantised weights.
//!
//! layer.rs has the matmul and its backward, lora.rs its LoRA update, and embedding.rs the lookup of tokens.
//! Several layers on one input, such as the query, key and value projections, are one
//! matmul (projected.rs) over a view of their weights (stacking.rs). fp8.rs multiplies in eight bits, nf4.rs stores frozen weights in four bits,
//! blocks.rs dequantises those and published formats, and merged_weights.rs makes dense copies for generation. Which layers have a LoRA update is decided in model/lora/.

mod blocks;
pub(super) mod embedding;
mod fp8;
mod joined_lora;
mod layer;
mod lora;
mod merged_weights;
pub(crate) mod nf4;
pub(super) mod projected;
mod stacking;
