//! Partitions a batch among the ranks, and each rank's examples into micro-batches.

use std::cmp::Reverse;

use super::{Example, Pack};
use crate::error::Result;

/// The examples that this rank computes on in one pass.
#[derive(Default)]
pub(crate) struct MicroBatch {
    pub pack: Pack,
    /// The indices in the batch of the pack's examples, in order.
    pub examples: Vec<usize>,
}

/// Returns this rank's micro-batches. Every rank computes the whole partition, so all get the same number of
/// micro-batches without communicating. A rank with fewer is padded with empty ones.
pub(crate) fn partition(
    batch: &[Example],
    micro_tokens: usize,
    rank: usize,
    ranks: usize,
) -> Result<Vec<MicroBatch>> {
    let costs: Vec<_> = batch.iter().map(Example::cost).collect();
    let mut plans: Vec<_> =
        balance(&costs, ranks).iter().map(|assigned| first_fit(assigned, &costs, micro_tokens)).collect();
    let passes = plans.iter().map(Vec::len).max().unwrap_or(0);
    let mut own = plans.swap_remove(rank);
    own.resize(passes, Vec::new());
    let micro_batch = |examples: Vec<usize>| {
        let mut pack = Pack::new();
        for &index in &examples {
            batch[index].add_to(&mut pack)?;
        }
        Ok(MicroBatch { pack, examples })
    };
    own.into_iter().map(micro_batch).collect()
}

/// Assigns each example, the costliest first, to the rank with the least load so far. Returns each rank's examples.
fn balance(costs: &[usize], ranks: usize) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = (0..costs.len()).collect();
    order.sort_by_key(|&index| Reverse(costs[index]));
    let mut assignments = vec![(0, Vec::new()); ranks];
    for index in order {
        if let Some((load, assigned)) = assignments.iter_mut().min_by_key(|(load, _)| *load) {
            *load += costs[index];
            assigned.push(index);
        }
    }
    assignments.into_iter().map(|(_, assigned)| assigned).collect()
}

/// Puts each example into the first pack that has room. An example over the budget gets a pack of its own.
fn first_fit(assigned: &[usize], costs: &[usize], budget: usize) -> Vec<Vec<usize>> {
    let mut packs: Vec<(usize, Vec<usize>)> = Vec::new();
    for &index in assigned {
        match packs.iter_mut().find(|(used, _)| used + costs[index] <= budget) {
            Some((used, pack)) => {
                *used += costs[index];
                pack.push(index);
            }
            None => packs.push((costs[index], vec![index])),
        }
    }
    packs.into_iter().map(|(_, pack)| pack).collect()
}
