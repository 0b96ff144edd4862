//! Online softmax: attention over a part of the context, and the merging of such partials.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use crate::batch::BLOCK_TOKENS;
use crate::matrix::TILE;
use crate::ops::kv_cache::Heads;
use crate::simd::{Simd, math, vectors};

/// The most vectors that a block's scores fill.
const MAX_VECTORS: usize = BLOCK_TOKENS / 4;

/// Turns the scores in `seen` into weights and the others into 0. Returns their max and the sum.
/// `scores` has whole blocks.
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
    let mut largest = [s.splat(f32::NEG_INFINITY); 2];
    for scores in scores.chunks_exact(2 * S::LANES) {
        for chain in 0..2 {
            largest[chain] = s.max(largest[chain], s.load(&scores[chain * S::LANES..]));
        }
    }
    let max = s.max_lane(s.max(largest[0], largest[1]));
    let mut total = s.splat(0.0);
    for block in scores.as_chunks_mut::<BLOCK_TOKENS>().0 {
        total = s.add(total, exponentiate(s, block, max));
    }
    [max, s.sum_lanes(total)]
}

/// Replaces each score by `exp(score - max)`, which is exactly 0 below -88. Returns their sums by
/// lane. Each step is taken for all the vectors in turn, which hides the latency of the long chain.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [f32; BLOCK_TOKENS], max: f32) -> S::Floats {
    // Adding this rounds to an integer, and leaves that in the low bits with an exponent's bias.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    // The Taylor series of 2^x, from the highest power down.
    const SERIES: [f32; 7] = {
        let (mut series, mut power) = ([1.0; 7], 1);
        while power < 7 {
            series[6 - power] = series[7 - power] * LN_2 / power as f32;
            power += 1;
        }
        series
    };

    // e^x = 2^n * 2^fraction, with |fraction| <= 1/2. At n = -127 the bits of 2^n are all zero.
    let (zero, count) = (s.splat(0.0), BLOCK_TOKENS / S::LANES);
    let [mut rounded, mut fractions] = [[zero; MAX_VECTORS]; 2];
    for vector in 0..count {
        let x = s.sub(s.load(&scores[vector * S::LANES..]), s.splat(max));
        let x = s.max(s.splat(-88.0), x);
        rounded[vector] = s.mul_add(x, s.splat(LOG2_E), s.splat(ROUNDER));
        let minus_n = s.sub(s.splat(ROUNDER), rounded[vector]);
        fractions[vector] = s.mul_add(x, s.splat(LOG2_E), minus_n);
    }
    let mut values = [s.splat(SERIES[0]); MAX_VECTORS];
    for term in 1..SERIES.len() {
        for vector in 0..count {
            values[vector] = s.mul_add(values[vector], fractions[vector], s.splat(SERIES[term]));
        }
    }
    let mut total = zero;
    for vector in 0..count {
        let power = s.as_floats(s.shift_left(s.as_bits(rounded[vector]), 23));
        let weight = s.mul(values[vector], power);
        s.store(&mut scores[vector * S::LANES..], weight);
        total = s.add(total, weight);
    }
    total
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
