//! Attention's two products over a quantized cache, as integer dot products.
//!
//! Queries and softmax weights are rounded to 8 bits in blocks of 32, as a GEMM's inputs are. The
//! blocks of weights lie at absolute positions, so they do not depend on the other queries.

use std::marker::PhantomData;

use super::partial::partial_width;
use super::segment::{Products, Segment};
use crate::batch::BLOCK_TOKENS;
use crate::matrix::TILE;
use crate::matrix::float::Strided;
use crate::matrix::q8::Q8Block;
use crate::memory::prefetch;
use crate::ops::kv_cache::codes::{Codes, SCALE_BYTES, scales};
use crate::simd::{MAX_DOT_VECTORS, STEPS, Simd, vectorized, vectors};

/// A task's queries for a cache of keys `K` and values `V`.
pub struct Quantized<'a, K, V> {
    /// [tiles of a head, queries].
    pub queries: &'a [Q8Block],
    /// Room for [blocks of a segment, queries].
    pub weights: &'a mut [Q8Block],
    pub codes: PhantomData<(K, V)>,
}

impl<K: Codes, V: Codes> Products for Quantized<'_, K, V> {
    #[inline(always)]
    fn score<S: Simd>(&mut self, s: S, segment: &Segment, scores: &mut [f32]) {
        let (count, stride) = (segment.queries, segment.stride);
        for (query, scores) in scores.chunks_mut(stride).enumerate() {
            scores.fill(correction::<S, K>(self.queries, count, query));
        }
        for block in 0..segment.blocks {
            let (page, scores) = (segment.page(block), &mut scores[block * BLOCK_TOKENS..]);
            let upcoming = segment.upcoming_for_keys(block);
            let tiles = page.keys[SCALE_BYTES..].chunks_exact(K::TILE_BYTES);
            for (tile, keys) in tiles.enumerate() {
                let queries = &self.queries[tile * count..][..count];
                let upcoming = upcoming.wrapping_add(tile * Self::PREFETCH_BYTES);
                Self::accumulate::<S, K>(s, queries, keys, Strided::new(scores, stride), upcoming);
            }
            for at in vectors::<S>(BLOCK_TOKENS) {
                let [scale, _] = scales(s, page.keys, at);
                for query in 0..count {
                    let scores = &mut scores[query * stride + at..];
                    s.store(scores, s.mul(s.load(scores), scale));
                }
            }
        }
    }

    #[inline(always)]
    fn mix<S: Simd>(&mut self, s: S, segment: &Segment, weights: &[f32], partials: &mut [f32]) {
        let (count, width) = (segment.queries, partial_width(segment.heads()));
        let blocks = &mut self.weights[..segment.blocks * count];
        for (block, rounded) in blocks.chunks_mut(count).enumerate() {
            round_weights(s, segment, block, weights, rounded);
        }
        for (query, partial) in partials.chunks_mut(width).enumerate() {
            partial[..width - TILE].fill(correction::<S, V>(blocks, count, query));
        }
        for (block, weights) in blocks.chunks(count).enumerate() {
            let upcoming = segment.upcoming_for_values(block);
            let tiles = segment.page(block).values.chunks_exact(V::TILE_BYTES);
            for (tile, values) in tiles.enumerate() {
                let upcoming = upcoming.wrapping_add(tile * Self::PREFETCH_BYTES);
                let sums = Strided::new(&mut partials[tile * TILE..], width);
                Self::accumulate::<S, V>(s, weights, values, sums, upcoming);
            }
        }
    }
}

/// Multiplies each query's weights in `block` by the values' scales, and rounds them.
#[inline(always)]
fn round_weights<S: Simd>(
    s: S,
    segment: &Segment,
    block: usize,
    weights: &[f32],
    rounded: &mut [Q8Block],
) {
    let (first, mut factors) = (block * BLOCK_TOKENS, [0.0; BLOCK_TOKENS]);
    for at in vectors::<S>(BLOCK_TOKENS) {
        let [_, scale] = scales(s, segment.page(block).keys, at);
        s.store(&mut factors[at..], scale);
    }
    for (query, rounded) in rounded.iter_mut().enumerate() {
        let weights = &weights[query * segment.stride + first..][..BLOCK_TOKENS];
        let mut scaled = [0.0; BLOCK_TOKENS];
        for at in vectors::<S>(BLOCK_TOKENS) {
            // A position that the query does not see has no weight, and its scale may be another
            // request's NaN. A weight that is NaN itself has already spoiled the softmax's sum.
            let weight = s.load(&weights[at..]);
            let product = s.mul(weight, s.load(&factors[at..]));
            let kept = s.where_at_least(weight, s.splat(f32::MIN_POSITIVE), product);
            s.store(&mut scaled[at..], kept);
        }
        Q8Block::quantize(s, &scaled, rounded);
    }
}

