//! Decides from the ranks' statuses whether the job still advances, and if not, which rank is to blame.
//!
//! Times are those of a `Stopwatch`, so a suspension of the whole job does not count.

use std::time::Duration;

use crate::activity::{Blocker, Status};

/// A rank whose last heartbeat is older than this may be frozen, so its last status says nothing.
const STALE_AFTER: Duration = Duration::from_millis(1500);
/// The job as a whole gets this much longer than one rank, so that a rank is named wherever one can be.
const JOB_GRACE: Duration = Duration::from_secs(2);
/// The store answers within milliseconds unless its process is suspended.
const SLOW_STORE: Duration = Duration::from_secs(2);

/// The record of the heartbeats that one rank has received. Rank 0 follows every rank, and the others only rank 0.
pub(super) struct Liveness {
    timeout: Duration,
    ranks: Vec<RankRecord>,
    /// The last time at which any rank advanced or finished.
    last_advance: Duration,
}

struct RankRecord {
    rank: usize,
    last_heard: Duration,
    last_advance: Duration,
    /// The status of each of the rank's activities, with the time since which it has not changed.
    activities: Vec<(Status, Duration)>,
}

/// The reason to end a job.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// A rank's whole process is frozen, or cut off.
    Silent {
        rank: usize,
        message: String,
    },
    Stuck(String),
}

