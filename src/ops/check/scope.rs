//! Which operations a check covers, and at which sizes.

use crate::ops::Heads;

/// The sizes of a model that decide which path a kernel takes, and how far its offsets reach.
#[derive(Clone, Copy)]
pub(crate) struct Widths {
    pub hidden: i64,
    pub mlp: i64,
    pub vocabulary: i64,
    pub heads: Heads,
}

impl Widths {
    /// Sizes that no tile or vector divides.
    pub(super) fn awkward() -> Self {
        Self { hidden: 136, mlp: 203, vocabulary: 1003, heads: Heads::new(4, 2, 64) }
    }

    /// Llama-3.1-8B's, but for a vocabulary that the CPU's side of the check can hold on any machine.
    pub fn of_llama_8b() -> Self {
        Self { hidden: 4096, mlp: 14336, vocabulary: 8192, heads: Heads::new(32, 8, 128) }
    }
}

/// Which cases are checked.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    /// Small cases of the operations that every model uses, quick enough for each start on a GPU.
    StartUp,
    /// Every operation, with longer sequences and more shapes of heads.
    Thorough,
    /// The operations of a decoder, at one model's sizes.
    Model(Widths),
}
