//! A frozen model's log-probs on disk: the cache that runs share (cache.rs), and the table that `zrl logprobs` writes (table.rs).

pub(super) mod cache;
pub(super) mod table;
