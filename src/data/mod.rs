//! Files to rows, rows to tokens, and tokens to packs. Nothing here knows of tensors.

mod arrow_file;
mod deal;
mod example;
mod ingest;
mod order;
mod pack;
mod prepare;
mod read;
mod rows;
mod score_cache;
mod score_table;
mod store;
mod summary;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use deal::{Hand, deal};
pub(crate) use example::{Example, Purpose};
pub(crate) use order::{Order, Split};
pub use pack::Pack;
pub(crate) use pack::{Arrangement, Reading, Segment, Target};
pub(crate) use prepare::Preparer;
pub(crate) use score_cache::ScoreCache;
pub(crate) use score_table::ScoreTable;
pub(crate) use store::Dataset;
pub(crate) use text::{Renderer, Tokenizer};
