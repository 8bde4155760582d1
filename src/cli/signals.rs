//! Catches the signals that ask a run to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use super::console::print_line;
use super::exit::{FAILED, INTERRUPTED};
use crate::error::{Error, Result};
use crate::torch::exit_on_bus_error;

/// Sets `stop` on SIGTERM, SIGUSR1, SIGHUP or Ctrl-C, and tells the user if `announces_stop` is set. A second Ctrl-C ends the
/// process at once.
pub(super) fn listen(stop: Arc<AtomicBool>, announces_stop: bool) -> Result<()> {
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGUSR1].into_iter().chain((!ignores_hangups()).then_some(SIGHUP)))
            .map_err(cannot_catch)?;
    std::thread::spawn(move || {
        let mut interrupted = false;
        for signal in &mut signals {
            if signal == SIGINT && std::mem::replace(&mut interrupted, true) {
                signal_hook::low_level::exit(INTERRUPTED.into());
            }
            if !stop.swap(true, Ordering::Relaxed) && announces_stop {
                let hint = if signal == SIGINT { ". Press Ctrl-C again to stop at once" } else { "" };
                print_line(&format!("finishing this step, then saving{hint}"));
            }
        }
    });
    Ok(())
}

/// Returns whether the process was started with SIGHUP ignored, as `nohup` does it.
fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (SIGHUP - 1) & 1 == 1)
}

/// The cached tokens are the only data that zrl maps into memory.
pub(super) fn report_bus_errors() -> Result<()> {
    let message = "error: a file in use was truncated or its file system failed (SIGBUS), most likely the cached tokens in \
        output.cache_dir. The same command makes them again, and resumes from the last checkpoint\n";
    exit_on_bus_error(message, FAILED.into()).map_err(cannot_catch)
}

fn cannot_catch(error: std::io::Error) -> Error {
    Error::Failure(format!("cannot catch signals: {error}"))
}
