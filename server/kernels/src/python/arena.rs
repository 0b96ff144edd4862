//! The memory of an entry in the weight cache. Whatever takes long releases the GIL.

use std::io;
use std::sync::Arc;

use pyo3::prelude::*;

use super::files::duplicate;
use super::matrix::Matrix;
use crate::{Result, matrix, memory};

#[pyclass]
pub struct Arena(memory::Arena);

#[pymethods]
impl Arena {
    #[new]
    fn new() -> Self {
        Self(memory::Arena::default())
    }

    #[staticmethod]
    fn mapped(file: &Bound<PyAny>, size: usize) -> PyResult<Self> {
        let file = duplicate(file)?;
        Ok(memory::Arena::mapped(&file, size).map(Self)?)
    }

    #[staticmethod]
    fn copied(py: Python, file: &Bound<PyAny>, size: usize) -> PyResult<Self> {
        let file = duplicate(file)?;
        Ok(py.detach(|| memory::Arena::copied(&file, size).map(Self))?)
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

    fn write(&self, py: Python, file: &Bound<PyAny>) -> PyResult<()> {
        let file = duplicate(file)?;
        Ok(py.detach(|| self.0.write(&file))?)
    }

    /// The file must be one that `write` made, or have the same checksum.
    fn move_to(&mut self, py: Python, file: &Bound<PyAny>) -> PyResult<()> {
        let file = duplicate(file)?;
        // SAFETY: the weight cache passes only such a file, and never writes to a finished one.
        Ok(py.detach(|| unsafe { self.0.move_to(&file) })?)
    }
}
