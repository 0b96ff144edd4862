//! The ways in which a group's scales and zero points enter its 16-bit sums.

use half::f16;

use super::gains::Gains;
use crate::matrix::TILE;
use crate::matrix::integer::decoding::shift_zero_points;
use crate::matrix::q8::Q8Block;
use crate::matrix::scale_rows::NestedRow;
use crate::matrix::scales::{MAX_VECTORS, Vectors};
use crate::simd::{STEPS, Simd};

/// The value of `ZERO` when each column has its own zero point. Its correction is that zero point
/// times the correction for a zero point of 1.
pub(super) const OWN_ZEROS: i32 = 1;

/// One group's scaling. Each method is for one `vector` of a tile's columns.
pub(super) trait Scaling<S: Simd> {
    /// Changes unpacked weights, where that is done once for many tokens.
    #[inline(always)]
    fn rewrite(&self, _s: S, _vector: usize, _weights: &mut [S::Ints; STEPS]) {}

    /// What the halves of a token's sums start from.
    fn start(&self, s: S, vector: usize, token: &Q8Block) -> S::Ints;

    /// The block's product, before the token's own scale.
    fn finish(&self, s: S, vector: usize, token: &Q8Block, halves: S::Ints) -> S::Floats;
}

/// Weights with the zero point `ZERO`, whose scales are applied as floats.
pub(super) struct FloatScales<S: Simd, const ZERO: i32> {
    scales: [f16; TILE],
    zeros: Vectors<S::Ints>,
}

impl<S: Simd, const ZERO: i32> FloatScales<S, ZERO> {
    #[inline(always)]
    pub fn new(s: S, scales: [f16; TILE], mut zeros: Vectors<S::Ints>) -> Self {
        for zeros in &mut zeros[..TILE / S::LANES] {
            *zeros = in_both_halves(s, *zeros);
        }
        Self { scales, zeros }
    }
}

impl<S: Simd, const ZERO: i32> Scaling<S> for FloatScales<S, ZERO> {
    #[inline(always)]
    fn start(&self, s: S, vector: usize, token: &Q8Block) -> S::Ints {
        let correction = s.splat_int(token.short_correction::<ZERO>());
        match ZERO {
            OWN_ZEROS => s.mul_low_u16(correction, self.zeros[vector]),
            _ => correction,
        }
    }

    #[inline(always)]
    fn finish(&self, s: S, vector: usize, _: &Q8Block, halves: S::Ints) -> S::Floats {
        s.mul(
            add_halves(s, halves),
            s.load_f16(&self.scales[vector * S::LANES..]),
        )
    }
}

/// Weights that have or get the zero point `ZERO`, and whose scales are integers.
pub(super) struct Multipliers<S: Simd, const ZERO: i32> {
    multipliers: Vectors<S::Ints>,
    own_zeros: Option<Vectors<S::Ints>>,
}

impl<S: Simd, const ZERO: i32> Multipliers<S, ZERO> {
    #[inline(always)]
    pub fn new(
        s: S,
        scales: [f16; TILE],
        gains: &Gains,
        own_zeros: Option<Vectors<S::Ints>>,
    ) -> Self {
        let mut multipliers = [s.splat_int(0); MAX_VECTORS];
        for vector in 0..TILE / S::LANES {
            let scales = s.load_f16(&scales[vector * S::LANES..]);
            multipliers[vector] = in_both_halves(s, gains.multipliers(s, vector, scales));
        }
        Self {
            multipliers,
            own_zeros,
        }
    }
}

impl<S: Simd, const ZERO: i32> Scaling<S> for Multipliers<S, ZERO> {
    #[inline(always)]
    fn rewrite(&self, s: S, vector: usize, weights: &mut [S::Ints; STEPS]) {
        if let Some(zeros) = &self.own_zeros {
            shift_zero_points(s, weights, zeros[vector], ZERO);
        }
    }

    #[inline(always)]
    fn start(&self, s: S, _: usize, token: &Q8Block) -> S::Ints {
        s.splat_int(token.short_correction::<ZERO>())
    }

    #[inline(always)]
    fn finish(&self, s: S, vector: usize, _: &Q8Block, halves: S::Ints) -> S::Floats {
        s.float(s.dot_i16(s.splat_int(0), halves, self.multipliers[vector]))
    }
}

/// Weights of 4 bits, whose sums fit without a correction, and which have an offset.
pub(super) struct WithOffsets<'a> {
    pub scales: NestedRow<'a>,
    pub offsets: NestedRow<'a>,
}

impl<S: Simd> Scaling<S> for WithOffsets<'_> {
    #[inline(always)]
    fn start(&self, s: S, _: usize, _: &Q8Block) -> S::Ints {
        s.splat_int(0)
    }

    #[inline(always)]
    fn finish(&self, s: S, vector: usize, token: &Q8Block, halves: S::Ints) -> S::Floats {
        let product = s.mul(add_halves(s, halves), self.scales.load(s, vector));
        s.mul_add(
            s.splat(-token.minus_sum),
            self.offsets.load(s, vector),
            product,
        )
    }
}

#[inline(always)]
fn add_halves<S: Simd>(s: S, halves: S::Ints) -> S::Floats {
    s.float(s.dot_i16(s.splat_int(0), halves, s.splat_int(0x0001_0001)))
}

#[inline(always)]
fn in_both_halves<S: Simd>(s: S, values: S::Ints) -> S::Ints {
    s.xor(s.and(values, s.splat_int(0xffff)), s.shift_left(values, 16))
}
