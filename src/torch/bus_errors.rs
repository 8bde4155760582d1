//! Turns SIGBUS into a message. The kernel sends it when a mapped file has shrunk, or its file system has failed.

use std::io;

use signal_hook::consts::SIGBUS;
use signal_hook::low_level::{exit, register};

/// Makes the process print `message` and exit with `status` at a bus error.
pub(crate) fn exit_on_bus_error(message: &'static str, status: i32) -> io::Result<()> {
    let report = move || {
        let _ = rustix::io::write(io::stderr(), message.as_bytes());
        exit(status);
    };
    // SAFETY: the handler makes only the system calls `write` and `_exit`, and takes no lock.
    unsafe { register(SIGBUS, report) }.map(drop)
}
