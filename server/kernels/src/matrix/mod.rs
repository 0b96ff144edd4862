//! Weight matrices in the order that the kernels read them, and the GEMM kernels.
//!
//! A matrix is cut into tiles of [`TILE`] columns, and a tile into blocks of [`QUANT_BLOCK`]
//! inputs. A vector's lanes are columns, so no GEMM needs a horizontal sum.

mod bit_layout;
mod dense;
pub mod float;
pub mod integer;
mod packed;

use std::ops::Range;

pub use dense::DenseMatrix;
pub use packed::{Group, PackedMatrix, PackedSource, ScaleSource};

use self::float::Strided;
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

/// One token's results for the columns of a tile.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Sums(pub [f32; TILE]);

pub enum Matrix {
    Packed(PackedMatrix),
    Dense(DenseMatrix),
}

impl Matrix {
    /// The number of stored rows, which is the width of the permuted input.
    pub fn inputs(&self) -> usize {
        match self {
            Self::Packed(matrix) => matrix.blocks() * QUANT_BLOCK,
            Self::Dense(matrix) => matrix.inputs(),
        }
    }

    /// Adds one tile of the product with float32 inputs to `sums`, [`TILE`] to a row.
    #[inline(always)]
    pub fn gemm_f32<S: Simd>(&self, s: S, tile: usize, inputs: Strided<&[f32]>, sums: &mut [f32]) {
        match self {
            Self::Packed(matrix) => float::gemm_packed(s, matrix, tile, inputs, sums),
            Self::Dense(matrix) => matrix.gemm(s, tile, inputs, sums),
        }
    }

    /// Prefetches the `part`-th few kilobytes of `tiles`, or returns false past their end.
    pub fn prefetch(&self, tiles: Range<usize>, part: usize) -> bool {
        let tile_bytes = match self {
            Self::Packed(matrix) => matrix.tile_bytes(),
            Self::Dense(matrix) => matrix.tile_bytes(),
        };
        let start = tiles.start * tile_bytes + part * PREFETCH_PART_BYTES;
        let end = tiles.end.min(self.columns().div_ceil(TILE)) * tile_bytes;
        let bytes = start..end.min(start + PREFETCH_PART_BYTES);
        match self {
            _ if bytes.is_empty() => return false,
            Self::Packed(matrix) => matrix.prefetch(bytes),
            Self::Dense(matrix) => matrix.prefetch(bytes),
        }
        true
    }

    pub fn columns(&self) -> usize {
        match self {
            Self::Packed(matrix) => matrix.columns(),
            Self::Dense(matrix) => matrix.columns(),
        }
    }
}
