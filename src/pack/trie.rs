//! Packs: sequences laid end to end, with every common prefix stored once.

use std::collections::HashMap;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cache_access::CacheAccess;
use super::image_tokens::text_or;
use super::{SamplingMasks, Upload};
use crate::error::{Result, bad_input};

/// The tokens that one rank computes on in one pass. A pack has no padding, and may be empty.
///
/// Sequences with a common prefix share those tokens, so a pair's prompt is computed once, as is a system prompt
/// that many rows have in common.
#[derive(Debug, Default)]
pub struct Pack {
    pub(crate) tokens: Vec<u32>,
    /// Each token's position in its own sequence.
    pub(crate) positions: Vec<u32>,
    pub(crate) segments: Vec<Segment>,
    /// The indices of the tokens that each segment attends to, segment by segment: its ancestors' tokens, then its
    /// own.
    pub(crate) keys: Vec<u32>,
    /// Every scored token, sequence by sequence.
    pub(crate) targets: Vec<Target>,
    /// The number of targets of each sequence.
    pub(crate) target_counts: Vec<usize>,
    /// A mask for each target, or none at all. A target's log-prob is normalised over the tokens of its mask.
    pub(crate) sampling_masks: SamplingMasks,
    /// The distinct prompts that go to an encoder. A completion's root is the index of its prompt here.
    pub(crate) sources: Vec<Vec<u32>>,
    pub(crate) head_output: HeadOutput,
    pub(crate) cache_access: CacheAccess,
    /// In generation, the latest cached tokens of each segment's sequence, or all of them if they have an image.
    pub(super) cached_tails: Vec<Vec<u32>>,
    /// In one rank's part of a shared pack, how the ranks have divided it.
    pub(crate) split: Option<PackSplit>,
    sequences: Vec<PackedSequence>,
    /// The index in `tokens` of each token, keyed by its root, the index of the token before it, and its id.
    trie: HashMap<(usize, Option<u32>, u32), u32>,
}

/// The way in which the ranks of a context group have divided a pack.
#[derive(Debug)]
pub(crate) struct PackSplit {
    /// This rank's place in the group.
    pub rank: usize,
    /// For each rank, the indices of its targets among those of the whole pack.
    pub targets_by_rank: Vec<Vec<u32>>,
}

/// The output that the head computes at each scored position.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum HeadOutput {
    /// The head returns each target's log-prob.
    #[default]
    LogProbs,
    /// The head returns each target's log-prob, after dividing the logits by this temperature.
    AtTemperature(f64),
    /// The head returns each target's log-prob, and the log of the sum of all squared probabilities at its position.
    WithSquaredProbs,
    /// The head returns each target's log-prob, and the entropy of the softmax at its position.
    WithEntropy,
    /// The head returns the logits of the whole vocabulary, with no gradient.
    Logits,
    /// The head returns its input at each target, with no gradient. A teacher's pass ends so.
    Hidden,
    /// The head returns, at each target, the divergence of its softmax from a teacher's.
    Divergence(Divergence),
}

/// The generalised Jensen-Shannon divergence between a student's and a teacher's softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Divergence {
    /// The teacher's share in the mixture. 0 stands for the forward KL, and 1 for the reverse KL.
    pub beta: f64,
    /// The number that both models' logits are divided by.
    pub temperature: f64,
}

/// The tokens that one sequence adds to a pack, which begin where it diverges from all earlier sequences.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    /// The segment's range in `Pack::tokens`.
    pub tokens: Range<usize>,
    /// The segment's range in `Pack::keys`.
    pub keys: Range<usize>,
    /// The trie that the segment belongs to. Only sequences with the same root share tokens.
    pub root: usize,
}

/// A token whose log-prob is wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// The index in the pack of the token whose output predicts `token`.
    pub after: u32,
    pub token: u32,
}

/// A sequence as it was added, which is kept so that the pack can be rebuilt in another layout.
#[derive(Clone, Debug)]
struct PackedSequence {
    prompt: Vec<u32>,
    completion: Vec<u32>,
    scored: Vec<bool>,
    /// Whether the targets count as those of the sequence before, because both are parts of one conversation.
    extends_last: bool,
    /// The indices in the pack of all the sequence's tokens but the last.
    path: Vec<u32>,
}

impl PackedSequence {
    fn new(prompt: &[u32], completion: &[u32], scored: impl Fn(usize) -> bool) -> Self {
        let scored = (0..completion.len()).map(scored).collect();
        Self {
            prompt: prompt.into(),
            completion: completion.into(),
            scored,
            extends_last: false,
            path: Vec::new(),
        }
    }
}

