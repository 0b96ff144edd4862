//! The kernel for weights of 4 or 5 bits, on processors that multiply bytes into 16-bit sums.
//!
//! Less their zero point, such weights lie within ±16, so a block's products fit in the two halves
//! of a lane. That takes up to two floating-point operations off each block:
//!
//! - The sums start from the zero point's correction. They may wrap on the way, but end in range.
//! - Widening them to 32 bits takes a multiplier, which can be the weights' scale.

use half::f16;

use super::decoding::shift_zero_points;
use super::multipliers::Gains;
use super::{TileRun, with_token_count};
use crate::matrix::bit_layout::{Line, unpack, unpack_step};
use crate::matrix::packed::Values;
use crate::matrix::q8::Q8Block;
use crate::matrix::scales::{HalfRows, Vectors, Zeros};
use crate::matrix::streams::prefetch_ahead;
use crate::matrix::{Sums, TILE};
use crate::memory::CACHE_LINE;
use crate::simd::{STEPS, Simd, vectorized};

/// Up to this many tokens are multiplied at once, with their sums in registers.
const MAX_TOKENS: usize = 5;

/// The value of `ZERO` when each column keeps its own zero point, which multiplies the correction.
const OWN_ZEROS: i32 = 1;

/// Adds the run's product to `sums`, or returns false if this kernel does not suit it.
pub(super) fn try_gemm<S: Simd>(s: S, run: &TileRun, sums: &mut [Sums]) -> bool {
    let matrix = run.matrix;
    let (Values::Zeros(zeros), Some(table)) = (&matrix.values, matrix.scales.halves(run.tile))
    else {
        return false;
    };
    match (run.run.bits, zeros) {
        _ if matrix.has_half_blocks => false,
        (4, Zeros::Midpoint) => by_tokens::<_, 4, 8, 8>(s, run, &table, zeros, sums),
        (5, Zeros::Midpoint) => by_tokens::<_, 5, 16, 16>(s, run, &table, zeros, sums),
        (4, _) => by_tokens::<_, 4, OWN_ZEROS, 16>(s, run, &table, zeros, sums),
        _ => false,
    }
}

/// With many tokens it pays to give all columns one zero point, `COMMON_ZERO`, if they lack one.
fn by_tokens<S: Simd, const BITS: usize, const ZERO: i32, const COMMON_ZERO: i32>(
    s: S,
    run: &TileRun,
    table: &HalfRows,
    zeros: &Zeros,
    sums: &mut [Sums],
) -> bool {
    if sums.len() > MAX_TOKENS {
        let Some(gains) = Gains::of(s, run, table) else {
            return false;
        };
        vectorized!(s, {
            gains.apply(s, sums);
            kernel::<_, BITS, COMMON_ZERO>(s, run, table, zeros, Some(&gains), sums);
            gains.inverse().apply(s, sums);
        });
        return true;
    }
    with_token_count!(s, sums, [1, 2, 3, 4, 5], kernel::<_, BITS, ZERO>(s, run, table, zeros, None, sums), else return false);
    true
}

#[inline(always)]
fn kernel<S: Simd, const BITS: usize, const ZERO: i32>(
    s: S,
    run: &TileRun,
    table: &HalfRows,
    zeros: &Zeros,
    gains: Option<&Gains>,
    sums: &mut [Sums],
) {
    let zeros = if ZERO == 1 << (BITS - 1) {
        &Zeros::Midpoint
    } else {
        zeros
    };
    let table = *table;
    let (mut blocks, groups) = (run.blocks(sums.len()), run.run.groups.clone());
    for (group, &count) in groups.clone().zip(&run.matrix.group_blocks[groups]) {
        let scales = &table.read(s, group);
        let zeros = &zeros.load(s, run.tile, group, BITS);
        for _ in 0..count {
            let (lines, tokens) = blocks.read();
            Block::<S, BITS, ZERO> {
                s,
                lines,
                scales,
                zeros,
                gains,
            }
            .multiply(tokens, sums);
        }
    }
}

/// One block of a tile. `ZERO` is the zero point that its bytes have or get.
struct Block<'a, S: Simd, const BITS: usize, const ZERO: i32> {
    s: S,
    lines: &'a [Line; BITS],
    scales: &'a [f16; TILE],
    zeros: &'a Vectors<S::Ints>,
    gains: Option<&'a Gains>,
}

/// What `VECTORS` vectors of columns need beside their weights.
struct Columns<S: Simd, const VECTORS: usize> {
    first_vector: usize,
    /// Both halves of a lane have their column's zero point, and likewise its multiplier.
    zeros: [S::Ints; VECTORS],
    multipliers: [S::Ints; VECTORS],
}

