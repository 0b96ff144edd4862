//! The part of a segment that a task reads, and the two products that it computes over it.

use std::ops::Range;

use super::plan::{SEGMENT, SEGMENT_BLOCKS};
use crate::batch::BLOCK_TOKENS;
use crate::ops::kv_cache::{Heads, KvCache, Page};
use crate::simd::Simd;

/// The products for one type of cache. An implementation holds the task's queries.
pub trait Products {
    /// Fills in `scores`, which is [queries, stride], for all positions of the segment's blocks.
    fn score<S: Simd>(&mut self, s: S, segment: &Segment, scores: &mut [f32]);

    /// Sets the values of each query's partial to their weighted sum. `weights` is like `scores`.
    fn mix<S: Simd>(&mut self, s: S, segment: &Segment, weights: &[f32], partials: &mut [f32]);
}

/// Pages in the order in which they are read.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    pub head: usize,
    pub blocks: &'a [u32],
}

/// Prefetching runs `distance` pages ahead of a task, and on into those of the `next`.
#[derive(Clone, Copy)]
pub struct Lookahead<'a> {
    distance: usize,
    next: Pages<'a>,
}

impl<'a> Lookahead<'a> {
    pub fn new(own: Pages, next: Pages<'a>) -> Self {
        let distance = own.blocks.len().min(SEGMENT_BLOCKS);
        Self { distance, next }
    }
}

/// The blocks of one KV head in which a task's queries see anything.
pub struct Segment<'a> {
    cache: &'a KvCache,
    /// The task's pages from the first of those blocks on.
    pages: Pages<'a>,
    lookahead: Lookahead<'a>,
    /// The position at which the first block starts.
    pub origin: usize,
    /// The positions that any query sees, counted from `origin`.
    pub seen: Range<usize>,
    pub blocks: usize,
    pub queries: usize,
    /// The distance between two queries' scores.
    pub stride: usize,
}

/// Rows of scores a power of two apart would compete for a few sets of the L1 cache.
const ROW_PADDING: usize = 16;
pub const MAX_STRIDE: usize = SEGMENT + ROW_PADDING;

impl<'a> Segment<'a> {
    /// # Safety
    /// Nothing may write to the cache while the result lives.
    #[inline(always)]
    pub unsafe fn new(
        cache: &'a KvCache,
        pages: Pages<'a>,
        lookahead: Lookahead<'a>,
        seen: Range<usize>,
        queries: usize,
    ) -> Self {
        let origin = seen.start / BLOCK_TOKENS * BLOCK_TOKENS;
        let blocks = (seen.end - origin).div_ceil(BLOCK_TOKENS);
        Self {
            cache,
            pages,
            lookahead,
            origin,
            seen: seen.start - origin..seen.end - origin,
            blocks,
            queries,
            stride: blocks * BLOCK_TOKENS + ROW_PADDING,
        }
    }

    #[inline(always)]
    pub fn heads(&self) -> Heads {
        self.cache.heads
    }

    #[inline(always)]
    pub fn page(&self, block: usize) -> Page<'a> {
        // SAFETY: the caller of `new` excludes writers.
        unsafe { (self.cache).page(self.pages.head, self.pages.blocks[block] as usize) }
    }

    /// The half of a page to prefetch while reading the keys of `block`.
    #[inline(always)]
    pub fn upcoming_for_keys(&self, block: usize) -> *const u8 {
        let Lookahead { distance, next } = self.lookahead;
        let (own, index) = (self.pages, block / 2 + distance);
        let (head, number) = match own.blocks.get(index) {
            Some(&number) => (own.head, number),
            None => (next.blocks.get(index - own.blocks.len()))
                .map_or((own.head, own.blocks[0]), |&number| (next.head, number)),
        };
        let (start, bytes) = self.cache.page_address(head, number as usize);
        start.wrapping_add(block % 2 * bytes / 2)
    }

    /// Likewise for its values. The halves follow those of the keys, so memory is read in order.
    #[inline(always)]
    pub fn upcoming_for_values(&self, block: usize) -> *const u8 {
        self.upcoming_for_keys(self.blocks + block)
    }
}
