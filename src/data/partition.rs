//! Partitions a batch among the ranks, and each rank's examples into micro-batches.
//!
//! Ranks wait for each other at the end of a step, and in every pass whose weights are not gathered yet. So both their
//! totals and their packs of one pass are balanced.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Example;
use crate::error::Result;
use crate::pack::{Pack, PackSize};

/// FlashAttention has a row of its grid for each segment, and CUDA allows 65,535. Sharing a start can split a segment in two.
const MOST_SEGMENTS: usize = 65_535 / 2;

/// The examples that this rank computes on in one pass.
#[derive(Default)]
pub(crate) struct MicroBatch {
    pub pack: Pack,
    /// The indices in the batch of the pack's examples, in order.
    pub examples: Vec<usize>,
}

/// What one example adds to a pack.
#[derive(Clone, Copy)]
pub(crate) struct ExampleLoad {
    /// The example's part of the pack's token budget.
    pub tokens: usize,
    /// The time that the example takes, in any unit.
    pub work: u64,
}

/// Returns this rank's micro-batches. Every rank computes the whole partition, so all get the same number of
/// micro-batches without communicating. A rank with fewer is padded with empty ones. Each `group_size` consecutive
/// examples stay together and in order.
pub(crate) fn partition(
    batch: &[Example],
    group_size: usize,
    micro_tokens: usize,
    work_of: impl Fn(PackSize) -> u64,
    rank: usize,
    ranks: usize,
) -> Result<Vec<MicroBatch>> {
    let load_of = |example: &Example| {
        let size = example.size();
        let for_segments = size.segments as usize * (micro_tokens / MOST_SEGMENTS);
        ExampleLoad { tokens: example.cost().max(for_segments), work: work_of(size) }
    };
    let add = |sum: ExampleLoad, load: ExampleLoad| ExampleLoad {
        tokens: sum.tokens + load.tokens,
        work: sum.work + load.work,
    };
    let loads: Vec<_> =
        batch.chunks(group_size).filter_map(|group| group.iter().map(load_of).reduce(add)).collect();
    let micro_batch = |groups: Vec<usize>| {
        let members = |group: usize| group * group_size..batch.len().min((group + 1) * group_size);
        let examples: Vec<_> = groups.into_iter().flat_map(members).collect();
        let mut pack = Pack::new();
        for &index in &examples {
            batch[index].add_to(&mut pack)?;
        }
        Ok(MicroBatch { pack, examples })
    };
    assign(&loads, micro_tokens, ranks).swap_remove(rank).into_iter().map(micro_batch).collect()
}

/// Returns, for each rank and each pass, the indices of the pack's examples.
pub(crate) fn assign(loads: &[ExampleLoad], micro_tokens: usize, ranks: usize) -> Vec<Vec<Vec<usize>>> {
    let by_rank = balance(loads, ranks);
    let fewest: Vec<_> = by_rank.iter().map(|own| first_fit(own, loads, micro_tokens)).collect();
    let passes = fewest.iter().map(Vec::len).max().unwrap_or(0);
    let packs_of_rank = |(own, fewest): (&Vec<usize>, Vec<PlannedPack>)| {
        let mut packs = spread(own, loads, micro_tokens, passes).unwrap_or(fewest);
        packs.resize_with(passes, PlannedPack::default);
        packs.sort_by_key(|pack| Reverse(pack.work));
        packs.into_iter().map(|pack| pack.examples).collect()
    };
    by_rank.iter().zip(fewest).map(packs_of_rank).collect()
}

#[derive(Clone, Default)]
struct PlannedPack {
    examples: Vec<usize>,
    tokens: usize,
    work: u64,
}

impl PlannedPack {
    /// An example over the budget gets a pack of its own.
    fn has_room(&self, load: ExampleLoad, budget: usize) -> bool {
        self.examples.is_empty() || self.tokens + load.tokens <= budget
    }

    fn add(&mut self, index: usize, load: ExampleLoad) {
        self.examples.push(index);
        self.tokens += load.tokens;
        self.work += load.work;
    }
}

/// Assigns each example, the slowest first, to the rank with the least work so far. Returns each rank's examples.
fn balance(loads: &[ExampleLoad], ranks: usize) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = (0..loads.len()).collect();
    order.sort_by_key(|&index| Reverse(loads[index].work));
    let mut by_rank = vec![Vec::new(); ranks];
    let mut totals: BinaryHeap<_> = (0..ranks).map(|rank| Reverse((0, rank))).collect();
    for index in order {
        if let Some(Reverse((work, rank))) = totals.pop() {
            by_rank[rank].push(index);
            totals.push(Reverse((work + loads[index].work, rank)));
        }
    }
    by_rank
}

/// Puts each example into the first pack that has room, which makes few packs.
fn first_fit(examples: &[usize], loads: &[ExampleLoad], budget: usize) -> Vec<PlannedPack> {
    let mut packs: Vec<PlannedPack> = Vec::new();
    for &index in examples {
        let chosen = packs.iter().position(|pack| pack.has_room(loads[index], budget)).unwrap_or_else(|| {
            packs.push(PlannedPack::default());
            packs.len() - 1
        });
        packs[chosen].add(index, loads[index]);
    }
    packs
}

/// Puts each example into the pack with the least work, which makes `count` even packs. They may lack the room.
fn spread(
    examples: &[usize],
    loads: &[ExampleLoad],
    budget: usize,
    count: usize,
) -> Option<Vec<PlannedPack>> {
    let mut packs = vec![PlannedPack::default(); count];
    for &index in examples {
        let with_room = packs.iter_mut().filter(|pack| pack.has_room(loads[index], budget));
        with_room.min_by_key(|pack| pack.work)?.add(index, loads[index]);
    }
    Some(packs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_pack_of_tiny_rows_stays_within_the_grid_of_flash_attention() {
        let row = |index: u32| Example {
            prompt: vec![index / 2, index % 2],
            completions: vec![vec![1, 2], vec![3, 4]],
            ..Example::default()
        };
        let rows: Vec<_> = (0..40_000).map(row).collect();
        let packs = partition(&rows, 1, 1 << 24, |size| size.tokens as u64, 0, 1).unwrap();
        let segments: Vec<_> = packs.iter().map(|batch| batch.pack.segments.len()).collect();
        assert!(
            segments.iter().sum::<usize>() > 65_535 && segments.iter().all(|&count| count <= 65_535),
            "{segments:?}"
        );
    }

    #[test]
    fn ranks_get_equal_work_in_every_pass_even_if_their_tokens_differ() {
        // Attention makes each long example as slow as four of half its length.
        let mut loads = vec![ExampleLoad { tokens: 100, work: 400 }; 2];
        loads.extend([ExampleLoad { tokens: 50, work: 100 }; 16]);
        let packs = assign(&loads, 300, 3);
        let work = |pack: &Vec<usize>| pack.iter().map(|&index| loads[index].work).sum::<u64>();
        let by_rank: Vec<Vec<_>> = packs.iter().map(|own| own.iter().map(work).collect()).collect();
        assert_eq!(by_rank, [[400, 400]; 3]);
    }
}
