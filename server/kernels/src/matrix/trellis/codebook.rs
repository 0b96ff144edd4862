//! EXL3's procedural codebooks. Each hashes a 16-bit state, and adds up the parts of the hash.

use crate::simd::Simd;

const MUL1_MULTIPLIER: u32 = 0x83dc_d12d;

/// `mul1`'s value is `(1024 + byte sum) * MUL1_STEP + MUL1_OFFSET`. Both are float16 numbers.
pub(super) const MUL1_STEP: f32 = 887.0 / 131_072.0;
const MUL1_OFFSET: f32 = -1329.0 / 128.0;

/// The byte sum at which `mul1`'s value would be zero. It is not quite the middle of the range.
pub(super) const MUL1_ZERO: f32 = (-MUL1_OFFSET as f64 / MUL1_STEP as f64 - 1024.0) as f32;

#[derive(Clone, Copy, PartialEq)]
pub enum TrellisCodebook {
    ThreeInst,
    Mcg,
    Mul1,
}

impl TrellisCodebook {
    /// The value of the state in each lane. Only the last rounding, to float16, is inexact.
    #[inline(always)]
    pub(super) fn values<S: Simd>(self, s: S, states: S::Ints) -> S::Floats {
        s.round_to_f16(match self {
            Self::ThreeInst => sum_of_halves(s, states, 89_226_354, 64_248_484),
            Self::Mcg => sum_of_halves(s, states, 0xcbac_1fed, 0),
            Self::Mul1 => {
                // A lane's high half is zero, and so is its sum.
                let sums = s.add_int(mul1_byte_sums(s, states), s.splat_int(1024));
                s.mul_add(s.float(sums), s.splat(MUL1_STEP), s.splat(MUL1_OFFSET))
            }
        })
    }
}

/// For the state in each 16-bit half, the sum of the four bytes of `state * MUL1_MULTIPLIER`.
#[inline(always)]
pub(super) fn mul1_byte_sums<S: Simd>(s: S, states: S::Ints) -> S::Ints {
    let low = s.splat_int(((MUL1_MULTIPLIER & 0xffff) * 0x0001_0001) as i32);
    let high = s.splat_int(((MUL1_MULTIPLIER >> 16) * 0x0001_0001) as i32);
    let low_hash = s.mul_low_u16(states, low);
    let high_hash = s.add_u16(s.mul_high_u16(states, low), s.mul_low_u16(states, high));
    s.add_u16(s.sum_byte_pairs(low_hash), s.sum_byte_pairs(high_hash))
}

/// The older codebooks turn each half of the hash into a float16, and add the two.
#[inline(always)]
fn sum_of_halves<S: Simd>(s: S, states: S::Ints, multiplier: u32, increment: i32) -> S::Floats {
    let product = s.mul_int(states, s.splat_int(multiplier as i32));
    let hash = s.add_int(product, s.splat_int(increment));
    let kept = s.and(hash, s.splat_int(0x8fff_8fff_u32 as i32));
    let halves = s.xor(kept, s.splat_int(0x3b60_3b60));
    s.add(high_half(s, halves), high_half(s, s.shift_left(halves, 16)))
}

/// Reads the high half of each lane as a float16, which must be a normal number.
#[inline(always)]
fn high_half<S: Simd>(s: S, words: S::Ints) -> S::Floats {
    let magnitude = s.shift_right(s.and(words, s.splat_int(0x7fff_0000)), 3);
    let rebiased = s.add_int(magnitude, s.splat_int((127 - 15) << 23));
    s.as_floats(s.xor(rebiased, s.and(words, s.splat_int(i32::MIN))))
}
