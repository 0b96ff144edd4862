//! The kernel for weights of 4 or 5 bits, on processors that multiply bytes into 16-bit sums.
//!
//! Less their zero point, such weights lie within ±16, so a block's products fit in the two halves
//! of a lane. That takes up to two floating-point operations off each block:
//!
//! - The sums start from the zero point's correction. They may wrap on the way, but end in range.
//! - Widening them to 32 bits takes a multiplier, which can be the weights' scale.

mod block;
mod gains;
mod scaling;

pub use gains::GainCache;

use self::block::{Block, MAX_TOKENS};
use self::gains::Gains;
use self::scaling::{FloatScales, Multipliers, OWN_ZEROS, Scaling, WithOffsets};
use super::{TileRun, with_token_count};
use crate::matrix::Sums;
use crate::matrix::packed::Values;
use crate::matrix::scale_rows::HalfRows;
use crate::matrix::scales::{Scales, Zeros};
use crate::simd::{Simd, vectorized};

/// Adds the run's product to `sums`, or returns false if this kernel does not suit it.
pub(super) fn try_gemm<S: Simd>(s: S, run: &TileRun, sums: &mut [Sums]) -> bool {
    let matrix = run.matrix;
    match (&matrix.values, matrix.scales.halves(run.tile), run.run.bits) {
        _ if matrix.has_half_blocks => false,
        (Values::Zeros(zeros @ Zeros::Midpoint), Some(scales), 4) => {
            with_zeros::<_, 4, 8, 8>(s, run, scales, zeros, sums)
        }
        (Values::Zeros(zeros @ Zeros::Midpoint), Some(scales), 5) => {
            with_zeros::<_, 5, 16, 16>(s, run, scales, zeros, sums)
        }
        (Values::Zeros(zeros), Some(scales), 4) => {
            with_zeros::<_, 4, OWN_ZEROS, 16>(s, run, scales, zeros, sums)
        }
        (Values::Offsets(offsets), _, 4) => with_offsets(s, run, offsets, sums),
        _ => false,
    }
}

/// With many tokens it pays to give all columns one zero point, `SWEEP_ZERO`, if they lack one.
fn with_zeros<S: Simd, const BITS: usize, const ZERO: i32, const SWEEP_ZERO: i32>(
    s: S,
    run: &TileRun,
    scales: HalfRows,
    zeros: &Zeros,
    sums: &mut [Sums],
) -> bool {
    if sums.len() <= MAX_TOKENS {
        return few_tokens::<_, _, BITS>(
            s,
            run,
            sums,
            #[inline(always)]
            move |group| {
                let zeros = if ZERO == OWN_ZEROS {
                    zeros
                } else {
                    &Zeros::Midpoint
                };
                FloatScales::<S, ZERO>::new(
                    s,
                    scales.read(s, group),
                    zeros.load(s, run.tile, group, BITS),
                )
            },
        );
    }
    let Some(gains) = Gains::of(s, run, scales) else {
        return false;
    };
    vectorized!(s, {
        gains.apply(s, sums);
        let mut blocks = run.blocks::<BITS>(sums.len());
        for (group, count) in run.groups() {
            let zeros = if ZERO == OWN_ZEROS {
                Some(zeros.load(s, run.tile, group, BITS))
            } else {
                None
            };
            let scaling =
                &Multipliers::<S, SWEEP_ZERO>::new(s, scales.read(s, group), &gains, zeros);
            for _ in 0..count {
                let (lines, tokens) = blocks.read();
                Block { s, lines, scaling }.sweep(tokens, sums);
            }
        }
        gains.inverse().apply(s, sums);
    });
    true
}

/// Q4_K, whose scales have too many bits for multipliers.
fn with_offsets<S: Simd>(s: S, run: &TileRun, offsets: &Scales, sums: &mut [Sums]) -> bool {
    let (Some(scales), Some(offsets)) =
        (run.matrix.scales.nested(run.tile), offsets.nested(run.tile))
    else {
        return false;
    };
    few_tokens::<_, _, 4>(
        s,
        run,
        sums,
        #[inline(always)]
        move |group| WithOffsets {
            scales: scales.read(group),
            offsets: offsets.read(group),
        },
    )
}

/// A step with draft tokens has only a few, and its speed decides whether they pay.
#[inline(always)]
fn few_tokens<S: Simd, G: Scaling<S>, const BITS: usize>(
    s: S,
    run: &TileRun,
    sums: &mut [Sums],
    scaling_of: impl Fn(usize) -> G + Copy,
) -> bool {
    with_token_count!(s, sums, [1, 2, 3, 4, 5], {
        let (mut blocks, scaling_of) = (run.blocks::<BITS>(sums.len()), scaling_of);
        for (group, count) in run.groups() {
            let scaling = &scaling_of(group);
            for _ in 0..count {
                let (lines, tokens) = blocks.read();
                Block { s, lines, scaling }.multiply_few(tokens, sums);
            }
        }
    }, else return false);
    true
}
