//! The integer GEMM for `mul1`, whose value is the sum of a hash's bytes, shifted and scaled.
//!
//! A few tokens each multiply the hashes' bytes directly. For more, a block's byte sums are first
//! cut into two planes of 5 bits, which the packed weights' dot product takes four at a time. The
//! integers are the same either way, so a token's result does not depend on its batch.

use super::codebook::{MUL1_STEP, MUL1_ZERO};
use super::{
    MAX_LINES, STRANDS, StatePosition, TrellisCodebook, TrellisMatrix, Windows, load_windows,
    swap_lane_order,
};
use crate::matrix::q8::{Q8Block, Q8Inputs};
use crate::matrix::{QUANT_BLOCK, Sums};
use crate::simd::{MAX_DOT_VECTORS, STEPS, Simd, vectorized};

const PLANE_BITS: usize = 5;

type Positions = [[StatePosition; 2]; QUANT_BLOCK];

/// The low and the high bits of the byte sums, each laid out as [`Simd::dot`] takes weights.
type Planes<S> = [[[<S as Simd>::Ints; STEPS]; MAX_DOT_VECTORS]; 2];

impl TrellisMatrix {
    /// Adds one tile of the product to `sums`, which has an entry for each token.
    pub fn gemm_q8<S: Simd>(&self, s: S, tile: usize, inputs: Q8Inputs, sums: &mut [Sums]) {
        sums.iter_mut().for_each(|sum| swap_lane_order(&mut sum.0));
        match sums.len() {
            1 => vectorized!(s, self.direct::<_, 1>(s, tile, inputs, sums)),
            2 => vectorized!(s, self.direct::<_, 2>(s, tile, inputs, sums)),
            3 => vectorized!(s, self.direct::<_, 3>(s, tile, inputs, sums)),
            4 => vectorized!(s, self.direct::<_, 4>(s, tile, inputs, sums)),
            _ => vectorized!(s, self.through_planes(s, tile, inputs, sums)),
        }
        sums.iter_mut().for_each(|sum| swap_lane_order(&mut sum.0));
    }

