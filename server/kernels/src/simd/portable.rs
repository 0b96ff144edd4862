//! Plain Rust for any processor: the reference that every other instruction set is checked against.

use std::array::from_fn;

use half::{bf16, f16};

use super::{E4M3_MASK, HalfTable, MAX_DOT_VECTORS, STEPS, Simd};

const LANES: usize = 4;
type Floats = [f32; LANES];
type Ints = [i32; LANES];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portable;

/// Defines [`Simd`] methods by the value of lane `$lane`.
macro_rules! lanewise {
    (|$lane:ident| $($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $body)
        }
    )*};
}

impl Simd for Portable {
    const LANES: usize = LANES;
    const ACCUMULATORS: usize = 12;
    const DOT_VECTORS: usize = 1;
    const DOT_TOKENS: usize = 1;
    const SIGNED_BYTES: bool = false;

    type Floats = Floats;
    type Ints = Ints;
    type Paired = Self;

    #[inline(never)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! { |i|
        load(from: &[f32]) -> Floats = from[i];
        load_f16(from: &[f16]) -> Floats = from[i].to_f32_const();
        load_bf16(from: &[bf16]) -> Floats = from[i].to_f32();
        load_e4m3(from: &[u8]) -> Floats =
            f16::from_bits((i16::from(from[i] as i8) << 7 & E4M3_MASK) as u16).to_f32_const();
        add(a: Floats, b: Floats) -> Floats = a[i] + b[i];
        sub(a: Floats, b: Floats) -> Floats = a[i] - b[i];
        mul(a: Floats, b: Floats) -> Floats = a[i] * b[i];
        div(a: Floats, b: Floats) -> Floats = a[i] / b[i];
        mul_add(a: Floats, b: Floats, c: Floats) -> Floats = a[i] * b[i] + c[i];
        max(a: Floats, b: Floats) -> Floats = if a[i] > b[i] { a[i] } else { b[i] };
        min(a: Floats, b: Floats) -> Floats = if a[i] < b[i] { a[i] } else { b[i] };
        where_at_least(a: Floats, b: Floats, value: Floats) -> Floats =
            if a[i] >= b[i] { value[i] } else { 0.0 };
        round_to_f16(value: Floats) -> Floats = f16::from_f32_const(value[i]).to_f32_const();
        round(value: Floats) -> Ints = value[i].round_ties_even() as i32;
        float(value: Ints) -> Floats = value[i] as f32;
        as_bits(value: Floats) -> Ints = value[i].to_bits() as i32;
        as_floats(bits: Ints) -> Floats = f32::from_bits(bits[i] as u32);

        load_words(from: &[u32]) -> Ints = from[i] as i32;
        load_bytes(from: &[u8]) -> Ints = from[i].into();
        load_signed_bytes(from: &[i8]) -> Ints = from[i].into();
        add_int(a: Ints, b: Ints) -> Ints = a[i].wrapping_add(b[i]);
        mul_int(a: Ints, b: Ints) -> Ints = a[i].wrapping_mul(b[i]);
        and(a: Ints, b: Ints) -> Ints = a[i] & b[i];
        xor(a: Ints, b: Ints) -> Ints = a[i] ^ b[i];
        shift_left(value: Ints, count: u32) -> Ints = value[i] << count;
        shift_right(value: Ints, count: u32) -> Ints = (value[i] as u32 >> count) as i32;
        max_int(a: Ints, b: Ints) -> Ints = a[i].max(b[i]);

        look_up_bytes(table: &[u8; 16], indices: Ints) -> Ints =
            i32::from_le_bytes(indices[i].to_le_bytes().map(|index| table[usize::from(index % 16)]));

