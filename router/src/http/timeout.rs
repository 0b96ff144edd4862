//! How long the server waits for a client: to send a request's head or body, or to read.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};
use tokio::sync::watch;
use tokio::time::sleep;

/// Once the server is stopping, every timeout shrinks to this, so that no stalled client delays it.
const WHILE_STOPPING: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct ClientTimeout {
    limit: Duration,
    stopping: watch::Sender<bool>,
}

impl ClientTimeout {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            stopping: watch::Sender::new(false),
        }
    }

    pub(super) fn stop(&self) {
        self.stopping.send_replace(true);
    }

    pub(super) async fn stopping(&self) {
        (self.stopping.subscribe().wait_for(|&stopping| stopping))
            .await
            .expect("this is a sender");
    }

    /// Starts the timeout, and completes when it expires.
    pub(super) fn expired(self) -> Deadline {
        Deadline(Box::pin(async move {
            let cut_short = async {
                self.stopping().await;
                sleep(WHILE_STOPPING).await;
            };
            tokio::select! {
                () = sleep(self.limit) => {}
                () = cut_short => {}
            }
        }))
    }
}

pub(super) struct Deadline(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl Future for Deadline {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

impl Sleep for Deadline {}

/// hyper uses its timer only for the wait for a request's headers.
impl Timer for ClientTimeout {
    fn sleep(&self, limit: Duration) -> Pin<Box<dyn Sleep>> {
        let stopping = self.stopping.clone();
        Box::pin(Self { limit, stopping }.expired())
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(deadline.saturating_duration_since(Instant::now()))
    }
}
