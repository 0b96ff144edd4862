//! The primitives of the thread pool and of the shards' barrier.
//!
//! They take nothing else from this crate, so `tests/loom.rs` can compile the same source files
//! against a `sync` module of loom's primitives.

pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
pub use std::sync::{Mutex, MutexGuard};
pub use std::{hint, thread};
