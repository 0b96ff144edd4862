//! Online softmax: attention over a part of the context, and the merging of such partials.

use std::ops::Range;

use crate::matrix::TILE;
use crate::ops::kv_cache::Heads;
use crate::simd::{Simd, math, vectors};

/// Turns the scores in `seen` into weights and the others into 0. Returns their max and the sum.
#[inline(always)]
pub fn softmax<S: Simd>(
    s: S,
    scores: &mut [f32],
    seen: Range<usize>,
    cap: Option<f32>,
) -> [f32; 2] {
    if let Some(cap) = cap {
        for at in vectors::<S>(scores.len()) {
            let capped = math::soft_cap(s, s.load(&scores[at..]), cap);
            s.store(&mut scores[at..], capped);
        }
    }
    scores[..seen.start].fill(f32::NEG_INFINITY);
    scores[seen.end..].fill(f32::NEG_INFINITY);
    let max = math::largest(s, scores);
    [max, math::exponentiate(s, scores, max)]
}

/// A partial is a weighted sum of values, then a tile that starts with the max score and the
/// sum of the weights. A weight is `exp(score - max)`.
pub fn partial_width(heads: Heads) -> usize {
    (heads.value_tiles() + 1) * TILE
}

#[inline(always)]
fn split(partial: &[f32]) -> (&[f32], [f32; 2]) {
    let (values, rest) = partial.split_at(partial.len() - TILE);
    (values, [rest[0], rest[1]])
}

#[inline(always)]
pub fn split_mut(partial: &mut [f32]) -> (&mut [f32], &mut [f32; 2]) {
    let (values, rest) = partial.split_at_mut(partial.len() - TILE);
    (values, &mut rest.as_chunks_mut().0[0])
}

/// Starts a partial with no positions. A sink is a score that has a weight, and a value of zero.
#[inline(always)]
pub fn clear(partial: &mut [f32], sink: Option<f32>) {
    let (values, weights) = split_mut(partial);
    values.fill(0.0);
    *weights = sink.map_or([f32::NEG_INFINITY, 0.0], |sink| [sink, 1.0]);
}

#[inline(always)]
pub fn merge<S: Simd>(s: S, total: &mut [f32], partial: &[f32]) {
    let (sums, [max, weight]) = split_mut(total);
    let (values, [other_max, other_weight]) = split(partial);
    let (keep, take) = if *max >= other_max {
        (1.0, (other_max - *max).exp())
    } else {
        ((*max - other_max).exp(), 1.0)
    };
    for at in vectors::<S>(sums.len()) {
        let kept = s.mul(s.load(&sums[at..]), s.splat(keep));
        let merged = s.mul_add(s.load(&values[at..]), s.splat(take), kept);
        s.store(&mut sums[at..], merged);
    }
    *weight = *weight * keep + other_weight * take;
    *max = max.max(other_max);
}
