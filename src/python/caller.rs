//! The Python program that started zrl through the `zrl` package, if one did.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::getppid;
use serde_json::Value;

use super::channel::write_call;
use crate::activity::{Blocker, blocked_on};

/// The environment variable with the name of the caller's socket. The name is abstract, since a path could be too long.
pub(crate) const CALLER: &str = "ZRL_CALLER";
const PARENT_POLL: Duration = Duration::from_millis(100);

/// A connection that tells the caller how the work goes. It carries no replies.
pub(crate) struct Caller(Mutex<UnixStream>);

impl Caller {
    pub fn exists() -> bool {
        std::env::var_os(CALLER).is_some()
    }

    pub fn connect() -> Option<Self> {
        Some(Self(Mutex::new(connect()?.ok()?)))
    }

    /// Sends a call that needs no reply. A failure is ignored, since `exit_with_caller` handles a caller that has gone.
    pub fn notify(&self, name: &str, arguments: Value) {
        let _writing = blocked_on(Blocker::Unwatched);
        if let Ok(socket) = self.0.lock() {
            let _ = write_call(&socket, None, name, arguments);
        }
    }
}

/// Returns `None` if there is no caller.
pub(super) fn connect() -> Option<io::Result<UnixStream>> {
    let name = std::env::var(CALLER).ok()?;
    Some(SocketAddr::from_abstract_name(name).and_then(|address| UnixStream::connect_addr(&address)))
}

/// Ends this process with `status` once its parent is gone, if Python started it.
///
/// The kernel's parent-death signal would not do, since it follows the thread that started the process.
pub(crate) fn exit_with_caller(status: u8) {
    if !Caller::exists() {
        return;
    }
    let parent = getppid();
    std::thread::spawn(move || {
        // The first look at the socket covers a caller that died before `parent` was read.
        if connect().is_some_and(|socket| socket.is_ok()) {
            while getppid() == parent {
                std::thread::sleep(PARENT_POLL);
            }
        }
        signal_hook::low_level::exit(status.into());
    });
}
