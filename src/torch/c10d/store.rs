//! A safe wrapper of c10d's `TCPStore`, the key-value store through which ranks find each other.

use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;
use std::time::Duration;

use crate::activity::{Blocker, blocked_on};
use crate::error::{Error, Result};
use crate::torch::ffi;
use crate::torch::ffi::{Handle, c_string};

/// A connection to the store. In one process of a job, this also runs the store's server.
pub(crate) struct Store(pub(in crate::torch) Handle);

// SAFETY: c10d's `TCPStore` takes a mutex in every call, and has no state that belongs to one thread.
unsafe impl Send for Store {}
// SAFETY: the same mutex makes calls from several threads take turns.
unsafe impl Sync for Store {}

impl Store {
    /// Starts the store's server on `listener`. Left to bind its own socket, c10d would listen on every interface.
    pub fn serve(listener: TcpListener, timeout: Duration) -> Result<Self> {
        let address = listener.local_addr().map_err(|error| Error::Failure(error.to_string()))?;
        let host = if address.ip().is_unspecified() { "localhost".into() } else { address.ip().to_string() };
        Self::open(&host, address.port(), listener.into_raw_fd(), timeout)
    }

    /// Connects to a store that another process serves.
    pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        Self::open(host, port, -1, timeout)
    }

    /// Opens the store as its server if `listener` is a file descriptor, and as a client if it is negative.
    fn open(host: &str, port: u16, listener: i32, timeout: Duration) -> Result<Self> {
        ffi::zrl_quieten_logs();
        let _blocked = blocked_on(Blocker::Store);
        let c_host = c_string(host);
        let timeout_ms = timeout.as_millis() as i64;
        let mut handle = null_mut();
        // SAFETY: `c_host` outlives the call, and nothing else owns `listener`.
        unsafe { ffi::check(ffi::zrl_store_open(c_host.as_ptr(), port, listener, timeout_ms, &mut handle)) }
            .map_err(|reason| {
                Error::Link(format!("cannot open the rendezvous at {host}:{port}: {reason}"))
            })?;
        Ok(Self(handle))
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let _blocked = blocked_on(Blocker::Store);
        let key = c_string(key);
        let value = c_string(value);
        // SAFETY: the handle is live, and both strings outlive the call.
        unsafe { ffi::check(ffi::zrl_store_set(self.0, key.as_ptr(), value.as_ptr())) }.map_err(lost_store)
    }

    /// Removes a key, and returns whether it was set.
    pub fn remove(&self, key: &str) -> Result<bool> {
        let _blocked = blocked_on(Blocker::Store);
        let key = c_string(key);
        let mut was_set = false;
        // SAFETY: the handle is live, and `key` outlives the call.
        unsafe { ffi::check(ffi::zrl_store_remove(self.0, key.as_ptr(), &mut was_set)) }
            .map_err(lost_store)?;
        Ok(was_set)
    }

    /// Returns the key's value, or `None` if it is not set yet. Unlike c10d's `get`, this does not wait.
    pub fn get(&self, key: &str) -> Result<Option<String>> {
        let _blocked = blocked_on(Blocker::Store);
        let key = c_string(key);
        let mut value = null_mut();
        // SAFETY: the handle is live, `key` outlives the call, and `value` is null or ours to free.
        unsafe {
            ffi::check(ffi::zrl_store_get(self.0, key.as_ptr(), &mut value)).map_err(lost_store)?;
            Ok(ffi::take_string(value))
        }
    }
}

fn lost_store(reason: Error) -> Error {
    Error::Link(format!("lost the rendezvous: {reason}"))
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: the handle is live and not used again. Groups hold their own reference to the store.
        unsafe { ffi::zrl_store_free(self.0) }
    }
}
