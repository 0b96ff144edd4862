//! Python's file objects as Rust's.

use std::fs::File;
use std::os::fd::{BorrowedFd, RawFd};

use pyo3::prelude::*;

/// The duplicate stays open even if Python closes `file` while the GIL is released.
pub(super) fn duplicate(file: &Bound<PyAny>) -> PyResult<File> {
    let descriptor: RawFd = file.call_method0("fileno")?.extract()?;
    // SAFETY: `fileno` raises for a closed file, and no thread can close it while we hold the GIL.
    let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
    Ok(borrowed.try_clone_to_owned()?.into())
}
