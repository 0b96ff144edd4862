//! The ways in which a group's scales and zero points enter its 16-bit sums.

use half::f16;

use crate::matrix::TILE;
use crate::matrix::q8::Q8Block;
use crate::matrix::scale_rows::Vectors;
use crate::simd::Simd;

/// The value of `ZERO` when each column has its own zero point. Its correction is that zero point
/// times the correction for a zero point of 1.
pub(super) const OWN_ZEROS: i32 = 1;

/// Vectors in a tile. Only an instruction set with eight lanes has 16-bit sums.
pub(super) const VECTORS: usize = 4;

/// One group's scaling. Each method is for one `vector` of a tile's columns.
pub(super) trait Scaling<S: Simd> {
    /// What the halves of a token's sums start from.
    fn start(&self, s: S, vector: usize, token: &Q8Block) -> S::Ints;

    /// The block's product, before the token's own scale.
    fn finish(&self, s: S, vector: usize, token: &Q8Block, dot: S::Floats) -> S::Floats;
}

/// Weights with the zero point `ZERO`, whose scales are applied as floats.
pub(super) struct FloatScales<S: Simd, const ZERO: i32> {
    scales: [f16; TILE],
    /// With [`OWN_ZEROS`], each column's zero point, in both halves of its lane.
    zeros: [S::Ints; VECTORS],
}

impl<S: Simd, const ZERO: i32> FloatScales<S, ZERO> {
    #[inline(always)]
    pub fn new(s: S, scales: [f16; TILE]) -> Self {
        let zeros = [s.splat_int(0); VECTORS];
        Self { scales, zeros }
    }

    #[inline(always)]
    pub fn with_zeros(s: S, scales: [f16; TILE], zeros: Vectors<S::Ints>) -> Self {
        let mut group = Self::new(s, scales);
        for vector in 0..VECTORS {
            group.zeros[vector] = in_both_halves(s, zeros[vector]);
        }
        group
    }

    #[inline(always)]
    pub fn zeros(&self, s: S, vector: usize) -> S::Ints {
        s.shift_right(self.zeros[vector], 16)
    }

    #[inline(always)]
    pub fn scales(&self, s: S, vector: usize) -> S::Floats {
        s.load_f16(&self.scales[vector * S::LANES..])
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
    fn finish(&self, s: S, vector: usize, _: &Q8Block, dot: S::Floats) -> S::Floats {
        s.mul(dot, self.scales(s, vector))
    }
}

/// Weights of 4 bits, whose sums fit without a correction, and which have an offset.
pub(super) struct WithOffsets<S: Simd> {
    pub scales: Vectors<S::Floats>,
    pub offsets: Vectors<S::Floats>,
}

impl<S: Simd> Scaling<S> for WithOffsets<S> {
    #[inline(always)]
    fn start(&self, s: S, _: usize, _: &Q8Block) -> S::Ints {
        s.splat_int(0)
    }

    #[inline(always)]
    fn finish(&self, s: S, vector: usize, token: &Q8Block, dot: S::Floats) -> S::Floats {
        let product = s.mul(dot, self.scales[vector]);
        s.mul_add(s.splat(-token.minus_sum), self.offsets[vector], product)
    }
}

#[inline(always)]
pub(super) fn in_both_halves<S: Simd>(s: S, values: S::Ints) -> S::Ints {
    s.xor(s.and(values, s.splat_int(0xffff)), s.shift_left(values, 16))
}
