//! The vector operations that kernels are written against, and the choice of instruction set.
//!
//! A kernel is generic over [`Simd`], marked `#[inline(always)]`, and entered through
//! [`Simd::vectorize`], which compiles it with that instruction set enabled.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::{bf16, f16};

/// Four inputs make a step, the unit of a byte dot product, and this many steps make a block.
pub const STEPS: usize = 8;

/// The most vectors of weights that [`Simd::dot`] is given.
pub const MAX_DOT_VECTORS: usize = 2;

/// What [`Simd::load_e4m3`] leaves to multiply by, since a caller can fold it into a scale.
pub const E4M3_GAIN: f32 = 256.0;

/// An FP8 byte, sign-extended and shifted left by 7, is a float16 once this mask drops the second
/// copy of its sign. That number is [`E4M3_GAIN`] times too small, subnormals included.
const E4M3_MASK: i16 = !0x4000;

/// Sixteen float16 numbers, as their low bytes and then their high ones.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(32))]
pub struct HalfTable([[u8; 16]; 2]);

impl HalfTable {
    pub fn new(values: [f16; 16]) -> Self {
        Self([0, 1].map(|byte| values.map(|value| value.to_le_bytes()[byte])))
    }
}

/// One instruction set. Holding a value proves that this processor has it.
///
/// Loads and stores use the first [`Self::LANES`] elements of a slice, and panic on a shorter one.
pub trait Simd: Copy {
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Registers that a kernel can spare for float accumulators.
    const ACCUMULATORS: usize;
    /// Vectors of columns that [`Self::dot`] multiplies at once.
    const DOT_VECTORS: usize;
    /// Tokens that it should multiply at once, to hide its latency or to share loads: 1, 2 or 4.
    const DOT_TOKENS: usize;
    /// Whether [`Self::dot`] takes 8-bit weights as signed bytes, `weight - 128`. If not, it
    /// takes any unsigned byte whatever its `bits`.
    const SIGNED_BYTES: bool;
    /// Whether bytes are multiplied into 16-bit sums, for want of a dot product instruction. Only
    /// such an instruction set has [`Self::short_products`], and it has eight lanes.
    const SHORT_SUMS: bool = false;
    /// Whether [`Self::dot`] multiplies two tokens with one instruction, and so takes as long for
    /// one. Its weights must then have passed through [`Self::arrange_for_dot`].
    const PAIRS_TOKENS: bool = false;

    type Floats: Copy;
    type Ints: Copy;
    /// See [`Self::paired`]. An instruction set without such a variant names itself.
    type Paired: Simd;

    /// This instruction set with [`Self::PAIRS_TOKENS`], if the processor has that. Its results are
    /// the same. Only the integer GEMM uses it, so no other kernel is compiled twice.
    #[inline(always)]
    fn paired(self) -> Option<Self::Paired> {
        None
    }

