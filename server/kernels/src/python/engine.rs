//! Programs, and the thread pool that runs them, copies their results and samples.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use numpy::{PyArray2, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use super::data::Buffer;
use super::fields::{SpanFields, span};
use super::matrix::Matrix;
use super::ops::Op;
use crate::batch::Batch;
use crate::buffer::BUFFER_LOCK;
use crate::pool::{Pool, lock};
use crate::sampling::{SamplingParams, sample};
use crate::simd::{Isa, with_simd};
use crate::{Error, Result, ensure, matrix, program, self_check};

/// Values that one task copies. A single row of logits fits, and so wakes no worker.
const COPY_TASK_VALUES: usize = 1 << 18;

type Array<'py> = Bound<'py, PyArray2<f32>>;

#[pyfunction]
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

/// The number of cores that this process may use, within the affinity mask and the cgroup's quota.
#[pyfunction]
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn isa(name: &str) -> Result<Isa> {
    let named = Isa::available().into_iter().find(|isa| isa.name() == name);
    named.ok_or(Error::Invalid("this processor lacks that instruction set"))
}

#[pyfunction]
pub fn find_mismatch(instruction_set: &str) -> Result<Option<&'static str>> {
    // One token takes the GEMV kernel. Eleven leave a remainder in kernels that take more.
    let isa = isa(instruction_set)?;
    let single = self_check::find_mismatch(isa, 1, 1)?;
    Ok(single.or(self_check::find_mismatch(isa, 11, 2)?))
}

#[pyclass(frozen)]
pub struct Program(program::Program);

#[pymethods]
impl Program {
    #[new]
    fn new(ops: Vec<PyRef<Op>>) -> Self {
        let ops = ops.iter().flat_map(|op| op.0.iter().cloned());
        Self(program::Program::new(ops.collect()))
    }

    fn task_counts(
        &self,
        threads: NonZeroUsize,
        token_ids: Vec<u32>,
        spans: Vec<SpanFields>,
        logits_indices: Vec<usize>,
    ) -> Result<Vec<(&'static str, usize)>> {
        let spans = spans.into_iter().map(span);
        let batch = Batch::new(&token_ids, spans.collect(), logits_indices)?;
        Ok(self.0.task_counts(threads.get(), &batch))
    }
}

/// Temperature, top-k, top-p, min-p, typical-p and noise.
type SamplingFields = (
    Option<f32>,
    Option<u32>,
    Option<f32>,
    Option<f32>,
    Option<f32>,
    Option<f64>,
);

#[pyclass(frozen)]
pub struct Engine {
    isa: Isa,
    pool: Mutex<Pool>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(instruction_set: &str, threads: usize) -> PyResult<Self> {
        Ok(Self {
            isa: isa(instruction_set)?,
            pool: Mutex::new(Pool::new(threads)?),
        })
    }

    /// An engine with a thread on each core, which is given as its logical processors.
    #[staticmethod]
    fn pinned(instruction_set: &str, cores: Vec<Vec<usize>>) -> PyResult<Self> {
        Ok(Self {
            isa: isa(instruction_set)?,
            pool: Mutex::new(Pool::pinned(&cores)?),
        })
    }

    fn run(
        &self,
        py: Python,
        program: &Program,
        token_ids: Vec<u32>,
        spans: Vec<SpanFields>,
        logits_indices: Vec<usize>,
    ) -> Result<()> {
        let spans = spans.into_iter().map(span);
        let batch = Batch::new(&token_ids, spans.collect(), logits_indices)?;
        py.detach(|| program.0.run(self.isa, &mut lock(&self.pool), &batch))
    }

    /// A quantized matrix with each weight rounded to 8 bits.
    fn round_to_bytes(&self, matrix: &Matrix) -> Result<Matrix> {
        let rounded = with_simd!(self.isa, |s| matrix.0.round_to_bytes(s))?;
        Ok(Matrix(Arc::new(matrix::Matrix::Packed(rounded))))
    }

