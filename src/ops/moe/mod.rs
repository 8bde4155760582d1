//! The operations of a mixture of experts.
//!
//! routing.rs picks each token's experts, and sorts the tokens by expert into a `Routing`. experts.rs multiplies each expert's rows,
//! through the grouped matmuls of row_groups.rs, and expert_lora.rs adds their LoRA updates. biases.rs has what gpt-oss adds, and
//! router_load.rs the load-balancing loss. If the experts are divided among ranks, exchange.rs takes the rows to them and back.
//! `ExpertRows` (expert_rows.rs) tells an operation which experts its rows belong to.

pub(super) mod biases;
pub(super) mod exchange;
pub(crate) mod expert_lora;
pub(super) mod expert_rows;
mod experts;
pub(super) mod router_load;
pub(super) mod routing;
pub(super) mod row_groups;
