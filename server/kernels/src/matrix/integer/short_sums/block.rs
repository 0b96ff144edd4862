//! Multiplies one block of a tile by the tokens, in 16-bit sums.

use super::scaling::Scaling;
use crate::matrix::bit_layout::{unpack, unpack_step};
use crate::matrix::q8::Q8Block;
use crate::matrix::streams::Lines;
use crate::matrix::{Sums, TILE};
use crate::simd::Simd;

/// The most tokens whose sums for two vectors of columns fit in the registers.
pub(super) const MAX_TOKENS: usize = 5;

pub(super) struct Block<'a, S, G, const BITS: usize> {
    pub s: S,
    pub lines: Lines<'a, BITS>,
    pub scaling: &'a G,
}

impl<S: Simd, G: Scaling<S>, const BITS: usize> Block<'_, S, G, BITS> {
    /// For up to [`MAX_TOKENS`] tokens, whose number must be a constant.
    #[inline(always)]
    pub fn multiply_few(&self, tokens: &[Q8Block], sums: &mut [Sums]) {
        match tokens.len() {
            1 => self.at_once::<4, 1>(tokens, sums),
            2 => self.at_once::<4, 2>(tokens, sums),
            3 => self.at_once::<2, 3>(tokens, sums),
            4 => self.at_once::<2, 4>(tokens, sums),
            _ => self.at_once::<2, MAX_TOKENS>(tokens, sums),
        }
    }

    /// Multiplies each weight by all the tokens as it is unpacked.
    #[inline(always)]
    fn at_once<const VECTORS: usize, const TOKENS: usize>(
        &self,
        tokens: &[Q8Block],
        sums: &mut [Sums],
    ) {
        for first in (0..TILE / S::LANES).step_by(VECTORS) {
            self.accumulate::<VECTORS, TOKENS>(
                first,
                #[inline(always)]
                |vector, step| {
                    let column = (first + vector) * S::LANES;
                    // One prefetch at a time reaches a tenth more bandwidth than a burst does.
                    self.lines.prefetch_part(step, column);
                    unpack_step(self.s, self.lines, column, step)
                },
                tokens,
                sums,
            );
        }
    }

    /// For more than [`MAX_TOKENS`] tokens: unpacks two vectors of columns, and takes the tokens
    /// past them four at a time.
    #[inline(always)]
    pub fn sweep(&self, tokens: &[Q8Block], sums: &mut [Sums]) {
        self.lines.prefetch_ahead();
        // One token alone is slow, so it joins the four before it.
        let left_over = if tokens.len() % 4 == 1 {
            MAX_TOKENS
        } else {
            tokens.len() % 4
        };
        let (tokens, other_tokens) = tokens.split_at(tokens.len() - left_over);
        let (sums, other_sums) = sums.split_at_mut(tokens.len());
        for first in (0..TILE / S::LANES).step_by(2) {
            let mut unpacked = [
                unpack(self.s, self.lines, first * S::LANES),
                unpack(self.s, self.lines, (first + 1) * S::LANES),
            ];
            for (vector, weights) in unpacked.iter_mut().enumerate() {
                self.scaling.rewrite(self.s, first + vector, weights);
            }
            macro_rules! accumulate {
                ($count:expr, $tokens:ident, $sums:ident) => {
                    self.accumulate::<2, $count>(
                        first,
                        #[inline(always)]
                        |vector, step| unpacked[vector][step],
                        $tokens,
                        $sums,
                    )
                };
            }
            for (tokens, sums) in tokens.chunks_exact(4).zip(sums.chunks_exact_mut(4)) {
                accumulate!(4, tokens, sums);
            }
            match left_over {
                2 => accumulate!(2, other_tokens, other_sums),
                3 => accumulate!(3, other_tokens, other_sums),
                MAX_TOKENS => accumulate!(MAX_TOKENS, other_tokens, other_sums),
                _ => {}
            }
        }
    }

    /// `weights(vector, step)` counts its vectors from `first`.
    #[inline(always)]
    fn accumulate<const VECTORS: usize, const TOKENS: usize>(
        &self,
        first: usize,
        weights: impl Fn(usize, usize) -> S::Ints,
        tokens: &[Q8Block],
        sums: &mut [Sums],
    ) {
        let (s, tokens, sums) = (self.s, &tokens[..TOKENS], &mut sums[..TOKENS]);
        let mut halves = [[s.splat_int(0); VECTORS]; TOKENS];
        let mut inputs = [&tokens[0].values; TOKENS];
        for token in 0..TOKENS {
            inputs[token] = &tokens[token].values;
            for index in 0..VECTORS {
                halves[token][index] = self.scaling.start(s, first + index, &tokens[token]);
            }
        }
        s.short_dot(&mut halves, weights, inputs);
        for token in 0..TOKENS {
            let input_scale = s.splat(tokens[token].scale);
            for index in 0..VECTORS {
                let vector = first + index;
                let product = self
                    .scaling
                    .finish(s, vector, &tokens[token], halves[token][index]);
                let sum = s.mul_add(product, input_scale, sums[token].load(s, vector));
                s.store(&mut sums[token].0[vector * S::LANES..], sum);
            }
        }
    }
}
