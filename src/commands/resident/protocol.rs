//! The requests that `zrl.Engine` makes.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::recipe::{Keys, PythonName};
use crate::reporter::Metrics;

#[derive(Deserialize)]
#[serde(tag = "method", rename_all = "snake_case")]
pub(super) enum Request {
    Encode { prompts: Vec<Value>, completions: Vec<String> },
    Sample(SampleRequest),
    Logprobs { sequences: Vec<TokenIds>, reference: bool },
    ForwardBackward { sequences: Vec<TokenIds>, loss: PythonName, group_size: NonZeroUsize, reference: bool },
    Step { lr: Option<f64> },
    Log { lines: Vec<(u64, Metrics)> },
    Save,
    Export { folder: PathBuf },
    Close,
}

#[derive(Deserialize)]
pub(super) struct SampleRequest {
    pub prompts: Vec<Value>,
    pub samples: usize,
    pub seed: Option<u64>,
    pub generation: Keys,
    pub tools: Vec<PythonName>,
    pub max_turns: Option<NonZeroUsize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TokenIds {
    pub prompt_ids: Vec<u32>,
    pub completion_ids: Vec<u32>,
    /// As in TRL, this is 1 where the model wrote the token and 0 where a tool did. It is empty if there were no tools.
    pub tool_mask: Vec<u8>,
}

impl TokenIds {
    /// Returns the ranges of the completion that tools wrote.
    pub fn tool_ranges(&self) -> Result<Vec<Range<usize>>> {
        let mask = &self.tool_mask;
        if !mask.is_empty()
            && (mask.len() != self.completion_ids.len() || mask[0] == 0 || mask[mask.len() - 1] == 0)
        {
            bad_input!(
                "a tool_mask needs an entry for each token of its completion, and must begin and end with 1"
            );
        }
        let mut ranges = Vec::new();
        let mut start = 0;
        for run in mask.chunk_by(|one, next| one == next) {
            if run[0] == 0 {
                ranges.push(start..start + run.len());
            }
            start += run.len();
        }
        Ok(ranges)
    }
}

/// Every rank must refuse bad tokens, and not only the one that would compute them.
pub(super) fn require_known(tokens: &[u32], spec: &ModelSpec) -> Result<()> {
    let vocabulary = spec.vocabulary;
    if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= vocabulary) {
        bad_input!(
            "a prompt or a completion is empty, or has a token outside the vocabulary of {vocabulary}"
        );
    }
    Ok(())
}