        funnel_shift_u16(high: Ints, low: Ints, count: u32) -> Ints =
            zip_halves(high[i], low[i], |high, low| (high << 16 | low) >> count);
        add_u16(a: Ints, b: Ints) -> Ints = zip_halves(a[i], b[i], |a, b| a + b);
        mul_low_u16(a: Ints, b: Ints) -> Ints = zip_halves(a[i], b[i], |a, b| a * b);
        mul_high_u16(a: Ints, b: Ints) -> Ints = zip_halves(a[i], b[i], |a, b| (a * b) >> 16);
        sum_byte_pairs(bytes: Ints) -> Ints =
            (bytes[i] & 0x00ff_00ff) + (bytes[i] >> 8 & 0x00ff_00ff);
        dot_i16(sums: Ints, a: Ints, b: Ints) -> Ints =
            sums[i] + (a[i] >> 16) * (b[i] >> 16) + (a[i] << 16 >> 16) * (b[i] << 16 >> 16);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn look_up_halves(self, table: &HalfTable, indices: &[u8; 16]) -> [f16; 32] {
        std::array::from_fn(|at| {
            let index = usize::from(indices[at % 16] >> (at / 16 * 4) & 0xf);
            f16::from_le_bytes([table.0[0][index], table.0[1][index]])
        })
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Ints {
        [value; LANES]
    }

    #[inline(always)]
    fn store(self, to: &mut [f32], value: Floats) {
        to[..LANES].copy_from_slice(&value);
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [f16], value: Floats) {
        to[..LANES].copy_from_slice(&value.map(f16::from_f32));
    }

    #[inline(always)]
    fn store_words(self, to: &mut [u32], value: Ints) {
        to[..LANES].copy_from_slice(&value.map(|lane| lane as u32));
    }

    #[inline(always)]
    fn deinterleave(self, a: Floats, b: Floats) -> (Floats, Floats) {
        ([a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]])
    }

    #[inline(always)]
    fn store_bytes(self, to: &mut [i8], value: Ints) {
        to[..LANES].copy_from_slice(&value.map(|lane| lane as i8));
    }

    #[inline(always)]
    fn sum_lanes(self, value: Floats) -> f32 {
        value.into_iter().sum()
    }

    #[inline(always)]
    fn max_lane(self, value: Floats) -> f32 {
        value.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn sum_int_lanes(self, value: Ints) -> i32 {
        value.into_iter().fold(0, i32::wrapping_add)
    }

    #[inline(always)]
    fn max_int_lane(self, value: Ints) -> i32 {
        value.into_iter().fold(i32::MIN, i32::max)
    }

    #[inline(always)]
    fn dot<const PARTS: usize, const TOKENS: usize>(
        self,
        _: usize,
        sums: &mut [[[Ints; MAX_DOT_VECTORS]; PARTS]; TOKENS],
        weights: impl Fn(usize, usize) -> Ints,
        inputs: [&[i8; 4 * STEPS]; TOKENS],
    ) {
        let weights: [Ints; STEPS] = from_fn(|step| weights(0, step));
        for lane in 0..LANES {
            let column: [[u8; 4]; STEPS] = from_fn(|step| weights[step][lane].to_le_bytes());
            for token in 0..TOKENS {
                for part in 0..PARTS {
                    let rows = part * 4 * STEPS / PARTS..(part + 1) * 4 * STEPS / PARTS;
                    let pairs = column.as_flattened()[rows.clone()]
                        .iter()
                        .zip(&inputs[token][rows]);
                    let products = pairs.map(|(&a, &b)| i32::from(a) * i32::from(b));
                    sums[token][part][0][lane] += products.sum::<i32>();
                }
            }
        }
    }
}

/// Combines the high halves of two lanes and their low halves, and keeps 16 bits of each result.
#[inline(always)]
fn zip_halves(a: i32, b: i32, combine: impl Fn(u32, u32) -> u32) -> i32 {
    let (a, b) = (a as u32, b as u32);
    (combine(a >> 16, b >> 16) << 16 | combine(a & 0xffff, b & 0xffff) & 0xffff) as i32
}
