//! Turns float16 scales into 16-bit integer multipliers.
//!
//! Each column has a *gain*, a power of two that makes all its scales whole numbers. Its sums are
//! kept times that gain while a run is multiplied. That changes no rounding unless a sum overflows
//! or is subnormal, which takes activations beyond 1e30 or below 1e-30.

use std::sync::OnceLock;

use crate::matrix::packed::Run;
use crate::matrix::scale_rows::{HalfRows, MAX_VECTORS};
use crate::matrix::{PackedMatrix, Sums, TILE};
use crate::simd::{Simd, math, vectorized};

/// A column's largest scale becomes a multiplier from this one up to twice as much.
const TOP_POWER_OF_TWO: f32 = 16384.0;

/// A float16 has 11 significant bits, so from here on it is a whole number.
const SMALLEST_MULTIPLIER: f32 = 1024.0;

const MANTISSA_BITS: u32 = 23;
const EXPONENT_MASK: i32 = 0xff << MANTISSA_BITS;

/// For each tile of a run, the exponents of its gains. They are found when they are first needed.
#[derive(Default)]
pub struct GainCache(OnceLock<Vec<OnceLock<Option<[u8; TILE]>>>>);

/// The gain of each column of a tile.
pub(super) struct Gains(Sums);

impl Gains {
    /// A column's scales fit if the smallest is at least a sixteenth of the largest. Where they do
    /// not, which is rare, the tile has no gains.
    pub fn of<S: Simd>(s: S, matrix: &PackedMatrix, run: &Run, tile: usize) -> Option<Self> {
        let GainCache(tiles) = &run.gains;
        let tiles = tiles.get_or_init(|| vec![OnceLock::new(); matrix.columns().div_ceil(TILE)]);
        let exponents = tiles[tile].get_or_init(|| {
            let table = matrix.scales.of_tile(tile).halves()?;
            let Self(Sums(gains)) = vectorized!(s, Self::find(s, run, table))?;
            Some(gains.map(|gain| (gain.to_bits() >> MANTISSA_BITS) as u8))
        });
        let gain = |exponent| f32::from_bits(u32::from(exponent) << MANTISSA_BITS);
        exponents.map(|exponents| Self(Sums(exponents.map(gain))))
    }

    #[inline(always)]
    fn find<S: Simd>(s: S, run: &Run, table: HalfRows) -> Option<Self> {
        // The largest magnitudes are compared by their bits, where NaN is the largest.
        let mut largest = [s.splat_int(0); MAX_VECTORS];
        let mut smallest = [s.splat(f32::MAX); MAX_VECTORS];
        for group in run.groups.clone() {
            let scales = table.read(s, group);
            for vector in 0..TILE / S::LANES {
                let magnitude = math::abs(s, s.load_f16(&scales[vector * S::LANES..]));
                largest[vector] = s.max_int(largest[vector], s.as_bits(magnitude));
                smallest[vector] = s.min(smallest[vector], magnitude);
            }
        }
        let mut gains = Sums([0.0; TILE]);
        for vector in 0..TILE / S::LANES {
            let binade = s.as_floats(s.and(largest[vector], s.splat_int(EXPONENT_MASK)));
            let gain = s.div(s.splat(TOP_POWER_OF_TWO), binade);
            s.store(&mut gains.0[vector * S::LANES..], gain);
            // A scale that is zero or not finite fails this too.
            let least = s.mul(smallest[vector], gain);
            let fits = s.where_at_least(least, s.splat(SMALLEST_MULTIPLIER), s.splat(1.0));
            if s.sum_lanes(fits) < S::LANES as f32 {
                return None;
            }
        }
        Some(Self(gains))
    }

    #[inline(always)]
    pub fn inverse(&self) -> Self {
        Self(Sums(self.0.0.map(f32::recip)))
    }

    /// The multipliers for one vector of columns.
    #[inline(always)]
    pub fn multipliers<S: Simd>(&self, s: S, vector: usize, scales: S::Floats) -> S::Ints {
        s.round(s.mul(scales, self.0.load(s, vector)))
    }

    /// Multiplies each column of `sums` by its gain.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, s: S, sums: &mut [Sums]) {
        for sum in sums {
            for vector in 0..TILE / S::LANES {
                let product = s.mul(sum.load(s, vector), self.0.load(s, vector));
                s.store(&mut sum.0[vector * S::LANES..], product);
            }
        }
    }
}