/// The rule for which sequences may share tokens, which depends on the model.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PackLayout {
    /// Any sequences may share a prefix.
    #[default]
    Causal,
    /// Sequences with more tokens than this are computed differently, as under LongRoPE, and so have root 1.
    SplitAt(usize),
    /// Prompts go to an encoder, and each completion begins with the token `start`.
    EncoderDecoder { start: u32 },
}

impl PackLayout {
    /// Returns which trie a sequence of this many tokens joins: 1 above LongRoPE's threshold, else 0.
    pub fn root_for(self, tokens: usize) -> usize {
        usize::from(matches!(self, Self::SplitAt(most) if tokens > most))
    }
}

impl Pack {
    /// `tokens_before` knows at least so many tokens, if a sequence has them.
    pub(crate) const MOST_EARLIER_TOKENS: usize = 15;

    /// Returns an empty pack.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a sequence whose `completion` is scored. The prompt needs at least one token.
    pub fn push(&mut self, prompt: &[u32], completion: &[u32]) -> Result<()> {
        self.push_scoring(prompt, completion, |_| true)
    }

    /// Adds a sequence as `push` does, but scores only the completion's tokens for whose index `scored` returns true.
    pub(crate) fn push_scoring(
        &mut self,
        prompt: &[u32],
        completion: &[u32],
        scored: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if prompt.is_empty() {
            bad_input!("a prompt needs at least one token, from which the completion's first is predicted");
        }
        self.insert(0, PackedSequence::new(prompt, completion, scored));
        Ok(())
    }

    /// Adds a further sequence of the conversation that was added last. A loss sees the targets of both as one
    /// sequence's. The prompt must not be empty.
    pub(crate) fn extend_last(&mut self, prompt: &[u32], completion: &[u32], scored: impl Fn(usize) -> bool) {
        self.insert(
            0,
            PackedSequence { extends_last: true, ..PackedSequence::new(prompt, completion, scored) },
        );
    }

    /// Adds a sequence to the trie of `root`, and reuses the tokens of any prefix that is there already.
    fn insert(
        &mut self,
        root: usize,
        PackedSequence { prompt, completion, scored, extends_last, .. }: PackedSequence,
    ) {
        let first_new = self.tokens.len();
        let mut path = Vec::new();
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

        let earlier_targets = self.targets.len();
        let targets =
            path[prompt.len() - 1..].iter().zip(&completion).map(|(&after, &token)| Target { after, token });
        self.targets.extend(targets.zip(&scored).filter(|(_, scored)| **scored).map(|(target, _)| target));
        let new_targets = self.targets.len() - earlier_targets;
        match self.target_counts.last_mut().filter(|_| extends_last) {
            Some(count) => *count += new_targets,
            None => self.target_counts.push(new_targets),
        }

        if first_new < self.tokens.len() {
            let keys = self.keys.len()..self.keys.len() + path.len();
            self.segments.push(Segment { tokens: first_new..self.tokens.len(), keys, root });
            self.keys.extend(&path);
        }
        self.sequences.push(PackedSequence { prompt, completion, scored, extends_last, path });
    }

