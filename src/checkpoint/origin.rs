//! Where a run's frozen parameters and carried tensors come from. A checkpoint does not hold them, so an export must find
//! them again.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::FingerprintedModel;
use crate::error::Result;
use crate::model::Adapter;
use crate::recipe::{Init, Quantize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub path: String,
    pub revision: Option<String>,
    pub adapter: Option<String>,
    pub init: Init,
    pub quantize: Quantize,
    pub seed: u64,
    pub base_fingerprint: String,
    /// The fingerprint of the base with the adapter that the run started from.
    pub fingerprint: String,
    /// The name of every tensor of the adapter, trained or not.
    pub adapter_tensors: Vec<String>,
    pub has_frozen_adapter: bool,
    /// The ids of the tokens that were added to the base's vocabulary.
    #[serde(default)]
    pub new_tokens: Range<usize>,
}

impl Origin {
    /// Returns `None` if every tensor of an export is trained.
    pub fn of(policy: &FingerprintedModel) -> Result<Option<Self>> {
        let source = &policy.source;
        let params = &source.spec.params;
        if params.iter().all(|param| !param.frozen) && source.carried_from()?.is_none() {
            return Ok(None);
        }
        let (path, revision) = source.repo.address();
        let adapter_params = || params.iter().filter(|param| param.is_adapter());
        Ok(Some(Self {
            path,
            revision,
            adapter: source.adapter.as_ref().and_then(Adapter::repo).map(|repo| repo.address().0),
            init: source.init,
            quantize: source.quantize,
            seed: source.seed,
            base_fingerprint: policy.base_fingerprint.clone(),
            fingerprint: policy.fingerprint.clone(),
            new_tokens: source.new_tokens(),
            has_frozen_adapter: adapter_params().any(|param| param.frozen),
            adapter_tensors: adapter_params().map(|param| param.name.clone()).collect(),
        }))
    }
}
