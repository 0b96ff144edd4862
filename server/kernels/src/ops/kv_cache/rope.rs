//! RoPE, and the operation that applies it and writes to the KV cache.

use std::sync::Arc;

use super::KvCache;
use crate::batch::{BLOCK_TOKENS, Batch, Rows};
use crate::buffer::{Buffer, Shape};
use crate::memory::prefetch;
use crate::ops::elementwise::RowFunction;
use crate::ops::{Checked, Op, Step, TaskOp, even_part, with_scratch};
use crate::simd::{Simd, vectors, with_simd};
use crate::{Result, ensure};

const MAX_ROWS_PER_TASK: usize = 64;
const PREFETCH_ROWS: usize = 4;

/// Applies RoPE to the queries and keys of `qkv`. The queries go to `queries`, and the keys and
/// values to `cache`.
///
/// `cos_sin` has cosines, then sines. If it is narrower than a head, the rest of the head is not
/// rotated. A layer without RoPE passes `None`.
pub fn rotate_and_cache(
    qkv: Buffer,
    cos_sin: Option<Buffer>,
    cache: Arc<KvCache>,
    queries: Buffer,
) -> Result<Op> {
    let heads = cache.heads;
    ensure(
        queries.shape().rows == Rows::Tokens
            && queries.can_be_output_for(&qkv)
            && queries.width() == heads.query * heads.size
            && qkv.width() == heads.qkv_width()
            && cos_sin.as_ref().is_none_or(|cos_sin| {
                queries.can_be_output_for(cos_sin)
                    && cos_sin.width() <= heads.size
                    && cos_sin.width().is_multiple_of(2)
            }),
        "the buffers do not fit the attention heads",
    )?;
    Ok(Op::Tasks(Arc::new(RotateAndCache {
        qkv,
        cos_sin,
        cache,
        queries,
    })))
}

struct RotateAndCache {
    qkv: Buffer,
    cos_sin: Option<Buffer>,
    cache: Arc<KvCache>,
    queries: Buffer,
}

impl Checked for RotateAndCache {
    fn shape(&self) -> Shape {
        self.queries.shape()
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        self.cache.check(batch)
    }
}

impl RotateAndCache {
    fn row_chunks(&self, step: &Step) -> usize {
        let (rows, heads) = (step.batch.tokens().len(), self.cache.heads.key_value);
        // Different sequences write to different pages, so even single rows of theirs can be apart.
        let by_spans = step.pieces_wanted(heads).min(step.batch.spans().len());
        (step.row_chunks(rows, MAX_ROWS_PER_TASK, heads)).max(by_spans)
    }

    /// Does one token's work for one KV head and the query heads that share it.
    ///
    /// # Safety
    /// Meanwhile other threads may only do the same for other heads or rows.
    #[inline(always)]
    unsafe fn run_head<S: Simd>(
        &self,
        s: S,
        step: &Step,
        [head, row]: [usize; 2],
        scratch: &mut [f32],
    ) {
        let (cache, heads) = (&self.cache, self.cache.heads);
        let (size, group) = (heads.size, heads.group() * heads.size);
        let start = row * self.queries.width() + head * group;
        // SAFETY: these queries are this task's alone, and the output is no input.
        let (qkv, cos_sin, rotated) = unsafe {
            let cos_sin = self.cos_sin.as_ref().map_or(&[][..], |all| all.row(row));
            let rotated = self.queries.values_mut(start..start + group);
            (self.qkv.row(row), cos_sin, rotated)
        };
        let (queries, rest) = qkv.split_at(self.queries.width());
        let (keys, values) = rest.split_at(heads.key_value * size);
        // A head's rows lie too far apart for the processor's own prefetcher.
        let ahead = PREFETCH_ROWS * qkv.len();
        prefetch(queries.as_ptr().wrapping_add(ahead + head * group), group);
        prefetch(keys.as_ptr().wrapping_add(ahead + head * size), size);
        prefetch(values.as_ptr().wrapping_add(ahead + head * size), size);
        prefetch(
            rotated.as_ptr().wrapping_add(PREFETCH_ROWS * queries.len()),
            group,
        );
        RotateHeads { size }.apply(s, [&queries[head * group..][..group], cos_sin], rotated);

        let (key, scratch) = scratch.split_at_mut(size);
        rotate(s, &keys[head * size..][..size], cos_sin, key);
        let value = (values.get(head * size..(head + 1) * size)).unwrap_or_default();
        let slot = step.batch.tokens()[row].slots[cache.pool as usize];
        // SAFETY: a batch gives each token its own slot, and only `attend` reads it.
        unsafe { cache.write(s, head, slot, [key, value], scratch) };
    }
}

/// A task is a run of rows for one KV head, so that one thread writes a page's cache lines.
impl TaskOp for RotateAndCache {
    fn task_count(&self, step: &Step) -> usize {
        self.cache.heads.key_value * self.row_chunks(step)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let (heads, chunks) = (self.cache.heads, self.row_chunks(step));
        let rows = even_part(step.batch.tokens().len(), task % chunks, chunks);
        let (head, pool) = (task / chunks, self.cache.pool as usize);
        let block = |row: usize| step.batch.tokens()[row].slots[pool] / BLOCK_TOKENS;
        with_scratch(heads.size + heads.padded_size(), |scratch| {
            with_simd!(step.isa, |s| {
                for row in rows.clone() {
                    if row == rows.start || block(row) != block(row - 1) {
                        self.cache.prefetch_keys(head, block(row));
                    }
                    // SAFETY: no other task has both this head and this row.
                    unsafe { self.run_head(s, step, [head, row], scratch) };
                }
            });
        });
    }
}

/// Applies RoPE to each head of a row. The second input is `cos_sin`.
pub struct RotateHeads {
    pub size: usize,
}

impl RowFunction<2> for RotateHeads {
    fn fits(&self, [input, cos_sin]: [usize; 2], output: usize) -> bool {
        input == output
            && input.is_multiple_of(self.size)
            && cos_sin <= self.size
            && cos_sin.is_multiple_of(2)
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, [input, cos_sin]: [&[f32]; 2], output: &mut [f32]) {
        for (head, output) in input.chunks(self.size).zip(output.chunks_mut(self.size)) {
            rotate(s, head, cos_sin, output);
        }
    }
}

/// NeoX-style RoPE: element i is paired with element i + half the width of `cos_sin`.
#[inline(always)]
fn rotate<S: Simd>(s: S, head: &[f32], cos_sin: &[f32], output: &mut [f32]) {
    let half = cos_sin.len() / 2;
    let (cosines, sines) = cos_sin.split_at(half);
    let (xs, ys) = head[..2 * half].split_at(half);
    for at in vectors::<S>(half) {
        let (cos, sin) = (s.load_at(cosines, at, 0.0), s.load_at(sines, at, 0.0));
        let (x, y) = (s.load_at(xs, at, 0.0), s.load_at(ys, at, 0.0));
        let (first, second) = output[..2 * half].split_at_mut(half);
        s.store_at(first, at, s.sub(s.mul(x, cos), s.mul(y, sin)));
        s.store_at(second, at, s.add(s.mul(y, cos), s.mul(x, sin)));
    }
    if 2 * half < head.len() {
        output[2 * half..].copy_from_slice(&head[2 * half..]);
    }
}
