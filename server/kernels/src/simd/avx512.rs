//! AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{
    E4M3_MASK, HalfTable, MAX_DOT_VECTORS, STEPS, Simd, load_methods, register_methods,
    step_inputs, store_methods,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Avx512Vnni(());

impl Avx512Vnni {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512Vnni {
    const LANES: usize = 16;
    const ACCUMULATORS: usize = 24;
    const DOT_VECTORS: usize = 2;
    const DOT_TOKENS: usize = 2;
    const SIGNED_BYTES: bool = false;

    type Floats = __m512;
    type Ints = __m512i;
    type Paired = Self;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { enter(kernel) }
    }

    load_methods! {
        load(from: f32) -> __m512 = _mm512_loadu_ps(from);
        load_f16(from: f16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        load_bf16(from: bf16) -> __m512 = {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened))
        };
        load_e4m3(from: u8) -> __m512 = {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(E4M3_MASK)))
        };
        load_signed_bytes(from: i8) -> __m512i = _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()));
        load_words(from: u32) -> __m512i = _mm512_loadu_si512(from.cast());
        load_bytes(from: u8) -> __m512i = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
    }

    store_methods! {
        store(to: f32, value: __m512) = _mm512_storeu_ps(to, value);
        store_f16(to: f16, value: __m512) =
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        store_words(to: u32, value: __m512i) = _mm512_storeu_si512(to.cast(), value);
        store_bytes(to: i8, value: __m512i) =
            _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(value));
    }

    register_methods! {
        splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        where_at_least(a: __m512, b: __m512, value: __m512) -> __m512 =
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b), value);
        deinterleave(a: __m512, b: __m512) -> (__m512, __m512) = {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            (_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b))
        };
        sum_lanes(value: __m512) -> f32 = _mm512_reduce_add_ps(value);
        max_lane(value: __m512) -> f32 = _mm512_reduce_max_ps(value);
        round_to_f16(value: __m512) -> __m512 =
            _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        round(value: __m512) -> __m512i = _mm512_cvtps_epi32(value);
        float(value: __m512i) -> __m512 = _mm512_cvtepi32_ps(value);
        as_bits(value: __m512) -> __m512i = _mm512_castps_si512(value);
        as_floats(bits: __m512i) -> __m512 = _mm512_castsi512_ps(bits);

        splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        mul_int(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        shift_left(value: __m512i, count: u32) -> __m512i =
            _mm512_sllv_epi32(value, _mm512_set1_epi32(count as i32));
        shift_right(value: __m512i, count: u32) -> __m512i =
            _mm512_srlv_epi32(value, _mm512_set1_epi32(count as i32));
        max_int(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epi32(a, b);
        sum_int_lanes(value: __m512i) -> i32 = _mm512_reduce_add_epi32(value);
        max_int_lane(value: __m512i) -> i32 = _mm512_reduce_max_epi32(value);

        look_up_bytes(table: &[u8; 16], indices: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), indices);

        look_up_halves(table: &HalfTable, indices: &[u8; 16]) -> [f16; 32] =
            super::avx2::look_up_halves(table, indices);

        funnel_shift_u16(high: __m512i, low: __m512i, count: u32) -> __m512i = _mm512_or_si512(
            _mm512_sll_epi16(high, _mm_cvtsi32_si128(16 - count as i32)),
            _mm512_srl_epi16(low, _mm_cvtsi32_si128(count as i32)),
        );
        add_u16(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi16(a, b);
        mul_low_u16(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi16(a, b);
        mul_high_u16(a: __m512i, b: __m512i) -> __m512i = _mm512_mulhi_epu16(a, b);
        sum_byte_pairs(bytes: __m512i) -> __m512i = _mm512_maddubs_epi16(bytes, _mm512_set1_epi8(1));
        dot_i16(sums: __m512i, a: __m512i, b: __m512i) -> __m512i =
            _mm512_dpwssd_epi32(sums, a, b);
    }

    #[inline(always)]
    fn dot<const PARTS: usize, const TOKENS: usize>(
        self,
        _: usize,
        sums: &mut [[[__m512i; MAX_DOT_VECTORS]; PARTS]; TOKENS],
        weights: impl Fn(usize, usize) -> __m512i,
        inputs: [&[i8; 4 * STEPS]; TOKENS],
    ) {
        for step in 0..STEPS {
            let weights = [weights(0, step), weights(1, step)];
            for token in 0..TOKENS {
                let four = self.splat_int(step_inputs(inputs[token], step));
                for vector in 0..Self::DOT_VECTORS {
                    let sum = &mut sums[token][step * PARTS / STEPS][vector];
                    // SAFETY: `self` proves that the processor has VNNI.
                    *sum = unsafe { _mm512_dpbusd_epi32(*sum, weights[vector], four) };
                }
            }
        }
    }
}
