//! Weight matrices in the order that the kernels read them, and the kernels that multiply by them.
//!
//! A matrix is cut into tiles of [`TILE`] columns, and a tile into blocks of [`BLOCK`] inputs. A
//! vector's lanes are columns, so no product needs a horizontal sum.

mod dense;
pub mod float;
pub mod integer;
mod layout;
mod packed;

pub use dense::DenseMatrix;
pub use packed::{Group, PackedMatrix, PackedSource, ScaleSource};

/// Columns in a tile.
pub const TILE: usize = 32;

/// Inputs in a block: the unit of packing, and of activation scales.
pub const BLOCK: usize = 32;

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

    pub fn columns(&self) -> usize {
        match self {
            Self::Packed(matrix) => matrix.columns(),
            Self::Dense(matrix) => matrix.columns(),
        }
    }
}
