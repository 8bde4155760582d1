//! What a run writes for people: metrics, TensorBoard events, run.json and the model card.

mod hub_upload;
mod metrics;
mod model_card;
mod run_json;
mod tensorboard;
mod trackers;

pub(crate) use hub_upload::{check_hub, push_to_hub};
pub(crate) use metrics::{Evaluation, Hardest, Logs};
pub(crate) use model_card::model_card;
pub(crate) use run_json::{RunDetails, describe_model, write_run_json};
pub(crate) use trackers::Trackers;
