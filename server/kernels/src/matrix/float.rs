//! GEMMs with float32 activations, for dense weights, attention and dequantized weights.
//!
//! Each output adds its products one by one, in the order of the inputs.

use super::TILE;
use super::scale_rows::MAX_VECTORS;
use crate::element::Element;
use crate::memory::prefetch;
use crate::simd::{Simd, vectorized};

/// The most rows that share one load of weights.
const MAX_ROWS: usize = 6;

/// Row r starts at `values[r * stride]`.
#[derive(Clone, Copy)]
pub struct Strided<T> {
    pub values: T,
    pub stride: usize,
}

impl<T> Strided<T> {
    #[inline(always)]
    pub fn new(values: T, stride: usize) -> Self {
        Self { values, stride }
    }
}

impl Strided<&[f32]> {
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self::new(&self.values[count..], self.stride)
    }
}

/// `sums[r][c] += Σ_k inputs[r][k] * weights[k][c]` for each of `rows` rows.
///
/// While it runs, as many bytes as `weights` has are prefetched from `upcoming`.
#[inline(always)]
pub fn accumulate<S: Simd, E: Element>(
    s: S,
    rows: usize,
    inputs: Strided<&[f32]>,
    weights: &[[E; TILE]],
    sums: Strided<&mut [f32]>,
    upcoming: *const [E; TILE],
) {
    let Strided { values, stride } = sums;
    let mut first = 0;
    while first < rows {
        let inputs = inputs.skip(first * inputs.stride);
        let values = &mut values[first * stride..];
        let sums = Strided { values, stride };
        macro_rules! rows {
            ($count:expr) => {{
                vectorized!(
                    s,
                    kernel::<_, _, { $count }>(s, inputs, weights, sums, upcoming)
                );
                $count
            }};
        }
        first += match rows - first {
            1 => rows!(1),
            2 => rows!(2),
            3 => rows!(3),
            // Seven or eight rows are better split evenly than with a thin remainder.
            4 | 7 | 8 => rows!(4),
            5 => rows!(5),
            _ => rows!(MAX_ROWS),
        };
    }
}

#[inline(always)]
fn kernel<S: Simd, E: Element, const ROWS: usize>(
    s: S,
    inputs: Strided<&[f32]>,
    weights: &[[E; TILE]],
    sums: Strided<&mut [f32]>,
    upcoming: *const [E; TILE],
) {
    let vectors = const {
        let fitting = 1 << (S::ACCUMULATORS / ROWS).ilog2();
        let all = TILE / S::LANES;
        if fitting < all { fitting } else { all }
    };
    let mut rows = [inputs.values; ROWS];
    for row in 0..ROWS {
        rows[row] = &inputs.values[row * inputs.stride..][..weights.len()];
    }
    for pass in 0..TILE / S::LANES / vectors {
        let first_column = pass * vectors * S::LANES;
        let mut totals = [[s.splat(0.0); MAX_VECTORS]; ROWS];
        for row in 0..ROWS {
            let stored = &sums.values[row * sums.stride..][..TILE];
            for vector in 0..vectors {
                totals[row][vector] = s.load(&stored[first_column + vector * S::LANES..]);
            }
        }
        for k in 0..weights.len() {
            prefetch(upcoming.wrapping_add(k), 1);
            let mut loaded = [s.splat(0.0); MAX_VECTORS];
            for vector in 0..vectors {
                loaded[vector] = E::load(s, &weights[k][first_column + vector * S::LANES..]);
            }
            for row in 0..ROWS {
                let input = s.splat(rows[row][k]);
                for vector in 0..vectors {
                    totals[row][vector] = s.mul_add(input, loaded[vector], totals[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            let stored = &mut sums.values[row * sums.stride..][..TILE];
            for vector in 0..vectors {
                let at = first_column + vector * S::LANES;
                s.store(&mut stored[at..], totals[row][vector]);
            }
        }
    }
}
