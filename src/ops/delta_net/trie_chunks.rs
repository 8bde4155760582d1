//! Cuts a pack's trie into chunks for a recurrence, so that every state that another token continues from ends a chunk.

use std::ops::Range;

use crate::ops::cache::recurrent::{After, Lineage};

/// Consecutive tokens of one sequence.
pub(super) struct TrieChunk {
    pub tokens: Range<usize>,
    /// The point from which the first token continues.
    pub start: After,
}

/// A pack's chunks, by their depth in the trie. The chunks of one level are independent, and each continues from a chunk
/// of the level before.
pub(super) struct TrieChunks {
    pub levels: Vec<Vec<TrieChunk>>,
    /// The level of each token's chunk, and the chunk's index in that level.
    pub places: Vec<(usize, usize)>,
}

impl TrieChunks {
    pub fn new(lineage: &Lineage, longest: usize) -> Self {
        let follows_on = |token: usize| token > 0 && lineage.predecessors[token] == After::Token(token - 1);
        let branches = lineage.predecessors.iter().enumerate().filter(|&(token, _)| !follows_on(token));
        let mut ends_chunk = vec![false; lineage.predecessors.len()];
        for after in branches.map(|(_, after)| after).chain(lineage.continued.iter().map(|(_, after)| after))
        {
            if let After::Token(token) = *after {
                ends_chunk[token] = true;
            }
        }

        let mut levels: Vec<Vec<TrieChunk>> = Vec::new();
        let mut places: Vec<(usize, usize)> = Vec::new();
        for (token, &start) in lineage.predecessors.iter().enumerate() {
            if follows_on(token) && !ends_chunk[token - 1] {
                let (level, index) = places[token - 1];
                let tokens = &mut levels[level][index].tokens;
                if tokens.len() < longest {
                    tokens.end += 1;
                    places.push((level, index));
                    continue;
                }
            }
            let level = if let After::Token(parent) = start { places[parent].0 + 1 } else { 0 };
            levels.resize_with(levels.len().max(level + 1), Vec::new);
            places.push((level, levels[level].len()));
            levels[level].push(TrieChunk { tokens: token..token + 1, start });
        }
        Self { levels, places }
    }

    /// Yields all chunks, each after the one that it continues.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &TrieChunk> {
        self.levels.iter().flatten()
    }
}
