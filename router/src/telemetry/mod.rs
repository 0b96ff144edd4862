//! What the router tells monitoring systems. None of it holds a prompt, an answer or a key.

pub mod metrics;
pub mod request_log;
pub mod traces;
mod warn_once;

pub use warn_once::{Warnings, warn_once};
