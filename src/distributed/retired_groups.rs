//! NCCL communicators whose engine has been dropped.
//!
//! Shutting a communicator down is collective, so a rank that failed alone would hang in it with its error unreported.
//! A dropped group therefore only waits here. It is shut down once all ranks are known to have dropped it, and is
//! otherwise aborted, after the error has been reported.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use crate::torch::Backend;

/// The longest wait for an abort. Aborting waits for the device, which may be stuck too.
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

/// The retired communicators of one world. Clones share the list, so that any thread can abort them.
#[derive(Clone, Default)]
pub(crate) struct RetiredGroups(Arc<Mutex<Vec<Communicator>>>);

struct Communicator {
    name: String,
    backend: Backend,
    is_idle: bool,
}

impl RetiredGroups {
    /// Takes over the backend of a group that is being dropped.
    pub fn add(&self, name: String, backend: Backend, is_idle: bool) {
        self.list().push(Communicator { name, backend, is_idle });
    }

    /// Returns the names of the groups that have no unfinished collective, and so could be shut down.
    pub fn idle_names(&self) -> Vec<String> {
        self.list().iter().filter(|group| group.is_idle).map(|group| group.name.clone()).collect()
    }

    /// Shuts down the groups that every rank has listed in `idle_by_rank`. Every rank must call this.
    pub fn shut_down(&self, idle_by_rank: &[Vec<String>]) {
        let is_agreed =
            |group: &mut Communicator| idle_by_rank.iter().all(|names| names.contains(&group.name));
        let mut agreed: Vec<_> = self.list().extract_if(.., is_agreed).collect();
        // Ranks may have dropped their groups in different orders.
        agreed.sort_by(|one, other| one.name.cmp(&other.name));
        for group in agreed {
            group.backend.shut_down();
        }
    }

    /// Aborts all groups, which needs no other rank. A thread does the work, so that a stuck abort can be abandoned.
    pub fn abort(&self) {
        let groups = std::mem::take(&mut *self.list());
        if groups.is_empty() {
            return;
        }
        let (done, wait_until_done) = mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn(move || {
            for group in groups {
                group.backend.abort();
            }
            drop(done);
        });
        let _ = wait_until_done.recv_timeout(ABORT_TIMEOUT);
    }

    fn list(&self) -> MutexGuard<'_, Vec<Communicator>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
