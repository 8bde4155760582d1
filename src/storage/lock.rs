//! File locks between processes, and waiting for what another process does.

use std::fs::{self, File};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use super::WatchedFile;
use super::atomic::parent_of;
use crate::activity::{self, Activity, Stopwatch, on_file};
use crate::error::{AtPath, Error, Result};

const POLL: Duration = Duration::from_millis(50);
/// The holder of a lock touches its file this often, for as long as its work advances.
const TOUCH_INTERVAL: Duration = Duration::from_millis(500);
/// How long a holder may show no sign of work before a waiter goes on without the lock.
pub(crate) const USUAL_PATIENCE: Duration = Duration::from_secs(8);

/// A lock that spares processes from doing the same work twice. It is held until this is dropped or the process dies.
pub(crate) struct WorkLock {
    _file: WatchedFile,
    /// Dropping this ends the thread that touches the file.
    _touching: mpsc::Sender<()>,
}

/// Takes the lock on `path`, and waits for as long as its holder works. The holder shows that by changing the lock's
/// file or `output`. After `patience` without a change there is no lock, so the work's result must be written atomically.
pub(crate) fn lock(path: &Path, output: &Path, patience: Duration) -> Result<Option<WorkLock>> {
    let file = open_lock_file(path)?;
    let signs_of_work = || [path, output].map(|path| on_file(path, || path.metadata()?.modified()).ok());
    let mut last_signs = None;
    let mut unchanged = Stopwatch::start();
    // Some network file systems have no locks, which is any other error.
    while let Err(fs::TryLockError::WouldBlock) = file.call(File::try_lock) {
        let signs = signs_of_work();
        if last_signs.is_none() {
            activity::notify(&format!("waiting for another process, which holds {}", path.display()));
        }
        if last_signs.replace(signs) != Some(signs) {
            unchanged = Stopwatch::start();
        } else if unchanged.elapsed() > patience {
            activity::notify(&format!(
                "going on without {}, whose holder is suspended or stuck",
                path.display()
            ));
            return Ok(None);
        }
        if activity::is_interrupted() {
            return Err(Error::Interrupted);
        }
        std::thread::sleep(POLL);
    }
    let _touching = touch_while_advancing(file.call(File::try_clone).writing(path)?);
    Ok(Some(WorkLock { _file: file, _touching }))
}

fn touch_while_advancing(file: File) -> mpsc::Sender<()> {
    let (held, released) = mpsc::channel();
    let activity = Activity::current();
    std::thread::spawn(move || {
        let mut last_count = None;
        while released.recv_timeout(TOUCH_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            let count = activity.as_ref().map(Activity::count);
            if count.is_none() || std::mem::replace(&mut last_count, count) != count {
                let _ = file.set_modified(SystemTime::now());
            }
        }
    });
    held
}

/// Takes the lock on `path`, or returns `None` if another process holds it.
pub(crate) fn try_lock(path: &Path) -> Result<Option<WatchedFile>> {
    let file = open_lock_file(path)?;
    Ok((!matches!(file.call(File::try_lock), Err(fs::TryLockError::WouldBlock))).then_some(file))
}

pub(super) fn open_lock_file(path: &Path) -> Result<WatchedFile> {
    on_file(path, || fs::create_dir_all(parent_of(path))).writing(path)?;
    WatchedFile::with_options(path, File::options().create(true).read(true).append(true)).writing(path)
}

/// Polls `attempt` until it returns a value, or returns `None` once `timeout` has passed.
pub(crate) fn eventually<T>(timeout: Duration, attempt: impl Fn() -> Result<Option<T>>) -> Result<Option<T>> {
    let mut waited = Stopwatch::start();
    loop {
        match attempt()? {
            None if waited.elapsed() < timeout => std::thread::sleep(POLL),
            outcome => return Ok(outcome),
        }
    }
}
