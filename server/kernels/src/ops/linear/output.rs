//! A linear layer's output, and the epilogue that writes a tile of it.

use std::ops::Range;

use crate::buffer::{Buffer, Shape};
use crate::matrix::q8::Q8Block;
use crate::matrix::{QUANT_BLOCK, TILE};
use crate::ops::elementwise::Activation;
use crate::simd::Simd;

/// The rows of a wide output share their cache sets, so more would evict one another.
const MAX_PREFETCHED_TOKENS: usize = 8;

/// Where the results of the GEMMs go.
pub enum Output {
    Floats(Buffer),
    /// A fused epilogue: results are activated and quantized for the next GEMM while they are still
    /// in the cache. Every matrix must be whole tiles.
    Activated(Activation, Buffer<Q8Block>),
}

/// A part of the output: some columns, for `tokens` out of `count`.
pub(super) struct Region<'a> {
    pub columns: Range<usize>,
    pub tokens: &'a Range<usize>,
    pub count: usize,
}

impl Output {
    pub(super) fn shape(&self) -> Shape {
        match self {
            Self::Floats(buffer) => buffer.shape(),
            Self::Activated(_, buffer) => buffer.shape(),
        }
    }

    /// How many tiles of the GEMMs make one of the output: a gate tile needs the matching up tile.
    #[inline(always)]
    pub(super) fn operands(&self) -> usize {
        match self {
            Self::Activated(activation, _) if activation.gated => 2,
            _ => 1,
        }
    }

    /// Another core has read the output last. If a store had to wait for it, so would the next task.
    #[inline(always)]
    pub(super) fn prefetch(
        &self,
        Region {
            columns,
            tokens,
            count,
        }: Region,
    ) {
        for token in tokens.clone().take(MAX_PREFETCHED_TOKENS) {
            match self {
                Self::Floats(buffer) => {
                    let start = token * buffer.width() + columns.start;
                    buffer.prefetch_to_write(start..start + columns.len());
                }
                Self::Activated(_, buffer) => {
                    for block in columns.start / QUANT_BLOCK..columns.end / QUANT_BLOCK {
                        let start = block * count + token;
                        buffer.prefetch_to_write(start..start + 1);
                    }
                }
            }
        }
    }

    /// Writes one tile from `sums`, which has a row for each token. So has `up`, if there is a gate.
    ///
    /// # Safety
    /// Nothing else may read or write the region meanwhile.
    #[inline(always)]
    pub(super) unsafe fn write<S: Simd>(
        &self,
        s: S,
        Region {
            columns,
            tokens,
            count,
        }: Region,
        sums: &mut [[f32; TILE]],
        up: &[[f32; TILE]],
    ) {
        match self {
            Self::Floats(buffer) => {
                for (token, sums) in tokens.clone().zip(sums) {
                    let start = token * buffer.width() + columns.start;
                    // SAFETY: passed on to the caller.
                    let output = unsafe { buffer.values_mut(start..start + columns.len()) };
                    if let Some(whole) = output.first_chunk_mut() {
                        *whole = *sums;
                    } else {
                        output.copy_from_slice(&sums[..columns.len()]);
                    }
                }
            }
            Self::Activated(activation, buffer) => {
                let start = columns.start / QUANT_BLOCK * count;
                // SAFETY: passed on to the caller.
                let blocks = unsafe { buffer.values_mut(start + tokens.start..start + tokens.end) };
                // In separate loops, the long chains of operations overlap from token to token.
                for (token, values) in sums.iter_mut().enumerate() {
                    let up = up.get(token).map_or(&[][..], |up| up);
                    activation.apply_from(s, columns.start, &{ *values }, up, values);
                }
                for (values, block) in sums.iter().zip(blocks) {
                    Q8Block::quantize(s, values, block);
                }
            }
        }
    }
}
