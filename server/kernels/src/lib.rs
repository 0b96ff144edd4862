//! The CPU kernels of the model shard.
//!
//! A forward pass is a list of [`ops`] over [`buffer`]s. A [`program`] groups them into phases,
//! and a [`pool`] of threads replays those for each [`batch`].
//!
//! Every output is summed in one fixed order, so a token's result does not depend on the rest of
//! the batch or on the number of threads.

// Kernels index several small arrays of registers with one constant-bounded counter.
#![allow(clippy::needless_range_loop)]

pub mod batch;
pub mod buffer;
pub mod cache_file;
pub mod communicator;
pub mod element;
pub mod matrix;
pub mod memory;
pub mod ops;
pub mod pool;
pub mod program;
#[cfg(feature = "python")]
mod python;
pub mod sampling;
pub mod self_check;
pub mod simd;
mod sync;

/// Why an operation could not be built or run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(&'static str),
    /// A collective failed, and the shards can no longer compute together.
    #[error("{0}")]
    Group(&'static str),
    #[error("cannot allocate {bytes} bytes: {source}")]
    Memory {
        bytes: usize,
        source: std::io::Error,
    },
}

pub type Result<T> = std::result::Result<T, Error>;

fn ensure(condition: bool, requirement: &'static str) -> Result<()> {
    condition.then_some(()).ok_or(Error::Invalid(requirement))
}