impl<S: Simd, const BITS: usize, const ZERO: i32> Block<'_, S, BITS, ZERO> {
    #[inline(always)]
    fn multiply(&self, tokens: &[Q8Block], sums: &mut [Sums]) {
        match tokens.len() {
            _ if self.gains.is_some() => self.sweep(tokens, sums),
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
                &self.columns(first),
                #[inline(always)]
                |vector, step| {
                    let column = (first + vector) * S::LANES;
                    // One prefetch at a time reads a tenth more of the bandwidth than a burst does.
                    if step < BITS && (column * size_of::<u32>()).is_multiple_of(CACHE_LINE) {
                        prefetch_ahead(&self.lines[step][column]);
                    }
                    unpack_step(self.s, self.lines, column, step)
                },
                tokens,
                sums,
            );
        }
    }

    /// Unpacks two vectors of columns, and takes the tokens past them four at a time.
    #[inline(always)]
    fn sweep(&self, tokens: &[Q8Block], sums: &mut [Sums]) {
        prefetch_ahead(self.lines);
        // One token alone is slow, so it joins the four before it.
        let left_over = [0, MAX_TOKENS, 2, 3][tokens.len() % 4];
        let (tokens, other_tokens) = tokens.split_at(tokens.len() - left_over);
        let (sums, other_sums) = sums.split_at_mut(tokens.len());
        for first in (0..TILE / S::LANES).step_by(2) {
            let (columns, unpacked) = (
                self.columns(first),
                [self.unpack(first), self.unpack(first + 1)],
            );
            macro_rules! accumulate {
                ($count:expr, $tokens:ident, $sums:ident) => {
                    self.accumulate::<2, $count>(
                        &columns,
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

    #[inline(always)]
    fn unpack(&self, vector: usize) -> [S::Ints; STEPS] {
        let mut steps = unpack(self.s, self.lines, vector * S::LANES);
        if ZERO != OWN_ZEROS && ZERO != 1 << (BITS - 1) {
            shift_zero_points(self.s, &mut steps, self.zeros[vector], ZERO);
        }
        steps
    }

    #[inline(always)]
    fn scales(&self, vector: usize) -> S::Floats {
        self.s.load_f16(&self.scales[vector * S::LANES..])
    }

    #[inline(always)]
    fn columns<const VECTORS: usize>(&self, first_vector: usize) -> Columns<S, VECTORS> {
        let s = self.s;
        let mut zeros = [s.splat_int(0); VECTORS];
        let mut multipliers = [s.splat_int(0x0001_0001); VECTORS];
        for index in 0..VECTORS {
            let vector = first_vector + index;
            zeros[index] = in_both_halves(s, self.zeros[vector]);
            if let Some(gains) = self.gains {
                multipliers[index] =
                    in_both_halves(s, gains.multipliers(s, vector, self.scales(vector)));
            }
        }
        Columns {
            first_vector,
            zeros,
            multipliers,
        }
    }

    #[inline(always)]
    fn accumulate<const VECTORS: usize, const TOKENS: usize>(
        &self,
        columns: &Columns<S, VECTORS>,
        weights: impl Fn(usize, usize) -> S::Ints,
        tokens: &[Q8Block],
        sums: &mut [Sums],
    ) {
        let (s, tokens, sums) = (self.s, &tokens[..TOKENS], &mut sums[..TOKENS]);
        let mut halves = [[s.splat_int(0); VECTORS]; TOKENS];
        let mut inputs = [&tokens[0].values; TOKENS];
        for token in 0..TOKENS {
            inputs[token] = &tokens[token].values;
            let correction = s.splat_int(tokens[token].short_correction::<ZERO>());
            for index in 0..VECTORS {
                halves[token][index] = match ZERO {
                    OWN_ZEROS => s.mul_low_u16(correction, columns.zeros[index]),
                    _ => correction,
                };
            }
        }
        s.short_dot(&mut halves, weights, inputs);
        for token in 0..TOKENS {
            let input_scale = s.splat(tokens[token].scale);
            for index in 0..VECTORS {
                let dot = s.dot_i16(
                    s.splat_int(0),
                    halves[token][index],
                    columns.multipliers[index],
                );
                let vector = columns.first_vector + index;
                let product = match self.gains {
                    Some(_) => s.float(dot),
                    None => s.mul(s.float(dot), self.scales(vector)),
                };
                let sum = &mut sums[token].0[vector * S::LANES..];
                s.store(sum, s.mul_add(product, input_scale, s.load(sum)));
            }
        }
    }
}

#[inline(always)]
fn in_both_halves<S: Simd>(s: S, values: S::Ints) -> S::Ints {
    s.xor(s.and(values, s.splat_int(0xffff)), s.shift_left(values, 16))
}
