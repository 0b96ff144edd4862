//! Accepts connections, drops those whose clients stall, and drains the rest at shutdown.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use futures_util::{FutureExt, TryFutureExt};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::tcp::WriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{debug, warn};

use super::connection_limit::{ConnectionLimiter, ConnectionState};
use super::guarded_body::keep_until_sent;
use super::timeout::{ClientTimeout, Deadline};

/// This also caps hyper's read buffer, which would otherwise grow to 400 KiB for each upload.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long a closing connection discards what still arrives, and the silence that ends it sooner.
const MAX_LINGER: Duration = Duration::from_secs(3);
const LINGER_SILENCE: Duration = Duration::from_millis(200);

/// The routes, and the limits on the connections that they are served over.
#[derive(Clone)]
pub struct Server {
    /// The path of the page on which a person can try the model.
    pub page: &'static str,
    pub(super) routes: Router,
    pub(super) max_connections: usize,
    /// How long a connection may wait for a request's headers to arrive in full.
    pub(super) keep_alive: Duration,
    pub(super) client_timeout: ClientTimeout,
}

impl Server {
    /// Serves until `stop` completes. Then it closes the port, and finishes the requests in flight.
    pub async fn serve(self, mut listener: TcpListener, stop: impl Future<Output = ()>) {
        let mut connections = JoinSet::new();
        let mut limiter = ConnectionLimiter::new(self.max_connections);
        let accept_forever = async {
            loop {
                // axum's `accept` waits and retries when the system is out of file descriptors.
                let (socket, _) = Listener::accept(&mut listener).await;
                let (permit, state) = limiter.admit().await;
                let served = self.clone().serve_connection(socket, Arc::clone(&state));
                connections.spawn(async move {
                    state.eviction.guard(served).await;
                    drop(permit);
                });
                while connections.try_join_next().is_some() {}
            }
        };
        tokio::select! {
            () = accept_forever => {}
            () = stop => {}
        }
        drop(listener);
        self.client_timeout.stop();
        while connections.join_next().await.is_some() {}
    }

    async fn serve_connection(self, mut socket: TcpStream, state: Arc<ConnectionState>) {
        // Nagle's algorithm would hold a token back until the previous one is acknowledged.
        if let Err(error) = socket.set_nodelay(true) {
            warn!("Cannot set TCP_NODELAY on a connection: {error}");
        }
        let (reader, writer) = socket.split();
        let writer = TimedWriter {
            socket: writer,
            client_timeout: self.client_timeout.clone(),
            stall: None,
        };
        let app = TowerToHyperService::new(self.routes);
        let service = service_fn(move |mut request: hyper::Request<_>| {
            let busy = state.begin_request();
            request.extensions_mut().insert(Arc::clone(&state));
            app.call(request)
                .map_ok(|response| keep_until_sent(response, busy))
        });
        let mut connection = http1::Builder::new()
            .timer(self.client_timeout.clone())
            .header_read_timeout(self.keep_alive)
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(tokio::io::join(reader, writer)), service);
        let ended = tokio::select! {
            biased;
            ended = &mut connection => ended,
            () = self.client_timeout.stopping() => {
                Pin::new(&mut connection).graceful_shutdown();
                (&mut connection).await
            }
        };
        if let Err(error) = ended {
            debug!("A connection ended early: {error}");
        }
        // This drops the response, and so cancels any generation.
        drop(connection);
        timeout(MAX_LINGER, linger(socket)).await.ok();
    }
}

/// Closing a socket with unread input resets it. A client that was refused while it was still
/// sending would then lose the refusal.
async fn linger(mut socket: TcpStream) {
    let mut discarded = vec![0; 16 << 10];
    while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, socket.read(&mut discarded)).await {}
}

/// Writes to a socket, and fails once the client has read nothing for too long.
struct TimedWriter<'a> {
    socket: WriteHalf<'a>,
    client_timeout: ClientTimeout,
    stall: Option<Deadline>,
}

impl AsyncWrite for TimedWriter<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        let written = Pin::new(&mut this.socket).poll_write(context, bytes);
        if written.is_ready() {
            this.stall = None;
            return written;
        }
        let stall = (this.stall).get_or_insert_with(|| this.client_timeout.clone().expired());
        ready!(stall.poll_unpin(context));
        this.stall = None;
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
