//! Attention for a few tokens and one KV head, whose keys and values are read once for them all.

use std::marker::PhantomData;
use std::ops::Range;

use super::Attention;
use super::float::Floats;
use super::partial::{clear, merge, partial_width, softmax, split_mut};
use super::plan::{QueryTile, SEGMENT, SEGMENT_BLOCKS};
use super::quantized::Quantized;
use super::segment::{Lookahead, MAX_STRIDE, Pages, Products, Segment};
use crate::batch::BLOCK_TOKENS;
use crate::element::with_element;
use crate::matrix::TILE;
use crate::matrix::q8::Q8Block;
use crate::ops::Step;
use crate::ops::kv_cache::CacheDtype;
use crate::ops::kv_cache::codes::with_codes;
use crate::simd::{Simd, math, vectorized};

/// A task's queries are [tokens of the query tile, `group`]: the query heads that share a KV head.
pub struct AttentionTask<'a> {
    attention: &'a Attention,
    q_tile: &'a QueryTile,
    block_table: &'a [u32],
    head: usize,
    group: usize,
}

impl<'a> AttentionTask<'a> {
    pub fn new(attention: &'a Attention, step: &'a Step, number: usize) -> Self {
        let (plan, heads) = (attention.plan(step), attention.cache.heads);
        let q_tile = &plan.query_tiles[number % plan.query_tiles.len()];
        Self {
            attention,
            q_tile,
            block_table: step.batch.spans()[q_tile.span].table(attention.cache.pool),
            head: number / plan.query_tiles.len(),
            group: heads.group(),
        }
    }