    /// Returns a pack with the same sequences and targets, in the same order, laid out for `layout`. Returns `None`
    /// if this pack can be used as it is.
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
                    if known.is_none() {
                        pack.sources.push(sequence.prompt.clone());
                    }
                    pack.insert(root, PackedSequence { prompt: vec![start], ..sequence.clone() });
                }
            }
        }
        pack.sampling_masks = self.sampling_masks.clone();
        Some(pack)
    }

    /// Returns all that a training pass reads of the pack. No sequence can be added to the copy.
    pub(super) fn copy_for_a_pass(&self) -> Self {
        Self {
            tokens: self.tokens.clone(),
            positions: self.positions.clone(),
            segments: self.segments.clone(),
            keys: self.keys.clone(),
            targets: self.targets.clone(),
            sampling_masks: self.sampling_masks.clone(),
            head_output: self.head_output,
            sequences: self.sequences.clone(),
            ..Self::new()
        }
    }

    /// Returns a pack with one target for each sequence, after its last token that is not padding. That is where
    /// transformers reads a sequence's score.
    pub(crate) fn scored_at_ends(&self, padding: Option<u32>, layout: PackLayout) -> Self {
        let mut pack = Self::new();
        for PackedSequence { prompt, completion, .. } in self.whole_sequences() {
            let mut tokens = [&prompt[..], completion].concat();
            tokens.truncate(1 + tokens.iter().rposition(|&token| Some(token) != padding).unwrap_or(0));
            pack.push_open_to(layout.root_for(tokens.len()), &tokens);
        }
        pack
    }

    /// Returns an empty pack for which the head returns logits.
    pub(crate) fn of_logits() -> Self {
        Self { head_output: HeadOutput::Logits, ..Self::new() }
    }

    /// Adds a sequence with one placeholder target, so that the head runs after its last token.
    pub(super) fn push_open_to(&mut self, root: usize, tokens: &[u32]) {
        self.insert(root, PackedSequence::new(tokens, &[0], |_| true));
    }

    /// Returns the upload of this rank's `tokens`, which an embedding looks up. An image's tokens become `in_place_of_images`.
    pub(crate) fn token_ids(&self, in_place_of_images: u32) -> Upload<'_> {
        let ids = move || {
            self.tokens[self.own_tokens()].iter().map(move |&token| text_or(token, in_place_of_images))
        };
        Upload::of_indices("the tokens", ids)
    }

    /// Returns the upload of the tokens that go to an encoder.
    pub(crate) fn source_token_ids(&self) -> Upload<'_> {
        Upload::of_indices("the encoder's tokens", || self.sources.concat())
    }

    /// Returns all tokens that the LM head scores: the targets, and then the tokens of their sampling masks.
    pub(crate) fn head_targets(&self) -> Vec<Target> {
        let in_masks = self.sampling_masks.tokens();
        let in_masks = in_masks.map(|(target, token)| Target { token, ..self.targets[target as usize] });
        self.targets.iter().copied().chain(in_masks).collect()
    }

    /// Returns the sorted, distinct positions that predict a target. No other position matters after the last attention.
    pub(crate) fn scored_positions(&self) -> Vec<u32> {
        let mut positions: Vec<_> = self.targets.iter().map(|target| target.after).collect();
        positions.sort_unstable();
        positions.dedup();
        positions
    }

    /// Returns the upload of `scored_positions`.
    pub(crate) fn scored_rows(&self) -> Upload<'_> {
        Upload::of_indices("the scored positions", || self.scored_positions())
    }

    /// Returns the key of the token before a segment's first, or `None` if the segment starts a sequence.
    pub(crate) fn parent_of(&self, segment: &Segment) -> Option<u32> {
        self.keys[segment.keys.start..segment.keys.end - segment.tokens.len()].last().copied()
    }

    /// Returns the latest tokens of a sequence before the segment with this index, oldest first.
    pub(crate) fn tokens_before(&self, index: usize) -> Vec<u32> {
        self.known_tokens_before(index, Self::MOST_EARLIER_TOKENS)
    }

    /// Does as `tokens_before` for at least the `most` latest tokens, of which the pack may not know all that are cached.
    pub(super) fn known_tokens_before(&self, index: usize, most: usize) -> Vec<u32> {
        let Segment { tokens, keys, .. } = &self.segments[index];
        let ancestors = &self.keys[keys.start..keys.end.saturating_sub(tokens.len())];
        let cached_tokens = match &self.cache_access {
            CacheAccess::Prefill(prefill) => prefill.cached_tokens,
            _ => 0,
        };
        let latest = &ancestors[ancestors.len().saturating_sub(most)..];
        let in_pack =
            latest.iter().filter_map(|&key| Some(self.tokens[(key as usize).checked_sub(cached_tokens)?]));
        self.cached_tails.get(index).into_iter().flatten().copied().chain(in_pack).collect()
    }

    /// Returns, for each sequence, the indices in the pack of its input tokens.
    pub(crate) fn paths(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.whole_sequences().into_iter().map(|sequence| sequence.path.as_slice())
    }

    /// Returns one sequence for each that a loss sees. Of a split conversation, that is the last, which has every turn.
    fn whole_sequences(&self) -> Vec<&PackedSequence> {
        self.sequences.chunk_by(|_, next| next.extends_last).filter_map(<[_]>::last).collect()
    }

    /// Returns a hash of each token together with its whole prefix, which is the same in any pack.
    pub(crate) fn token_hashes(&self, seed: u64) -> Vec<u64> {
        let mut hashes: Vec<u64> = Vec::with_capacity(self.tokens.len());
        for segment @ Segment { tokens, root, .. } in &self.segments {
            let source_hash =
                || self.sources.get(*root).and_then(|source| running_hashes(seed, source).last());
            let before = self.parent_of(segment).map(|parent| hashes[parent as usize]).or_else(source_hash);
            hashes.extend(running_hashes(before.unwrap_or(seed), &self.tokens[tokens.clone()]));
        }
        hashes
    }

    /// Returns a hash of each source token together with its prefix, as `token_hashes` does for the other tokens.
    pub(crate) fn source_hashes(&self, seed: u64) -> Vec<u64> {
        self.sources.iter().flat_map(|source| running_hashes(seed, source)).collect()
    }

    /// Yields every token of the sequences that were added, with those that are only targets.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = u32> {
        let sequence_tokens =
            self.sequences.iter().flat_map(|sequence| sequence.prompt.iter().chain(&sequence.completion));
        sequence_tokens.chain(self.sources.iter().flatten()).copied()
    }

    /// Returns the number of tokens that a pass computes on, including an encoder's.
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
