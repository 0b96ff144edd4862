//! Turns packed weights back into floats, for the float GEMM and for embeddings.

use bytemuck::cast_slice;

use super::bit_layout::{unpack, with_width};
use super::packed::Values;
use super::scale_rows::{MAX_VECTORS, Vectors};
use super::streams::Lines;
use super::{FloatBlock, PackedMatrix, QUANT_BLOCK, TILE};
use crate::simd::{E4M3_GAIN, STEPS, Simd, vectorized};

impl PackedMatrix {
    /// Calls `visit` with the index and the weights of each block of a tile, in order.
    #[inline(always)]
    pub(super) fn for_each_block<S: Simd>(
        &self,
        s: S,
        tile: usize,
        mut visit: impl FnMut(usize, &FloatBlock),
    ) {
        let mut weights = FloatBlock::ZERO;
        for run in &self.runs {
            let mut block = run.blocks.start;
            for group in run.groups.clone() {
                for _ in 0..self.group_blocks[group] {
                    with_width!(run.bits, |BITS| {
                        let lines =
                            Lines::<BITS>::new(self.streams_of(run), run.index_of(tile, block));
                        lines.prefetch_ahead();
                        vectorized!(s, self.dequantize(s, tile, group, lines, &mut weights));
                    });
                    visit(block, &weights);
                    block += 1;
                }
            }
        }
    }

    #[inline(always)]
    fn dequantize<S: Simd, const BITS: usize>(
        &self,
        s: S,
        tile: usize,
        group: usize,
        lines: Lines<BITS>,
        FloatBlock(weights): &mut FloatBlock,
    ) {
        let halves = self.rows_of_halves(group);
        let table = &self.scales;
        let scales = [
            table.of_tile(tile).load(s, halves[0]),
            table.of_tile(tile).load(s, halves[1]),
        ];
        // Stores `$weight` for each vector of codes, whose row is in half `$half` of the block.
        macro_rules! store_each {
            (|$codes:ident, $half:ident, $vector:ident| $weight:expr) => {
                for $vector in 0..TILE / S::LANES {
                    let steps = unpack(s, lines, $vector * S::LANES);
                    for row in 0..QUANT_BLOCK {
                        let shifted = s.shift_right(steps[row / 4], 8 * (row % 4) as u32);
                        let ($codes, $half) =
                            (s.and(shifted, s.splat_int(0xff)), row / (2 * STEPS));
                        s.store(&mut weights[row][$vector * S::LANES..], $weight);
                    }
                }
            };
        }
        match &self.values {
            Values::Zeros(zeros) => {
                let zeros = zeros.of_tile(tile).load(s, group, BITS);
                store_each!(|codes, half, vector| {
                    let levels = s.sub(s.float(codes), s.float(zeros[vector]));
                    s.mul(levels, scales[half][vector])
                });
            }
            Values::Offsets(table) => {
                let offsets = [
                    table.of_tile(tile).load(s, halves[0]),
                    table.of_tile(tile).load(s, halves[1]),
                ];
                store_each!(|codes, half, vector| {
                    let scaled = s.mul(s.float(codes), scales[half][vector]);
                    s.add(scaled, offsets[half][vector])
                });
            }
            Values::Codebook(codebook) => store_each!(|codes, half, vector| {
                s.mul(codebook.values(s, codes), scales[half][vector])
            }),
            Values::E4m3 => dequantize_e4m3(s, cast_slice(&lines.copied()), &scales, weights),
        }
    }

    /// The row of the tables that each half of a block of `group` uses.
    #[inline(always)]
    fn rows_of_halves(&self, group: usize) -> [usize; 2] {
        if self.has_half_blocks {
            [2 * group, 2 * group + 1]
        } else {
            [group; 2]
        }
    }
}

#[inline(always)]
fn dequantize_e4m3<S: Simd>(
    s: S,
    codes: &[[u8; TILE]],
    scales: &[Vectors<S::Floats>; 2],
    weights: &mut [[f32; TILE]; QUANT_BLOCK],
) {
    let halves = (codes.chunks(QUANT_BLOCK / 2)).zip(weights.chunks_mut(QUANT_BLOCK / 2));
    for ((codes, weights), scales) in halves.zip(scales) {
        let mut gains = [s.splat(0.0); MAX_VECTORS];
        for vector in 0..TILE / S::LANES {
            gains[vector] = s.mul(scales[vector], s.splat(E4M3_GAIN));
        }
        for (codes, weights) in codes.iter().zip(weights) {
            for vector in 0..TILE / S::LANES {
                let at = vector * S::LANES;
                let values = s.load_e4m3(&codes[at..]);
                s.store(&mut weights[at..], s.mul(values, gains[vector]));
            }
        }
    }
}
