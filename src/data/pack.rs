//! Sequences laid end to end, with every common start stored once.

use std::collections::HashMap;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Result, bad_input};

/// What one rank computes on in one pass. It has no padding, and may be empty.
///
/// Sequences that begin alike share those tokens, so a pair's prompt is computed once, as is a system prompt
/// that many rows have in common.
#[derive(Debug, Default)]
pub struct Pack {
    pub(crate) tokens: Vec<u32>,
    /// Each token's position in its own sequence.
    pub(crate) positions: Vec<u32>,
    pub(crate) segments: Vec<Segment>,
    /// For each segment in turn, the tokens that it attends to: its ancestors', then its own.
    pub(crate) keys: Vec<u32>,
    /// Every scored token, sequence by sequence.
    pub(crate) targets: Vec<Target>,
    /// The number of targets of each sequence.
    pub(crate) target_counts: Vec<usize>,
    /// For an encoder: each different prompt, at the index that its answers have as their root.
    pub(crate) sources: Vec<Vec<u32>>,
    pub(crate) head_output: HeadOutput,
    sequences: Vec<PackedSequence>,
    /// Where each token is, by its root and the place of the token before it.
    trie: HashMap<(usize, Option<u32>, u32), u32>,
}

/// What the head makes of the places that are scored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum HeadOutput {
    #[default]
    LogProbs,
    /// The same after dividing the logits by this.
    AtTemperature(f64),
    /// Beside each log-prob, the log of the sum of all squared probabilities at its place.
    WithSquaredProbs,
    /// Every token's logit, with no gradient.
    Logits,
}

/// The end of a sequence, from where it parts from all earlier ones.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub tokens: Range<usize>,
    pub keys: Range<usize>,
    /// Only sequences with the same root share tokens.
    pub root: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// The place in the pack whose output predicts `token`.
    pub after: u32,
    pub token: u32,
}

#[derive(Clone, Debug)]
struct PackedSequence {
    prompt: Vec<u32>,
    completion: Vec<u32>,
    scored: Vec<bool>,
    /// The places of all its tokens but the last.
    path: Vec<u32>,
}

/// Which tokens a model lets sequences share.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PackLayout {
    #[default]
    Causal,
    /// Sequences of more tokens than this are computed in another way, and have the root 1.
    SplitAt(usize),
    /// Prompts go to an encoder, and each answer begins with this token.
    EncoderDecoder { start: u32 },
}

impl PackLayout {
    pub fn root_for(self, tokens: usize) -> usize {
        usize::from(matches!(self, Self::SplitAt(most) if tokens > most))
    }
}

impl Pack {
    /// An empty pack.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a sequence whose `completion` is scored. The prompt needs at least one token.
    pub fn push(&mut self, prompt: &[u32], completion: &[u32]) -> Result<()> {
        self.push_scoring(prompt, completion, |_| true)
    }

    /// As `push`, but scores only some of the answer's tokens, chosen by index.
    pub(crate) fn push_scoring(
        &mut self,
        prompt: &[u32],
        completion: &[u32],
        scored: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if prompt.is_empty() {
            bad_input!("a prompt needs at least one token, from which the answer's first is predicted");
        }
        let scored = (0..completion.len()).map(scored).collect();
        self.insert(
            0,
            PackedSequence { prompt: prompt.into(), completion: completion.into(), scored, path: Vec::new() },
        );
        Ok(())
    }

    fn insert(&mut self, root: usize, PackedSequence { prompt, completion, scored, .. }: PackedSequence) {
        let (first_new, earlier_targets, mut path) = (self.tokens.len(), self.targets.len(), Vec::new());
        // The last token is a target and never an input.
        for &token in prompt.iter().chain(&completion).take(prompt.len() + completion.len() - 1) {
            let index =
                *self.trie.entry((root, path.last().copied(), token)).or_insert(self.tokens.len() as u32);
            if index as usize == self.tokens.len() {
                self.tokens.push(token);
                self.positions.push(path.len() as u32);
            }
            path.push(index);
        }
        let targets =
            path[prompt.len() - 1..].iter().zip(&completion).map(|(&after, &token)| Target { after, token });
        self.targets.extend(targets.zip(&scored).filter(|(_, scored)| **scored).map(|(target, _)| target));
        self.target_counts.push(self.targets.len() - earlier_targets);
        if first_new < self.tokens.len() {
            let keys = self.keys.len()..self.keys.len() + path.len();
            self.segments.push(Segment { tokens: first_new..self.tokens.len(), keys, root });
            self.keys.extend(&path);
        }
        self.sequences.push(PackedSequence { prompt, completion, scored, path });
    }

