//! The kernel for many tokens: it unpacks each block once, and takes all the tokens past it.

use bytemuck::{Pod, Zeroable};

use super::gains::Gains;
use super::groups::{AnyHalves, Groups, KQuant};
#[cfg(target_arch = "x86_64")]
use super::microkernel;
use super::scaling::{OWN_ZEROS, in_both_halves};
use crate::matrix::Sums;
use crate::matrix::bit_layout::unpack;
use crate::matrix::integer::decoding::shift_zero_points;
use crate::matrix::integer::run::RunGemm;
use crate::matrix::q8::Q8Block;
use crate::matrix::streams::Lines;
use crate::simd::{STEPS, Simd};

/// How many tokens the microkernel takes at a time.
pub(super) const SWEEP_TOKENS: usize = 4;

/// Fewer tokens do not repay storing the unpacked weights.
const MIN_TOKENS: usize = 8;

/// What the microkernel needs of one block, for two vectors of columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Operands {
    pub weights: [[[u32; 8]; STEPS]; 2],
    /// A 16-bit number in both halves of each lane.
    pub multipliers: [[u32; 8]; 2],
    /// Only weights with offsets use these two.
    pub scales: [[f32; 8]; 2],
    pub offsets: [[f32; 8]; 2],
}

/// Multiplies as many of the tokens as suit this kernel, and removes them from `gemm`. The weights'
/// float16 scales become multipliers. Their zero point is `STORED_ZERO`, and is changed to `ZERO`.
#[inline(always)]
pub(super) fn with_multipliers<
    S: Simd,
    const BITS: usize,
    const STORED_ZERO: i32,
    const ZERO: i32,
>(
    s: S,
    gemm: &mut RunGemm,
) {
    let (matrix, run) = (gemm.matrix, gemm.run);
    let gains = |tile| Gains::of(s, matrix, run, tile);
    if gemm.tokens.len() < MIN_TOKENS || gemm.tiles.clone().any(|tile| gains(tile).is_none()) {
        return;
    }
    take_tokens(gemm).for_each_tile(
        s,
        #[inline(always)]
        |run, sums| {
            let gains = gains(run.tile).expect("every tile has gains");
            let mut block = [Operands::zeroed(); 2];
            gains.apply(s, sums);
            AnyHalves::<STORED_ZERO>::of(run).for_each_block::<S, BITS>(
                s,
                run,
                #[inline(always)]
                |group, lines, tokens| {
                    for vector in 0..4 {
                        let mut weights = unpack(s, lines, vector * S::LANES);
                        if STORED_ZERO == OWN_ZEROS {
                            for codes in &mut weights {
                                *codes = shift_zero_points(s, *codes, group.zeros(s, vector), ZERO);
                            }
                        }
                        let multipliers = gains.multipliers(s, vector, group.scales(s, vector));
                        store(
                            s,
                            &mut block,
                            vector,
                            weights,
                            in_both_halves(s, multipliers),
                        );
                    }
                    multiply::<_, BITS, ZERO, false>(s, lines, &block, tokens, sums);
                },
            );
            gains.inverse().apply(s, sums);
        },
    );
}

/// As [`with_multipliers`], for Q4_K.
#[inline(always)]
pub(super) fn with_offsets<S: Simd>(s: S, gemm: &mut RunGemm) {
    if gemm.tokens.len() < MIN_TOKENS {
        return;
    }
    take_tokens(gemm).for_each_tile(
        s,
        #[inline(always)]
        |run, sums| {
            let mut block = [Operands::zeroed(); 2];
            KQuant::of(run).for_each_block::<S, 4>(
                s,
                run,
                #[inline(always)]
                |group, lines, tokens| {
                    for vector in 0..4 {
                        let weights = unpack(s, lines, vector * S::LANES);
                        store(s, &mut block, vector, weights, s.splat_int(0x0001_0001));
                        let operands = &mut block[vector / 2];
                        s.store(&mut operands.scales[vector % 2], group.scales[vector]);
                        s.store(&mut operands.offsets[vector % 2], group.offsets[vector]);
                    }
                    multiply::<_, 4, 0, true>(s, lines, &block, tokens, sums);
                },
            );
        },
    );
}

#[inline(always)]
fn take_tokens<'a>(gemm: &'a mut RunGemm) -> RunGemm<'a> {
    let (start, count) = (gemm.tokens.start, gemm.tokens.len());
    gemm.tokens.start += count - count % SWEEP_TOKENS;
    gemm.for_tokens(start..gemm.tokens.start)
}

#[inline(always)]
fn store<S: Simd>(
    s: S,
    block: &mut [Operands; 2],
    vector: usize,
    weights: [S::Ints; STEPS],
    multipliers: S::Ints,
) {
    let operands = &mut block[vector / 2];
    for step in 0..STEPS {
        s.store_words(&mut operands.weights[vector % 2][step], weights[step]);
    }
    s.store_words(&mut operands.multipliers[vector % 2], multipliers);
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn multiply<S: Simd, const BITS: usize, const ZERO: i32, const HAS_OFFSETS: bool>(
    s: S,
    lines: Lines<BITS>,
    block: &[Operands; 2],
    tokens: &[Q8Block],
    sums: &mut [Sums],
) {
    lines.prefetch_ahead();
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = s.as_avx2() {
        for (half, operands) in block.iter().enumerate() {
            let (tokens, sums) = (tokens.as_chunks().0, sums.as_chunks_mut().0);
            microkernel::sweep::<ZERO, HAS_OFFSETS>(avx2, operands, 2 * half, tokens, sums);
        }
        return;
    }
    unreachable!("refused by `SHORT_SUMS`")
}
