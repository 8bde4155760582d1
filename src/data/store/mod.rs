//! The token store, which holds the tokenised rows of some data files in the cache.
//!
//! `Preparer` (prepare.rs) finds the store or builds it. To build one, `Ingest` (ingest.rs) takes records from the readers, and tokenises
//! them in parallel with `RowEncoder` (row_encoder.rs). The result is a `Dataset` (tokens.rs), which is memory-mapped.

mod ingest;
pub(super) mod prepare;
mod row_encoder;
pub(super) mod tokens;
