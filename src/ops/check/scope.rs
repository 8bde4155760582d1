//! Which operations a check covers, and at which sizes.

use serde::{Deserialize, Serialize};

use crate::ops::Heads;

/// The model dimensions that decide which path a kernel takes, and how large its offsets get.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelSizes {
    pub hidden: i64,
    pub mlp: i64,
    pub vocabulary: i64,
    pub heads: Heads,
    pub experts: Option<ExpertCounts>,
}

/// The number of a layer's experts, and of those that each token is routed to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExpertCounts {
    pub count: i64,
    pub top_k: i64,
}

impl ModelSizes {
    /// Returns sizes that are no multiple of any tile or vector width, so that every remainder loop runs.
    pub(super) fn unaligned() -> Self {
        Self { hidden: 136, mlp: 203, vocabulary: 1003, heads: Heads::new(4, 2, 64), experts: None }
    }

    /// Returns Llama-3.1-8B's sizes, with a vocabulary small enough that the CPU reference fits on any machine.
    pub fn of_llama_8b() -> Self {
        Self { hidden: 4096, mlp: 14336, vocabulary: 8192, heads: Heads::new(32, 8, 128), experts: None }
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