    /// This instruction set, if it is AVX2, for which one kernel is written in assembly.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn as_avx2(self) -> Option<avx2::Avx2> {
        None
    }

    /// Calls `kernel` from a function of its own that is compiled for this instruction set.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, from: &[f32]) -> Self::Floats;
    fn load_f16(self, from: &[f16]) -> Self::Floats;
    fn load_bf16(self, from: &[bf16]) -> Self::Floats;
    /// Loads FP8 numbers, divided by [`E4M3_GAIN`]. The two NaN codes give finite values.
    fn load_e4m3(self, from: &[u8]) -> Self::Floats;
    fn store(self, to: &mut [f32], value: Self::Floats);
    /// Rounds to the nearest float16, ties to even.
    fn store_f16(self, to: &mut [f16], value: Self::Floats);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once where the processor can.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Returns NaN if `b` is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Returns NaN if `b` is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `value` in the lanes where `a >= b`, and 0 in the others.
    fn where_at_least(self, a: Self::Floats, b: Self::Floats, value: Self::Floats) -> Self::Floats;
    /// The even lanes of `a` and then of `b`, and likewise their odd lanes.
    fn deinterleave(self, a: Self::Floats, b: Self::Floats) -> (Self::Floats, Self::Floats);
    fn sum_lanes(self, value: Self::Floats) -> f32;
    fn max_lane(self, value: Self::Floats) -> f32;
    fn round_to_f16(self, value: Self::Floats) -> Self::Floats;
    /// Rounds to the nearest integer, ties to even.
    fn round(self, value: Self::Floats) -> Self::Ints;
    fn float(self, value: Self::Ints) -> Self::Floats;
    fn as_bits(self, value: Self::Floats) -> Self::Ints;
    fn as_floats(self, bits: Self::Ints) -> Self::Floats;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_words(self, from: &[u32]) -> Self::Ints;
    /// Zero-extends one byte into each lane.
    fn load_bytes(self, from: &[u8]) -> Self::Ints;
    fn load_signed_bytes(self, from: &[i8]) -> Self::Ints;
    fn store_words(self, to: &mut [u32], value: Self::Ints);
    /// Narrows each lane to a byte. The values must fit.
    fn store_bytes(self, to: &mut [i8], value: Self::Ints);
    fn add_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The low 32 bits of each product.
    fn mul_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, value: Self::Ints, count: u32) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, value: Self::Ints, count: u32) -> Self::Ints;
    fn max_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sum_int_lanes(self, value: Self::Ints) -> i32;
    fn max_int_lane(self, value: Self::Ints) -> i32;

    /// Replaces each byte of `indices`, which must be below 16, with that entry of `table`.
    fn look_up_bytes(self, table: &[u8; 16], indices: Self::Ints) -> Self::Ints;

    /// The entries of `table` for the low four bits of each byte, and then for the high four.
    fn look_up_halves(self, table: &HalfTable, indices: &[u8; 16]) -> [f16; 32];

    // These take each lane as two 16-bit halves.

    /// Joins each half of `high` to that of `low`, and gives bits `count..count + 16` of the 32.
    /// `count` must be below 16.
    fn funnel_shift_u16(self, high: Self::Ints, low: Self::Ints, count: u32) -> Self::Ints;
    /// Wraps on overflow.
    fn add_u16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The low 16 bits of each product.
    fn mul_low_u16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The high 16 bits of each unsigned product.
    fn mul_high_u16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Replaces each half with the sum of its two unsigned bytes.
    fn sum_byte_pairs(self, bytes: Self::Ints) -> Self::Ints;
    /// Adds to each lane of `sums` the two products of its signed halves in `a` and `b`.
    fn dot_i16(self, sums: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    /// Rearranges a vector of weights once, for all the tokens that [`Self::dot`] will multiply.
    #[inline(always)]
    fn arrange_for_dot(self, weights: [Self::Ints; STEPS]) -> [Self::Ints; STEPS] {
        weights
    }

    /// Adds to `sums[t][p][v]` the exact products of part `p` of token `t`'s block with the columns
    /// of vector `v`. The block is cut into `PARTS` equal parts, which is 1 or 2.
    ///
    /// A lane of `weights(v, step)` holds four weights of one column, one to a byte. Their width,
    /// `bits`, must be a constant. Inputs lie within ±127. Only the first [`Self::DOT_VECTORS`]
    /// vectors are used, and each of their steps is asked for once, so it may be unpacked then.
    fn dot<const PARTS: usize, const TOKENS: usize>(
        self,
        bits: usize,
        sums: &mut [[[Self::Ints; MAX_DOT_VECTORS]; PARTS]; TOKENS],
        weights: impl Fn(usize, usize) -> Self::Ints,
        inputs: [&[i8; 4 * STEPS]; TOKENS],
    );

    /// One step of [`Self::dot`], in which each half of a lane gets the 16-bit sum of its own two
    /// products. The weights must be below 128.
    #[inline(always)]
    fn short_products(
        self,
        _weights: Self::Ints,
        _inputs: &[i8; 4 * STEPS],
        _step: usize,
    ) -> Self::Ints {
        unreachable!("refused by `SHORT_SUMS`")
    }

    /// Returns `value` in no instructions, but may fix its place in the order of the others.
    #[inline(always)]
    fn opaque(self, value: Self::Ints) -> Self::Ints {
        value
    }

    /// Loads from index `at`, with `fill` in the lanes past the end.
    #[inline(always)]
    fn load_at(self, from: &[f32], at: usize, fill: f32) -> Self::Floats {
        match from.get(at..at + Self::LANES) {
            Some(whole) => self.load(whole),
            None => self.load(&padded(&from[at..], fill)),
        }
    }

    /// Stores from index `at`, dropping the lanes past the end.
    #[inline(always)]
    fn store_at(self, to: &mut [f32], at: usize, value: Self::Floats) {
        if let Some(whole) = to.get_mut(at..at + Self::LANES) {
            self.store(whole, value);
        } else {
            let mut lanes = [0.0; MAX_LANES];
            self.store(&mut lanes, value);
            let count = to.len() - at;
            to[at..].copy_from_slice(&lanes[..count]);
        }
    }
}

