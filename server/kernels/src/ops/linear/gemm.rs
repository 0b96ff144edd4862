//! One of a linear layer's GEMMs.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};

use crate::buffer::Buffer;
use crate::matrix::float::Strided;
use crate::matrix::q8::{Q8Block, Q8Inputs};
use crate::matrix::{Int16Matrix, Matrix, QUANT_BLOCK};
use crate::simd::Simd;

/// A matrix and its input, already permuted to match it. The input's type chooses the kernel.
pub enum Gemm {
    Floats(Arc<Matrix>, Buffer),
    Q8(Arc<Matrix>, Buffer<Q8Block>),
    Int16(Arc<Matrix>, Buffer<u32>),
}

impl Gemm {
    pub(super) fn matrix(&self) -> &Matrix {
        let (Self::Floats(matrix, _) | Self::Q8(matrix, _) | Self::Int16(matrix, _)) = self;
        matrix
    }

    pub(super) fn fits<T: Pod>(&self, output: &Buffer<T>) -> bool {
        match self {
            Self::Floats(matrix, input) => {
                output.can_be_output_for(input) && input.width() == matrix.inputs()
            }
            Self::Q8(matrix, input) => {
                matrix.takes_q8()
                    && output.can_be_output_for(input)
                    && input.width() * QUANT_BLOCK == matrix.inputs()
            }
            Self::Int16(matrix, input) => {
                matches!(**matrix, Matrix::Int16(_))
                    && output.can_be_output_for(input)
                    && input.width() == Int16Matrix::row_words(matrix.inputs())
            }
        }
    }

    /// Adds some tiles of the product for `tokens`, out of `count`, to `sums`.
    ///
    /// # Safety
    /// Nothing may write to the input meanwhile.
    #[inline(always)]
    pub(super) unsafe fn run<S: Simd>(
        &self,
        s: S,
        tiles: Range<usize>,
        tokens: &Range<usize>,
        count: usize,
        sums: &mut [f32],
    ) {
        match self {
            Self::Q8(matrix, input) => {
                let inputs = Q8Inputs {
                    // SAFETY: passed on to the caller.
                    blocks: unsafe { input.values(tokens.start..input.width() * count) },
                    stride: count,
                };
                matrix.gemm_q8(s, tiles, inputs, cast_slice_mut(sums));
            }
            Self::Floats(matrix, input) => {
                let stride = input.width();
                // SAFETY: passed on to the caller.
                let values = unsafe { input.values(tokens.start * stride..tokens.end * stride) };
                matrix.gemm_f32(s, tiles, Strided { values, stride }, sums);
            }
            Self::Int16(matrix, input) => {
                let (Matrix::Int16(matrix), stride) = (&**matrix, input.width()) else {
                    unreachable!("refused by `fits`")
                };
                // SAFETY: passed on to the caller.
                let values = unsafe { input.values(tokens.start * stride..tokens.end * stride) };
                for (sums, tile) in sums.chunks_mut(sums.len() / tiles.len()).zip(tiles) {
                    matrix.gemm(s, tile, Strided { values, stride }, sums);
                }
            }
        }
    }
}
