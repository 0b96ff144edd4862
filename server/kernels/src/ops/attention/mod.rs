//! Causal attention over the paged cache.
//!
//! A context is cut into segments at absolute positions. Each gives a partial softmax, and those
//! are merged in order. So the result is the same whether one task walks all the segments or, for
//! a lone token with a long context, several share them.

mod partial;
mod plan;
mod task;

use std::ops::Range;
use std::sync::Arc;

use self::partial::{clear, finish, merge, partial_width};
pub(super) use self::plan::Plan;
use self::plan::{MAX_SHARED_SEGMENTS, SEGMENT};
use self::task::Task;
use super::cache::KvCache;
use super::{Checked, Op, RowOp, Step, TaskOp, with_scratch};
use crate::batch::{Batch, Rows};
use crate::buffer::{Buffer, Shape};
use crate::element::with_element;
use crate::simd::with_simd;
use crate::{Result, ensure};

#[derive(Clone, Copy)]
pub struct Settings {
    pub scale: f32,
    /// How many positions a token sees, itself included.
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
}

/// Two operations, to run in turn: attention, and the merging of shared segments.
pub fn attend(
    queries: Buffer,
    cache: Arc<KvCache>,
    settings: Settings,
    output: Buffer,
) -> Result<[Op; 2]> {
    let heads = cache.heads;
    ensure(
        output.shape().rows == Rows::Tokens
            && output.can_follow(&queries)
            && [queries.width(), output.width()] == [heads.query * heads.size; 2]
            && settings.window != Some(0),
        "the buffers or the window do not fit the attention heads",
    )?;
    let partials = Buffer::zeroed(Shape {
        rows: Rows::Tokens,
        capacity: MAX_SHARED_SEGMENTS * heads.query,
        width: partial_width(heads),
    })?;
    let attention = Arc::new(Attention {
        queries,
        cache,
        settings,
        partials,
        output,
    });
    Ok([Op::Tasks(attention.clone()), Op::Row(attention)])
}

struct Attention {
    queries: Buffer,
    cache: Arc<KvCache>,
    settings: Settings,
    /// A partial for each slot and query head.
    partials: Buffer,
    output: Buffer,
}

impl Checked for Attention {
    fn shape(&self) -> Shape {
        self.output.shape()
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        self.cache.check(batch)
    }
}

impl TaskOp for Attention {
    fn task_count(&self, step: &Step) -> usize {
        self.cache.heads.key_value * Plan::of(step).pieces.len()
    }

    fn prefetch(&self, step: &Step, tasks: Range<usize>, part: usize) -> bool {
        let task = Task::new(self, step, tasks.start);
        let Some(&block) = task.first_blocks().get(part / 2) else {
            return false;
        };
        self.cache
            .prefetch(task.head, block as usize, part % 2 == 1);
        true
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let task = Task::new(self, step, task);
        with_scratch(task.scratch_len(), |scratch| {
            with_element!(self.cache.dtype, |E| {
                // SAFETY: only other tasks of this operation run meanwhile.
                with_simd!(step.isa, |s| unsafe { task.run::<_, E>(s, scratch) });
            });
        });
    }
}

impl RowOp for Attention {
    unsafe fn run(&self, step: &Step, row: usize) {
        let Some(first_slot) = Plan::of(step).first_slots[row] else {
            return;
        };
        let heads = self.cache.heads;
        let seen = self.seen_from(step.batch.tokens()[row].position);
        // SAFETY: the row is this thread's alone.
        let output = unsafe { self.output.row_mut(row) };
        with_scratch(partial_width(heads), |total| {
            with_simd!(step.isa, |s| {
                for (head, output) in output.chunks_mut(heads.size).enumerate() {
                    clear(total);
                    for segment in seen.start / SEGMENT..seen.end.div_ceil(SEGMENT) {
                        let index = (first_slot + segment) * heads.query + head;
                        // SAFETY: no row operation writes partials.
                        merge(s, total, unsafe { self.partials.row(index) });
                    }
                    finish(s, total, output);
                }
            });
        });
    }
}

impl Attention {
    #[inline(always)]
    fn seen_from(&self, position: usize) -> Range<usize> {
        let end = position + 1;
        end.saturating_sub(self.settings.window.unwrap_or(end))..end
    }
}
