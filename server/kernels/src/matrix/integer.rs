//! The integer GEMM: packed weights times 8-bit activations.
//!
//! For each block in turn, `sum += dot * (weight scale * input scale)`, where
//! `dot = Σ (weight - zero) * input` is an exact integer. One kernel serves any number of tokens:
//! it unpacks a block into registers once, and sweeps the tokens past it.

use bytemuck::{Pod, Zeroable};

use super::bit_layout::{Line, unpack, with_width};
use super::packed::{GroupValues, Run};
use super::{PREFETCH_BYTES, PackedMatrix, QUANT_BLOCK, Sums, TILE};
use crate::memory::prefetch;
use crate::simd::{MAX_DOT_VECTORS, STEPS, Simd, math, vectorized};

/// Integer multiplies are the bottleneck, and `zero * minus_sum` is one in eleven of them. So with
/// many tokens, unpacking adds an offset that gives every column this zero point, whose correction
/// is precomputed. The dot product is the same integer either way.
const COMMON_ZERO: i32 = 128;
const MIN_TOKENS_TO_SHIFT_ZERO: usize = 6;

/// A block of one token's activations, quantized to 8 bits: `value = values[i] * scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Block {
    values: [i8; QUANT_BLOCK],
    scale: f32,
    /// Minus the sum of `values`, which takes the zero points out of the inner loop.
    minus_sum: i32,
    /// `minus_sum` times [`COMMON_ZERO`].
    correction: i32,
}

impl Q8Block {
    /// Rounds to the nearest of 255 levels. A NaN or an infinity ends up in the scale.
    #[inline(always)]
    pub fn quantize<S: Simd>(s: S, from: &[f32; QUANT_BLOCK], to: &mut Self) {
        // Absolute values are compared by their bits, where NaN is the largest.
        let mut largest = s.splat_int(0);
        for vector in 0..QUANT_BLOCK / S::LANES {
            let magnitude = math::abs(s, s.load(&from[vector * S::LANES..]));
            largest = s.max_int(largest, s.as_bits(magnitude));
        }
        to.scale = f32::from_bits(s.max_int_lane(largest) as u32) / 127.0;
        let inverse = if to.scale.is_normal() {
            to.scale.recip()
        } else {
            0.0
        };
        let mut sum = s.splat_int(0);
        for vector in 0..QUANT_BLOCK / S::LANES {
            let at = vector * S::LANES;
            let levels = s.round(s.mul(s.load(&from[at..]), s.splat(inverse)));
            s.store_bytes(&mut to.values[at..], levels);
            sum = s.add_int(sum, levels);
        }
        to.minus_sum = s.sum_int_lanes(sum).wrapping_neg();
        to.correction = to.minus_sum.wrapping_mul(COMMON_ZERO);
    }
}

/// Block b of token t is `blocks[b * stride + t]`, so that a sweep over tokens is sequential.
#[derive(Clone, Copy)]
pub struct Q8Inputs<'a> {
    pub blocks: &'a [Q8Block],
    pub stride: usize,
}

/// Adds one tile of the product to `sums`, which has an entry for each token.
#[inline(always)]
pub fn gemm<S: Simd>(
    s: S,
    matrix: &PackedMatrix,
    tile: usize,
    inputs: Q8Inputs,
    sums: &mut [Sums],
) {
    for run in &matrix.runs {
        let shift_zero = !S::SIGNED_BYTES
            && sums.len() >= MIN_TOKENS_TO_SHIFT_ZERO
            && (run.bits < 8 || matrix.is_symmetric());
        let tile_run = TileRun { matrix, tile, run };
        with_width!(run.bits, |BITS| match sums {
            // GEMV runs the same code, but a local array of known length stays in registers.
            [only] => vectorized!(s, {
                let mut local = [*only];
                tile_run.gemm::<_, BITS, false>(s, inputs, &mut local);
                [*only] = local;
            }),
            _ if shift_zero => vectorized!(s, tile_run.gemm::<_, BITS, true>(s, inputs, sums)),
            _ => vectorized!(s, tile_run.gemm::<_, BITS, false>(s, inputs, sums)),
        });
    }
}

/// The groups of one bit width in one tile.
struct TileRun<'a> {
    matrix: &'a PackedMatrix,
    tile: usize,
    run: &'a Run,
}