/// Whether [`Simd::dot`] takes the codes with their top bit flipped, as `code - 128`.
const fn is_signed<S: Simd, C: Codes>() -> bool {
    S::SIGNED_BYTES && C::BITS == 8
}

/// What the codes' zero point adds to all of a query's sums. `inputs` is [blocks, `count`].
#[inline(always)]
fn correction<S: Simd, C: Codes>(inputs: &[Q8Block], count: usize, query: usize) -> f32 {
    let zero = C::ZERO - if is_signed::<S, C>() { 128.0 } else { 0.0 };
    let own = inputs[query..].iter().step_by(count);
    own.fold(0.0, |sum, block| sum + block.minus_sum * block.scale) * zero
}

impl<K: Codes, V: Codes> Quantized<'_, K, V> {
    /// What each tile prefetches. Those of a page's keys, or of its values, cover half a page.
    const PREFETCH_BYTES: usize = (K::TILE_BYTES + V::TILE_BYTES + SCALE_BYTES) / 2;

    /// `sums[r][c] += inputs[r].scale * Σ_k inputs[r].values[k] * tile[k][c]`.
    /// Meanwhile it prefetches from `upcoming`.
    #[inline(always)]
    fn accumulate<S: Simd, C: Codes>(
        s: S,
        inputs: &[Q8Block],
        tile: &[u8],
        sums: Strided<&mut [f32]>,
        upcoming: *const u8,
    ) {
        let tile = bytemuck::cast_slice(tile);
        let (groups, rest) = inputs.split_at(inputs.len() / S::DOT_TOKENS * S::DOT_TOKENS);
        let Strided { values, stride } = sums;
        macro_rules! sweep {
            ($rows:literal, $inputs:expr, $first:expr) => {{
                let sums = Strided::new(&mut values[$first * stride..], stride);
                vectorized!(
                    s,
                    Self::sweep::<S, C, $rows>(s, $inputs, tile, sums, upcoming)
                )
            }};
        }
        match S::DOT_TOKENS {
            _ if groups.is_empty() => {}
            1 => sweep!(1, groups, 0),
            2 => sweep!(2, groups, 0),
            _ => sweep!(4, groups, 0),
        }
        match rest.len() {
            0 => {}
            1 => sweep!(1, &rest[..1], groups.len()),
            2 => sweep!(2, &rest[..2], groups.len()),
            _ => sweep!(3, &rest[..3], groups.len()),
        }
    }

    /// Unpacks a few columns at a time, and multiplies all the inputs by them, `ROWS` at once.
    #[inline(always)]
    fn sweep<S: Simd, C: Codes, const ROWS: usize>(
        s: S,
        inputs: &[Q8Block],
        tile: &[u32],
        sums: Strided<&mut [f32]>,
        upcoming: *const u8,
    ) {
        let (tile, columns) = (&tile[..C::TILE_WORDS], S::DOT_VECTORS * S::LANES);
        let flip = s.splat_int(i32::from_ne_bytes([0x80 * is_signed::<S, C>() as u8; 4]));
        for pass in 0..TILE / columns {
            let share = Self::PREFETCH_BYTES * columns / TILE;
            prefetch(upcoming.wrapping_add(pass * share), share);
            let mut codes = [[s.splat_int(0); STEPS]; MAX_DOT_VECTORS];
            for vector in 0..S::DOT_VECTORS {
                for step in 0..STEPS {
                    let column = pass * columns + vector * S::LANES;
                    codes[vector][step] = s.xor(C::unpack(s, tile, step, column), flip);
                }
            }
            for (group, rows) in inputs.as_chunks::<ROWS>().0.iter().enumerate() {
                let mut dots = [[[s.splat_int(0); MAX_DOT_VECTORS]; 1]; ROWS];
                let values = rows.each_ref().map(|block| &block.values);
                s.dot(
                    C::BITS,
                    &mut dots,
                    #[inline(always)]
                    |vector, step| codes[vector][step],
                    values,
                );
                for row in 0..ROWS {
                    let start = (group * ROWS + row) * sums.stride + pass * columns;
                    let (sums, scale) = (&mut sums.values[start..][..columns], rows[row].scale);
                    for vector in 0..S::DOT_VECTORS {
                        let (sums, dot) = (&mut sums[vector * S::LANES..], dots[row][0][vector]);
                        s.store(sums, s.mul_add(s.float(dot), s.splat(scale), s.load(sums)));
                    }
                }
            }
        }
    }
}
