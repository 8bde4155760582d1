//! Divides grouped heads among the ranks that share a pack, whether or not they divide evenly.

use std::ops::Range;

use crate::pack::{Pack, even_part, even_part_of};

/// The heads that one rank computes. Each of its groups has equally many of them, as all kernels need.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::ops) struct HeadShare {
    /// The query heads of attention, or the value heads of a recurrence.
    pub heads: Range<i64>,
    /// The key/value heads of attention, or the key heads of a recurrence. Several ranks may have the same one.
    pub groups: Range<i64>,
    /// Whether there were too few heads for this rank. It then repeats another's, and its result is not used.
    pub is_spare: bool,
}

impl HeadShare {
    /// Ranks get whole groups if there are enough. Otherwise each group goes to several ranks, which divide its heads.
    fn new(heads: i64, groups: i64, ranks: usize, rank: usize) -> Self {
        let (groups, group_size) = (groups as usize, (heads / groups) as usize);
        let signed = |range: Range<usize>| range.start as i64..range.end as i64;
        if groups >= ranks {
            let own = even_part(groups, ranks, rank);
            let heads = signed(own.start * group_size..own.end * group_size);
            return Self { heads, groups: signed(own), is_spare: false };
        }
        let group = even_part_of(ranks, groups, rank);
        let members = even_part(ranks, groups, group);
        let in_group = even_part(group_size, members.len(), rank - members.start);
        let is_spare = in_group.is_empty();
        let Range { start, end } = if is_spare { 0..1 } else { in_group };
        let first = group * group_size;
        Self { heads: signed(first + start..first + end), groups: signed(group..group + 1), is_spare }
    }

    /// Returns the share of each rank, in order.
    pub fn of_ranks(heads: i64, groups: i64, ranks: usize) -> impl Iterator<Item = Self> {
        (0..ranks).map(move |rank| Self::new(heads, groups, ranks, rank))
    }

    /// Returns this rank's share, which is all heads unless `pack` is shared.
    pub fn in_pack(heads: i64, groups: i64, pack: &Pack) -> Self {
        let (ranks, rank) = pack.split.as_ref().map_or((1, 0), |split| (split.ranks(), split.rank));
        Self::new(heads, groups, ranks, rank)
    }

    /// Returns the share of the rank that has most to do.
    pub fn largest(heads: i64, groups: i64, ranks: usize) -> Self {
        // Whole groups come with the larger parts first, and so do the runs of ranks that divide a group.
        let last_run = ranks - (ranks / groups as usize).max(1);
        Self::new(heads, groups, ranks, if groups as usize >= ranks { 0 } else { last_run })
    }

    pub fn head_count(&self) -> i64 {
        self.heads.end - self.heads.start
    }

    pub fn group_count(&self) -> i64 {
        self.groups.end - self.groups.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_has_one_rank_that_also_has_its_group() {
        for (heads, groups) in [(32, 8), (9, 3), (14, 2), (4, 1), (2, 2), (1, 1)] {
            for ranks in 1..=17 {
                let shares: Vec<_> = HeadShare::of_ranks(heads, groups, ranks).collect();
                let used = shares.iter().filter(|share| !share.is_spare);
                assert!(used.flat_map(|share| share.heads.clone()).eq(0..heads));
                for share in &shares {
                    assert!(
                        share.heads.clone().all(|head| share.groups.contains(&(head / (heads / groups))))
                    );
                    assert!(share.head_count() > 0 && share.head_count() % share.group_count() == 0);
                }
                let most = shares.iter().map(HeadShare::head_count).max();
                assert_eq!(Some(HeadShare::largest(heads, groups, ranks).head_count()), most);
            }
        }
    }
}
