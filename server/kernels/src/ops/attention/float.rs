//! Attention's two products over a cache of floats, in float32.

use std::marker::PhantomData;

use bytemuck::cast_slice;

use super::latent::ValueTile;
use super::partial::partial_width;
use super::segment::{Products, Segment};
use crate::batch::BLOCK_TOKENS;
use crate::element::Element;
use crate::matrix::TILE;
use crate::matrix::float::{Strided, accumulate};
use crate::simd::Simd;

/// A task's queries for a cache of `E`.
pub struct Floats<'a, E> {
    /// [queries, head size].
    pub queries: &'a [f32],
    pub element: PhantomData<E>,
}

impl<E: Element> Products for Floats<'_, E> {
    #[inline(always)]
    fn score<S: Simd>(&mut self, s: S, segment: &Segment, scores: &mut [f32]) {
        let heads = segment.heads();
        let queries = Strided::new(self.queries, heads.size);
        scores.fill(0.0);
        for block in 0..segment.blocks {
            let sums = Strided::new(&mut scores[block * BLOCK_TOKENS..], segment.stride);
            let page = segment.page(block);
            // Latent keys are their own values, so they prefetch a whole page.
            let upcoming = segment.upcoming_for_keys(block << usize::from(heads.latent > 0));
            let (keys, upcoming) = (cast_slice(page.keys), upcoming.cast());
            accumulate::<S, E>(s, segment.queries, queries, keys, sums, upcoming);
        }
    }

    #[inline(always)]
    fn mix<S: Simd>(&mut self, s: S, segment: &Segment, weights: &[f32], partials: &mut [f32]) {
        let (heads, count, seen) = (segment.heads(), segment.queries, &segment.seen);
        let width = partial_width(heads);
        for partial in partials.chunks_mut(width) {
            partial[..width - TILE].fill(0.0);
        }
        // Other positions of a block can hold another request's infinities, so they are not read.
        for block in 0..segment.blocks {
            let (first, page) = (block * BLOCK_TOKENS, segment.page(block));
            let offsets = seen.start.saturating_sub(first)..BLOCK_TOKENS.min(seen.end - first);
            let weights = Strided::new(&weights[first + offsets.start..], segment.stride);
            if heads.latent > 0 {
                let latents = &cast_slice(page.keys)[heads.size - heads.latent..];
                let mut values = ValueTile::ZERO;
                for (tile, keys) in latents.chunks(TILE).enumerate() {
                    values.transpose::<S, E>(s, keys);
                    let sums = Strided::new(&mut partials[tile * TILE..], width);
                    let values = &values.0[offsets.clone()];
                    accumulate(s, count, weights, values, sums, values.as_ptr());
                }
                continue;
            }
            let upcoming: *const [E; TILE] = segment.upcoming_for_values(block).cast();
            for (tile, values) in cast_slice(page.values).chunks(BLOCK_TOKENS).enumerate() {
                let sums = Strided::new(&mut partials[tile * TILE..], width);
                let upcoming = upcoming.wrapping_add(tile * BLOCK_TOKENS);
                accumulate(s, count, weights, &values[offsets.clone()], sums, upcoming);
            }
        }
    }
}