    /// All that the task reads.
    pub fn pages(&self) -> Pages<'a> {
        self.pages_from(
            self.seen(self.q_tile.positions.clone(), self.q_tile.segments.start)
                .start,
        )
    }

    #[inline(always)]
    fn pages_from(&self, position: usize) -> Pages<'a> {
        let end = (self.q_tile.segments.end * SEGMENT).min(self.q_tile.context);
        let entries = position / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
        Pages {
            head: self.head,
            blocks: self.block_table.get(entries).unwrap_or_default(),
        }
    }

    pub fn scratch_len(&self) -> usize {
        let heads = self.attention.cache.heads;
        let queries = match self.attention.cache.dtype {
            CacheDtype::Float(_) => heads.size,
            CacheDtype::Quantized(_) => {
                (heads.value_tiles() + SEGMENT_BLOCKS) * size_of::<Q8Block>() / 4
            }
        };
        self.softmax_len() + self.query_count() * queries
    }

    /// The part of the scratch space that [`Self::attend`] needs.
    fn softmax_len(&self) -> usize {
        self.query_count() * (MAX_STRIDE + 2 * partial_width(self.attention.cache.heads))
    }

    fn query_count(&self) -> usize {
        self.q_tile.positions.len() * self.group
    }

    #[inline(always)]
    fn query_head(&self, query: usize) -> usize {
        self.head * self.group + query % self.group
    }

    #[inline(always)]
    fn position(&self, query: usize) -> usize {
        self.q_tile.positions.start + query / self.group
    }

    /// Where a query lies in a buffer whose heads have `size` elements.
    #[inline(always)]
    fn query_range(&self, query: usize, size: usize) -> Range<usize> {
        let row = self.q_tile.first_row + query / self.group;
        let start = (row * self.attention.cache.heads.query + self.query_head(query)) * size;
        start..start + size
    }

    /// The positions of `segment` that any of `tokens` sees.
    #[inline(always)]
    fn seen(&self, tokens: Range<usize>, segment: usize) -> Range<usize> {
        let start = self.attention.first_seen(tokens.start);
        let end = self.q_tile.context_of(tokens.end - 1);
        start.max(segment * SEGMENT)..end.min((segment + 1) * SEGMENT)
    }

    #[inline(always)]
    fn seen_by(&self, token: usize, segment: usize) -> Range<usize> {
        let position = self.q_tile.positions.start + token;
        self.seen(position..position + 1, segment)
    }

    /// Multiplies a query by the softmax's scale.
    #[inline(always)]
    fn scale_query<S: Simd>(&self, s: S, query: usize, scaled: &mut [f32]) {
        let attention = self.attention;
        let range = self.query_range(query, scaled.len());
        // SAFETY: this operation does not write to its queries.
        let values = unsafe { attention.queries.values(range) };
        math::scale(s, values, attention.scale_at(self.position(query)), scaled);
    }

    /// `next` is prefetched as the task ends.
    ///
    /// # Safety
    /// As for [`TaskOp::run`](crate::ops::TaskOp::run).
    #[inline(always)]
    pub unsafe fn run<S: Simd>(&self, s: S, next: Pages, scratch: &mut [f32]) {
        let (cache, count) = (&self.attention.cache, self.query_count());
        let (scratch, queries) = scratch.split_at_mut(self.softmax_len());
        for query in 0..count {
            let [input, output] = [cache.heads.size, cache.heads.value_size()];
            (self.attention.queries).prefetch(self.query_range(query, input));
            (self.attention.output).prefetch(self.query_range(query, output));
        }
        let lookahead = Lookahead::new(self.pages(), next);
        macro_rules! attend {
            ($products:expr) => {{
                let products = $products;
                // SAFETY: passed on to the caller.
                vectorized!(s, unsafe { self.attend(s, products, lookahead, scratch) })
            }};
        }
        match cache.dtype {
            CacheDtype::Float(dtype) => {
                for (query, scaled) in queries.chunks_mut(cache.heads.size).enumerate() {
                    self.scale_query(s, query, scaled);
                }
                with_element!(dtype, |E| attend!(Floats {
                    queries,
                    element: PhantomData::<E>,
                }));
            }
            CacheDtype::Quantized(width) => {
                let blocks = bytemuck::cast_slice_mut(queries);
                let (queries, weights) = blocks.split_at_mut(cache.heads.value_tiles() * count);
                let (scaled, spare) = scratch.split_at_mut(cache.heads.size);
                for query in 0..count {
                    self.scale_query(s, query, scaled);
                    let rotated = cache.hadamard.apply(s, scaled, spare);
                    for (tile, values) in rotated.as_chunks::<TILE>().0.iter().enumerate() {
                        Q8Block::quantize(s, values, &mut queries[tile * count + query]);
                    }
                }
                with_codes!(width, |K, V| attend!(Quantized {
                    queries,
                    weights,
                    codes: PhantomData::<(K, V)>,
                }));
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn attend<S: Simd>(
        &self,
        s: S,
        mut products: impl Products,
        lookahead: Lookahead,
        scratch: &mut [f32],
    ) {
        let (attention, count) = (self.attention, self.query_count());
        let heads = attention.cache.heads;
        let width = partial_width(heads);
        let (partials, scratch) = scratch.split_at_mut(count * width);
        let (totals, scores) = scratch.split_at_mut(count * width);
        for (query, total) in totals.chunks_mut(width).enumerate() {
            clear(total, attention.sink(self.query_head(query)));
        }
        for index in self.q_tile.segments.clone() {
            let seen = self.seen(self.q_tile.positions.clone(), index);
            if seen.is_empty() {
                continue;
            }
            let pages = self.pages_from(seen.start);
            // SAFETY: this operation does not write to the cache.
            let segment = unsafe { Segment::new(&attention.cache, pages, lookahead, seen, count) };
            let scores = &mut scores[..count * segment.stride];
            products.score(s, &segment, scores);
            self.softmax(s, &segment, scores, partials);
            products.mix(s, &segment, scores, partials);

            let len = self.group * width;
            let tokens = partials.chunks(len).zip(totals.chunks_mut(len));
            for (token, (partials, totals)) in tokens.enumerate() {
                if let Some(first) = self.q_tile.first_partial_of(token) {
                    let start = (first + index) * heads.query * width + self.head * len;
                    // SAFETY: no other task has this token, this segment and these heads.
                    unsafe { attention.partials.values_mut(start..start + len) }
                        .copy_from_slice(partials);
                } else if !self.seen_by(token, index).is_empty() {
                    for (total, partial) in totals.chunks_mut(width).zip(partials.chunks(width)) {
                        merge(s, total, partial);
                    }
                }
            }
        }
        if self.q_tile.first_partial.is_none() {
            for (query, total) in totals.chunks_mut(width).enumerate() {
                let range = self.query_range(query, heads.value_size());
                // SAFETY: no other task has both this token and this head.
                let output = unsafe { attention.output.values_mut(range) };
                attention.finish(s, total, output);
            }
        }
    }

    /// Turns scores into weights, and notes each query's max and sum in its partial.
    #[inline(always)]
    fn softmax<S: Simd>(&self, s: S, segment: &Segment, scores: &mut [f32], partials: &mut [f32]) {
        let (origin, width) = (segment.origin, partial_width(segment.heads()));
        let rows = scores.chunks_mut(segment.stride);
        for (query, (scores, partial)) in rows.zip(partials.chunks_mut(width)).enumerate() {
            let scores = &mut scores[..segment.blocks * BLOCK_TOKENS];
            let own = self.seen_by(query / self.group, origin / SEGMENT);
            if own.is_empty() {
                scores.fill(0.0);
            } else {
                let own = own.start - origin..own.end - origin;
                *split_mut(partial).1 = softmax(s, scores, own, self.attention.params.soft_cap);
            }
        }
    }
}