    /// A matrix with each column rounded to 16-bit integers.
    fn round_to_int16(&self, matrix: &Matrix) -> Result<Matrix> {
        let rounded = matrix::Int16Matrix::new(self.isa, &matrix.0)?;
        Ok(Matrix(Arc::new(matrix::Matrix::Int16(rounded))))
    }

    /// Copies the first rows of `buffer` into `array`, as many as that has.
    fn read(&self, py: Python, buffer: &Buffer, array: &Array) -> PyResult<()> {
        let (mut pool, _buffers) = (wait_for(py, &self.pool), wait_for(py, &BUFFER_LOCK));
        // SAFETY: the lock keeps every program and every other copy out.
        let values = unsafe { buffer.0.values(0..copied_len(buffer, array)?) };
        copy(&mut pool, values, array.try_readwrite()?.as_slice_mut()?);
        Ok(())
    }

    /// Copies `array` into the first rows of `buffer`.
    fn write(&self, py: Python, buffer: &Buffer, array: &Array) -> PyResult<()> {
        let (mut pool, _buffers) = (wait_for(py, &self.pool), wait_for(py, &BUFFER_LOCK));
        // SAFETY: the lock keeps every program and every other copy out.
        let values = unsafe { buffer.0.values_mut(0..copied_len(buffer, array)?) };
        copy(&mut pool, array.try_readonly()?.as_slice()?, values);
        Ok(())
    }

    /// Filters `logits` in place. They are Python's memory, so the GIL is held throughout.
    fn sample(
        &self,
        py: Python,
        logits: &Array,
        params: Vec<SamplingFields>,
    ) -> PyResult<Vec<(usize, f32)>> {
        let mut pool = wait_for(py, &self.pool);
        let mut logits = logits.try_readwrite()?;
        let (count, width) = (logits.shape()[0], logits.shape()[1]);
        let fits = count == params.len() && width > 0;
        ensure(fits, "each SamplingParams needs a row of logits")?;
        let apart = count < 2 || logits.strides()[0].unsigned_abs() >= width * size_of::<f32>();
        ensure(apart, "rows of logits must not overlap")?;
        let mut logits = logits.as_array_mut();
        let rows = logits.rows_mut().into_iter().map(|row| {
            let row = row.into_slice().map(|row| Mutex::new((row, (0, 0.0))));
            row.ok_or(Error::Invalid("rows of logits must be contiguous"))
        });
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let sample_row = |_, index: usize| {
            let (temperature, top_k, top_p, min_p, typical_p, noise) = params[index];
            let row_params = SamplingParams {
                temperature,
                top_k,
                top_p,
                min_p,
                typical_p,
                noise,
            };
            let (logits, choice) = &mut *lock(&rows[index]);
            *choice = sample(self.isa, logits, row_params);
        };
        pool.run(&[rows.len()], &sample_row);
        Ok(rows.iter().map(|row| lock(row).1).collect())
    }
}

/// Locks `mutex`, releasing the GIL only for as long as another thread holds the mutex.
fn wait_for<'a, T>(py: Python, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    (mutex.lock_py_attached(py)).unwrap_or_else(PoisonError::into_inner)
}

fn copied_len(buffer: &Buffer, array: &Array) -> Result<usize> {
    let shape = buffer.0.shape();
    let fits = array.shape()[0] <= shape.capacity && array.shape()[1] == shape.width;
    ensure(
        fits && array.is_c_contiguous(),
        "the array must be contiguous, with the buffer's width and at most its rows",
    )?;
    Ok(array.len())
}

fn copy(pool: &mut Pool, from: &[f32], to: &mut [f32]) {
    let chunks = (from.chunks(COPY_TASK_VALUES)).zip(to.chunks_mut(COPY_TASK_VALUES));
    let chunks: Vec<_> = chunks.map(Mutex::new).collect();
    pool.run(&[chunks.len()], &|_, index: usize| {
        let (from, to) = &mut *lock(&chunks[index]);
        to.copy_from_slice(from);
    });
}