impl TileRun<'_> {
    #[inline(always)]
    fn gemm<S: Simd, const BITS: usize, const SHIFT_ZERO: bool>(
        &self,
        s: S,
        inputs: Q8Inputs,
        sums: &mut [Sums],
    ) {
        let Self { matrix, tile, run } = *self;
        let mut blocks = matrix.blocks_of::<BITS>(tile, run).iter();
        let mut first_input = run.blocks.start * inputs.stride;
        for group in run.groups.clone() {
            let values = matrix.decode_group(s, tile, group, BITS);
            for lines in blocks.by_ref().take(matrix.group_blocks[group]) {
                prefetch(lines.as_ptr().wrapping_byte_add(PREFETCH_BYTES), BITS);
                let tokens = &inputs.blocks[first_input..][..sums.len()];
                first_input += inputs.stride;
                for pass in 0..TILE / S::LANES / S::DOT_VECTORS {
                    let first = pass * S::DOT_VECTORS;
                    UnpackedBlock::<S, BITS, SHIFT_ZERO>::unpack(s, lines, &values, first)
                        .sweep(s, tokens, sums);
                }
            }
        }
    }
}

/// One unpacked block of weights, for as many columns as fit in the registers.
struct UnpackedBlock<S: Simd, const BITS: usize, const SHIFT_ZERO: bool> {
    first_vector: usize,
    weights: [[S::Ints; STEPS]; MAX_DOT_VECTORS],
    scales: [S::Floats; MAX_DOT_VECTORS],
    zeros: [S::Ints; MAX_DOT_VECTORS],
}

impl<S: Simd, const BITS: usize, const SHIFT_ZERO: bool> UnpackedBlock<S, BITS, SHIFT_ZERO> {
    #[inline(always)]
    fn unpack(s: S, lines: &[Line; BITS], group: &GroupValues<S>, first_vector: usize) -> Self {
        let mut columns = Self {
            first_vector,
            weights: [[s.splat_int(0); STEPS]; MAX_DOT_VECTORS],
            scales: [s.splat(0.0); MAX_DOT_VECTORS],
            zeros: [s.splat_int(0); MAX_DOT_VECTORS],
        };
        for index in 0..S::DOT_VECTORS {
            let vector = first_vector + index;
            columns.weights[index] = unpack(s, lines, vector * S::LANES);
            columns.scales[index] = group.scales[vector];
            columns.zeros[index] = group.zeros[vector];
            if SHIFT_ZERO {
                // Each weight becomes `weight - zero + 128`, which fits, so no byte carries.
                let minus_zero_less_1 = s.xor(columns.zeros[index], s.splat_int(-1));
                let one = s.add_int(minus_zero_less_1, s.splat_int(COMMON_ZERO + 1));
                let two = s.xor(one, s.shift_left(one, 8));
                let four = s.xor(two, s.shift_left(two, 16));
                for step in &mut columns.weights[index] {
                    *step = s.add_int(*step, four);
                }
            } else if BITS == 8 && S::SIGNED_BYTES {
                for step in &mut columns.weights[index] {
                    *step = s.xor(*step, s.splat_int(0x8080_8080_u32 as i32));
                }
                columns.zeros[index] = s.add_int(columns.zeros[index], s.splat_int(-128));
            }
        }
        columns
    }

    #[inline(always)]
    fn sweep(&self, s: S, mut tokens: &[Q8Block], mut sums: &mut [Sums]) {
        if S::DOT_TOKENS == 2 {
            let (token_pairs, sum_pairs);
            (token_pairs, tokens) = tokens.as_chunks::<2>();
            (sum_pairs, sums) = sums.as_chunks_mut::<2>();
            for (tokens, sums) in token_pairs.iter().zip(sum_pairs) {
                self.accumulate(s, tokens, sums);
            }
        }
        for (token, sum) in tokens.iter().zip(sums) {
            self.accumulate(s, std::array::from_ref(token), std::array::from_mut(sum));
        }
    }

    #[inline(always)]
    fn accumulate<const TOKENS: usize>(
        &self,
        s: S,
        tokens: &[Q8Block; TOKENS],
        sums: &mut [Sums; TOKENS],
    ) {
        let mut dots = [self.zeros; TOKENS];
        let mut inputs = [&tokens[0].values; TOKENS];
        for token in 0..TOKENS {
            inputs[token] = &tokens[token].values;
            let minus_sum = s.splat_int(tokens[token].minus_sum);
            for index in 0..S::DOT_VECTORS {
                dots[token][index] = if SHIFT_ZERO {
                    s.splat_int(tokens[token].correction)
                } else {
                    s.mul_short(self.zeros[index], minus_sum)
                };
            }
        }
        s.dot::<BITS, TOKENS>(&mut dots, &self.weights, inputs);
        for token in 0..TOKENS {
            let input_scale = s.splat(tokens[token].scale);
            for index in 0..S::DOT_VECTORS {
                let sum = &mut sums[token].0[(self.first_vector + index) * S::LANES..];
                let scale = s.mul(self.scales[index], input_scale);
                let total = s.mul_add(s.float(dots[token][index]), scale, s.load(sum));
                s.store(sum, total);
            }
        }
    }
}