    #[inline(always)]
    fn direct<S: Simd, const TOKENS: usize>(
        &self,
        s: S,
        tile: usize,
        inputs: Q8Inputs,
        sums: &mut [Sums],
    ) {
        let mut windows = [s.splat_int(0); 2 * MAX_LINES];
        let mut factors = [[0; QUANT_BLOCK]; TOKENS];
        for (block, lines) in self.blocks_of(tile).enumerate() {
            let tokens = &inputs.blocks[block * inputs.stride..][..TOKENS];
            for token in 0..TOKENS {
                for row in (0..QUANT_BLOCK).step_by(S::LANES) {
                    let levels = s.load_signed_bytes(&tokens[token].values[row..]);
                    s.store_words(&mut factors[token][row..], s.byte_factors(levels));
                }
            }
            for first in (0..STRANDS).step_by(S::LANES) {
                load_windows(s, lines, first, &mut windows);
                let mut dots = [[s.splat_int(0); 2]; TOKENS];
                for row in 0..QUANT_BLOCK {
                    for side in 0..2 {
                        let hashes = hashes(s, self.positions[row][side], &windows);
                        for token in 0..TOKENS {
                            let factor = s.splat_int(factors[token][row] as i32);
                            dots[token][side] = s.add_byte_sums(dots[token][side], hashes, factor);
                        }
                    }
                }
                for token in 0..TOKENS {
                    for side in 0..2 {
                        let sum = &mut sums[token].0[side * STRANDS + first..];
                        add_block(s, dots[token][side], &tokens[token], sum);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn through_planes<S: Simd>(&self, s: S, tile: usize, inputs: Q8Inputs, sums: &mut [Sums]) {
        let mut windows = [s.splat_int(0); 2 * MAX_LINES];
        let mut planes = [[[s.splat_int(0); STEPS]; MAX_DOT_VECTORS]; 2];
        for (block, lines) in self.blocks_of(tile).enumerate() {
            let tokens = &inputs.blocks[block * inputs.stride..][..sums.len()];
            for first in (0..STRANDS).step_by(S::LANES) {
                load_windows(s, lines, first, &mut windows);
                for side in (0..2).step_by(S::DOT_VECTORS) {
                    cut_into_planes(s, &self.positions, side, &windows, &mut planes);
                    let first_lane = side * STRANDS + first;
                    let (token_pairs, last_token) = tokens.as_chunks::<2>();
                    let (sum_pairs, last_sum) = sums.as_chunks_mut::<2>();
                    for (tokens, sums) in token_pairs.iter().zip(sum_pairs) {
                        multiply_planes(s, &planes, tokens, sums, first_lane);
                    }
                    if let (Some(token), Some(sum)) =
                        (last_token.first_chunk::<1>(), last_sum.first_chunk_mut())
                    {
                        multiply_planes(s, &planes, token, sum, first_lane);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn hashes<S: Simd>(s: S, position: StatePosition, windows: &Windows<S>) -> S::Ints {
    TrellisCodebook::Mul1.hash(s, position.read(s, windows))
}

/// Decodes [`Simd::DOT_VECTORS`] of the strands' two columns, from `first_side` on.
#[inline(always)]
fn cut_into_planes<S: Simd>(
    s: S,
    positions: &Positions,
    first_side: usize,
    windows: &Windows<S>,
    [low, high]: &mut Planes<S>,
) {
    let (zero, ones) = (s.splat_int(0), s.byte_factors(s.splat_int(1)));
    let mask = s.splat_int(((1 << PLANE_BITS) - 1) * 0x0001_0001);
    for vector in 0..S::DOT_VECTORS {
        for step in 0..STEPS {
            let mut sums = [zero; 4];
            for byte in 0..4 {
                let position = positions[4 * step + byte][first_side + vector];
                sums[byte] = s.add_byte_sums(zero, hashes(s, position, windows), ones);
            }
            // Two sums share a lane while they are cut, which halves the work.
            let even = s.xor(sums[0], s.shift_left(sums[2], 16));
            let odd = s.xor(sums[1], s.shift_left(sums[3], 16));
            for (plane, shift) in [(&mut *low, 0), (&mut *high, PLANE_BITS as u32)] {
                let even = s.and(s.shift_right(even, shift), mask);
                let odd = s.and(s.shift_right(odd, shift), mask);
                plane[vector][step] = s.xor(even, s.shift_left(odd, 8));
            }
        }
    }
}

#[inline(always)]
fn multiply_planes<S: Simd, const TOKENS: usize>(
    s: S,
    [low, high]: &Planes<S>,
    tokens: &[Q8Block; TOKENS],
    sums: &mut [Sums; TOKENS],
    first_lane: usize,
) {
    let mut inputs = [&tokens[0].values; TOKENS];
    for token in 0..TOKENS {
        inputs[token] = &tokens[token].values;
    }
    let zeros = [[[s.splat_int(0); MAX_DOT_VECTORS]; 1]; TOKENS];
    let (mut low_dots, mut high_dots) = (zeros, zeros);
    s.dot(PLANE_BITS, &mut low_dots, low, inputs);
    s.dot(PLANE_BITS, &mut high_dots, high, inputs);
    for token in 0..TOKENS {
        for vector in 0..S::DOT_VECTORS {
            let high_dot = s.shift_left(high_dots[token][0][vector], PLANE_BITS as u32);
            let dot = s.add_int(low_dots[token][0][vector], high_dot);
            let sum = &mut sums[token].0[first_lane + vector * STRANDS..];
            add_block(s, dot, &tokens[token], sum);
        }
    }
}

/// Adds a block's product to `sum`, given `dot = Σ byte sum * input`.
#[inline(always)]
fn add_block<S: Simd>(s: S, dot: S::Ints, token: &Q8Block, sum: &mut [f32]) {
    let minus_sum = s.float(s.splat_int(token.minus_sum));
    let centred = s.mul_add(minus_sum, s.splat(MUL1_ZERO), s.float(dot));
    let scale = s.mul(s.splat(token.scale), s.splat(MUL1_STEP));
    s.store(sum, s.mul_add(centred, scale, s.load(sum)));
}
