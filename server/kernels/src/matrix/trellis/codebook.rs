//! EXL3's procedural codebooks. Each hashes a 16-bit state, and adds up the parts of the hash.

use crate::simd::Simd;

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
    /// No value of any codebook is larger in magnitude.
    pub(super) const LIMIT: f32 = 4.0;

    #[inline(always)]
    pub(super) fn hash<S: Simd>(self, s: S, states: S::Ints) -> S::Ints {
        let (multiplier, increment): (u32, _) = match self {
            Self::ThreeInst => (89_226_354, 64_248_484),
            Self::Mcg => (0xcbac_1fed, 0),
            Self::Mul1 => (0x83dc_d12d, 0),
        };
        let product = s.mul_int(states, s.splat_int(multiplier as i32));
        s.add_int(product, s.splat_int(increment))
    }

    /// The value of each state. Only the last rounding, to float16, is inexact.
    #[inline(always)]
    pub(super) fn values<S: Simd>(self, s: S, states: S::Ints) -> S::Floats {
        let hash = self.hash(s, states);
        s.round_to_f16(if self == Self::Mul1 {
            let sums = s.add_byte_sums(s.splat_int(1024), hash, s.byte_factors(s.splat_int(1)));
            s.mul_add(s.float(sums), s.splat(MUL1_STEP), s.splat(MUL1_OFFSET))
        } else {
            let kept = s.and(hash, s.splat_int(0x8fff_8fff_u32 as i32));
            let halves = s.xor(kept, s.splat_int(0x3b60_3b60));
            s.add(high_half(s, halves), high_half(s, s.shift_left(halves, 16)))
        })
    }
}

/// Reads the high half of each lane as a float16, which must be a normal number.
#[inline(always)]
fn high_half<S: Simd>(s: S, words: S::Ints) -> S::Floats {
    let magnitude = s.shift_right(s.and(words, s.splat_int(0x7fff_0000)), 3);
    let rebiased = s.add_int(magnitude, s.splat_int((127 - 15) << 23));
    s.as_floats(s.xor(rebiased, s.and(words, s.splat_int(i32::MIN))))
}