pub const MAX_LANES: usize = 16;

#[cold]
fn padded(tail: &[f32], fill: f32) -> [f32; MAX_LANES] {
    let mut lanes = [fill; MAX_LANES];
    lanes[..tail.len()].copy_from_slice(tail);
    lanes
}

/// The first index of each vector in a row of `width` values.
#[inline(always)]
pub fn vectors<S: Simd>(width: usize) -> impl Iterator<Item = usize> {
    (0..width.div_ceil(S::LANES)).map(|vector| vector * S::LANES)
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(avx512::Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

impl Isa {
    pub const PORTABLE: Self = Self::Portable(portable::Portable);

    /// Lists the instruction sets, fastest first. The last is always [`Self::PORTABLE`].
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512Vnni::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect_i8mm().map(Self::Neon),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::PORTABLE),
        ];
        candidates.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(neon) => neon.name(),
            Self::Portable(_) => "portable",
        }
    }
}

/// Evaluates `$kernel`, compiled for `$isa`, with `$s` bound to its [`Simd`].
macro_rules! with_simd {
    ($isa:expr, |$s:ident| $kernel:expr) => {{
        use $crate::simd::{Isa, vectorized};
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni($s) => vectorized!($s, $kernel),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($s) => vectorized!($s, $kernel),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($s) => vectorized!($s, $kernel),
            Isa::Portable($s) => vectorized!($s, $kernel),
        }
    }};
}

/// [`Simd::vectorize`] on an expression. A closure that is not inlined loses the instruction set.
macro_rules! vectorized {
    ($s:ident, $kernel:expr) => {
        $crate::simd::Simd::vectorize(
            $s,
            #[inline(always)]
            || $kernel,
        )
    };
}

/// Repeats `$body` for each step. LLVM would not unroll a loop of that size.
macro_rules! for_each_step {
    (|$step:ident| $body:expr) => {
        for_each_step!(@repeat $step, $body, 0 1 2 3 4 5 6 7)
    };
    (@repeat $step:ident, $body:expr, $($index:literal)*) => {$(
        let $step: usize = $index;
        $body;
    )*};
}

/// Defines [`Simd`] methods whose bodies are intrinsics on registers alone.
macro_rules! register_methods {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and they touch no
            // memory.
            unsafe { $body }
        }
    )*};
}

/// Defines [`Simd`] loads. `$body` may read `LANES` elements through `$pointer`.
macro_rules! load_methods {
    ($($name:ident($pointer:ident: $element:ty) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, from: &[$element]) -> $result {
            let $pointer = from[..Self::LANES].as_ptr();
            // SAFETY: `self` proves that the processor has the instructions, which take any
            // alignment, and the slice above has the `LANES` elements that they read.
            unsafe { $body }
        }
    )*};
}

/// Defines [`Simd`] stores. `$body` may write `LANES` elements through `$pointer`.
macro_rules! store_methods {
    ($($name:ident($pointer:ident: $element:ty, $value:ident: $type:ty) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, to: &mut [$element], $value: $type) {
            let $pointer = to[..Self::LANES].as_mut_ptr();
            // SAFETY: `self` proves that the processor has the instructions, which take any
            // alignment, and the slice above has the `LANES` elements that they write.
            unsafe { $body }
        }
    )*};
}

pub(crate) use {for_each_step, vectorized, with_simd};
use {load_methods, register_methods, store_methods};

/// The four inputs of a step, as one lane.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn step_inputs(inputs: &[i8; 4 * STEPS], step: usize) -> i32 {
    bytemuck::cast(inputs.as_chunks::<4>().0[step])
}
