//! The kernel for every kind of weight, on [`Simd::dot`]'s 32-bit sums.

use std::marker::PhantomData;

use super::decoding::{Decoding, Lookup, Offsets, ShiftedZeroPoints, Symmetric, ZeroPoints};
use super::{TileRun, with_token_count};
use crate::matrix::bit_layout::{unpack, with_width};
use crate::matrix::codebook::NARROW_BITS;
use crate::matrix::packed::Values;
use crate::matrix::q8::{COMMON_ZERO, Q8Block};
use crate::matrix::scales::{MAX_VECTORS, Vectors, Zeros};
use crate::matrix::streams::Lines;
use crate::matrix::{Sums, TILE};
use crate::simd::{MAX_DOT_VECTORS, STEPS, Simd, vectorized};

const MIN_TOKENS_TO_SHIFT_ZERO: usize = 6;

/// Adds the run's product to `sums`. The functions below choose its kernel, a constant at a time.
#[inline(always)]
pub(super) fn gemm<S: Simd>(s: S, run: &TileRun, sums: &mut [Sums]) {
    match &run.matrix.values {
        Values::Zeros(_) if run.matrix.has_half_blocks => {
            by_width::<_, _, 2>(s, run, Symmetric, sums);
        }
        Values::Zeros(zeros) => with_zero_points(s, run, zeros, sums),
        Values::Offsets(offsets) => by_parts(s, run, Offsets(offsets), sums),
        Values::Codebook(codebook) if S::SIGNED_BYTES && codebook.is_narrow() => {
            by_parts(s, run, Lookup::<NARROW_BITS>::new::<S>(codebook), sums);
        }
        Values::Codebook(codebook) => by_parts(s, run, Lookup::<8>::new::<S>(codebook), sums),
        Values::E4m3 => unreachable!("refused by `takes_q8`"),
    }
}

fn with_zero_points<S: Simd>(s: S, run: &TileRun, zeros: &Zeros, sums: &mut [Sums]) {
    let fits_a_byte = run.run.bits < 8 || matches!(zeros, Zeros::Midpoint);
    if !S::SIGNED_BYTES && fits_a_byte && sums.len() >= MIN_TOKENS_TO_SHIFT_ZERO {
        with_width!(run.run.bits, |BITS| vectorized!(
            s,
            kernel::<_, _, BITS, 1>(s, run, ShiftedZeroPoints(zeros), sums)
        ));
    } else {
        by_width::<_, _, 1>(s, run, ZeroPoints(zeros), sums);
    }
}

fn by_parts<S: Simd>(s: S, run: &TileRun, decoding: impl Decoding, sums: &mut [Sums]) {
    if run.matrix.has_half_blocks {
        by_width::<_, _, 2>(s, run, decoding, sums);
    } else {
        by_width::<_, _, 1>(s, run, decoding, sums);
    }
}

fn by_width<S: Simd, D: Decoding, const PARTS: usize>(
    s: S,
    run: &TileRun,
    decoding: D,
    sums: &mut [Sums],
) {
    with_width!(run.run.bits, |BITS| if const { BITS > D::MAX_BITS } {
        unreachable!("widths are checked when a matrix is packed");
    } else if const { S::PAIRS_TOKENS } {
        vectorized!(s, kernel::<_, _, BITS, PARTS>(s, run, decoding, sums));
    } else {
        with_token_count!(s, sums, [1, 2], kernel::<_, _, BITS, PARTS>(s, run, decoding, sums), else vectorized!(s, kernel::<_, _, BITS, PARTS>(s, run, decoding, sums)));
    });
}

#[inline(always)]
fn kernel<S: Simd, D: Decoding, const BITS: usize, const PARTS: usize>(
    s: S,
    run: &TileRun,
    decoding: D,
    sums: &mut [Sums],
) {
    let mut blocks = run.blocks(sums.len());
    for (group, count) in run.groups() {
        let tables = GroupTables::<S, PARTS>::load(s, run, decoding, group, BITS);
        for _ in 0..count {
            let (lines, tokens) = blocks.read();
            lines.prefetch_ahead();
            for pass in 0..TILE / S::LANES / S::DOT_VECTORS {
                let first = pass * S::DOT_VECTORS;
                UnpackedBlock::<_, _, BITS, PARTS>::unpack(s, decoding, lines, &tables, first)
                    .sweep(s, tokens, sums);
            }
        }
    }
}

/// What one group has for each column of a tile. A block has one or two *parts*, each with its own
/// scale.
struct GroupTables<S: Simd, const PARTS: usize> {
    scales: [Vectors<S::Floats>; PARTS],
    offsets: [Vectors<S::Floats>; PARTS],
    zeros: Vectors<S::Ints>,
}

impl<S: Simd, const PARTS: usize> GroupTables<S, PARTS> {
    #[inline(always)]
    fn load(s: S, run: &TileRun, decoding: impl Decoding, group: usize, bits: usize) -> Self {
        let mut tables = Self {
            scales: [[s.splat(0.0); MAX_VECTORS]; PARTS],
            offsets: [[s.splat(0.0); MAX_VECTORS]; PARTS],
            zeros: decoding.zeros().load(s, run.tile, group, bits),
        };
        // LLVM would not unroll a loop of this size, and the tables would then leave the registers.
        tables.load_part(s, run, decoding, group, 0);
        if PARTS == 2 {
            tables.load_part(s, run, decoding, group, 1);
        }
        tables
    }

