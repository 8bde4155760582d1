//! The ways into and out of the residual stream: RMSNorm with the addition before it (norm.rs), and Qwen4's hyper-connections
//! (streams.rs).

pub(super) mod norm;
mod streams;
