//! Programs, and the threads that run them without the GIL.

use std::sync::Mutex;

use numpy::PyReadwriteArray2;
use pyo3::prelude::*;

use super::ops::Op;
use crate::batch::{Batch, Span};
use crate::pool::{Pool, lock};
use crate::sampling::{Draw, choose};
use crate::simd::Isa;
use crate::{Error, Result, ensure, program, self_check};

#[pyfunction]
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

/// Respects the affinity mask and the cgroup's quota.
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
    // One token has a kernel of its own; eleven leave a remainder after pairs and after sixes.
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
}

/// Temperature, top-k, top-p, typical-p and noise.
type DrawFields = (
    Option<f32>,
    Option<u32>,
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

    fn run(
        &self,
        py: Python,
        program: &Program,
        token_ids: Vec<u32>,
        spans: Vec<(usize, usize, Vec<u32>, u16)>,
        output_rows: Vec<usize>,
    ) -> Result<()> {
        let spans = spans
            .into_iter()
            .map(|(start, stop, blocks, adapter)| Span {
                positions: start..stop,
                blocks,
                adapter,
            });
        let batch = Batch::new(&token_ids, spans.collect(), output_rows)?;
        py.detach(|| program.0.run(self.isa, &mut lock(&self.pool), &batch))
    }

    fn sample(
        &self,
        py: Python,
        mut logits: PyReadwriteArray2<f32>,
        draws: Vec<DrawFields>,
    ) -> Result<Vec<(usize, f32)>> {
        let mut logits = logits.as_array_mut();
        let fits = logits.nrows() == draws.len() && logits.ncols() > 0;
        ensure(fits, "each draw needs a row of logits")?;
        let rows = logits.rows_mut().into_iter().map(|row| {
            let row = row.into_slice().map(|row| Mutex::new((row, (0, 0.0))));
            row.ok_or(Error::Invalid("rows of logits must be contiguous"))
        });
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let sample_row = |_, index: usize| {
            let (temperature, top_k, top_p, typical_p, noise) = draws[index];
            let draw = Draw {
                temperature,
                top_k,
                top_p,
                typical_p,
                noise,
            };
            let (logits, choice) = &mut *lock(&rows[index]);
            *choice = choose(self.isa, logits, draw);
        };
        py.detach(|| lock(&self.pool).run(&[rows.len()], &sample_row));
        Ok(rows.iter().map(|row| lock(row).1).collect())
    }
}
