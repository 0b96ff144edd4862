//! NEON with the dot-product extension: Graviton 2, Ampere Altra, Apple M1 and later.
//!
//! From Graviton 3 on there is also i8mm, whose `smmla` multiplies two tokens by two columns.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::{bf16, f16};

use super::{
    E4M3_MASK, HalfTable, MAX_DOT_VECTORS, STEPS, Simd, for_each_step, load_methods,
    register_methods, store_methods,
};

/// With `PAIRED`, [`Simd::dot`] uses `smmla`. Only [`Simd::paired`] makes such a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neon<const PAIRED: bool = false> {
    has_i8mm: bool,
}

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self { has_i8mm: false })
    }

    pub fn detect_i8mm() -> Option<Self> {
        let has_i8mm = is_aarch64_feature_detected!("i8mm");
        Self::detect().and(has_i8mm.then_some(Self { has_i8mm }))
    }

    pub fn name(self) -> &'static str {
        if self.has_i8mm {
            "neon-i8mm"
        } else {
            "neon-dotprod"
        }
    }
}

impl<const PAIRED: bool> Simd for Neon<PAIRED> {
    const LANES: usize = 4;
    const ACCUMULATORS: usize = 24;
    const DOT_VECTORS: usize = 2;
    const DOT_TOKENS: usize = 2;
    const SIGNED_BYTES: bool = true;
    const PAIRS_TOKENS: bool = PAIRED;

    type Floats = float32x4_t;
    type Ints = int32x4_t;
    type Paired = Neon<true>;

    #[inline(always)]
    fn paired(self) -> Option<Neon<true>> {
        self.has_i8mm.then_some(Neon { has_i8mm: true })
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod")]
        fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod,i8mm")]
        fn enter_paired<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the processor has `dotprod`, and with `PAIRED` also `i8mm`.
        unsafe {
            if PAIRED {
                enter_paired(kernel)
            } else {
                enter(kernel)
            }
        }
    }

