//! Weight matrices in the order that the kernels read them, and the GEMM kernels.
//!
//! A matrix is cut into tiles of [`TILE`] columns, and a tile into blocks of [`QUANT_BLOCK`]
//! inputs. A vector's lanes are columns, so no GEMM needs a horizontal sum.

mod bit_layout;
mod codebook;
mod coded_scales;
mod dense;
mod dequantize;
pub mod float;
pub mod int16;
mod integer;
mod packed;
pub mod q8;
mod rounding;
mod scale_rows;
mod scales;
mod stored;
mod streams;
mod table;
mod trellis;

use std::ops::Range;

pub use dense::DenseMatrix;
pub use int16::Int16Matrix;
pub use packed::{Group, PackedMatrix, PackedSource, ValueSource};
pub use scales::{PlainSource, ScaleSource};
pub use trellis::{TrellisCodebook, TrellisMatrix};

use self::float::{Strided, accumulate};
use self::q8::Q8Inputs;
use crate::simd::Simd;

/// Columns in a tile.
pub const TILE: usize = 32;

/// Inputs in a block: the unit of packing, and of activation scales.
pub const QUANT_BLOCK: usize = 32;

/// How far ahead weights are prefetched: a core's bandwidth times memory's latency,
/// with room to spare.
const PREFETCH_BYTES: usize = 8192;

/// How much a waiting thread prefetches between two polls of the barrier.
const PREFETCH_PART_BYTES: usize = 4096;

/// How many tiles a GEMM for `tokens` should be given at once. With few tokens, a tile takes so
/// little time that choosing and entering its kernel would be a tenth of that.
pub fn tiles_at_once(tokens: usize) -> usize {
    (16 / tokens).max(1)
}

/// A float for each column of a tile, such as one token's results.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Sums(pub [f32; TILE]);

impl Sums {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, vector: usize) -> S::Floats {
        s.load(&self.0[vector * S::LANES..])
    }
}

/// The dequantized weights of one block of a tile.
#[repr(C, align(64))]
struct FloatBlock([[f32; TILE]; QUANT_BLOCK]);

impl FloatBlock {
    const ZERO: Self = Self([[0.0; TILE]; QUANT_BLOCK]);
}

#[allow(clippy::large_enum_variant)] // Each is behind an `Arc`, and nearly all are packed.
pub enum Matrix {
    Packed(PackedMatrix),
    Trellis(TrellisMatrix),
    Dense(DenseMatrix),
    Int16(Int16Matrix),
}

impl Matrix {
    /// The number of stored rows, which is the width of the permuted input.
    pub fn inputs(&self) -> usize {
        match self {
            Self::Packed(matrix) => matrix.blocks() * QUANT_BLOCK,
            Self::Trellis(matrix) => matrix.blocks() * QUANT_BLOCK,
            Self::Dense(matrix) => matrix.inputs(),
            Self::Int16(matrix) => matrix.inputs(),
        }
    }

    pub fn columns(&self) -> usize {
        match self {
            Self::Packed(matrix) => matrix.columns(),
            Self::Trellis(matrix) => matrix.columns(),
            Self::Dense(matrix) => matrix.columns(),
            Self::Int16(matrix) => matrix.columns(),
        }
    }

    /// Whether [`Self::gemm_q8`] has a kernel for this matrix.
    pub fn takes_q8(&self) -> bool {
        match self {
            Self::Packed(matrix) => matrix.takes_q8(),
            Self::Trellis(matrix) => matrix.takes_q8(),
            Self::Dense(_) | Self::Int16(_) => false,
        }
    }

    /// Adds some tiles of the product with 8-bit inputs to `sums`. Tile after tile, it has an entry
    /// for each token.
    #[inline(always)]
    pub fn gemm_q8<S: Simd>(&self, s: S, tiles: Range<usize>, inputs: Q8Inputs, sums: &mut [Sums]) {
        match self {
            Self::Packed(matrix) => integer::gemm(s, matrix, tiles, inputs, sums),
            Self::Trellis(matrix) => {
                for (sums, tile) in sums.chunks_mut(sums.len() / tiles.len()).zip(tiles) {
                    matrix.gemm_q8(s, tile, inputs, sums);
                }
            }
            Self::Dense(_) | Self::Int16(_) => unreachable!("refused by `takes_q8`"),
        }
    }

    /// As [`Self::gemm_q8`], for float32 inputs. A token's entry is [`TILE`] floats.
    #[inline(always)]
    pub fn gemm_f32<S: Simd>(
        &self,
        s: S,
        tiles: Range<usize>,
        inputs: Strided<&[f32]>,
        sums: &mut [f32],
    ) {
        for (sums, tile) in sums.chunks_mut(sums.len() / tiles.len()).zip(tiles) {
            self.gemm_f32_tile(s, tile, inputs, sums);
        }
    }

    #[inline(always)]
    fn gemm_f32_tile<S: Simd>(&self, s: S, tile: usize, inputs: Strided<&[f32]>, sums: &mut [f32]) {
        if let Self::Dense(matrix) = self {
            return matrix.gemm(s, tile, inputs, sums);
        }
        let rows = sums.len() / TILE;
        self.for_each_block(s, tile, |block, FloatBlock(weights)| {
            let (inputs, sums) = (
                inputs.skip(block * QUANT_BLOCK),
                Strided::new(&mut *sums, TILE),
            );
            accumulate(s, rows, inputs, weights, sums, weights.as_ptr());
        });
    }

    /// Copies out one column. An embedding table is a matrix with a column for each token.
    pub fn read_column<S: Simd>(&self, s: S, column: usize, to: &mut [f32]) {
        if let Self::Dense(matrix) = self {
            return matrix.read_column(column, to);
        }
        self.for_each_block(s, column / TILE, |block, FloatBlock(weights)| {
            for (value, row) in to[block * QUANT_BLOCK..].iter_mut().zip(weights) {
                *value = row[column % TILE];
            }
        });
    }

    /// Prefetches the `part`-th few kilobytes of `tiles`, or returns false past their end.
    pub fn prefetch(&self, tiles: Range<usize>, part: usize) -> bool {
        let tile_bytes = match self {
            Self::Packed(matrix) => matrix.tile_bytes(),
            Self::Trellis(matrix) => matrix.tile_bytes(),
            Self::Dense(matrix) => matrix.tile_bytes(),
            Self::Int16(matrix) => matrix.tile_bytes(),
        };
        let start = tiles.start * tile_bytes + part * PREFETCH_PART_BYTES;
        let end = tiles.end.min(self.columns().div_ceil(TILE)) * tile_bytes;
        let bytes = start..end.min(start + PREFETCH_PART_BYTES);
        match self {
            _ if bytes.is_empty() => return false,
            Self::Packed(matrix) => matrix.prefetch(bytes),
            Self::Trellis(matrix) => matrix.prefetch(bytes),
            Self::Dense(matrix) => matrix.prefetch(bytes),
            Self::Int16(matrix) => matrix.prefetch(bytes),
        }
        true
    }

    #[inline(always)]
    fn for_each_block<S: Simd>(&self, s: S, tile: usize, visit: impl FnMut(usize, &FloatBlock)) {
        match self {
            Self::Packed(matrix) => matrix.for_each_block(s, tile, visit),
            Self::Trellis(matrix) => matrix.for_each_block(s, tile, visit),
            Self::Int16(matrix) => matrix.for_each_block(tile, visit),
            Self::Dense(_) => unreachable!("dense weights are read as they are stored"),
        }
    }
}
