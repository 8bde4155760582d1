//! The program's exit statuses, and the way in which it exits.

use crate::error::Error;

pub(super) const DONE: u8 = 0;
pub(super) const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
/// The status of a run that saved and stopped early. It is `EX_TEMPFAIL`, which asks a scheduler to run it again.
pub(super) const STOPPED: u8 = 75;
/// The status that a shell gives to a program that Ctrl-C ended.
pub(super) const INTERRUPTED: u8 = 130;

/// Exits without running libtorch's destructors, which may wait for ranks that are gone or race with its threads.
/// `print_result` has flushed standard output, which another thread may be blocked on.
pub(super) fn exit(status: u8) -> ! {
    signal_hook::low_level::exit(status.into())
}

/// Exits with the status that belongs to `error`, and prints nothing.
pub(super) fn exit_for_error(error: &Error) -> ! {
    exit(if matches!(error, Error::Input(_)) { BAD_INPUT } else { FAILED })
}
