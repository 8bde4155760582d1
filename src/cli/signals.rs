//! Catches the signals that ask a run to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use super::console::print_line;
use super::exit::INTERRUPTED;
use crate::error::{Error, Result};

/// Sets `stop` on SIGTERM, SIGUSR1 or Ctrl-C, and tells the user if `announces_stop` is set. A second Ctrl-C ends the
/// process at once.
pub(super) fn listen(stop: Arc<AtomicBool>, announces_stop: bool) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGUSR1])
        .map_err(|error| Error::Failure(format!("cannot catch signals: {error}")))?;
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