    /// The same sequences and targets in the same order, or `None` if it suits as it is.
    pub(crate) fn arranged(&self, layout: PackLayout) -> Option<Self> {
        let mut pack = Self { head_output: self.head_output, ..Self::new() };
        for sequence in &self.sequences {
            match layout {
                PackLayout::Causal => return None,
                PackLayout::SplitAt(_) => pack.insert(
                    layout.root_for(sequence.prompt.len() + sequence.completion.len()),
                    sequence.clone(),
                ),
                PackLayout::EncoderDecoder { start } => {
                    let known = pack.sources.iter().position(|source| *source == sequence.prompt);
                    let root = known.unwrap_or(pack.sources.len());
                    pack.sources.extend(known.is_none().then(|| sequence.prompt.clone()));
                    pack.insert(root, PackedSequence { prompt: vec![start], ..sequence.clone() });
                }
            }
        }
        Some(pack)
    }

    /// With one target for each sequence, after its last token that is not padding, as transformers picks it.
    pub(crate) fn scored_at_ends(&self, padding: Option<u32>, layout: PackLayout) -> Self {
        let mut pack = Self::new();
        for PackedSequence { prompt, completion, .. } in &self.sequences {
            let mut tokens = [&prompt[..], completion].concat();
            tokens.truncate(1 + tokens.iter().rposition(|&token| Some(token) != padding).unwrap_or(0));
            pack.push_open(tokens, layout);
        }
        pack
    }

    pub(crate) fn of_logits() -> Self {
        Self { head_output: HeadOutput::Logits, ..Self::new() }
    }

    /// Adds a sequence whose one target is whatever follows it.
    pub(crate) fn push_open(&mut self, tokens: Vec<u32>, layout: PackLayout) {
        let root = layout.root_for(tokens.len());
        self.insert(
            root,
            PackedSequence { prompt: tokens, completion: vec![0], scored: vec![true], path: Vec::new() },
        );
    }

    /// Adds tokens that go on from earlier packs. `path` has the places of their whole sequence in a cache of
    /// keys, and ends with their own.
    pub(crate) fn push_continuation(&mut self, tokens: &[u32], path: &[u32], root: usize) {
        let (first, first_key) = (self.tokens.len(), self.keys.len());
        self.tokens.extend(tokens);
        self.positions.extend((path.len() - tokens.len()) as u32..path.len() as u32);
        self.keys.extend(path);
        self.segments.push(Segment {
            tokens: first..self.tokens.len(),
            keys: first_key..self.keys.len(),
            root,
        });
    }

    /// For each sequence, the places of its inputs.
    pub(crate) fn paths(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.sequences.iter().map(|sequence| sequence.path.as_slice())
    }

    /// A hash of each token with all that comes before it, which is the same in any pack.
    pub(crate) fn token_hashes(&self, seed: u64) -> Vec<u64> {
        let mut hashes: Vec<u64> = Vec::with_capacity(self.tokens.len());
        for Segment { tokens, keys, root } in &self.segments {
            let ancestors = &self.keys[keys.start..keys.end - tokens.len()];
            let source_hash =
                || self.sources.get(*root).and_then(|source| running_hashes(seed, source).last());
            let before = ancestors.last().map(|&parent| hashes[parent as usize]).or_else(source_hash);
            hashes.extend(running_hashes(before.unwrap_or(seed), &self.tokens[tokens.clone()]));
        }
        hashes
    }

    /// The same for the sources' tokens.
    pub(crate) fn source_hashes(&self, seed: u64) -> Vec<u64> {
        self.sources.iter().flat_map(|source| running_hashes(seed, source)).collect()
    }

    pub(crate) fn largest_token(&self) -> Option<u32> {
        let sequence_tokens =
            self.sequences.iter().flat_map(|sequence| sequence.prompt.iter().chain(&sequence.completion));
        sequence_tokens.chain(self.sources.iter().flatten()).copied().max()
    }

    /// Those that a pass computes on.
    pub(crate) fn all_tokens(&self) -> usize {
        self.tokens.len() + self.sources.iter().map(Vec::len).sum::<usize>()
    }
}

fn running_hashes(seed: u64, tokens: &[u32]) -> impl Iterator<Item = u64> {
    tokens.iter().scan(seed, |hash, token| {
        *hash = xxh3_64_with_seed(&token.to_le_bytes(), *hash);
        Some(*hash)
    })
}
