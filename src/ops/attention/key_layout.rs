//! Where a GPU's attention finds the keys of each segment of a pack.
//!
//! A variable-length kernel needs each segment's keys in consecutive rows, so a segment gets a copy of its ancestors' keys before its
//! own. That is cheap for a short prompt, and lets one call cover the pack. Two kinds of keys are not copied:
//!
//! - those before a sliding window, which no query of the segment sees;
//! - a long prefix, which all segments that share it read in place, in one further call without a mask.

use std::ops::Range;

use tch::Tensor;

use crate::ops::{Compute, Heads};
use crate::pack::{Pack, Segment, Upload};

/// The rows of keys that one layer gathers, and the kernel calls that read them.
pub(super) struct KeyLayout<'pass> {
    pack: &'pass Pack,
    /// For each segment, the runs of consecutive tokens whose keys are gathered for it. The last is the segment itself.
    gathered: Vec<Vec<Range<usize>>>,
    in_place: Vec<SharedPrefix>,
}

/// Tokens of one segment that all queries of some later segments attend to.
#[derive(Debug, PartialEq)]
struct SharedPrefix {
    keys: Range<usize>,
    queries: Range<usize>,
}

/// One call of a kernel. Its keys are rows of the gathered keys.
pub(super) struct CallLayout {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// The numbers of queries and of keys in each of the call's sequences.
    pub lengths: Vec<[usize; 2]>,
    pub is_causal: bool,
}

impl<'pass> KeyLayout<'pass> {
    pub fn new(compute: Compute, pack: &'pass Pack, heads: Heads) -> Self {
        let mut gathered = Vec::new();
        for Segment { tokens, keys, .. } in &pack.segments {
            let keys = &pack.keys[keys.clone()];
            let (ancestors, own) = keys.split_at(keys.len() - tokens.len());
            let unseen = heads.window.map_or(0, |window| (ancestors.len() + 1).saturating_sub(window));
            gathered.push([runs_of(&ancestors[unseen..]), runs_of(own)].concat());
        }
        let mut layout = Self { pack, gathered, in_place: Vec::new() };
        // A call without a mask cannot apply a window, and a prefill's ancestors may be rows of the KV cache.
        if heads.window.is_none() && pack.prefill().is_none() {
            for segment in 0..pack.segments.len() {
                layout.leave_prefixes_in_place(segment, compute.longest_copied_prefix());
            }
        }
        layout
    }

    /// Takes each long run out of the ancestors of the segment `first`, and of the segments right after it that share the run.
    fn leave_prefixes_in_place(&mut self, first: usize, longest_copied: usize) {
        let segments = &self.pack.segments;
        // Only the keys of one segment are sure to lie in consecutive gathered rows.
        let long_run = |runs: &[Range<usize>], start: Option<usize>| {
            runs[..runs.len() - 1].iter().enumerate().find_map(|(index, run)| {
                let end = run.end.min(segments[owner_of(segments, run.start)].tokens.end);
                let is_wanted =
                    end - run.start > longest_copied && start.is_none_or(|start| start == run.start);
                is_wanted.then_some((index, run.start..end))
            })
        };
        while let Some((_, run)) = long_run(&self.gathered[first], None) {
            let shared: Vec<_> =
                self.gathered[first..].iter().map_while(|runs| long_run(runs, Some(run.start))).collect();
            let end = shared.iter().map(|(_, run)| run.end).min().unwrap_or(run.end);
            for (runs, (index, _)) in self.gathered[first..].iter_mut().zip(&shared) {
                runs[*index].start = end;
                runs.retain(|run| !run.is_empty());
            }
            let queries = segments[first].tokens.start..segments[first + shared.len() - 1].tokens.end;
            self.in_place.push(SharedPrefix { keys: run.start..end, queries });
        }
    }

    /// Returns the token of each gathered row.
    fn rows(&self) -> impl Iterator<Item = usize> {
        self.gathered.iter().flatten().cloned().flatten()
    }

    /// Returns whether the gathered rows are simply all of so many `tokens`, in their order.
    pub fn is_identity(&self, tokens: usize) -> bool {
        let mut runs = self.gathered.iter().flatten();
        runs.try_fold(0, |end, run| (run.start == end).then_some(run.end)) == Some(tokens)
    }

    /// Returns the causal call that covers the whole pack, and then one call for each prefix that is read in place.
    pub fn calls(&self) -> Vec<CallLayout> {
        let segments = &self.pack.segments;
        let mut lengths = Vec::new();
        let mut ends = Vec::new();
        let mut rows = 0;
        for (segment, runs) in segments.iter().zip(&self.gathered) {
            let keys: usize = runs.iter().map(Range::len).sum();
            rows += keys;
            lengths.push([segment.tokens.len(), keys]);
            ends.push(rows);
        }

        let mut calls =
            vec![CallLayout { queries: 0..self.pack.tokens.len(), keys: 0..rows, lengths, is_causal: true }];
        for SharedPrefix { keys, queries } in &self.in_place {
            let owner = owner_of(segments, keys.start);
            let first_row = ends[owner] - (segments[owner].tokens.end - keys.start);
            calls.push(CallLayout {
                queries: queries.clone(),
                keys: first_row..first_row + keys.len(),
                lengths: vec![[queries.len(), keys.len()]],
                is_causal: false,
            });
        }
        calls
    }
}

