//! Which operations a check covers, and at which sizes.

use serde::{Deserialize, Serialize};

use crate::ops::{ConvShape, DeltaHeads, Heads};

/// The model dimensions that decide which path a kernel takes, and how large its offsets get.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelSizes {
    pub hidden: i64,
    pub mlp: i64,
    pub vocabulary: i64,
    pub heads: Heads,
    pub experts: Option<ExpertCounts>,
    pub convolution: Option<ConvShape>,
    pub recurrence: Option<DeltaHeads>,
    /// The number of residual streams, which hyper-connections make more than one.
    pub streams: i64,
    /// Whether attention reads only the keys that an indexer picks.
    pub selects_keys: bool,
}

/// The number of a layer's experts, and of those that each token is routed to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExpertCounts {
    pub count: i64,
    pub top_k: i64,
    /// Whether the experts have gpt-oss's biases and clamped activation.
    pub have_biases: bool,
}

impl ModelSizes {
    pub fn of_dense_model(hidden: i64, mlp: i64, vocabulary: i64, heads: Heads) -> Self {
        Self {
            hidden,
            mlp,
            vocabulary,
            heads,
            experts: None,
            convolution: None,
            recurrence: None,
            streams: 1,
            selects_keys: false,
        }
    }

    /// Returns sizes that are no multiple of any tile or vector width, so that every remainder loop runs.
    pub(super) fn unaligned() -> Self {
        Self::of_dense_model(136, 203, 1003, Heads::new(4, 2, 64))
    }

    /// Returns Llama-3.1-8B's sizes, with a vocabulary small enough that the CPU reference fits on any machine.
    pub fn of_llama_8b() -> Self {
        Self::of_dense_model(4096, 14336, 8192, Heads::new(32, 8, 128))
    }
}

/// The set of cases that a check runs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Scope {
    /// This scope has small cases of the operations that every model uses, and is quick enough for each start
    /// on a GPU.
    StartUp,
    /// This scope has every operation, with longer sequences and more head shapes.
    Thorough,
    /// This scope has a decoder's operations at one model's sizes.
    Model(ModelSizes),
    /// This scope has the part of `Model` that needs no large matrix, and is quick enough for each model that is loaded.
    Fused(ModelSizes),
}
