//! The kernel for a few tokens: it multiplies each weight by all of them as it is unpacked.
//!
//! A step with draft tokens has only a few, and its speed decides whether they pay.

use super::groups::Groups;
use super::scaling::{Scaling, VECTORS};
use crate::matrix::Sums;
use crate::matrix::bit_layout::unpack_step;
use crate::matrix::integer::run::RunGemm;
use crate::matrix::q8::Q8Block;
use crate::matrix::streams::Lines;
use crate::simd::{STEPS, Simd, for_each_step};

/// The most tokens whose sums for two vectors of columns fit in the registers.
const MAX_TOKENS: usize = 5;

pub(super) fn gemm<'a, S: Simd, G: Groups<'a>, const BITS: usize>(s: S, gemm: &mut RunGemm<'a>) {
    gemm.for_each_pass(MAX_TOKENS, |gemm| match gemm.tokens.len() {
        1 => pass::<S, G, BITS, 1, VECTORS>(s, gemm),
        2 => pass::<S, G, BITS, 2, VECTORS>(s, gemm),
        3 => pass::<S, G, BITS, 3, 2>(s, gemm),
        4 => pass::<S, G, BITS, 4, 2>(s, gemm),
        _ => pass::<S, G, BITS, MAX_TOKENS, 2>(s, gemm),
    });
}

/// Multiplies `TOKENS` tokens by `WIDTH` vectors of columns at a time.
#[inline(always)]
fn pass<'a, S: Simd, G: Groups<'a>, const BITS: usize, const TOKENS: usize, const WIDTH: usize>(
    s: S,
    gemm: &mut RunGemm<'a>,
) {
    gemm.for_each_tile_with::<_, TOKENS>(
        s,
        #[inline(always)]
        |run, sums| {
            G::of(run).for_each_block::<S, BITS>(
                s,
                run,
                #[inline(always)]
                |scaling, lines, tokens| {
                    let block = Block { s, lines, scaling };
                    block.multiply::<TOKENS, WIDTH>(0, tokens, sums);
                    if WIDTH < VECTORS {
                        block.multiply::<TOKENS, WIDTH>(WIDTH, tokens, sums);
                    }
                },
            );
        },
    );
}

struct Block<'a, S, G, const BITS: usize> {
    s: S,
    lines: Lines<'a, BITS>,
    scaling: &'a G,
}

impl<S: Simd, G: Scaling<S>, const BITS: usize> Block<'_, S, G, BITS> {
    /// Adds the products with `WIDTH` vectors, from `first` on, to the tokens' sums.
    #[inline(always)]
    fn multiply<const TOKENS: usize, const WIDTH: usize>(
        &self,
        first: usize,
        tokens: &[Q8Block],
        sums: &mut [Sums],
    ) {
        let (s, dots) = (self.s, self.dots::<TOKENS, WIDTH>(first, tokens));
        for token in 0..TOKENS {
            let (inputs, sums) = (&tokens[token], &mut sums[token]);
            let input_scale = s.splat(inputs.scale);
            for vector in first..first + WIDTH {
                let dot = s.float(dots[token][vector - first]);
                let product = self.scaling.finish(s, vector, inputs, dot);
                let sum = s.mul_add(product, input_scale, sums.load(s, vector));
                s.store(&mut sums.0[vector * S::LANES..], sum);
            }
        }
    }

    /// The results are made opaque, which keeps the operations in the order written here. LLVM
    /// would turn each chain of sums into a tree, and the trees would not fit in the registers.
    #[inline(always)]
    fn dots<const TOKENS: usize, const WIDTH: usize>(
        &self,
        first: usize,
        tokens: &[Q8Block],
    ) -> [[S::Ints; WIDTH]; TOKENS] {
        let (s, zero) = (self.s, self.s.splat_int(0));
        let mut sums = [[zero; WIDTH]; TOKENS];
        for_each_step!(|turn| {
            // Steps that are four apart share their words, if the weights have 4 bits. Two tokens
            // leave no registers in which to keep them.
            let step = if TOKENS == 2 {
                turn
            } else {
                turn / 2 + turn % 2 * 4
            };
            for pair in (0..WIDTH).step_by(2) {
                let vector = first + pair;
                let weights = [self.weights(vector, step), self.weights(vector + 1, step)];
                for token in 0..TOKENS {
                    let (inputs, sums) = (&tokens[token], &mut sums[token][pair..][..2]);
                    let mut products = weights;
                    for products in &mut products {
                        *products = s.opaque(s.short_products(*products, &inputs.values, step));
                    }
                    for index in 0..2 {
                        if turn == 0 {
                            sums[index] = self.scaling.start(s, vector + index, inputs);
                        }
                        sums[index] = s.opaque(s.add_u16(sums[index], products[index]));
                    }
                    if turn == STEPS - 1 {
                        for sum in sums {
                            *sum = s.opaque(s.dot_i16(zero, *sum, s.splat_int(0x0001_0001)));
                        }
                    }
                }
            }
        });
        sums
    }

    #[inline(always)]
    fn weights(&self, vector: usize, step: usize) -> S::Ints {
        let column = vector * S::LANES;
        // One prefetch at a time reaches a tenth more bandwidth than a burst does.
        self.lines.prefetch_part(step, column);
        unpack_step(self.s, self.lines, column, step)
    }
}
