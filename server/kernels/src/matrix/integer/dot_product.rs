//! The kernel for every kind of weight, on [`Simd::dot`]'s 32-bit sums.

use super::decoding::{Decoding, Lookup, Offsets, ShiftedZeroPoints, Symmetric, ZeroPoints};
use super::group_tables::{GroupTables, TileRows};
use super::run::{RunGemm, TileRun};
use crate::matrix::bit_layout::{unpack_step, with_width};
use crate::matrix::codebook::NARROW_BITS;
use crate::matrix::packed::Values;
use crate::matrix::q8::{COMMON_ZERO, Q8Block};
use crate::matrix::scales::Zeros;
use crate::matrix::streams::Lines;
use crate::matrix::{Sums, TILE};
use crate::simd::{MAX_DOT_VECTORS, STEPS, Simd, for_each_step};

const MIN_TOKENS_TO_SHIFT_ZERO: usize = 6;

/// In place of a number of tokens, for the kernel that takes any number.
const ANY: usize = 0;

/// Adds the run's product to its sums. The functions below choose its kernel, a constant at a time.
#[inline(always)]
pub(super) fn gemm<S: Simd>(s: S, gemm: &mut RunGemm) {
    // Two passes of the kernel for four tokens are faster than a sweep.
    let in_passes = S::DOT_TOKENS >= 4 && gemm.tokens.len() <= 8;
    let max_tokens = if in_passes { 4 } else { gemm.tokens.len() };
    gemm.for_each_pass(max_tokens, |gemm| by_values(s, gemm));
}

fn by_values<S: Simd>(s: S, gemm: &mut RunGemm) {
    match &gemm.matrix.values {
        Values::Zeros(_) if gemm.matrix.has_half_blocks => by_width::<_, _, 2>(s, gemm, Symmetric),
        Values::Zeros(zeros) => with_zero_points(s, gemm, zeros),
        Values::Offsets(offsets) => by_parts(s, gemm, Offsets(offsets)),
        Values::Codebook(codebook) if S::SIGNED_BYTES && codebook.is_narrow() => {
            by_parts(s, gemm, Lookup::<NARROW_BITS>::new::<S>(codebook));
        }
        Values::Codebook(codebook) => by_parts(s, gemm, Lookup::<8>::new::<S>(codebook)),
        Values::E4m3 => unreachable!("refused by `takes_q8`"),
    }
}

fn with_zero_points<S: Simd>(s: S, gemm: &mut RunGemm, zeros: &Zeros) {
    let fits_a_byte = gemm.run.bits < 8 || matches!(zeros, Zeros::Midpoint);
    if !S::SIGNED_BYTES && fits_a_byte && gemm.tokens.len() >= MIN_TOKENS_TO_SHIFT_ZERO {
        with_width!(gemm.run.bits, |BITS| {
            gemm.for_each_tile(s, kernel::<_, _, BITS, 1, ANY>(s, ShiftedZeroPoints(zeros)));
        });
    } else {
        by_width::<_, _, 1>(s, gemm, ZeroPoints(zeros));
    }
}

fn by_parts<S: Simd>(s: S, gemm: &mut RunGemm, decoding: impl Decoding) {
    if gemm.matrix.has_half_blocks {
        by_width::<_, _, 2>(s, gemm, decoding);
    } else {
        by_width::<_, _, 1>(s, gemm, decoding);
    }
}

fn by_width<S: Simd, D: Decoding, const PARTS: usize>(s: S, gemm: &mut RunGemm, decoding: D) {
    with_width!(gemm.run.bits, |BITS| if const { BITS > D::MAX_BITS } {
        unreachable!("widths are checked when a matrix is packed");
    } else {
        macro_rules! for_exactly {
            ($tokens:literal) => {
                gemm.for_each_tile_with::<_, $tokens>(
                    s,
                    kernel::<_, _, BITS, PARTS, $tokens>(s, decoding),
                )
            };
        }
        match gemm.tokens.len() {
            1 if const { !S::PAIRS_TOKENS } => for_exactly!(1),
            2 if const { !S::PAIRS_TOKENS } => for_exactly!(2),
            3 if const { S::DOT_TOKENS >= 4 } => for_exactly!(3),
            4 if const { S::DOT_TOKENS >= 4 } => for_exactly!(4),
            _ => gemm.for_each_tile(s, kernel::<_, _, BITS, PARTS, ANY>(s, decoding)),
        }
    });
}

