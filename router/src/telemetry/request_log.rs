//! One log line for each request. It holds no text of a prompt, an answer or an error message.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tracing::Level;

use crate::usage::Usage;

/// Successes and failures each get this many lines, so that neither hides the other.
const LINES_PER_SECOND: usize = 100;
/// As in nginx, the status of a request whose client left before there was one.
const CLIENT_LEFT: u16 = 499;

/// The successes and the failures that have ended in this second.
static COUNTS: [AtomicUsize; 2] = [AtomicUsize::new(0), AtomicUsize::new(0)];

/// Resets the rate limit every second, and logs how many requests got no line.
pub async fn limit_rate() {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let unlogged = |count: &AtomicUsize| {
            (count.swap(0, Ordering::Relaxed)).saturating_sub(LINES_PER_SECOND)
        };
        let [succeeded, failed] = COUNTS.each_ref().map(unlogged);
        if succeeded + failed > 0 {
            tracing::warn!(succeeded, failed, "Too many requests to log each one");
        }
    }
}

/// The response and each generation share this. The line is written when the last of them ends.
pub struct RequestLog {
    id: String,
    method: &'static str,
    route: String,
    pub arrived: Instant,
    outcome: Mutex<Outcome>,
}

#[derive(Default)]
struct Outcome {
    status: Option<u16>,
    cause: Option<&'static str>,
    /// The token counts of all the request's generations, and the longest of their queue times.
    usage: Option<Usage>,
}

impl RequestLog {
    pub fn new(id: String, method: &'static str, route: String) -> Self {
        Self {
            id,
            method,
            route,
            arrived: Instant::now(),
            outcome: Mutex::default(),
        }
    }

    /// The cause that the client is told replaces any that a generation gave.
    pub fn respond(&self, status: u16, cause: Option<&'static str>) {
        let mut outcome = self.outcome();
        outcome.status = Some(status);
        outcome.cause = cause.or(outcome.cause);
    }

    /// Only the first cause is kept, since the request's other generations are then dropped.
    pub fn fail(&self, cause: &'static str) {
        self.outcome().cause.get_or_insert(cause);
    }

    pub fn add(&self, usage: &Usage) {
        let mut outcome = self.outcome();
        let total = outcome.usage.get_or_insert_default();
        total.prompt_tokens += usage.prompt_tokens;
        total.cached_tokens += usage.cached_tokens;
        total.generated_tokens += usage.generated_tokens;
        total.queue = total.queue.max(usage.queue);
    }

    fn outcome(&self) -> MutexGuard<'_, Outcome> {
        (self.outcome.lock()).expect("no holder of the lock can panic")
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let outcome = self.outcome();
        let cause = (outcome.cause).or(outcome.status.is_none().then_some("dropped"));
        let usage = outcome.usage;
        // `tracing` needs the level as a constant, hence the macro.
        macro_rules! log {
            ($level:expr) => {
                tracing::event!(
                    parent: None,
                    $level,
                    request_id = self.id,
                    method = self.method,
                    route = self.route,
                    status = outcome.status.unwrap_or(CLIENT_LEFT),
                    cause,
                    prompt_tokens = usage.map(|of| of.prompt_tokens),
                    cached_tokens = usage.map(|of| of.cached_tokens),
                    generated_tokens = usage.map(|of| of.generated_tokens),
                    queue_ms = usage.map(|of| of.queue.as_millis() as u64),
                    total_ms = self.arrived.elapsed().as_millis() as u64,
                    "Request"
                )
            };
        }
        // Probes and scrapes would fill the log.
        if cause.is_none() && self.method != "POST" {
            log!(Level::DEBUG);
        } else if COUNTS[usize::from(cause.is_some())].fetch_add(1, Ordering::Relaxed)
            < LINES_PER_SECOND
        {
            log!(Level::INFO);
        }
    }
}