    #[inline(always)]
    fn load_part(
        &mut self,
        s: S,
        run: &TileRun,
        decoding: impl Decoding,
        group: usize,
        part: usize,
    ) {
        let row = group * PARTS + part;
        self.scales[part] = run.matrix.scales.load(s, run.tile, row);
        if let Some(step) = decoding.step() {
            for scale in &mut self.scales[part][..TILE / S::LANES] {
                *scale = s.mul(*scale, s.splat(step));
            }
        }
        if let Some(offsets) = decoding.offsets() {
            self.offsets[part] = offsets.load(s, run.tile, row);
        }
    }
}

/// One unpacked block of weights, for as many columns as a dot product takes.
struct UnpackedBlock<S: Simd, D, const BITS: usize, const PARTS: usize> {
    first_vector: usize,
    weights: [[S::Ints; STEPS]; MAX_DOT_VECTORS],
    scales: [[S::Floats; PARTS]; MAX_DOT_VECTORS],
    minus_offsets: [[S::Floats; PARTS]; MAX_DOT_VECTORS],
    zeros: [S::Floats; MAX_DOT_VECTORS],
    decoding: PhantomData<D>,
}

impl<S: Simd, D: Decoding, const BITS: usize, const PARTS: usize> UnpackedBlock<S, D, BITS, PARTS> {
    #[inline(always)]
    fn unpack(
        s: S,
        decoding: D,
        lines: Lines<BITS>,
        tables: &GroupTables<S, PARTS>,
        first_vector: usize,
    ) -> Self {
        let mut block = Self {
            first_vector,
            weights: [[s.splat_int(0); STEPS]; MAX_DOT_VECTORS],
            scales: [[s.splat(0.0); PARTS]; MAX_DOT_VECTORS],
            minus_offsets: [[s.splat(0.0); PARTS]; MAX_DOT_VECTORS],
            zeros: [s.splat(0.0); MAX_DOT_VECTORS],
            decoding: PhantomData,
        };
        for index in 0..S::DOT_VECTORS {
            let vector = first_vector + index;
            block.weights[index] = unpack(s, lines, vector * S::LANES);
            let mut zeros = tables.zeros[vector];
            decoding.decode(s, BITS, &mut block.weights[index], &mut zeros);
            block.weights[index] = s.arrange_for_dot(block.weights[index]);
            block.zeros[index] = s.float(zeros);
            for part in 0..PARTS {
                block.scales[index][part] = tables.scales[part][vector];
                block.minus_offsets[index][part] =
                    s.mul(tables.offsets[part][vector], s.splat(-1.0));
            }
        }
        block
    }

    #[inline(always)]
    fn sweep(&self, s: S, tokens: &[Q8Block], sums: &mut [Sums]) {
        let mut rest = (tokens, sums);
        if S::DOT_TOKENS >= 4 {
            rest = self.sweep_by::<4>(s, rest);
        }
        // Two parts already give twice as many independent sums.
        if S::DOT_TOKENS >= 2 * PARTS || S::PAIRS_TOKENS {
            rest = self.sweep_by::<2>(s, rest);
        }
        self.sweep_by::<1>(s, rest);
    }

    /// Takes the tokens `TOKENS` at a time, and returns those that are left over, with their sums.
    #[inline(always)]
    fn sweep_by<'a, const TOKENS: usize>(
        &self,
        s: S,
        (tokens, sums): (&'a [Q8Block], &'a mut [Sums]),
    ) -> (&'a [Q8Block], &'a mut [Sums]) {
        let (tokens, other_tokens) = tokens.as_chunks::<TOKENS>();
        let (sums, other_sums) = sums.as_chunks_mut::<TOKENS>();
        for (tokens, sums) in tokens.iter().zip(sums) {
            self.accumulate(s, tokens, sums);
        }
        (other_tokens, other_sums)
    }

    #[inline(always)]
    fn accumulate<const TOKENS: usize>(
        &self,
        s: S,
        tokens: &[Q8Block; TOKENS],
        sums: &mut [Sums; TOKENS],
    ) {
        let mut dots = [[[s.splat_int(0); MAX_DOT_VECTORS]; PARTS]; TOKENS];
        let mut inputs = [&tokens[0].values; TOKENS];
        for token in 0..TOKENS {
            inputs[token] = &tokens[token].values;
            if Self::starts_from_correction() {
                dots[token][0] = [s.splat_int(tokens[token].correction); MAX_DOT_VECTORS];
            }
        }
        s.dot(D::byte_bits(BITS), &mut dots, &self.weights, inputs);
        for token in 0..TOKENS {
            // All loads come before the stores, so that the token's scalars are loaded only once.
            let sums = &mut sums[token].0[self.first_vector * S::LANES..];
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
            None => self.zeros[index],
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
        let (scales, input_scale) = (self.scales[index], s.splat(token.scale));
        let mut levels = [s.splat(0.0); PARTS];
        for part in 0..PARTS {
            let minus_sum = token.minus_sum_of::<PARTS>(part);
            levels[part] = self.without_zero(s, dots[part][index], minus_sum, index);
        }
        let mut product = s.mul(levels[0], scales[0]);
        for part in 1..PARTS {
            product = s.mul_add(levels[part], scales[part], product);
        }
        if D::HAS_OFFSETS {
            for part in 0..PARTS {
                let minus_sum = s.splat(token.minus_sum_of::<PARTS>(part));
                product = s.mul_add(minus_sum, self.minus_offsets[index][part], product);
            }
        }
        s.mul_add(product, input_scale, sum)
    }
}
