//! Activations in blocks of 8-bit integers, which the integer GEMMs multiply.

use bytemuck::{Pod, Zeroable};

use super::QUANT_BLOCK;
use crate::simd::{MAX_LANES, Simd, math};

/// The zero point whose correction every block holds ready.
pub(super) const COMMON_ZERO: i32 = 128;

/// The zero points whose corrections it holds for 16-bit sums. A column with another zero point
/// multiplies the correction for 1.
const SHORT_ZEROS: [i32; 3] = [1, 8, 16];

/// A block of one token's activations, quantized to 8 bits: `value = values[i] * scale`.
///
/// It fills a cache line, so threads that quantize neighbouring tokens share none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Q8Block {
    pub(crate) values: [i8; QUANT_BLOCK],
    pub(crate) scale: f32,
    /// Minus the sum of `values`, which takes zero points and offsets out of the inner loop.
    pub(crate) minus_sum: f32,
    /// The same for each half of the block.
    minus_half_sums: [f32; 2],
    /// `minus_sum` times [`COMMON_ZERO`].
    pub(super) correction: i32,
    /// For each half of a lane, minus the sum of its values, times each of [`SHORT_ZEROS`].
    short_corrections: [i32; 3],
}

impl Q8Block {
    /// Rounds to the nearest of 255 levels. A NaN or an infinity ends up in the scale.
    #[inline(always)]
    pub fn quantize<S: Simd>(s: S, from: &[f32; QUANT_BLOCK], to: &mut Self) {
        to.scale = math::largest_magnitude(s, from) / 127.0;
        let inverse = if to.scale.is_normal() {
            to.scale.recip()
        } else {
            0.0
        };
        let mut sums = [s.splat_int(0); 2];
        for vector in 0..QUANT_BLOCK / S::LANES {
            let at = vector * S::LANES;
            let levels = s.round(s.mul(s.load(&from[at..]), s.splat(inverse)));
            s.store_bytes(&mut to.values[at..], levels);
            sums[2 * at / QUANT_BLOCK] = s.add_int(sums[2 * at / QUANT_BLOCK], levels);
        }
        let first = s.sum_int_lanes(sums[0]).wrapping_neg();
        let second = s.sum_int_lanes(sums[1]).wrapping_neg();
        to.minus_half_sums = [first as f32, second as f32];
        to.minus_sum = first as f32 + second as f32;
        to.correction = first.wrapping_add(second).wrapping_mul(COMMON_ZERO);
        if S::SHORT_SUMS {
            // A lane's low half multiplies the first two of each four inputs.
            let is_low = s.load_words([[!0, !0, 0, 0]; MAX_LANES / 4].as_flattened());
            let low = s
                .sum_int_lanes(s.and(s.add_int(sums[0], sums[1]), is_low))
                .wrapping_neg();
            let high = first.wrapping_add(second).wrapping_sub(low);
            for (correction, zero) in to.short_corrections.iter_mut().zip(SHORT_ZEROS) {
                *correction = bytemuck::cast([low, high].map(|sum| sum.wrapping_mul(zero) as i16));
            }
        }
    }

    /// What a sum of [`Simd::short_products`] starts from, for a zero point among [`SHORT_ZEROS`].
    #[inline(always)]
    pub(super) fn short_correction<const ZERO: i32>(&self) -> i32 {
        const { assert!(SHORT_ZEROS[ZERO as usize / 8] == ZERO) };
        self.short_corrections[ZERO as usize / 8]
    }

    /// Where that correction is in a block, for a kernel in assembly.
    #[cfg(target_arch = "x86_64")]
    pub(super) const fn short_correction_offset(zero: i32) -> usize {
        assert!((zero as usize) / 8 < SHORT_ZEROS.len());
        std::mem::offset_of!(Self, short_corrections) + zero as usize / 8 * size_of::<i32>()
    }

    /// Minus the sum of the values in one of `PARTS` parts, which is 1 or 2.
    #[inline(always)]
    pub(super) fn minus_sum_of<const PARTS: usize>(&self, part: usize) -> f32 {
        match PARTS {
            1 => self.minus_sum,
            _ => self.minus_half_sums[part],
        }
    }
}

/// Block b of token t is `blocks[b * stride + t]`, so that a sweep over tokens is sequential.
#[derive(Clone, Copy)]
pub struct Q8Inputs<'a> {
    pub blocks: &'a [Q8Block],
    pub stride: usize,
}
