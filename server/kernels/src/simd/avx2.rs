//! AVX2 with FMA and F16C: Intel from Haswell, every AMD Zen.

use std::arch::asm;
use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{
    E4M3_MASK, HalfTable, MAX_DOT_VECTORS, STEPS, Simd, for_each_step, load_methods,
    register_methods, step_inputs, store_methods,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Folds the eight lanes of `$value` into lane 0 with the 128-bit operation `$fold`.
macro_rules! fold_lanes {
    ($value:expr, $fold:ident) => {{
        let four = $fold(
            _mm256_castps256_ps128($value),
            _mm256_extractf128_ps::<1>($value),
        );
        let two = $fold(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($fold(two, _mm_movehdup_ps(two)))
    }};
}

/// [`fold_lanes`] for integers.
macro_rules! fold_int_lanes {
    ($value:expr, $fold:ident) => {{
        let four = $fold(
            _mm256_castsi256_si128($value),
            _mm256_extracti128_si256::<1>($value),
        );
        let two = $fold(four, _mm_unpackhi_epi64(four, four));
        _mm_cvtsi128_si32($fold(two, _mm_shuffle_epi32::<1>(two)))
    }};
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const ACCUMULATORS: usize = 12;
    const DOT_VECTORS: usize = 2;
    const DOT_TOKENS: usize = 4;
    const SIGNED_BYTES: bool = true;
    const SHORT_SUMS: bool = true;

    type Floats = __m256;
    type Ints = __m256i;
    type Paired = Self;

    #[inline(always)]
    fn as_avx2(self) -> Option<Self> {
        Some(self)
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { enter(kernel) }
    }

    load_methods! {
        load(from: f32) -> __m256 = _mm256_loadu_ps(from);
        load_f16(from: f16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        load_bf16(from: bf16) -> __m256 = {
            let widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened))
        };
        load_e4m3(from: u8) -> __m256 = {
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(E4M3_MASK)))
        };
        load_signed_bytes(from: i8) -> __m256i = _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()));
        load_words(from: u32) -> __m256i = _mm256_loadu_si256(from.cast());
        load_bytes(from: u8) -> __m256i = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
    }

    store_methods! {
        store(to: f32, value: __m256) = _mm256_storeu_ps(to, value);
        store_f16(to: f16, value: __m256) =
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        store_words(to: u32, value: __m256i) = _mm256_storeu_si256(to.cast(), value);
        store_bytes(to: i8, value: __m256i) = {
            let high = _mm256_extracti128_si256::<1>(value);
            let shorts = _mm_packs_epi32(_mm256_castsi256_si128(value), high);
            _mm_storel_epi64(to.cast(), _mm_packs_epi16(shorts, shorts))
        };
    }

    register_methods! {
        splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        where_at_least(a: __m256, b: __m256, value: __m256) -> __m256 =
            _mm256_and_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(a, b), value);
        deinterleave(a: __m256, b: __m256) -> (__m256, __m256) = {
            let low = _mm256_permute2f128_ps::<0x20>(a, b);
            let high = _mm256_permute2f128_ps::<0x31>(a, b);
            (_mm256_shuffle_ps::<0x88>(low, high), _mm256_shuffle_ps::<0xdd>(low, high))
        };
        sum_lanes(value: __m256) -> f32 = fold_lanes!(value, _mm_add_ps);
        max_lane(value: __m256) -> f32 = fold_lanes!(value, _mm_max_ps);
        round_to_f16(value: __m256) -> __m256 =
            _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        round(value: __m256) -> __m256i = _mm256_cvtps_epi32(value);
        float(value: __m256i) -> __m256 = _mm256_cvtepi32_ps(value);
        as_bits(value: __m256) -> __m256i = _mm256_castps_si256(value);
        as_floats(bits: __m256i) -> __m256 = _mm256_castsi256_ps(bits);

        splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
        add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        mul_int(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        shift_left(value: __m256i, count: u32) -> __m256i =
            _mm256_sllv_epi32(value, _mm256_set1_epi32(count as i32));
        shift_right(value: __m256i, count: u32) -> __m256i =
            _mm256_srlv_epi32(value, _mm256_set1_epi32(count as i32));
        max_int(a: __m256i, b: __m256i) -> __m256i = _mm256_max_epi32(a, b);
        sum_int_lanes(value: __m256i) -> i32 = fold_int_lanes!(value, _mm_add_epi32);
        max_int_lane(value: __m256i) -> i32 = fold_int_lanes!(value, _mm_max_epi32);

        look_up_bytes(table: &[u8; 16], indices: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(*table)), indices);

        look_up_halves(table: &HalfTable, indices: &[u8; 16]) -> [f16; 32] =
            look_up_halves(table, indices);

        funnel_shift_u16(high: __m256i, low: __m256i, count: u32) -> __m256i = _mm256_or_si256(
            _mm256_sll_epi16(high, _mm_cvtsi32_si128(16 - count as i32)),
            _mm256_srl_epi16(low, _mm_cvtsi32_si128(count as i32)),
        );
        add_u16(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
        mul_low_u16(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi16(a, b);
        mul_high_u16(a: __m256i, b: __m256i) -> __m256i = _mm256_mulhi_epu16(a, b);
        sum_byte_pairs(bytes: __m256i) -> __m256i = _mm256_maddubs_epi16(bytes, _mm256_set1_epi8(1));
        dot_i16(sums: __m256i, a: __m256i, b: __m256i) -> __m256i =
            _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
    }

    #[inline(always)]
    fn dot<const PARTS: usize, const TOKENS: usize>(
        self,
        bits: usize,
        sums: &mut [[[__m256i; MAX_DOT_VECTORS]; PARTS]; TOKENS],
        weights: impl Fn(usize, usize) -> __m256i,
        inputs: [&[i8; 4 * STEPS]; TOKENS],
    ) {
        // A step adds up to 2 * 127 * (2^bits - 1) to a 16-bit lane; this many cannot overflow it.
        let steps_in_16_bits = match bits {
            ..=4 => STEPS / PARTS,
            5 => 4,
            6 => 2,
            _ => 1,
        };
        // Loads are the bottleneck, so each weight serves all tokens, and each input both vectors.
        let mut shorts = [[self.splat_int(0); MAX_DOT_VECTORS]; TOKENS];
        for_each_step!(|step| {
            let weights = [weights(0, step), weights(1, step)];
            for token in 0..TOKENS {
                let four = self.splat_int(step_inputs(inputs[token], step));
                for vector in 0..Self::DOT_VECTORS {
                    let pairs = self.pair_products(bits, weights[vector], four);
                    let short = &mut shorts[token][vector];
                    *short = self.add_u16(*short, pairs);
                    if (step + 1).is_multiple_of(steps_in_16_bits) {
                        let sum = &mut sums[token][step * PARTS / STEPS][vector];
                        let widened = self.dot_i16(*sum, *short, self.splat_int(0x0001_0001));
                        (*sum, *short) = (self.in_order::<TOKENS>(widened), self.splat_int(0));
                    } else {
                        *short = self.in_order::<TOKENS>(*short);
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn short_products(self, weights: __m256i, inputs: &[i8; 4 * STEPS], step: usize) -> __m256i {
        self.pair_products(7, weights, self.splat_int(step_inputs(inputs, step)))
    }

    #[inline(always)]
    fn opaque(self, value: __m256i) -> __m256i {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn hide(mut value: __m256i) -> __m256i {
            // SAFETY: the assembly is only a comment.
            unsafe {
                asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags))
            };
            value
        }
        // SAFETY: `self` proves that the processor has AVX2.
        unsafe { hide(value) }
    }
}

/// [`Simd::look_up_halves`], which gains nothing from wider vectors.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn look_up_halves(table: &HalfTable, indices: &[u8; 16]) -> [f16; 32] {
    let look_up = |bytes| {
        let indices = _mm_and_si128(bytes, _mm_set1_epi8(0xf));
        let low = _mm_shuffle_epi8(bytemuck::cast(table.0[0]), indices);
        let high = _mm_shuffle_epi8(bytemuck::cast(table.0[1]), indices);
        [_mm_unpacklo_epi8(low, high), _mm_unpackhi_epi8(low, high)]
    };
    let bytes = bytemuck::cast(*indices);
    bytemuck::cast([look_up(bytes), look_up(_mm_srli_epi16::<4>(bytes))])
}

impl Avx2 {
    /// Keeps LLVM from turning a chain of sums into a tree. The trees of several tokens would not
    /// fit in the registers.
    #[inline(always)]
    fn in_order<const TOKENS: usize>(self, value: __m256i) -> __m256i {
        if TOKENS == 1 {
            value
        } else {
            self.opaque(value)
        }
    }

    /// The sum of each two neighbouring bytes' products, in 16 bits.
    #[inline(always)]
    fn pair_products(self, bits: usize, weights: __m256i, inputs: __m256i) -> __m256i {
        // SAFETY: `self` proves that the processor has AVX2.
        unsafe {
            // Unsigned 8-bit weights would saturate, so their signs move to the inputs.
            if bits == 8 {
                _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights))
            } else {
                _mm256_maddubs_epi16(weights, inputs)
            }
        }
    }
}