impl Liveness {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, ranks: Vec::new(), last_advance: Duration::ZERO }
    }

    /// Notes a heartbeat of `rank`. A rank without statuses is only expected to keep sending heartbeats.
    pub fn hear(&mut self, rank: usize, statuses: Vec<Status>, now: Duration) {
        let index = self.ranks.binary_search_by_key(&rank, |record| record.rank).unwrap_or_else(|index| {
            self.ranks.insert(
                index,
                RankRecord { rank, last_heard: now, last_advance: now, activities: Vec::new() },
            );
            index
        });
        let record = &mut self.ranks[index];
        let earlier = std::mem::take(&mut record.activities);
        record.last_heard = now;
        for (position, status) in statuses.into_iter().enumerate() {
            let before = earlier.get(position);
            if status.blocker == Some(Blocker::Unwatched)
                || before.is_none_or(|(before, _)| before.count != status.count)
            {
                (self.last_advance, record.last_advance) = (now, now);
            }
            let since = before.filter(|(before, _)| *before == status).map_or(now, |(_, since)| *since);
            record.activities.push((status, since));
        }
    }

    /// Stops following a rank that has finished.
    pub fn forget(&mut self, rank: usize, now: Duration) {
        self.ranks.retain(|record| record.rank != rank);
        self.last_advance = now;
    }

    /// Returns whether some rank has been waiting for the store for longer than it ever should.
    pub fn store_is_slow(&self, now: Duration) -> bool {
        self.stalls(now)
            .any(|(_, status, stalled)| status.blocker == Some(Blocker::Store) && stalled > SLOW_STORE)
    }

    pub fn verdict(&self, now: Duration) -> Option<Verdict> {
        let waited = format!("{} (train.timeout)", humantime::format_duration(self.timeout));
        if let Some(&RankRecord { rank, .. }) =
            self.ranks.iter().find(|record| now - record.last_heard > self.timeout)
        {
            let message =
                format!("rank {rank} has been silent for {waited}: it is frozen, or the link to it is cut");
            return Some(Verdict::Silent { rank, message });
        }
        // The others stall behind a frozen rank, which the case above will name.
        if self.ranks.iter().any(|record| now - record.last_heard > STALE_AFTER) {
            return None;
        }

        // On a GPU, a rank that waits for another may block in any call, and so seem stuck itself. It stalls later than
        // the culprit and not on a file, and is not blamed while another rank advances.
        let others_advance = |rank| {
            self.ranks.iter().any(|other| other.rank != rank && now - other.last_advance <= self.timeout)
        };
        let is_stuck = |(rank, status, stalled): (usize, &Status, Duration)| {
            stalled > self.timeout && (status.blocker.is_some() || !others_advance(rank))
        };
        if self.stalls(now).any(is_stuck) {
            let suspects = self.stalls(now).filter(|(_, _, stalled)| *stalled > self.timeout / 2);
            let (rank, status, _) = suspects.max_by_key(|(_, status, stalled)| {
                (matches!(status.blocker, Some(Blocker::Resource(_))), *stalled)
            })?;
            let cause = match &status.blocker {
                Some(Blocker::Resource(name)) => format!(": it is blocked on {name}"),
                Some(Blocker::Store) => {
                    ": the launcher or rank 0, which serves the ranks' store, does not answer".into()
                }
                _ => String::new(),
            };
            return Some(Verdict::Stuck(format!(
                "rank {rank} has made no progress in {} for {waited}{cause}",
                status.phase
            )));
        }

        let (first, _) = self.ranks.first()?.activities.first()?;
        (now - self.last_advance > self.timeout + JOB_GRACE).then(|| {
            let phase = &first.phase;
            Verdict::Stuck(format!(
                "no rank has made progress for {waited}: all wait for each other, rank 0 in {phase}. A link or a GPU may have failed"
            ))
        })
    }

    /// Yields each activity that is not waiting for another, with its rank and the time for which it has not changed.
    fn stalls(&self, now: Duration) -> impl Iterator<Item = (usize, &Status, Duration)> {
        let all = self.ranks.iter().flat_map(move |record| {
            record.activities.iter().map(move |(status, since)| (record.rank, status, now - *since))
        });
        all.filter(|(_, status, _)| !matches!(status.blocker, Some(Blocker::Peers | Blocker::Unwatched)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: u64 = 10;

    fn status(count: u64, blocker: Option<Blocker>) -> Status {
        Status { count, calls: 0, phase: "a save".into(), blocker }
    }

    /// Returns the first verdict within a minute, with its second. `statuses` gives each rank's heartbeat in a second.
    fn first_verdict(statuses: impl Fn(u64) -> Vec<Option<Vec<Status>>>) -> Option<(u64, String)> {
        let mut liveness = Liveness::new(Duration::from_secs(TIMEOUT));
        (0..60).find_map(|second| {
            let now = Duration::from_secs(second);
            for (rank, statuses) in statuses(second).into_iter().enumerate() {
                if let Some(statuses) = statuses {
                    liveness.hear(rank, statuses, now);
                }
            }
            let (Verdict::Silent { message, .. } | Verdict::Stuck(message)) = liveness.verdict(now)?;
            Some((second, message))
        })
    }

    #[test]
    fn slow_work_and_an_idle_server_are_never_ended() {
        let waiting = || Some(vec![status(0, Some(Blocker::Peers))]);
        assert_eq!(
            first_verdict(|second| vec![waiting(), Some(vec![status(second / (TIMEOUT - 1), None)])]),
            None
        );
        assert_eq!(first_verdict(|_| vec![Some(vec![status(0, Some(Blocker::Unwatched))]), waiting()]), None);
    }

    #[test]
    fn a_rank_that_blocks_on_its_gpu_behind_slow_work_is_not_blamed() {
        let slow = |second| Some(vec![status(second / (TIMEOUT - 1), None)]);
        assert_eq!(first_verdict(|second| vec![Some(vec![status(0, None)]), slow(second)]), None);
    }

    #[test]
    fn the_rank_on_a_file_is_named_before_one_that_blocks_behind_it() {
        let on_file = |second: u64| status(second.min(1), Some(Blocker::Resource("weights".into())));
        let (second, message) =
            first_verdict(|second| vec![Some(vec![status(0, None)]), Some(vec![on_file(second)])]).unwrap();
        assert_eq!(second, TIMEOUT + 2);
        assert_eq!(
            message,
            "rank 1 has made no progress in a save for 10s (train.timeout): it is blocked on weights"
        );
    }

    #[test]
    fn a_stuck_save_is_found_while_training_advances() {
        let (_, message) =
            first_verdict(|second| vec![Some(vec![status(second, None), status(0, None)])]).unwrap();
        assert!(message.starts_with("rank 0 has made no progress in a save"), "{message}");
    }

    #[test]
    fn a_frozen_rank_is_named_and_not_one_that_stalls_behind_it() {
        let frozen = |second| (second < 3).then(|| vec![status(second, None)]);
        let (_, message) = first_verdict(|second| vec![Some(vec![status(0, None)]), frozen(second)]).unwrap();
        assert!(message.starts_with("rank 1 has been silent"), "{message}");
    }

    #[test]
    fn ranks_that_all_wait_for_each_other_are_ended() {
        let polling = |calls| Some(vec![Status { calls, ..status(0, Some(Blocker::Peers)) }]);
        let (_, message) = first_verdict(|second| vec![polling(second), polling(second)]).unwrap();
        assert!(message.starts_with("no rank has made progress"), "{message}");
    }
}