/// The kernel for one tile, and for `TOKENS` tokens or [`ANY`] number of them.
#[inline(always)]
fn kernel<S: Simd, D: Decoding, const BITS: usize, const PARTS: usize, const TOKENS: usize>(
    s: S,
    decoding: D,
) -> impl Fn(&TileRun, &mut [Sums]) {
    #[inline(always)]
    move |run, sums| {
        let rows = TileRows::new(run, &decoding);
        run.for_each_block_by_group(
            #[inline(always)]
            |group| rows.load::<S, PARTS>(s, group, BITS),
            #[inline(always)]
            |tables, lines, tokens| {
                if TOKENS == ANY {
                    lines.prefetch_ahead();
                }
                let block = |first| Block::<_, _, BITS, PARTS> {
                    s,
                    decoding,
                    lines,
                    tables,
                    first,
                };
                if TOKENS != ANY && TILE / S::LANES == 2 * S::DOT_VECTORS {
                    // Unrolled, the passes find their weights and scales at constant offsets.
                    block(0).at_once::<TOKENS>(tokens, sums);
                    return block(S::DOT_VECTORS).at_once::<TOKENS>(tokens, sums);
                }
                for first in (0..TILE / S::LANES).step_by(S::DOT_VECTORS) {
                    match TOKENS {
                        ANY => block(first).sweep(tokens, sums),
                        _ => block(first).at_once::<TOKENS>(tokens, sums),
                    }
                }
            },
        );
    }
}

/// One block of weights, for as many columns as a dot product takes, from vector `first` on.
struct Block<'a, S: Simd, D, const BITS: usize, const PARTS: usize> {
    s: S,
    decoding: D,
    lines: Lines<'a, BITS>,
    tables: &'a GroupTables<S, PARTS>,
    first: usize,
}

