//! GEMMs with float32 activations, for dense weights, attention and dequantized packed weights.
//!
//! Each output adds its products one by one, in the order of the inputs.

use super::bit_layout::{Line, unpack, with_width};
use super::packed::{GroupValues, MAX_VECTORS};
use super::{PackedMatrix, QUANT_BLOCK, TILE};
use crate::element::Element;
use crate::memory::prefetch;
use crate::simd::{STEPS, Simd, vectorized};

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

/// Adds one tile of the product to `sums`, [`TILE`] to a row, dequantizing a block at a time.
#[inline(always)]
pub fn gemm_packed<S: Simd>(
    s: S,
    matrix: &PackedMatrix,
    tile: usize,
    inputs: Strided<&[f32]>,
    sums: &mut [f32],
) {
    let mut weights = [[0.0; TILE]; QUANT_BLOCK];
    for run in &matrix.runs {
        let mut block = 0;
        for group in run.groups.clone() {
            let values = matrix.decode_group(s, tile, group, run.bits);
            for _ in 0..matrix.group_blocks[group] {
                with_width!(run.bits, |BITS| {
                    let lines = &matrix.blocks_of::<BITS>(tile, run)[block];
                    vectorized!(s, dequantize(s, lines, &values, &mut weights));
                });
                let inputs = inputs.skip((run.blocks.start + block) * QUANT_BLOCK);
                let rows = sums.len() / TILE;
                let sums = Strided::new(&mut *sums, TILE);
                accumulate(s, rows, inputs, &weights, sums, weights.as_ptr());
                block += 1;
            }
        }
    }
}

#[inline(always)]
fn dequantize<S: Simd, const BITS: usize>(
    s: S,
    lines: &[Line; BITS],
    group: &GroupValues<S>,
    weights: &mut [[f32; TILE]; QUANT_BLOCK],
) {
    for vector in 0..TILE / S::LANES {
        let column = vector * S::LANES;
        let steps = unpack(s, lines, column);
        let zero = s.float(group.zeros[vector]);
        for step in 0..STEPS {
            for byte in 0..4 {
                let shifted = s.shift_right(steps[step], 8 * byte as u32);
                let level = s.float(s.and(shifted, s.splat_int(0xff)));
                let weight = s.mul(s.sub(level, zero), group.scales[vector]);
                s.store(&mut weights[4 * step + byte][column..], weight);
            }
        }
    }
}
