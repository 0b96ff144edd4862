//! The kernels for weights of 4 or 5 bits, on processors that multiply bytes into 16-bit sums.
//!
//! Less their zero point, such weights lie within ±16, so a block's products fit in the two halves
//! of a lane. That takes up to two floating-point operations off each block:
//!
//! - The sums start from the zero point's correction. They may wrap on the way, but end in range.
//! - Widening them to 32 bits takes a multiplier, which can be the weights' scale.

mod few_tokens;
mod gains;
mod groups;
#[cfg(target_arch = "x86_64")]
mod microkernel;
mod scaling;
mod sweep;

pub use gains::GainCache;

use self::groups::{AnyHalves, CodedHalves, KQuant, PlainHalves};
use self::scaling::OWN_ZEROS;
use super::run::RunGemm;
use crate::matrix::packed::Values;
use crate::matrix::scale_rows::HalfRows;
use crate::matrix::scales::Zeros;
use crate::simd::Simd;

/// Adds the run's product to its sums, or returns false if these kernels do not suit it. A sweep
/// takes what tokens it can, and leaves the rest to the kernel for a few.
pub(super) fn try_gemm<S: Simd>(s: S, gemm: &mut RunGemm) -> bool {
    let (matrix, run, tile) = (gemm.matrix, gemm.run, gemm.tiles.start);
    match (
        &matrix.values,
        matrix.scales.of_tile(tile).halves(),
        run.bits,
    ) {
        _ if matrix.has_half_blocks => return false,
        (Values::Zeros(Zeros::Midpoint), Some(scales), 4) => symmetric::<_, 4, 8>(s, gemm, scales),
        (Values::Zeros(Zeros::Midpoint), Some(scales), 5) => symmetric::<_, 5, 16>(s, gemm, scales),
        (Values::Zeros(_), Some(_), 4) => {
            sweep::with_multipliers::<_, 4, OWN_ZEROS, 16>(s, gemm);
            few_tokens::gemm::<_, AnyHalves<OWN_ZEROS>, 4>(s, gemm);
        }
        (Values::Offsets(_), _, 4) if KQuant::suits(matrix, run) => {
            sweep::with_offsets(s, gemm);
            few_tokens::gemm::<_, KQuant, 4>(s, gemm);
        }
        _ => return false,
    }
    true
}

fn symmetric<S: Simd, const BITS: usize, const ZERO: i32>(
    s: S,
    gemm: &mut RunGemm,
    scales: HalfRows,
) {
    sweep::with_multipliers::<_, BITS, ZERO, ZERO>(s, gemm);
    match (gemm.run.has_one_block_groups(), scales) {
        (false, _) => few_tokens::gemm::<_, AnyHalves<ZERO>, BITS>(s, gemm),
        (true, HalfRows::Plain(_)) => few_tokens::gemm::<_, PlainHalves<ZERO>, BITS>(s, gemm),
        (true, HalfRows::Coded(..)) => few_tokens::gemm::<_, CodedHalves<ZERO>, BITS>(s, gemm),
    }
}
