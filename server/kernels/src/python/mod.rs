//! The `text_generation_server._kernels` module. `_kernels.pyi` describes it for Python.
//!
//! Two rules keep Python threads from racing with the thread pool:
//! - Python never gets a view of a buffer or a KV cache. It copies values in and out under the
//!   lock that a running program holds, so a program can run without the GIL. [`cache_file`] is the
//!   one exception to the lock.
//! - A NumPy array is only touched while the caller holds the GIL.

mod arena;
mod cache_file;
mod data;
mod engine;
mod fields;
mod files;
mod matrix;
mod ops;
mod weights;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::Error;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(_) => PyValueError::new_err(error.to_string()),
            Error::Group(_) => PyRuntimeError::new_err(error.to_string()),
            Error::Memory { .. } => PyMemoryError::new_err(error.to_string()),
        }
    }
}

#[pymodule(gil_used = true)]
mod _kernels {
    #[pymodule_export]
    use super::arena::Arena;
    #[pymodule_export]
    use super::cache_file::CachePool;
    #[pymodule_export]
    use super::data::{Buffer, Int16Buffer, KvCache, Q8Buffer, ShmCommunicator, States};
    #[pymodule_export]
    use super::engine::{Engine, Program, find_mismatch, instruction_sets, usable_cores};
    #[pymodule_export]
    use super::matrix::Matrix;
    #[pymodule_export]
    use super::ops::Op;
    #[pymodule_export]
    use super::weights::{Expert, Lora, MoeWeights, MoeWidths, MoeWorkspace};

    #[pymodule_export]
    const BLOCK_TOKENS: usize = crate::batch::BLOCK_TOKENS;
    #[pymodule_export]
    const RUN_BLOCKS: usize = crate::ops::kv_cache::RUN_BLOCKS;
}
