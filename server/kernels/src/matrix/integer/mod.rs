//! The integer GEMM: packed weights times 8-bit activations.
//!
//! For each block in turn, `sum += (dot * weight scale) * input scale`, where
//! `dot = Σ (byte - zero) * input` is an exact integer. With many tokens, a kernel unpacks a block
//! once and sweeps them past it. With a few, it multiplies each weight by them as it is unpacked.
//! All kernels round alike, so the number of tokens may choose among them.

mod decoding;
mod dot_product;
mod group_tables;
mod run;
mod short_sums;

use std::ops::Range;

pub(super) use short_sums::GainCache;

use self::run::RunGemm;
use super::q8::Q8Inputs;
use super::{PackedMatrix, Sums};
use crate::simd::Simd;

/// From this many tokens on, multiplying them in pairs repays the rearranging of the weights.
const MIN_TOKENS_TO_PAIR: usize = 8;

/// As [`Matrix::gemm_q8`](super::Matrix::gemm_q8). It takes a run through all the tiles before the
/// next, which is the order in which they are stored.
#[inline(always)]
pub(super) fn gemm<S: Simd>(
    s: S,
    matrix: &PackedMatrix,
    tiles: Range<usize>,
    inputs: Q8Inputs,
    sums: &mut [Sums],
) {
    let tokens = sums.len() / tiles.len();
    for run in &matrix.runs {
        let gemm = &mut RunGemm {
            matrix,
            run,
            tiles: tiles.clone(),
            tokens: 0..tokens,
            inputs,
            sums,
        };
        if let Some(paired) = s.paired().filter(|_| tokens >= MIN_TOKENS_TO_PAIR) {
            dot_product::gemm(paired, gemm);
        } else if !(S::SHORT_SUMS && short_sums::try_gemm(s, gemm)) {
            dot_product::gemm(s, gemm);
        }
    }
}