    load_methods! {
        load(from: f32) -> float32x4_t = vld1q_f32(from);
        load_f16(from: f16) -> float32x4_t = widen_f16(vld1_u16(from.cast()));
        load_bf16(from: bf16) -> float32x4_t =
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast())));
        load_e4m3(from: u8) -> float32x4_t = {
            let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
            let shifted = vget_low_s16(vshll_n_s8::<7>(bytes));
            widen_f16(vreinterpret_u16_s16(vand_s16(shifted, vdup_n_s16(E4M3_MASK))))
        };
        load_signed_bytes(from: i8) -> int32x4_t = {
            let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
            vmovl_s16(vget_low_s16(vmovl_s8(bytes)))
        };
        load_words(from: u32) -> int32x4_t = vld1q_s32(from.cast());
        load_bytes(from: u8) -> int32x4_t = {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        };
    }

    store_methods! {
        store(to: f32, value: float32x4_t) = vst1q_f32(to, value);
        store_f16(to: f16, value: float32x4_t) = vst1_u16(to.cast(), narrow_to_f16(value));
        store_words(to: u32, value: int32x4_t) = vst1q_s32(to.cast(), value);
        store_bytes(to: i8, value: int32x4_t) = {
            let shorts = vmovn_s32(value);
            let bytes = vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes))
        };
    }

    register_methods! {
        splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
        where_at_least(a: float32x4_t, b: float32x4_t, value: float32x4_t) -> float32x4_t =
            vbslq_f32(vcgeq_f32(a, b), value, vdupq_n_f32(0.0));
        deinterleave(a: float32x4_t, b: float32x4_t) -> (float32x4_t, float32x4_t) =
            (vuzp1q_f32(a, b), vuzp2q_f32(a, b));
        sum_lanes(value: float32x4_t) -> f32 = vaddvq_f32(value);
        max_lane(value: float32x4_t) -> f32 = vmaxvq_f32(value);
        round(value: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(value);
        float(value: int32x4_t) -> float32x4_t = vcvtq_f32_s32(value);
        as_bits(value: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(value);
        as_floats(bits: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(bits);

        splat_int(value: i32) -> int32x4_t = vdupq_n_s32(value);
        add_int(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        mul_int(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmulq_s32(a, b);
        and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
        xor(a: int32x4_t, b: int32x4_t) -> int32x4_t = veorq_s32(a, b);
        shift_left(value: int32x4_t, count: u32) -> int32x4_t =
            vshlq_s32(value, vdupq_n_s32(count as i32));
        shift_right(value: int32x4_t, count: u32) -> int32x4_t = {
            let unsigned = vreinterpretq_u32_s32(value);
            vreinterpretq_s32_u32(vshlq_u32(unsigned, vdupq_n_s32(-(count as i32))))
        };
        max_int(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmaxq_s32(a, b);
        sum_int_lanes(value: int32x4_t) -> i32 = vaddvq_s32(value);
        max_int_lane(value: int32x4_t) -> i32 = vmaxvq_s32(value);

        look_up_bytes(table: &[u8; 16], indices: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_u8(vqtbl1q_u8(cast(*table), vreinterpretq_u8_s32(indices)));

        look_up_halves(table: &HalfTable, indices: &[u8; 16]) -> [f16; 32] = {
            let bytes: uint8x16_t = cast(*indices);
            let look_up = |indices| {
                let [low, high] = table.0.map(|plane| vqtbl1q_u8(cast(plane), indices));
                [vzip1q_u8(low, high), vzip2q_u8(low, high)]
            };
            cast([look_up(vandq_u8(bytes, vdupq_n_u8(0xf))), look_up(vshrq_n_u8::<4>(bytes))])
        };

        funnel_shift_u16(high: int32x4_t, low: int32x4_t, count: u32) -> int32x4_t = {
            let high = vshlq_u16(cast(high), vdupq_n_s16(16 - count as i16));
            cast(vorrq_u16(high, vshlq_u16(cast(low), vdupq_n_s16(-(count as i16)))))
        };
        add_u16(a: int32x4_t, b: int32x4_t) -> int32x4_t = cast(vaddq_u16(cast(a), cast(b)));
        mul_low_u16(a: int32x4_t, b: int32x4_t) -> int32x4_t = cast(vmulq_u16(cast(a), cast(b)));
        mul_high_u16(a: int32x4_t, b: int32x4_t) -> int32x4_t = {
            let first = vmull_u16(vget_low_u16(cast(a)), vget_low_u16(cast(b)));
            cast(vuzp2q_u16(cast(first), cast(vmull_high_u16(cast(a), cast(b)))))
        };
        sum_byte_pairs(bytes: int32x4_t) -> int32x4_t = cast(vpaddlq_u8(cast(bytes)));
        dot_i16(sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t = {
            let first = vmull_s16(vget_low_s16(cast(a)), vget_low_s16(cast(b)));
            vaddq_s32(sums, vpaddq_s32(first, vmull_high_s16(cast(a), cast(b))))
        };
    }

    #[inline(always)]
    fn round_to_f16(self, value: float32x4_t) -> float32x4_t {
        widen_f16(narrow_to_f16(value))
    }

    /// `smmla` takes two columns of eight weights. So each two steps become columns 0 and 1 of both
    /// steps, and then columns 2 and 3.
    #[inline(always)]
    fn arrange_for_dot(self, mut weights: [int32x4_t; STEPS]) -> [int32x4_t; STEPS] {
        if PAIRED {
            for [first, second] in weights.as_chunks_mut().0 {
                // SAFETY: every AArch64 processor has these instructions, and they touch no memory.
                (*first, *second) =
                    unsafe { (vzip1q_s32(*first, *second), vzip2q_s32(*first, *second)) };
            }
        }
        weights
    }

    #[inline(always)]
    fn dot<const PARTS: usize, const TOKENS: usize>(
        self,
        _: usize,
        sums: &mut [[[int32x4_t; MAX_DOT_VECTORS]; PARTS]; TOKENS],
        weights_of: impl Fn(usize, usize) -> int32x4_t,
        inputs: [&[i8; 4 * STEPS]; TOKENS],
    ) {
        // There are registers enough for them all.
        let weights = &mut [[self.splat_int(0); STEPS]; MAX_DOT_VECTORS];
        for vector in 0..Self::DOT_VECTORS {
            for_each_step!(|step| weights[vector][step] = weights_of(vector, step));
        }
        if PAIRED {
            // SAFETY: with `PAIRED`, `self` proves that the processor has `i8mm`.
            return unsafe { dot_pairs(sums, weights, inputs) };
        }
        for first_step in [0, 4] {
            for token in 0..TOKENS {
                let sixteen = inputs[token][4 * first_step..][..16].as_ptr();
                for vector in 0..Self::DOT_VECTORS {
                    let sum = &mut sums[token][first_step * PARTS / STEPS][vector];
                    let weights = &weights[vector][first_step..];
                    // SAFETY: `self` proves that the processor has `sdot`, and the slice above has
                    // the 16 bytes that are loaded.
                    unsafe {
                        let inputs = vld1q_s8(sixteen);
                        *sum = dot_lane::<0>(*sum, weights[0], inputs);
                        *sum = dot_lane::<1>(*sum, weights[1], inputs);
                        *sum = dot_lane::<2>(*sum, weights[2], inputs);
                        *sum = dot_lane::<3>(*sum, weights[3], inputs);
                    }
                }
            }
        }
    }
}

/// [`Simd::dot`] for two tokens at a time. A last odd token is paired with itself.
///
/// # Safety
/// The processor must have `i8mm`.
#[inline(always)]
unsafe fn dot_pairs<const PARTS: usize, const TOKENS: usize>(
    sums: &mut [[[int32x4_t; MAX_DOT_VECTORS]; PARTS]; TOKENS],
    weights: &[[int32x4_t; STEPS]; MAX_DOT_VECTORS],
    inputs: [&[i8; 4 * STEPS]; TOKENS],
) {
    for pair in 0..TOKENS.div_ceil(2) {
        let (first, second) = (2 * pair, (2 * pair + 1).min(TOKENS - 1));
        // Each of these has eight inputs of the first token, and the same eight of the second.
        let [a, b]: [[int32x4_t; 2]; 2] = [cast(*inputs[first]), cast(*inputs[second])];
        let rows: [int32x4_t; 4] = cast([transpose(a[0], b[0]), transpose(a[1], b[1])]);
        for part in 0..PARTS {
            for vector in 0..MAX_DOT_VECTORS {
                // Each of these has two columns of the first token, and the same two of the second.
                let mut squares = transpose(sums[first][part][vector], sums[second][part][vector]);
                for row in part * rows.len() / PARTS..(part + 1) * rows.len() / PARTS {
                    for half in 0..2 {
                        let columns = weights[vector][2 * row + half];
                        // SAFETY: passed on to the caller.
                        squares[half] = unsafe { multiply(squares[half], rows[row], columns) };
                    }
                }
                let [of_first, of_second] = transpose(squares[0], squares[1]);
                sums[second][part][vector] = of_second;
                sums[first][part][vector] = of_first;
            }
        }
    }
}

/// The low halves of `a` and `b`, and their high halves.
#[inline(always)]
fn transpose(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
    // SAFETY: every AArch64 processor has these instructions, and they touch no memory.
    cast(unsafe { [vzip1q_s64(cast(a), cast(b)), vzip2q_s64(cast(a), cast(b))] })
}

// Stable Rust has no intrinsics for the four instructions below.

/// Adds the products of two rows and two columns of eight bytes to a row-major square of sums.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn multiply(mut sums: int32x4_t, rows: int32x4_t, columns: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers, and `i8mm` is enabled.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) rows, in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn dot_lane<const LANE: usize>(
    mut sum: int32x4_t,
    weights: int32x4_t,
    inputs: int8x16_t,
) -> int32x4_t {
    // SAFETY: the instruction touches only these registers, and `dotprod` is enabled.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sum, in(vreg) weights, in(vreg) inputs, const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers, and every AArch64 processor has it.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {1:v}.4h",
            lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    floats
}

#[inline(always)]
fn narrow_to_f16(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: the instruction touches only these registers, and every AArch64 processor has it.
    unsafe {
        asm!(
            "fcvtn {0:v}.4h, {1:v}.4s",
            lateout(vreg) halves, in(vreg) floats,
            options(pure, nomem, nostack),
        );
    }
    halves
}
