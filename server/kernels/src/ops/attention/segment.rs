//! The part of a segment that a task reads, and the two products that it computes over it.

use std::ops::Range;

use super::plan::SEGMENT;
use crate::batch::BLOCK_TOKENS;
use crate::ops::kv_cache::{Heads, KvCache, Page};
use crate::simd::Simd;

/// The products for one type of cache. An implementation holds the task's queries.
///
/// While keys are read their values are prefetched, and then the next segment's keys.
pub trait Products {
    /// Fills in `scores`, which is [queries, stride], for all positions of the segment's blocks.
    fn score<S: Simd>(&mut self, s: S, segment: &Segment, scores: &mut [f32]);

    /// Sets the values of each query's partial to their weighted sum. `weights` is like `scores`.
    fn mix<S: Simd>(&mut self, s: S, segment: &Segment, weights: &[f32], partials: &mut [f32]);
}

/// The blocks of one KV head in which a task's queries see anything.
pub struct Segment<'a> {
    cache: &'a KvCache,
    head: usize,
    /// The block table from the first of those blocks on.
    block_table: &'a [u32],
    /// The position at which the first block starts.
    pub origin: usize,
    /// The positions that any query sees, counted from `origin`.
    pub seen: Range<usize>,
    pub blocks: usize,
    pub queries: usize,
    /// The distance between two queries' scores.
    pub stride: usize,
}

/// Rows of scores that lay a power of two apart would compete for a few sets of the L1 cache.
pub const MAX_STRIDE: usize = SEGMENT + 16;

impl<'a> Segment<'a> {
    /// # Safety
    /// Nothing may write to the cache while the result lives.
    #[inline(always)]
    pub unsafe fn new(
        cache: &'a KvCache,
        head: usize,
        block_table: &'a [u32],
        seen: Range<usize>,
        queries: usize,
    ) -> Self {
        let first = seen.start / BLOCK_TOKENS;
        let (origin, blocks) = (
            first * BLOCK_TOKENS,
            seen.end.div_ceil(BLOCK_TOKENS) - first,
        );
        Self {
            cache,
            head,
            block_table: &block_table[first..],
            origin,
            seen: seen.start - origin..seen.end - origin,
            blocks,
            queries,
            stride: blocks * BLOCK_TOKENS + MAX_STRIDE - SEGMENT,
        }
    }

    #[inline(always)]
    pub fn heads(&self) -> Heads {
        self.cache.heads
    }

    /// Past the end of the sequence this is its last page, which is good for a prefetch.
    #[inline(always)]
    pub fn page(&self, block: usize) -> Page<'a> {
        let block = self.block_table[block.min(self.block_table.len() - 1)];
        // SAFETY: the caller of `new` excludes writers.
        unsafe { self.cache.page(self.head, block as usize) }
    }

    /// The page one segment after [`Self::page`].
    #[inline(always)]
    pub fn page_in_next(&self, block: usize) -> Page<'a> {
        self.page(block + SEGMENT / BLOCK_TOKENS)
    }
}
