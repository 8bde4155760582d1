//! Limits the number of open connections and closes idle ones, because they share the process's file descriptors with
//! the running job.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep, sleep};

use crate::serve::peer::Peer;

const MAX_CONNECTIONS: u64 = 1024;
/// A connection is closed after this long without traffic, which is as long as OpenAI's clients wait for a response.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// A listener that accepts only so many connections at once. Further clients wait in the kernel's backlog.
pub(super) struct BoundedListener {
    listener: TcpListener,
    permits: Arc<Semaphore>,
}

/// An accepted connection, which holds one of the listener's permits and times out when idle.
pub(super) struct Connection {
    stream: TcpStream,
    deadline: Pin<Box<Sleep>>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl BoundedListener {
    pub fn new(listener: TcpListener) -> Self {
        // Connections get a quarter of the file descriptors, since each may have a file open too.
        let permits = getrlimit(Resource::Nofile)
            .current
            .map_or(MAX_CONNECTIONS, |files| (files / 4).min(MAX_CONNECTIONS));
        Self { listener, permits: Arc::new(Semaphore::new(permits as usize)) }
    }
}

impl axum::serve::Listener for BoundedListener {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let _permit = self.permits.clone().acquire_owned().await.ok();
        let (stream, address) = axum::serve::Listener::accept(&mut self.listener).await;
        (Connection { stream, deadline: Box::pin(sleep(IDLE_TIMEOUT)), _permit }, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

impl Connected<IncomingStream<'_, BoundedListener>> for Peer {
    fn connect_info(incoming: IncomingStream<'_, BoundedListener>) -> Self {
        Self::new(*incoming.remote_addr(), incoming.io().stream.local_addr().ok())
    }
}

impl Connection {
    /// Passes on the result of polling the stream. Progress resets the deadline, and waiting past it is an error.
    fn with_idle_timeout<T>(
        &mut self,
        context: &mut Context,
        polled: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if polled.is_ready() {
            self.deadline.as_mut().reset(Instant::now() + IDLE_TIMEOUT);
            return polled;
        }
        self.deadline.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.with_idle_timeout(context, polled)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.with_idle_timeout(context, polled)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
