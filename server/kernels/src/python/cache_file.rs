//! The files of the prefix cache on disk.
//!
//! They are read and written beside a running program, and without its lock. The router lends each
//! block and state to one transfer, and gives no step a conflicting use of it until that returns.

use std::sync::Arc;

use pyo3::prelude::*;

use super::data::{KvCache, States};
use super::files::duplicate;
use crate::cache_file::{self, Paged};

#[derive(FromPyObject)]
enum Layer<'py> {
    KvCache(Bound<'py, KvCache>),
    States(Bound<'py, States>),
}

#[pyclass(frozen)]
pub struct CachePool(cache_file::CachePool);

#[pymethods]
impl CachePool {
    #[new]
    fn new(layers: Vec<Layer>) -> Self {
        let layers = layers.into_iter().map(|layer| match layer {
            Layer::KvCache(cache) => Arc::clone(&cache.get().0) as Arc<dyn Paged>,
            Layer::States(states) => Arc::clone(&states.get().0) as Arc<dyn Paged>,
        });
        Self(cache_file::CachePool(layers.collect()))
    }

    #[getter]
    fn file_bytes(&self) -> usize {
        self.0.file_bytes()
    }

    fn write(&self, py: Python, entry: usize, key: &[u8], file: &Bound<PyAny>) -> PyResult<()> {
        self.0.check(entry)?;
        let file = duplicate(file)?;
        // SAFETY: no step writes an entry that the router has lent.
        Ok(py.detach(|| unsafe { self.0.write(entry, key, &file) })?)
    }

    fn read(&self, py: Python, entry: usize, key: &[u8], file: &Bound<PyAny>) -> PyResult<()> {
        self.0.check(entry)?;
        let file = duplicate(file)?;
        // SAFETY: no step or other transfer names an entry that the router has lent for loading.
        Ok(py.detach(|| unsafe { self.0.read(entry, key, &file) })?)
    }
}
