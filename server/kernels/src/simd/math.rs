//! Elementary functions and reductions on vectors. The functions propagate NaN.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::{Simd, vectors};

/// `e^x`, within a few ULP. It is exactly 0 below -88, and capped at e^88.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    // ln 2 in two parts, so that the product with the first is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    const TAYLOR: [f32; 7] = [
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ];

    // e^x = 2^n * e^r, with |r| <= ln 2 / 2. At n = -127 the bits of 2^n are all zero.
    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let n = s.round(s.mul(x, s.splat(LOG2_E)));
    let r = s.mul_add(s.float(n), s.splat(-LN_2_HIGH), x);
    let r = s.mul_add(s.float(n), s.splat(-LN_2_LOW), r);
    let power = s.as_floats(s.shift_left(s.add_int(n, s.splat_int(127)), 23));
    s.mul(polynomial(s, r, TAYLOR), power)
}

/// `value * sigmoid(x)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(s: S, value: S::Floats, x: S::Floats) -> S::Floats {
    let decay = exp(s, s.sub(s.splat(0.0), x));
    s.div(value, s.add(s.splat(1.0), decay))
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(s: S, x: S::Floats, cap: f32) -> S::Floats {
    let doubled = times_sigmoid(s, s.splat(2.0 * cap), s.mul(x, s.splat(2.0 / cap)));
    s.sub(doubled, s.splat(cap))
}

/// `x * Φ(x)`, with erfc by formula 7.1.26 of Abramowitz and Stegun (error under 1.5e-7).
#[inline(always)]
pub fn gelu<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const ERFC: [f32; 6] = [
        1.061_405_4,
        -1.453_152,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
        0.0,
    ];
    let one = s.splat(1.0);
    let magnitude = abs(s, x);
    let t = s.mul_add(magnitude, s.splat(0.327_591_1 * FRAC_1_SQRT_2), one);
    let bell = exp(s, s.mul(s.mul(x, x), s.splat(-0.5)));
    let erfc = s.mul(polynomial(s, s.div(one, t), ERFC), bell);
    let rectified = s.max(s.splat(0.0), x);
    s.mul_add(s.mul(magnitude, s.splat(-0.5)), erfc, rectified)
}

/// GELU's tanh approximation, written as a sigmoid.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const SLOPE: f32 = 1.595_769; // 2 * sqrt(2 / pi)
    let factor = s.mul_add(s.mul(x, x), s.splat(SLOPE * 0.044_715), s.splat(SLOPE));
    times_sigmoid(s, x, s.mul(x, factor))
}

#[inline(always)]
pub fn abs<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.as_floats(s.and(s.as_bits(x), s.splat_int(i32::MAX)))
}

/// Evaluates a polynomial by Horner's rule. The coefficients start with the highest power.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::Floats, coefficients: [f32; N]) -> S::Floats {
    let mut value = s.splat(coefficients[0]);
    for index in 1..N {
        value = s.mul_add(value, x, s.splat(coefficients[index]));
    }
    value
}

/// The largest of `values`. Whether a NaN among them shows depends on the instruction set.
#[inline(always)]
pub fn largest<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut lanes = s.splat(f32::NEG_INFINITY);
    for at in vectors::<S>(values.len()) {
        lanes = s.max(lanes, s.load_at(values, at, f32::NEG_INFINITY));
    }
    s.max_lane(lanes)
}

/// The largest absolute value in whole vectors of `values`, or NaN if there is one.
#[inline(always)]
pub fn largest_magnitude<S: Simd>(s: S, values: &[f32]) -> f32 {
    // Absolute values are compared by their bits, where NaN is the largest.
    let mut largest = s.splat_int(0);
    for values in values.chunks_exact(S::LANES) {
        largest = s.max_int(largest, s.as_bits(abs(s, s.load(values))));
    }
    f32::from_bits(s.max_int_lane(largest) as u32)
}

/// Replaces each value by `exp(value - shift)`, and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(s: S, values: &mut [f32], shift: f32) -> f32 {
    let mut total = s.splat(0.0);
    for at in vectors::<S>(values.len()) {
        let value = s.load_at(values, at, f32::NEG_INFINITY);
        let weight = exp(s, s.sub(value, s.splat(shift)));
        s.store_at(values, at, weight);
        total = s.add(total, weight);
    }
    s.sum_lanes(total)
}

#[inline(always)]
pub fn add_scaled<S: Simd>(s: S, term: &[f32], weight: f32, total: &mut [f32]) {
    for at in vectors::<S>(total.len()) {
        let (term, before) = (s.load_at(term, at, 0.0), s.load_at(total, at, 0.0));
        s.store_at(total, at, s.mul_add(term, s.splat(weight), before));
    }
}

#[inline(always)]
pub fn scale<S: Simd>(s: S, values: &[f32], factor: f32, output: &mut [f32]) {
    for at in vectors::<S>(output.len()) {
        let scaled = s.mul(s.load_at(values, at, 0.0), s.splat(factor));
        s.store_at(output, at, scaled);
    }
}

#[inline(always)]
pub fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut total = s.splat(0.0);
    for at in vectors::<S>(a.len()) {
        total = s.mul_add(s.load_at(a, at, 0.0), s.load_at(b, at, 0.0), total);
    }
    s.sum_lanes(total)
}
