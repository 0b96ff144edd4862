//! Attention over the paged cache.
//!
//! As in flash-decoding, a context is split into segments, each gives a partial softmax, and those
//! are merged. Segments start at absolute positions and are merged in order. So the result is the
//! same whether one task walks them all or each is a task of its own (split-KV), as when decoding
//! a long context.

mod float;
mod latent;
mod partial;
mod plan;
mod quantized;
mod segment;
mod task;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use self::partial::{clear, merge, partial_width, split_mut};
pub(super) use self::plan::AttentionPlan;
use self::plan::{MAX_SPLIT_SEGMENTS, SEGMENT, SEGMENT_BLOCKS};
use self::task::AttentionTask;
use super::kv_cache::{CacheDtype, KvCache};
use super::{Checked, Op, Step, TaskOp, with_scratch};
use crate::batch::{Batch, Rows};
use crate::buffer::{Buffer, Shape};
use crate::memory::prefetch;
use crate::simd::{Simd, math, with_simd};
use crate::{Result, ensure};

pub struct AttentionParams {
    pub scale: f32,
    /// Whether the tokens of a bidirectional span see to its end. If not, every span is causal.
    pub allows_bidirectional: bool,
    /// How many positions a token sees up to its own, itself included. It hides no later ones.
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    /// With `(beta, period)`, a query is multiplied by `1 + beta * ln(1 + position / period)`.
    pub temperature: Option<(f32, NonZeroUsize)>,
    /// A logit for each query head, which joins the softmax and has no value.
    pub sinks: Option<Vec<f32>>,
}

/// Returns two operations, to run in order: attention, and the merge of the split-KV partials.
pub fn attend(
    queries: Buffer,
    cache: Arc<KvCache>,
    params: AttentionParams,
    output: Buffer,
) -> Result<[Op; 2]> {
    let heads = cache.heads;
    ensure(
        output.shape().rows == Rows::Tokens
            && output.can_be_output_for(&queries)
            && queries.width() == heads.query * heads.size
            && output.width() == heads.query * heads.value_size()
            && (params.sinks.as_ref()).is_none_or(|sinks| sinks.len() == heads.query)
            && params.window != Some(0),
        "the buffers, the window or the sinks do not fit the attention heads",
    )?;
    let partials = Buffer::zeroed(Shape {
        rows: Rows::Tokens,
        capacity: MAX_SPLIT_SEGMENTS * heads.query,
        width: partial_width(heads),
    })?;
    let attention = Arc::new(Attention {
        queries,
        cache,
        params,
        partials,
        output,
    });
    let merge = Arc::new(MergePartials(attention.clone()));
    Ok([Op::Tasks(attention), Op::Tasks(merge)])
}

struct Attention {
    queries: Buffer,
    cache: Arc<KvCache>,
    params: AttentionParams,
    /// A partial softmax for each split-KV segment and query head.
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
        self.cache.heads.key_value * self.plan(step).query_tiles.len()
    }

    fn prefetch(&self, step: &Step, tasks: Range<usize>, part: usize) -> bool {
        let pages = AttentionTask::new(self, step, tasks.start).pages();
        let Some(&block) = pages.blocks.get(part).filter(|_| part < SEGMENT_BLOCKS) else {
            return false;
        };
        let (start, bytes) = self.cache.page_address(pages.head, block as usize);
        prefetch(start, bytes);
        true
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        // A thread mostly runs consecutive tasks, so each prefetches for the next.
        let next = AttentionTask::new(self, step, (task + 1).min(self.task_count(step) - 1));
        let task = AttentionTask::new(self, step, task);
        with_scratch(task.scratch_len(), |scratch| {
            // SAFETY: only other tasks of this operation run meanwhile.
            with_simd!(step.isa, |s| unsafe { task.run(s, next.pages(), scratch) });
        });
    }
}

/// A task is one token that uses split-KV, for the query heads of one KV head.
struct MergePartials(Arc<Attention>);

impl Checked for MergePartials {
    fn shape(&self) -> Shape {
        self.0.shape()
    }
}

impl TaskOp for MergePartials {
    fn task_count(&self, step: &Step) -> usize {
        self.0.cache.heads.key_value * self.0.plan(step).split_tokens.len()
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let (attention, heads) = (&self.0, self.0.cache.heads);
        let tokens = &attention.plan(step).split_tokens;
        let (kv_head, token) = (task / tokens.len(), &tokens[task % tokens.len()]);
        let seen = attention.first_seen(step.batch.tokens()[token.row].position)..token.context;
        let (width, size) = (partial_width(heads), heads.value_size());
        with_scratch(width, |total| {
            with_simd!(step.isa, |s| {
                for head in kv_head * heads.group()..(kv_head + 1) * heads.group() {
                    clear(total, attention.sink(head));
                    for segment in seen.start / SEGMENT..seen.end.div_ceil(SEGMENT) {
                        let index = (token.first_partial + segment) * heads.query + head;
                        // SAFETY: this operation does not write partials.
                        merge(s, total, unsafe { attention.partials.row(index) });
                    }
                    let start = (token.row * heads.query + head) * size;
                    // SAFETY: no other task has both this token and this head.
                    let output = unsafe { attention.output.values_mut(start..start + size) };
                    attention.finish(s, total, output);
                }
            });
        });
    }
}

impl Attention {
    fn plan<'a>(&self, step: &'a Step) -> &'a AttentionPlan {
        let is_causal = !(self.params.allows_bidirectional && step.batch.has_bidirectional_spans());
        (step.attention_plans[usize::from(is_causal)])
            .get_or_init(|| AttentionPlan::new(step, self.cache.heads, is_causal))
    }

    /// Turns the merged partials into a head's output.
    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, total: &mut [f32], output: &mut [f32]) {
        let (values, [_, weight]) = split_mut(total);
        if let CacheDtype::Quantized(_) = self.cache.dtype {
            self.cache.hadamard.invert(s, values);
        }
        math::scale(s, values, weight.recip(), output);
    }

    #[inline(always)]
    fn sink(&self, head: usize) -> Option<f32> {
        self.params.sinks.as_ref().map(|sinks| sinks[head])
    }

    /// What multiplies the query at `position`.
    #[inline(always)]
    fn scale_at(&self, position: usize) -> f32 {
        let AttentionParams { scale, .. } = self.params;
        self.params.temperature.map_or(scale, |(beta, period)| {
            scale * (1.0 + beta * ((position / period) as f32).ln_1p())
        })
    }

    /// The first position that the sliding window leaves visible from `position`.
    #[inline(always)]
    fn first_seen(&self, position: usize) -> usize {
        let end = position + 1;
        end.saturating_sub(self.params.window.unwrap_or(end))
    }
}
