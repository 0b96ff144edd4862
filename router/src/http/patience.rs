//! How long the server waits for a client: to send a request's head or body, or to read.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};
use tokio::sync::watch;
use tokio::time::sleep;

/// What is left of any wait once the server is stopping, so that no stalled client holds it up.
const WHILE_STOPPING: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Patience {
    limit: Duration,
    stopping: watch::Sender<bool>,
}

impl Patience {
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

    /// Completes when a wait that starts now has lasted too long.
    pub(super) fn runs_out(self) -> Wait {
        Wait(Box::pin(async move {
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

pub(super) struct Wait(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl Future for Wait {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

impl Sleep for Wait {}

/// The one thing that hyper times is the wait for a request's head.
impl Timer for Patience {
    fn sleep(&self, limit: Duration) -> Pin<Box<dyn Sleep>> {
        let stopping = self.stopping.clone();
        Box::pin(Self { limit, stopping }.runs_out())
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(deadline.saturating_duration_since(Instant::now()))
    }
}
