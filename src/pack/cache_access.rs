//! What a pack does with the KV cache, in which each sequence of a generation has a slot of its own.

#[derive(Debug, Default)]
pub(crate) enum CacheAccess {
    /// The pack is for training or scoring, and there is no cache.
    #[default]
    None,
    Prefill(Prefill),
    /// The pack's `n`th token continues the sequence in slot `n`.
    Decode {
        /// The distinct numbers of tokens that a slot holds. Layers with a sliding window have shorter slots.
        slot_lengths: Vec<usize>,
    },
}

/// The prompts of a pack that fills slots.
#[derive(Debug)]
pub(crate) struct Prefill {
    pub prefix: CommonPrefix,
    pub prompts: Vec<PrefilledPrompt>,
}

#[derive(Debug)]
pub(crate) struct PrefilledPrompt {
    pub slot: usize,
    /// The row of each of the prompt's tokens among the keys, as in `Pack::keys`.
    pub keys: Vec<u32>,
}

/// The common prefix is the tokens with which all prompts begin, such as a system prompt. A prefill may keep or reuse it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CommonPrefix {
    None,
    /// Each layer keeps what it computes for this many tokens, for later prefills.
    Keep(usize),
    /// The pack leaves out this many tokens. The keys that were kept for them come before the pack's own.
    Reuse(usize),
}

impl CommonPrefix {
    pub fn reused_tokens(self) -> usize {
        if let Self::Reuse(tokens) = self { tokens } else { 0 }
    }
}
