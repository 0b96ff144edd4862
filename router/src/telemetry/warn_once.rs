//! Warnings that many requests would repeat, as agents send the same tools and history each time.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use tracing::warn;

/// This bounds the memory and the log lines that clients can cause.
const MAX_WARNINGS: usize = 256;

/// The warnings of one kind that have been logged.
pub struct Warnings {
    kind: &'static str,
    logged: Mutex<BTreeSet<String>>,
}

impl Warnings {
    pub const fn of(kind: &'static str) -> Self {
        let logged = Mutex::new(BTreeSet::new());
        Self { kind, logged }
    }

    pub fn log_once(&self, message: String) {
        let mut logged = self.logged.lock().unwrap_or_else(PoisonError::into_inner);
        if logged.len() == MAX_WARNINGS || !logged.insert(message.clone()) {
            return;
        }
        warn!("{message}");
        if logged.len() == MAX_WARNINGS {
            warn!(
                "Clients have sent {MAX_WARNINGS} {}; further ones are not logged",
                self.kind
            );
        }
    }
}

/// The message must have no text of a client's, so that no client can crowd the others out.
pub fn warn_once(message: impl Into<String>) {
    static WARNINGS: Warnings = Warnings::of("kinds of request that need a fallback");
    WARNINGS.log_once(message.into());
}
