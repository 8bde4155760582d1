//! c10d's key-value store, through which ranks find each other.

use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;
use std::time::Duration;

use super::ffi::{self, Handle, c_string};
use crate::error::{Error, Result};

pub(crate) struct Store(pub(super) Handle);

impl Store {
    /// Serves on `listener`. c10d would otherwise listen on every interface.
    pub fn serve(listener: TcpListener, timeout: Duration) -> Result<Self> {
        let address = listener.local_addr().map_err(|error| Error::Failure(error.to_string()))?;
        let host = if address.ip().is_unspecified() { "localhost".into() } else { address.ip().to_string() };
        Self::open(&host, address.port(), listener.into_raw_fd(), timeout)
    }

    pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        Self::open(host, port, -1, timeout)
    }

    fn open(host: &str, port: u16, listener: i32, timeout: Duration) -> Result<Self> {
        ffi::zrl_quieten_logs();
        let (name, mut handle) = (c_string(host), null_mut());
        let timeout = timeout.as_millis() as i64;
        // SAFETY: `name` outlives the call, and nothing else owns `listener`.
        unsafe { ffi::check(ffi::zrl_store_open(name.as_ptr(), port, listener, timeout, &mut handle)) }
            .map_err(|reason| {
                Error::Link(format!("cannot open the rendezvous at {host}:{port}: {reason}"))
            })?;
        Ok(Self(handle))
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let (key, value) = (c_string(key), c_string(value));
        // SAFETY: the handle is live, and both strings outlive the call.
        unsafe { ffi::check(ffi::zrl_store_set(self.0, key.as_ptr(), value.as_ptr())) }.map_err(lost)
    }

    pub fn remove(&self, key: &str) -> Result<()> {
        let key = c_string(key);
        // SAFETY: the handle is live, and `key` outlives the call.
        unsafe { ffi::check(ffi::zrl_store_remove(self.0, key.as_ptr())) }.map_err(lost)
    }

    /// The key's value, without waiting for it to be set.
    pub fn get(&self, key: &str) -> Result<Option<String>> {
        let (key, mut value) = (c_string(key), null_mut());
        // SAFETY: the handle is live, `key` outlives the call, and `value` is null or ours to free.
        unsafe {
            ffi::check(ffi::zrl_store_get(self.0, key.as_ptr(), &mut value)).map_err(lost)?;
            Ok(ffi::take_string(value))
        }
    }
}

fn lost(reason: Error) -> Error {
    Error::Link(format!("lost the rendezvous: {reason}"))
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: the handle is live and not used again. Groups hold their own reference to the store.
        unsafe { ffi::zrl_store_free(self.0) }
    }
}
