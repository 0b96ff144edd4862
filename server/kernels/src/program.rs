//! A recorded list of operations, replayed for each batch.

use std::sync::{Arc, Mutex};

use crate::batch::{Batch, Rows};
use crate::ops::{Op, RowOp, Step, TaskOp};
use crate::pool::{Pool, lock};
use crate::simd::Isa;
use crate::{Result, ensure};

/// Rows in a task at most. Neighbouring rows share cache lines, so they go to one thread.
const MAX_ROWS_PER_TASK: usize = 16;

/// What runs between two barriers.
enum Phase {
    /// Neighbouring row operations, fused: each row passes through all while it is in the cache.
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
        /// Programs can share buffers, so only one runs at a time.
        static RUNNING: Mutex<()> = Mutex::new(());

        for op in &self.ops {
            let op = op.as_checked();
            let shape = op.shape();
            let fits = batch.count(shape.rows) <= shape.capacity;
            ensure(fits, "the batch is larger than the one recorded")?;
            op.check(batch)?;
        }
        let step = Step::new(isa, pool.threads(), batch);
        let rows_per_task = |rows| (batch.count(rows) / step.threads).clamp(1, MAX_ROWS_PER_TASK);
        let task_count = |phase: &Phase| match phase {
            Phase::Rows(rows, _) => batch.count(*rows).div_ceil(rows_per_task(*rows)),
            Phase::Tasks(op) => op.task_count(&step),
        };
        let task_counts: Vec<usize> = self.phases.iter().map(task_count).collect();

        let _running = lock(&RUNNING);
        pool.run(&task_counts, &|phase, task| match &self.phases[phase] {
            Phase::Rows(rows, chain) => {
                let size = rows_per_task(*rows);
                for row in task * size..batch.count(*rows).min((task + 1) * size) {
                    for op in chain {
                        // SAFETY: the pool gives each task, and so each row, to one thread, and
                        // runs nothing but this chain meanwhile. All of it writes one kind of rows.
                        unsafe { op.run(&step, row) };
                    }
                }
            }
            // SAFETY: the pool runs each task once, and nothing but this operation meanwhile.
            Phase::Tasks(op) => unsafe { op.run(&step, task) },
        });
        Ok(())
    }
}
