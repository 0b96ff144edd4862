//! Weight matrices in the order that the kernels read them, and the kernels that multiply by them.
//!
//! A matrix is cut into tiles of [`TILE`] columns, and a tile into blocks of [`BLOCK`] inputs. A
//! vector's lanes are columns, so no product needs a horizontal sum.

mod dense;
pub mod float;
pub mod integer;
mod layout;
mod packed;

use std::ops::Range;

pub use dense::DenseMatrix;
pub use packed::{Group, PackedMatrix, PackedSource, ScaleSource};

use self::float::Strided;
use crate::simd::Simd;

/// Columns in a tile.
pub const TILE: usize = 32;

/// Inputs in a block: the unit of packing, and of activation scales.
pub const BLOCK: usize = 32;

/// How far ahead of their use weights are requested: a core's bandwidth times memory's latency,
/// with room to spare.
const PREFETCH_BYTES: usize = 8192;

/// What a waiting thread requests between two looks at what it waits for.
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
    /// Stored rows.
    pub fn inputs(&self) -> usize {
        match self {
            Self::Packed(matrix) => matrix.blocks() * BLOCK,
            Self::Dense(matrix) => matrix.inputs(),
        }
    }

    /// Adds one tile of the product with unrounded inputs to `sums`, [`TILE`] to a row.
    #[inline(always)]
    pub fn multiply_floats<S: Simd>(
        &self,
        s: S,
        tile: usize,
        inputs: Strided<&[f32]>,
        sums: &mut [f32],
    ) {
        match self {
            Self::Packed(matrix) => float::multiply_packed(s, matrix, tile, inputs, sums),
            Self::Dense(matrix) => matrix.multiply(s, tile, inputs, sums),
        }
    }

    /// Asks for the `part`-th few kilobytes of `tiles`, and says whether there is one.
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
