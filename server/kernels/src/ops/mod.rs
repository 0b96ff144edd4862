//! The operations of a forward pass. Each checks its buffers when it is built.

pub mod attention;
pub mod collective;
pub mod elementwise;
pub mod head_linear;
pub mod inputs;
pub mod kv_cache;
pub mod linear;
pub mod lora;
pub mod moe;
pub mod norm;
pub mod quantize;
pub mod recurrent;
pub mod transform;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::batch::Batch;
use crate::buffer::Shape;
use crate::matrix::{Sums, TILE};
use crate::simd::Isa;

/// A phase should have this many tasks for each thread, so that uneven shares even out.
const TASKS_PER_THREAD: usize = 4;

/// Rows are not divided into chunks smaller than this, since each chunk reads the weights again.
const MIN_CHUNK_ROWS: usize = 16;

/// One run of a program.
pub struct Step<'a> {
    pub isa: Isa,
    pub threads: usize,
    pub batch: &'a Batch,
    /// One plan is correct for all layers that are causal in this step, and one for the others. The
    /// first layer that needs a plan computes it.
    attention_plans: [OnceLock<attention::AttentionPlan>; 2],
    /// Computed by the first collective that needs it.
    batch_hash: OnceLock<u64>,
}

impl<'a> Step<'a> {
    pub fn new(isa: Isa, threads: usize, batch: &'a Batch) -> Self {
        Self {
            isa,
            threads,
            batch,
            attention_plans: Default::default(),
            batch_hash: OnceLock::new(),
        }
    }

    /// Into how many pieces each of `tasks` would have to be cut to keep every thread busy.
    pub fn pieces_wanted(&self, tasks: usize) -> usize {
        match self.threads {
            1 => 1,
            threads => (TASKS_PER_THREAD * threads).div_ceil(tasks.max(1)),
        }
    }

    /// Into how many chunks a GEMM divides `rows`, if each chunk gives `tasks` tasks. No chunk has
    /// more than `max_rows`, and a narrow matrix gets smaller ones.
    pub fn row_chunks(&self, rows: usize, max_rows: usize, tasks: usize) -> usize {
        let wanted = self.pieces_wanted(tasks).min(rows / MIN_CHUNK_ROWS);
        rows.div_ceil(max_rows).max(wanted)
    }
}

/// What every operation provides, however it is divided among threads.
pub trait Checked: Send + Sync {
    /// The shape of the operation's output.
    fn shape(&self) -> Shape;

    /// The operation's type, for diagnostics.
    fn name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }

    /// Refuses a batch that the operation cannot run, before anything is written.
    fn check(&self, _batch: &Batch) -> Result<()> {
        Ok(())
    }

    /// Reports a failure during the run, after which the output is invalid.
    fn outcome(&self) -> Result<()> {
        Ok(())
    }
}

/// An operation that computes each row by itself.
pub trait RowOp: Checked {
    /// # Safety
    /// Meanwhile other threads may only run row operations that write the same kind of
    /// [`Rows`](crate::batch::Rows), and only for other rows.
    unsafe fn run(&self, step: &Step, row: usize);
}

/// An operation that divides its own work. Its tasks write disjoint parts of its output.
pub trait TaskOp: Checked {
    fn task_count(&self, step: &Step) -> usize;

    /// As [`Work::prefetch`](crate::pool::Work::prefetch). `tasks` is not empty.
    ///
    /// Earlier phases are still running, so this must not read their results, such as the routing.
    fn prefetch(&self, _step: &Step, _tasks: Range<usize>, _part: usize) -> bool {
        false
    }

    /// # Safety
    /// Meanwhile other threads may only run other tasks of this operation and step.
    unsafe fn run(&self, step: &Step, task: usize);

    /// Runs consecutive tasks. An operation whose tasks are very short prepares them only once.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_all(&self, step: &Step, tasks: Range<usize>) {
        // SAFETY: passed on to the caller.
        tasks.for_each(|task| unsafe { self.run(step, task) });
    }
}

#[derive(Clone)]
pub enum Op {
    Row(Arc<dyn RowOp>),
    Tasks(Arc<dyn TaskOp>),
}

impl Op {
    pub fn as_checked(&self) -> &dyn Checked {
        match self {
            Self::Row(op) => &**op,
            Self::Tasks(op) => &**op,
        }
    }
}

/// The `index`-th of `parts` ranges, as even as can be, that cover `0..count`.
fn even_part(count: usize, index: usize, parts: usize) -> Range<usize> {
    index * count / parts..(index + 1) * count / parts
}

/// Lends this thread's scratch space: `len` values, aligned as [`Sums`], with stale contents.
pub(crate) fn with_scratch<R>(len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    thread_local!(static SCRATCH: RefCell<Vec<Sums>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|scratch| {
        if scratch.len() * TILE < len {
            scratch.resize(len.div_ceil(TILE), Sums([0.0; TILE]));
        }
        work(&mut bytemuck::cast_slice_mut(scratch)[..len])
    })
}