impl<S: Simd, D: Decoding, const BITS: usize, const PARTS: usize> Block<'_, S, D, BITS, PARTS> {
    /// Multiplies each weight by all the tokens as it is unpacked.
    #[inline(always)]
    fn at_once<const TOKENS: usize>(&self, tokens: &[Q8Block], sums: &mut [Sums]) {
        self.accumulate::<TOKENS>(
            #[inline(always)]
            |index, step| {
                let column = (self.first + index) * S::LANES;
                self.lines.prefetch_part(step, column);
                self.bytes(index, step)
            },
            tokens,
            sums,
        );
    }

    /// Unpacks the weights once, and takes the tokens past them.
    #[inline(always)]
    fn sweep(&self, tokens: &[Q8Block], sums: &mut [Sums]) {
        let mut weights = [[self.s.splat_int(0); STEPS]; MAX_DOT_VECTORS];
        for index in 0..S::DOT_VECTORS {
            for_each_step!(|step| weights[index][step] = self.bytes(index, step));
            weights[index] = self.s.arrange_for_dot(weights[index]);
        }
        let mut rest = (tokens, sums);
        if S::DOT_TOKENS >= 4 {
            rest = self.sweep_by::<4>(&weights, rest);
        }
        // Two parts already give twice as many independent sums.
        if S::DOT_TOKENS >= 2 * PARTS || S::PAIRS_TOKENS {
            rest = self.sweep_by::<2>(&weights, rest);
        }
        self.sweep_by::<1>(&weights, rest);
    }

    /// Takes the tokens `TOKENS` at a time, and returns those that are left over, with their sums.
    #[inline(always)]
    fn sweep_by<'a, const TOKENS: usize>(
        &self,
        weights: &[[S::Ints; STEPS]; MAX_DOT_VECTORS],
        (tokens, sums): (&'a [Q8Block], &'a mut [Sums]),
    ) -> (&'a [Q8Block], &'a mut [Sums]) {
        let (tokens, other_tokens) = tokens.as_chunks::<TOKENS>();
        let (sums, other_sums) = sums.as_chunks_mut::<TOKENS>();
        for (tokens, sums) in tokens.iter().zip(sums) {
            self.accumulate::<TOKENS>(
                #[inline(always)]
                |index, step| weights[index][step],
                tokens,
                sums,
            );
        }
        (other_tokens, other_sums)
    }

    #[inline(always)]
    fn bytes(&self, index: usize, step: usize) -> S::Ints {
        let (s, vector) = (self.s, self.first + index);
        let codes = unpack_step(s, self.lines, vector * S::LANES, step);
        let zeros = self.tables.zeros[vector];
        self.decoding.decode(s, BITS, codes, zeros)
    }

    #[inline(always)]
    fn accumulate<const TOKENS: usize>(
        &self,
        weights: impl Fn(usize, usize) -> S::Ints,
        tokens: &[Q8Block],
        sums: &mut [Sums],
    ) {
        let s = self.s;
        let mut dots = [[[s.splat_int(0); MAX_DOT_VECTORS]; PARTS]; TOKENS];
        let mut inputs = [&tokens[0].values; TOKENS];
        for token in 0..TOKENS {
            inputs[token] = &tokens[token].values;
            if Self::starts_from_correction() {
                dots[token][0] = [s.splat_int(tokens[token].correction); MAX_DOT_VECTORS];
            }
        }
        s.dot(D::byte_bits(BITS), &mut dots, weights, inputs);
        for token in 0..TOKENS {
            // All loads come before the stores, so that the token's scalars are loaded only once.
            let sums = &mut sums[token].0[self.first * S::LANES..];
            let mut totals = [s.splat(0.0); MAX_DOT_VECTORS];
            for index in 0..S::DOT_VECTORS {
                let sum = s.load(&sums[index * S::LANES..]);
                totals[index] = self.add_block(s, &tokens[token], &dots[token], index, sum);
            }
            for index in 0..S::DOT_VECTORS {
                s.store(&mut sums[index * S::LANES..], totals[index]);
            }
        }
    }

    /// Whether a dot product starts from the correction that each token holds ready.
    #[inline(always)]
    fn starts_from_correction() -> bool {
        PARTS == 1 && D::common_zero::<S>(BITS) == Some(COMMON_ZERO)
    }

    /// `Σ (byte - zero) * input` over one part. Every term is below 2^24, so floats are exact.
    #[inline(always)]
    fn without_zero(&self, s: S, dot: S::Ints, minus_sum: f32, index: usize) -> S::Floats {
        let zero = match D::common_zero::<S>(BITS) {
            Some(zero) if zero == 0 || Self::starts_from_correction() => return s.float(dot),
            Some(zero) => s.splat(zero as f32),
            None => s.float(D::byte_zero(s, BITS, self.tables.zeros[self.first + index])),
        };
        s.mul_add(zero, s.splat(minus_sum), s.float(dot))
    }

    /// `sum`, plus the block's product for one vector of columns.
    #[inline(always)]
    fn add_block(
        &self,
        s: S,
        token: &Q8Block,
        dots: &[[S::Ints; MAX_DOT_VECTORS]; PARTS],
        index: usize,
        sum: S::Floats,
    ) -> S::Floats {
        let (scales, offsets) = (&self.tables.scales, &self.tables.offsets);
        let vector = self.first + index;
        let mut levels = [s.splat(0.0); PARTS];
        for part in 0..PARTS {
            let minus_sum = token.minus_sum_of::<PARTS>(part);
            levels[part] = self.without_zero(s, dots[part][index], minus_sum, index);
        }
        let mut product = s.mul(levels[0], scales[0][vector]);
        for part in 1..PARTS {
            product = s.mul_add(levels[part], scales[part][vector], product);
        }
        if D::HAS_OFFSETS {
            for part in 0..PARTS {
                let sum = s.splat(-token.minus_sum_of::<PARTS>(part));
                product = s.mul_add(sum, offsets[part][vector], product);
            }
        }
        s.mul_add(product, s.splat(token.scale), sum)
    }
}