/// Returns the upload of the token of each gathered row. Outside a prefill, two more int32 lists invert that one: the rows of the token
/// `t` are `copies[starts[t]..starts[t + 1]]`.
pub(super) fn gathering_upload(compute: Compute, pack: &Pack, heads: Heads) -> Upload<'_> {
    Upload::new("attention's gathered rows", heads.window, move || {
        let rows: Vec<_> = KeyLayout::new(compute, pack, heads).rows().map(|token| token as i32).collect();
        let mut lists = vec![Tensor::f_from_slice(&rows)?];
        if pack.prefill().is_none() {
            let mut copies: Vec<_> = (0..rows.len() as i32).collect();
            copies.sort_by_key(|&row| rows[row as usize]);
            let first_of = |token| copies.partition_point(|&row| rows[row as usize] < token) as i32;
            let starts: Vec<_> = (0..=pack.tokens.len() as i32).map(first_of).collect();
            lists.extend([Tensor::f_from_slice(&starts)?, Tensor::f_from_slice(&copies)?]);
        }
        Ok(lists)
    })
}

/// Splits increasing indices into runs of consecutive ones.
pub(super) fn runs_of(mut indices: &[u32]) -> Vec<Range<usize>> {
    let mut runs = Vec::new();
    while let Some(&first) = indices.first() {
        // A prefix can have many thousands of keys, and every layer asks for its runs, so this bisects.
        let (mut length, mut too_long) = (1, indices.len() + 1);
        while length + 1 < too_long {
            let middle = length.midpoint(too_long);
            if (indices[middle - 1] - first) as usize == middle - 1 {
                length = middle
            } else {
                too_long = middle
            }
        }
        runs.push(first as usize..first as usize + length);
        indices = &indices[length..];
    }
    runs
}

/// Returns the index of the segment that holds `token`.
pub(super) fn owner_of(segments: &[Segment], token: usize) -> usize {
    segments.partition_point(|segment| segment.tokens.end <= token)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::random;

    fn layout(pack: &Pack, longest_copied: usize, window: Option<usize>) -> KeyLayout<'_> {
        let compute = Compute { tile_tokens: 4 * longest_copied, ..Compute::PORTABLE };
        assert_eq!(compute.longest_copied_prefix(), longest_copied);
        KeyLayout::new(compute, pack, Heads { window, ..Heads::new(1, 1, 8) })
    }

    #[test]
    fn the_calls_show_each_query_its_own_sequence_so_far_exactly_once() {
        for seed in 0..200 {
            let mut pack = Pack::new();
            for sequence in 0..8 {
                // Most tokens are 0, so that sequences share long prefixes.
                let draw = |index| u32::from(random::bits(100 * seed + sequence, index).is_multiple_of(9));
                pack.push(&[0], &(0..3 + random::bits(seed, sequence) % 30).map(draw).collect::<Vec<_>>())
                    .unwrap();
            }
            for (longest_copied, window) in [(1, None), (4, None), (100, None), (4, Some(5))] {
                let layout = layout(&pack, longest_copied, window);
                let rows: Vec<_> = layout.rows().collect();
                let mut seen = vec![Vec::<usize>::new(); pack.tokens.len()];
                for CallLayout { queries, keys, lengths, is_causal } in layout.calls() {
                    let (mut query, mut key) = (queries.start, keys.start);
                    for [queries, keys] in lengths {
                        for later in (0..queries).rev() {
                            let visible = &rows[key..key + keys - if is_causal { later } else { 0 }];
                            seen[query].extend(visible.iter().rev().take(window.unwrap_or(usize::MAX)));
                            query += 1;
                        }
                        key += keys;
                    }
                }
                for path in pack.paths() {
                    for (index, &token) in path.iter().enumerate() {
                        let first = window.map_or(0, |window| (index + 1).saturating_sub(window));
                        seen[token as usize].sort();
                        assert!(
                            seen[token as usize]
                                .iter()
                                .copied()
                                .eq(path[first..=index].iter().map(|&key| key as usize))
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn a_groups_long_prompt_is_read_in_one_call_and_never_copied() {
        let mut pack = Pack::new();
        for completion in [[1, 2, 3, 0], [4, 5, 6, 0], [1, 7, 8, 0]] {
            pack.push(&[9; 100], &completion).unwrap();
        }
        let layout = layout(&pack, 10, None);
        assert_eq!(layout.in_place, [SharedPrefix { keys: 0..100, queries: 103..108 }]);
        // The third completion begins like the first, and has a copy of that one token.
        assert_eq!(layout.rows().count(), pack.tokens.len() + 1);
    }
}
