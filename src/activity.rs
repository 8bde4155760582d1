//! The record of what a thread is doing and of whether it advances, which the heartbeat watches.
//!
//! Reads, writes and kernels are too many to be handed a handle each, so a thread has a current `Activity`, as it has
//! a current span in `tracing`. A thread without one, as in a program that uses zrl as a library, records nothing.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// A longer gap between two looks at the clock means that the process was suspended.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// How often `interruptible` asks whether to stop.
const STOP_POLL: Duration = Duration::from_millis(500);

thread_local! {
    static CURRENT: RefCell<Option<Activity>> = const { RefCell::new(None) };
}

/// One line of work, which several threads may share: a rank's main work, or a save in the background.
#[derive(Clone)]
pub(crate) struct Activity(Arc<Shared>);

struct Shared {
    count: AtomicU64,
    is_interrupted: AtomicBool,
    details: Mutex<Details>,
    /// Prints a line for the user.
    notify: fn(&str),
}

#[derive(Default)]
struct Details {
    phase: String,
    /// The calls in progress that may block, the oldest first, each with its number.
    blockers: Vec<(u64, Blocker)>,
    calls: u64,
    background: Vec<Activity>,
}

/// The thing that a blocking call waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Blocker {
    /// A file or a server, which is to blame if the call does not return.
    Resource(String),
    /// The ranks' key-value store, which rank 0 or the launcher serves.
    Store,
    /// Other ranks or threads, one of which is to blame if the call does not return.
    Peers,
    /// Something that may rightly take any time, or that has a time limit of its own.
    Unwatched,
}

/// The state of one activity at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    /// A count that only real work advances: reads and writes, rows, operations on tensors.
    pub count: u64,
    /// The number of blocking calls so far, which tells one long call from many short ones.
    pub calls: u64,
    pub phase: String,
    pub blocker: Option<Blocker>,
}

/// Marks a blocking call until it is dropped.
#[must_use]
pub(crate) struct Blocked(Option<(Activity, u64)>);

/// Keeps an activity among those that its parent reports on, until it is dropped.
pub(crate) struct Background {
    parent: Activity,
    own: Activity,
}

impl Activity {
    pub fn new(phase: &str, notify: fn(&str)) -> Self {
        let details = Mutex::new(Details { phase: phase.into(), ..Details::default() });
        Self(Arc::new(Shared {
            count: AtomicU64::new(0),
            is_interrupted: AtomicBool::new(false),
            details,
            notify,
        }))
    }

    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Makes this the activity of the calling thread.
    pub fn enter(&self) {
        CURRENT.set(Some(self.clone()));
    }

    /// Starts another activity, which is watched by itself, on the calling thread.
    pub fn enter_background(&self, phase: &str) -> Background {
        let own = Self::new(phase, self.0.notify);
        own.enter();
        self.details().background.push(own.clone());
        Background { parent: self.clone(), own }
    }

    pub fn advance(&self) {
        self.0.count.fetch_add(1, Ordering::Relaxed);
    }

    /// Tells the user of a wait. From a thread outside the activity, the printing leaves its status as it is.
    pub fn notify(&self, text: &str) {
        (self.0.notify)(text);
    }

    pub fn count(&self) -> u64 {
        self.0.count.load(Ordering::Relaxed)
    }

    /// Returns this activity's status, and then that of each in its background.
    pub fn statuses(&self) -> Vec<Status> {
        let details = self.details();
        let mut blockers = details.blockers.iter().map(|(_, blocker)| blocker);
        let resource = blockers.clone().find(|blocker| matches!(blocker, Blocker::Resource(_)));
        let blocker = resource.or(blockers.next_back()).cloned();
        let own = Status { count: self.count(), calls: details.calls, phase: details.phase.clone(), blocker };
        [own].into_iter().chain(details.background.iter().flat_map(Self::statuses)).collect()
    }

    fn details(&self) -> MutexGuard<'_, Details> {
        self.0.details.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        if let Some((activity, own)) = &self.0 {
            activity.details().blockers.retain(|(number, _)| number != own);
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.parent.details().background.retain(|other| !Arc::ptr_eq(&other.0, &self.own.0));
    }
}

fn with_current<T>(apply: impl FnOnce(&Activity) -> T) -> Option<T> {
    CURRENT.with_borrow(|current| current.as_ref().map(apply))
}

/// Records that this thread has done a piece of real work.
pub(crate) fn advance() {
    with_current(Activity::advance);
}

pub(crate) fn set_phase(phase: String) {
    with_current(|activity| activity.details().phase = phase);
}

/// Tells the user of a wait at once. Code that has a `Reporter` uses that instead.
pub(crate) fn notify(text: &str) {
    with_current(|activity| activity.notify(text));
}

/// Records that this thread may block until the result is dropped.
pub(crate) fn blocked_on(blocker: Blocker) -> Blocked {
    Blocked(with_current(|activity| {
        let mut details = activity.details();
        details.calls += 1;
        let number = details.calls;
        details.blockers.push((number, blocker));
        (activity.clone(), number)
    }))
}

/// Makes a call that may block on `path`, and counts it as work once it returns.
pub(crate) fn on_file<T>(path: &Path, call: impl FnOnce() -> T) -> T {
    let _blocked = blocked_on(Blocker::Resource(path.display().to_string()));
    let outcome = call();
    advance();
    outcome
}

/// Returns whether the work that `interruptible` is running has been asked to stop. Its reads then fail.
pub(crate) fn is_interrupted() -> bool {
    with_current(|activity| activity.0.is_interrupted.load(Ordering::Relaxed)).unwrap_or(false)
}

/// Runs `work`, which must have nothing to save, and interrupts it once `wants_stop` returns true.
pub(crate) fn interruptible<T>(wants_stop: impl Fn() -> bool + Send, work: impl FnOnce() -> T) -> T {
    let Some(activity) = Activity::current() else { return work() };
    let flag = &activity.0.is_interrupted;
    let outcome = std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(STOP_POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                flag.fetch_or(wants_stop(), Ordering::Relaxed);
            }
        });
        work()
    });
    flag.store(false, Ordering::Relaxed);
    outcome
}

/// A clock that stands still while the process is suspended. It must be read at least once a second.
pub(crate) struct Stopwatch {
    last_read: Instant,
    total: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { last_read: Instant::now(), total: Duration::ZERO }
    }

    pub fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.total += (now - std::mem::replace(&mut self.last_read, now)).min(LONGEST_GAP);
        self.total
    }
}
