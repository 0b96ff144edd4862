//! How the integer GEMM turns each kind of code into the byte that it multiplies.
//!
//! A byte, less a zero point, is the weight's level. Each kind gets a kernel of its own.

use crate::matrix::codebook::{Codebook, MAX_CODE_BITS};
use crate::matrix::q8::COMMON_ZERO;
use crate::matrix::scales::{Scales, Zeros};
use crate::simd::Simd;

const SIGN_BITS: i32 = 0x8080_8080_u32 as i32;

pub(super) trait Decoding: Copy {
    /// Kernels are compiled only up to this width.
    const MAX_BITS: usize = 8;
    const HAS_OFFSETS: bool = false;

    /// The width of the bytes that codes of `bits` become.
    #[inline(always)]
    fn byte_bits(bits: usize) -> usize {
        bits
    }

    /// The zero point of all the bytes, or `None` if each column keeps its own.
    fn common_zero<S: Simd>(bits: usize) -> Option<i32>;

    /// The bytes for one step's `codes`, whose columns have the zero points `zero`.
    fn decode<S: Simd>(self, s: S, bits: usize, codes: S::Ints, zero: S::Ints) -> S::Ints;

    /// The zero points of those bytes, where each column keeps its own.
    #[inline(always)]
    fn byte_zero<S: Simd>(s: S, bits: usize, zero: S::Ints) -> S::Ints {
        s.add_int(
            zero,
            s.splat_int(if is_signed::<S>(bits) { -128 } else { 0 }),
        )
    }

    #[inline(always)]
    fn zeros(&self) -> &Zeros {
        &Zeros::Midpoint
    }

    #[inline(always)]
    fn offsets(&self) -> Option<&Scales> {
        None
    }

    /// What a level is worth, before the scale, if that is not 1.
    #[inline(always)]
    fn step(self) -> Option<f32> {
        None
    }
}

/// The codes are multiplied as they are, and each column subtracts its own zero point.
#[derive(Clone, Copy)]
pub(super) struct ZeroPoints<'a>(pub &'a Zeros);

impl Decoding for ZeroPoints<'_> {
    #[inline(always)]
    fn common_zero<S: Simd>(_: usize) -> Option<i32> {
        None
    }

    #[inline(always)]
    fn decode<S: Simd>(self, s: S, bits: usize, codes: S::Ints, _: S::Ints) -> S::Ints {
        if is_signed::<S>(bits) {
            s.xor(codes, s.splat_int(SIGN_BITS))
        } else {
            codes
        }
    }

    #[inline(always)]
    fn zeros(&self) -> &Zeros {
        self.0
    }
}

/// Multiplies are the bottleneck, and `zero * minus_sum` is one in eleven of them. So with
/// many tokens, unpacking adds an offset that gives every column one zero point, whose correction
/// is precomputed. The dot product is the same integer either way.
#[derive(Clone, Copy)]
pub(super) struct ShiftedZeroPoints<'a>(pub &'a Zeros);

impl Decoding for ShiftedZeroPoints<'_> {
    #[inline(always)]
    fn common_zero<S: Simd>(_: usize) -> Option<i32> {
        Some(COMMON_ZERO)
    }

    #[inline(always)]
    fn decode<S: Simd>(self, s: S, _: usize, codes: S::Ints, zero: S::Ints) -> S::Ints {
        shift_zero_points(s, codes, zero, COMMON_ZERO)
    }

    #[inline(always)]
    fn zeros(&self) -> &Zeros {
        self.0
    }
}

/// Turns each code into `code - zero + common`, which must fit a byte, as must `common - zero`.
#[inline(always)]
pub(super) fn shift_zero_points<S: Simd>(
    s: S,
    codes: S::Ints,
    zero: S::Ints,
    common: i32,
) -> S::Ints {
    let minus_zero_less_1 = s.xor(zero, s.splat_int(-1));
    let one = s.add_int(minus_zero_less_1, s.splat_int(common + 1));
    let two = s.xor(one, s.shift_left(one, 8));
    let four = s.xor(two, s.shift_left(two, 16));
    s.add_int(codes, four)
}

/// Every zero point is the middle of the range, so all columns share one correction.
#[derive(Clone, Copy)]
pub(super) struct Symmetric;

impl Decoding for Symmetric {
    #[inline(always)]
    fn common_zero<S: Simd>(bits: usize) -> Option<i32> {
        Some(midpoint::<S>(bits))
    }

    #[inline(always)]
    fn decode<S: Simd>(self, s: S, bits: usize, codes: S::Ints, zero: S::Ints) -> S::Ints {
        ZeroPoints(&Zeros::Midpoint).decode(s, bits, codes, zero)
    }
}

/// The codes are the levels, and each group adds its offset times the sum of its inputs.
#[derive(Clone, Copy)]
pub(super) struct Offsets<'a>(pub &'a Scales);

impl Decoding for Offsets<'_> {
    const MAX_BITS: usize = 6;
    const HAS_OFFSETS: bool = true;

    #[inline(always)]
    fn common_zero<S: Simd>(_: usize) -> Option<i32> {
        Some(0)
    }

    #[inline(always)]
    fn decode<S: Simd>(self, _: S, _: usize, codes: S::Ints, _: S::Ints) -> S::Ints {
        codes
    }

    #[inline(always)]
    fn offsets(&self) -> Option<&Scales> {
        Some(self.0)
    }
}

/// Each code is replaced by its level in a codebook, as a byte of `BYTE_BITS`.
#[derive(Clone, Copy)]
pub(super) struct Lookup<const BYTE_BITS: usize> {
    bytes: [u8; 16],
    step: f32,
}

impl<const BYTE_BITS: usize> Lookup<BYTE_BITS> {
    #[inline(always)]
    pub fn new<S: Simd>(codebook: &Codebook) -> Self {
        let zero = midpoint::<S>(BYTE_BITS);
        Self {
            bytes: codebook.levels.map(|level| (i32::from(level) + zero) as u8),
            step: codebook.step,
        }
    }
}

impl<const BYTE_BITS: usize> Decoding for Lookup<BYTE_BITS> {
    const MAX_BITS: usize = MAX_CODE_BITS;

    #[inline(always)]
    fn byte_bits(_: usize) -> usize {
        BYTE_BITS
    }

    #[inline(always)]
    fn common_zero<S: Simd>(_: usize) -> Option<i32> {
        Some(midpoint::<S>(BYTE_BITS))
    }

    #[inline(always)]
    fn decode<S: Simd>(self, s: S, _: usize, codes: S::Ints, _: S::Ints) -> S::Ints {
        s.look_up_bytes(&self.bytes, codes)
    }

    #[inline(always)]
    fn step(self) -> Option<f32> {
        Some(self.step)
    }
}

#[inline(always)]
fn is_signed<S: Simd>(bits: usize) -> bool {
    bits == 8 && S::SIGNED_BYTES
}

/// The middle of the range of bytes of `bits`, as [`Simd::dot`] reads them.
#[inline(always)]
fn midpoint<S: Simd>(bits: usize) -> i32 {
    if is_signed::<S>(bits) {
        0
    } else {
        1 << (bits - 1)
    }
}
