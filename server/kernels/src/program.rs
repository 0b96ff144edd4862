//! A recorded list of operations, replayed for each batch.

use std::ops::Range;
use std::sync::Arc;

use crate::batch::{Batch, Rows};
use crate::buffer::BUFFER_LOCK;
use crate::ops::{Op, RowOp, Step, TaskOp};
use crate::pool::{Pool, Work, lock};
use crate::simd::Isa;
use crate::{Result, ensure};

/// The most rows in one task. Neighbouring rows share cache lines, so they go to one thread.
const MAX_ROWS_PER_TASK: usize = 16;

/// What runs between two barriers.
enum Phase {
    /// Consecutive row operations, fused: a row passes through them all while it is in the cache.
    Rows(Rows, Vec<Arc<dyn RowOp>>),
    Tasks(Arc<dyn TaskOp>),
}

pub struct Program {
    ops: Vec<Op>,
    phases: Vec<Phase>,
}

impl Program {
    pub fn new(ops: Vec<Op>) -> Self {
        let mut phases = Vec::new();
        for op in &ops {
            match (op, phases.last_mut()) {
                (Op::Row(op), Some(Phase::Rows(rows, chain))) if *rows == op.shape().rows => {
                    chain.push(op.clone());
                }
                (Op::Row(op), _) => phases.push(Phase::Rows(op.shape().rows, vec![op.clone()])),
                (Op::Tasks(op), _) => phases.push(Phase::Tasks(op.clone())),
            }
        }
        Self { ops, phases }
    }

    pub fn run(&self, isa: Isa, pool: &mut Pool, batch: &Batch) -> Result<()> {
        for op in &self.ops {
            let op = op.as_checked();
            let shape = op.shape();
            let fits = batch.count(shape.rows) <= shape.capacity;
            ensure(fits, "the batch is larger than the one recorded")?;
            op.check(batch)?;
        }
        let replay = Replay {
            phases: &self.phases,
            step: Step::new(isa, pool.threads(), batch),
        };
        let task_counts: Vec<_> = self.phases.iter().map(|p| replay.task_count(p)).collect();
        let _buffers = lock(&BUFFER_LOCK);
        pool.run(&task_counts, &replay);
        self.ops.iter().try_for_each(|op| op.as_checked().outcome())
    }

    /// The name of each phase's first operation, and how many tasks `threads` would share in it.
    pub fn task_counts(&self, threads: usize, batch: &Batch) -> Vec<(&'static str, usize)> {
        let replay = Replay {
            phases: &self.phases,
            step: Step::new(Isa::available()[0], threads, batch),
        };
        let name = |phase: &Phase| match phase {
            Phase::Rows(_, chain) => chain[0].name(),
            Phase::Tasks(op) => op.name(),
        };
        let describe = |phase| (name(phase), replay.task_count(phase));
        self.phases.iter().map(describe).collect()
    }
}

/// One run of a program. It is private, so that it only runs in a pool and under [`BUFFER_LOCK`].
struct Replay<'a> {
    phases: &'a [Phase],
    step: Step<'a>,
}

impl Replay<'_> {
    fn rows_per_task(&self, rows: Rows) -> usize {
        (self.step.batch.count(rows) / self.step.threads).clamp(1, MAX_ROWS_PER_TASK)
    }

    fn task_count(&self, phase: &Phase) -> usize {
        match phase {
            Phase::Rows(rows, _) => self
                .step
                .batch
                .count(*rows)
                .div_ceil(self.rows_per_task(*rows)),
            Phase::Tasks(op) => op.task_count(&self.step),
        }
    }
}

impl Work for Replay<'_> {
    fn run(&self, phase: usize, tasks: Range<usize>) {
        match &self.phases[phase] {
            Phase::Rows(rows, chain) => {
                let size = self.rows_per_task(*rows);
                for row in tasks.start * size..self.step.batch.count(*rows).min(tasks.end * size) {
                    for op in chain {
                        // SAFETY: the pool gives each task, and so each row, to one thread, and
                        // runs only this chain meanwhile, which writes one kind of `Rows`.
                        unsafe { op.run(&self.step, row) };
                    }
                }
            }
            // SAFETY: the pool runs each task once, and nothing but this operation meanwhile.
            Phase::Tasks(op) => unsafe { op.run_all(&self.step, tasks) },
        }
    }

    fn prefetch(&self, phase: usize, tasks: Range<usize>, part: usize) -> bool {
        matches!(&self.phases[phase], Phase::Tasks(op) if op.prefetch(&self.step, tasks, part))
    }
}
