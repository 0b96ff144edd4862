//! The integer GEMM for `mul1`, whose value is the sum of a hash's bytes, shifted and scaled.
//!
//! A block is decoded once, to 16-bit byte sums, and the tokens are swept past it. The two halves
//! of a lane are rows r and r + 16 of one column, so a dot product of halves takes both at once.

use super::codebook::{MUL1_STEP, MUL1_ZERO, mul1_byte_sums};
use super::{SQUARE, TrellisMatrix, swap_lane_order};
use crate::matrix::q8::{Q8Block, Q8Inputs};
use crate::matrix::scale_rows::MAX_VECTORS;
use crate::matrix::{Sums, TILE};
use crate::simd::{Simd, vectorized};

/// A block's byte sums, for each pair of rows and each column, in the order of the lanes.
#[repr(align(64))]
struct ByteSums([[u32; TILE]; SQUARE]);

impl TrellisMatrix {
    /// Adds one tile of the product to `sums`, which has an entry for each token.
    pub fn gemm_q8<S: Simd>(&self, s: S, tile: usize, inputs: Q8Inputs, sums: &mut [Sums]) {
        sums.iter_mut().for_each(|sum| swap_lane_order(&mut sum.0));
        vectorized!(s, self.gemm_in_lane_order(s, tile, inputs, sums));
        sums.iter_mut().for_each(|sum| swap_lane_order(&mut sum.0));
    }

    #[inline(always)]
    fn gemm_in_lane_order<S: Simd>(&self, s: S, tile: usize, inputs: Q8Inputs, sums: &mut [Sums]) {
        let mut weights = ByteSums([[0; TILE]; SQUARE]);
        for (block, lines) in self.blocks_of(tile).enumerate() {
            self.for_each_state(
                s,
                lines,
                #[inline(always)]
                |row, lane, states| {
                    s.store_words(&mut weights.0[row][lane..], mul1_byte_sums(s, states));
                },
            );
            let tokens = &inputs.blocks[block * inputs.stride..][..sums.len()];
            let (token_pairs, last_token) = tokens.as_chunks::<2>();
            let (sum_pairs, last_sum) = sums.as_chunks_mut::<2>();
            for (tokens, sums) in token_pairs.iter().zip(sum_pairs) {
                weights.accumulate(s, tokens, sums);
            }
            for (token, sum) in last_token.iter().zip(last_sum) {
                weights.accumulate(s, std::array::from_ref(token), std::array::from_mut(sum));
            }
        }
    }
}

impl ByteSums {
    #[inline(always)]
    fn accumulate<S: Simd, const TOKENS: usize>(
        &self,
        s: S,
        tokens: &[Q8Block; TOKENS],
        sums: &mut [Sums; TOKENS],
    ) {
        let mut pairs = [[0; SQUARE]; TOKENS];
        for token in 0..TOKENS {
            pair_rows(s, &tokens[token], &mut pairs[token]);
        }
        let mut dots = [[s.splat_int(0); MAX_VECTORS]; TOKENS];
        for row in 0..SQUARE {
            for vector in 0..TILE / S::LANES {
                let weights = s.load_words(&self.0[row][vector * S::LANES..]);
                for token in 0..TOKENS {
                    let inputs = s.splat_int(pairs[token][row] as i32);
                    dots[token][vector] = s.dot_i16(dots[token][vector], weights, inputs);
                }
            }
        }
        for token in 0..TOKENS {
            let minus_sum = s.splat(tokens[token].minus_sum);
            let scale = s.mul(s.splat(tokens[token].scale), s.splat(MUL1_STEP));
            for vector in 0..TILE / S::LANES {
                let sum = &mut sums[token].0[vector * S::LANES..];
                let dot = s.float(dots[token][vector]);
                let centred = s.mul_add(minus_sum, s.splat(MUL1_ZERO), dot);
                s.store(sum, s.mul_add(centred, scale, s.load(sum)));
            }
        }
    }
}

/// Puts input r in the high half of word r, and input r + 16 in the low half.
#[inline(always)]
fn pair_rows<S: Simd>(s: S, token: &Q8Block, pairs: &mut [u32; SQUARE]) {
    for row in (0..SQUARE).step_by(S::LANES) {
        let upper = s.shift_left(s.load_signed_bytes(&token.values[row..]), 16);
        let lower = s.load_signed_bytes(&token.values[SQUARE + row..]);
        s.store_words(
            &mut pairs[row..],
            s.xor(upper, s.and(lower, s.splat_int(0xffff))),
        );
    }
}
