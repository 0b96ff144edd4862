//! The memory of an entry in the weight cache. Whatever takes long releases the GIL.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use pyo3::prelude::*;

use super::matrix::Matrix;
use crate::{Result, matrix, memory};

#[pyclass]
pub struct Arena(memory::Arena);

fn file(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: the caller keeps its file open during the call, which uses a duplicate.
    let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
    borrowed.try_clone_to_owned().map(File::from)
}

#[pymethods]
impl Arena {
    #[new]
    fn new() -> Self {
        Self(memory::Arena::default())
    }

    #[staticmethod]
    fn mapped(descriptor: RawFd, size: usize) -> io::Result<Self> {
        memory::Arena::mapped(&file(descriptor)?, size).map(Self)
    }

    #[staticmethod]
    fn copied(py: Python, descriptor: RawFd, size: usize) -> io::Result<Self> {
        py.detach(|| memory::Arena::copied(&file(descriptor)?, size).map(Self))
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// Calls `make`, whose matrix is then part of this arena.
    fn build<'py>(&mut self, make: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.fill(|| make.call0())
    }

    fn save_matrix(&mut self, matrix: &Matrix) -> Result<usize> {
        matrix.0.save(&mut self.0)
    }

    fn matrix(&self, position: usize) -> Result<Matrix> {
        matrix::Matrix::restore(&self.0, position).map(|matrix| Matrix(Arc::new(matrix)))
    }

    fn save_record(&mut self, content: &[u8]) -> Result<usize> {
        self.0.save_record(content)
    }

    fn record(&self, position: usize) -> Result<Vec<u8>> {
        self.0.record(position)
    }

    fn checksum(&self, py: Python, threads: usize) -> io::Result<u128> {
        py.detach(|| self.0.checksum(threads))
    }

    fn write(&self, py: Python, descriptor: RawFd) -> io::Result<()> {
        py.detach(|| self.0.write(&file(descriptor)?))
    }

    /// The file must be one that `write` made, or have the same checksum.
    fn move_to(&mut self, py: Python, descriptor: RawFd) -> io::Result<()> {
        // SAFETY: the weight cache passes only such a file, and never writes to a finished one.
        py.detach(|| unsafe { self.0.move_to(&file(descriptor)?) })
    }
}
