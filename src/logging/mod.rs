//! Metrics, TensorBoard events, run.json and the model card.

pub(crate) mod metrics;
pub(crate) mod model_card;
pub(crate) mod run_json;
pub(crate) mod tensorboard;
