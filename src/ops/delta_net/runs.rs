//! The tables with which a GPU's kernels follow a pack's trie. A run is a chunk of any length, which one program walks along, so
//! the launches grow with the depth of the trie and not with the length of a row.

use std::collections::HashMap;
use std::ops::Range;

use tch::Tensor;

use super::portable::TOKENS_IN_A_CHUNK;
use super::trie_chunks::{TrieChunk, TrieChunks};
use crate::error::Result;
use crate::ops::cache::recurrent::{After, Lineage, SavedStates};
use crate::ops::device::triton::ChunkKernels;
use crate::ops::{DeltaHeads, TritonKernels};
use crate::pack::{Pack, Upload};

const NO_SLOT: i32 = -1;

pub(super) struct TrieRuns {
    /// The runs by depth. The children of one run are neighbours.
    runs: Vec<TrieChunk>,
    levels: Vec<Range<usize>>,
    /// The slot of the state after each token that a run or a later pack continues. The saved states come before these.
    slots: HashMap<usize, usize>,
    saved_states: usize,
    /// The keys of the tokens that later packs continue, whose states have the first of `slots`.
    continued: Vec<u32>,
}

/// Returns the upload of `ChunkKernels::chunks` and `ChunkKernels::runs`.
pub(super) fn runs_upload(pack: &Pack) -> Upload<'_> {
    Upload::new("the delta rule's runs", (), || TrieRuns::new(pack).tables())
}

impl TrieRuns {
    pub fn new(pack: &Pack) -> Self {
        let lineage = Lineage::new(pack);
        let (mut runs, mut levels) = (Vec::new(), Vec::new());
        for mut level in TrieChunks::new(&lineage, usize::MAX).levels {
            level.sort_by_key(|run| token_of(run.start));
            levels.push(runs.len()..runs.len() + level.len());
            runs.extend(level);
        }
        let mut slots = HashMap::new();
        let mut continued = Vec::new();
        for &(key, after) in &lineage.continued {
            if let Some(token) = token_of(after) {
                slots.insert(token, lineage.saved_states + continued.len());
                continued.push(key);
            }
        }
        for parent in runs.iter().filter_map(|run| token_of(run.start)) {
            let next = lineage.saved_states + slots.len();
            slots.entry(parent).or_insert(next);
        }
        Self { runs, levels, slots, saved_states: lineage.saved_states, continued }
    }

    /// `tables` are those of `runs_upload`.
    pub fn kernels(
        &self,
        kernels: TritonKernels,
        heads: DeltaHeads,
        projected: Tensor,
        tables: &[Tensor],
    ) -> ChunkKernels {
        ChunkKernels {
            kernels,
            heads,
            projected,
            chunks: tables[0].shallow_clone(),
            runs: tables[1].shallow_clone(),
            levels: self.levels.clone(),
            state_slots: (self.saved_states + self.slots.len()) as i64,
            gradient_slots: (self.runs.len() - self.roots()) as i64,
        }
    }

    /// Returns the states among `slots` that later packs continue from.
    pub fn continued_states(self, slots: &Tensor) -> Result<SavedStates> {
        let mut values = None;
        if !self.continued.is_empty() {
            values = Some(slots.f_narrow(0, self.saved_states as i64, self.continued.len() as i64)?);
        }
        Ok(SavedStates { keys: self.continued, values })
    }

    /// Returns the number of runs that continue no other. Each later run has a slot for its initial state's gradient.
    fn roots(&self) -> usize {
        self.levels.first().map_or(0, Range::len)
    }

    fn tables(&self) -> Result<Vec<Tensor>> {
        let mut children: HashMap<usize, Range<i32>> = HashMap::new();
        for (slot, parent) in (0..).zip(self.runs.iter().filter_map(|run| token_of(run.start))) {
            children.entry(parent).or_insert(slot..slot).end += 1;
        }
        let slot_after = |token| self.slots.get(&token).map_or(NO_SLOT, |&slot| slot as i32);
        let (mut chunks, mut runs) = (Vec::new(), Vec::new());
        for (index, TrieChunk { tokens, start }) in self.runs.iter().enumerate() {
            let initial = match *start {
                After::Nothing => NO_SLOT,
                After::Saved(slot) => slot as i32,
                After::Token(parent) => slot_after(parent),
            };
            let gradient = index.checked_sub(self.roots()).map_or(NO_SLOT, |slot| slot as i32);
            let own_children = children.remove(&(tokens.end - 1)).unwrap_or_default();
            runs.extend([tokens.start, tokens.end, chunks.len() / 2].map(|index| index as i32));
            runs.extend([
                initial,
                slot_after(tokens.end - 1),
                gradient,
                own_children.start,
                own_children.end,
            ]);
            for first in tokens.clone().step_by(TOKENS_IN_A_CHUNK) {
                chunks.extend([first as i32, tokens.end.min(first + TOKENS_IN_A_CHUNK) as i32]);
            }
        }
        Ok(vec![
            Tensor::f_from_slice(&chunks)?.f_view([chunks.len() as i64 / 2, 2])?,
            Tensor::f_from_slice(&runs)?,
        ])
    }
}

fn token_of(after: After) -> Option<usize> {
    if let After::Token(token) = after { Some(token) } else { None }
}
