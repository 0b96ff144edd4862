//! Keeps the number of connections under its limit, by closing those that have been idle longest.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;
use tracing::warn;

use super::eviction::{Evictable, Eviction, EvictionQueue};

/// A new connection has this long to send its request, however many others are waiting.
const MIN_IDLE: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct ConnectionLimiter {
    max_connections: usize,
    room: Arc<Semaphore>,
    idle: EvictionQueue,
    last_warning: Option<Instant>,
}

impl ConnectionLimiter {
    pub fn new(max_connections: usize) -> Self {
        Self {
            max_connections,
            room: Arc::new(Semaphore::new(max_connections)),
            idle: EvictionQueue::default(),
            last_warning: None,
        }
    }

    /// Waits until there is room for one more connection, which must hold the permit.
    pub async fn admit(&mut self) -> (OwnedSemaphorePermit, Arc<ConnectionState>) {
        loop {
            if let Ok(permit) = Arc::clone(&self.room).try_acquire_owned() {
                let state = ConnectionState {
                    eviction: Eviction::default(),
                    queue: self.idle.clone(),
                    idle: Mutex::default(),
                };
                state.set_idle(true);
                return (permit, Arc::new(state));
            }
            if (self.last_warning).is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                self.last_warning = Some(Instant::now());
                warn!(
                    "All {} connections are in use, so idle ones are being closed; \
                     have clients open fewer, or raise a low limit on open files (`ulimit -Hn`)",
                    self.max_connections
                );
            }
            if !self.idle.evict_oldest(MIN_IDLE).await {
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

/// Whether a connection is only waiting for its client, and so may be closed for a new one.
pub struct ConnectionState {
    pub eviction: Eviction,
    queue: EvictionQueue,
    idle: Mutex<Option<Evictable>>,
}

/// A request and its response keep their connection open for as long as this lives.
pub struct Busy(Arc<ConnectionState>);

impl ConnectionState {
    pub fn begin_request(self: &Arc<Self>) -> Busy {
        self.set_idle(false);
        Busy(Arc::clone(self))
    }

    /// The connection counts as idle until the returned guard is dropped, as during an upload.
    pub fn wait_for_client(&self) -> Evictable {
        self.queue.enter(&self.eviction)
    }

    fn set_idle(&self, is_idle: bool) {
        *self.idle.lock().expect("no holder of the lock can panic") =
            is_idle.then(|| self.wait_for_client());
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.set_idle(true);
    }
}
