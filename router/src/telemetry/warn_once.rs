//! Warnings that many requests would repeat.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

/// Agents send the same tools and history again and again, so each message is logged only once. It
/// must have no text of the client's, which also keeps the number of messages small.
pub fn warn_once(message: impl Into<String>) {
    let message = message.into();
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    if !logged.contains(&message) {
        tracing::warn!("{message}");
        logged.insert(message);
    }
}
