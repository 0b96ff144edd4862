//! Matrix products, and the quantization of their inputs.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::{Checked, Op, RowOp, Step, TaskOp, with_scratch};
use crate::buffer::{Buffer, Shape};
use crate::matrix::float::{self, Strided};
use crate::matrix::integer::{self, Block, Inputs};
use crate::matrix::{BLOCK, Matrix, TILE};
use crate::simd::{Simd, vectors, with_simd};
use crate::{Result, ensure};

/// Tokens in a task at most: their sums for a tile must stay in the first-level cache.
const MAX_TOKENS_PER_TASK: usize = 128;

/// Rounds `input` to 8 bits. `output` is laid out as [`Inputs`], with the row count as its stride.
pub fn quantize(input: Buffer, output: Buffer<Block>) -> Result<Op> {
    ensure(
        output.can_follow(&input) && input.width() == output.width() * BLOCK,
        "only whole blocks can be quantized",
    )?;
    Ok(Op::Row(Arc::new(Quantize { input, output })))
}

struct Quantize {
    input: Buffer,
    output: Buffer<Block>,
}

impl Checked for Quantize {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl RowOp for Quantize {
    unsafe fn run(&self, step: &Step, row: usize) {
        let stride = step.batch.count(self.shape().rows);
        // SAFETY: the row is this thread's alone.
        let input = unsafe { self.input.row(row) };
        with_simd!(step.isa, |s| {
            for (block, values) in input.as_chunks().0.iter().enumerate() {
                let at = block * stride + row;
                // SAFETY: every `stride`-th block from `row` on belongs to this row alone.
                let output = unsafe { self.output.values_mut(at..at + 1) };
                Block::quantize(s, values, &mut output[0]);
            }
        });
    }
}

/// A matrix with its input, in stored-row order. The input's type chooses the kernel.
pub enum Product {
    Floats(Arc<Matrix>, Buffer),
    Blocks(Arc<Matrix>, Buffer<Block>),
}

impl Product {
    fn matrix(&self) -> &Matrix {
        let (Self::Floats(matrix, _) | Self::Blocks(matrix, _)) = self;
        matrix
    }

    fn fits(&self, output: &Buffer) -> bool {
        match self {
            Self::Floats(matrix, input) => {
                output.can_follow(input) && input.width() == matrix.inputs()
            }
            Self::Blocks(matrix, input) => {
                matches!(**matrix, Matrix::Packed(_))
                    && output.can_follow(input)
                    && input.width() * BLOCK == matrix.inputs()
            }
        }
    }

    /// Adds one tile of the product for `tokens`, out of `count`, to `sums`.
    ///
    /// # Safety
    /// Nothing may write to the input meanwhile.
    #[inline(always)]
    unsafe fn multiply<S: Simd>(
        &self,
        s: S,
        tile: usize,
        tokens: &Range<usize>,
        count: usize,
        sums: &mut [f32],
    ) {
        match (self, self.matrix()) {
            (Self::Blocks(_, input), Matrix::Packed(matrix)) => {
                let inputs = Inputs {
                    // SAFETY: passed on to the caller.
                    blocks: unsafe { input.values(tokens.start..input.width() * count) },
                    stride: count,
                };
                integer::multiply(s, matrix, tile, inputs, cast_slice_mut(sums));
            }
            (Self::Blocks(..), Matrix::Dense(_)) => unreachable!("refused by `fits`"),
            (Self::Floats(_, input), matrix) => {
                let stride = input.width();
                // SAFETY: passed on to the caller.
                let values = unsafe { input.values(tokens.start * stride..tokens.end * stride) };
                let inputs = Strided { values, stride };
                match matrix {
                    Matrix::Packed(matrix) => float::multiply_packed(s, matrix, tile, inputs, sums),
                    Matrix::Dense(matrix) => matrix.multiply(s, tile, inputs, sums),
                }
            }
        }
    }
}

/// The products side by side in `output`, plus `bias`.
pub fn linear(products: Vec<Product>, bias: Option<Vec<f32>>, output: Buffer) -> Result<Op> {
    let mut tiles = Vec::new();
    let mut start = 0;
    for (product, part) in products.iter().enumerate() {
        let end = start + part.matrix().columns();
        let firsts = (start..end).step_by(TILE).enumerate();
        tiles.extend(firsts.map(|(index, first)| Tile {
            product,
            index,
            columns: first..end.min(first + TILE),
        }));
        start = end;
    }
    ensure(
        products.iter().all(|product| product.fits(&output))
            && start == output.width()
            && bias.as_ref().is_none_or(|bias| bias.len() == start),
        "the buffers do not fit the matrices",
    )?;
    Ok(Op::Tasks(Arc::new(Linear {
        products,
        tiles,
        bias,
        output,
    })))
}

struct Tile {
    product: usize,
    /// Within its matrix.
    index: usize,
    /// Within the output.
    columns: Range<usize>,
}

/// A task is one tile for one chunk of the tokens.
struct Linear {
    products: Vec<Product>,
    tiles: Vec<Tile>,
    bias: Option<Vec<f32>>,
    output: Buffer,
}

impl Checked for Linear {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl TaskOp for Linear {
    fn task_count(&self, step: &Step) -> usize {
        let count = step.batch.count(self.shape().rows);
        count.div_ceil(MAX_TOKENS_PER_TASK) * self.tiles.len()
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let count = step.batch.count(self.shape().rows);
        let chunks = count.div_ceil(MAX_TOKENS_PER_TASK);
        let (chunk, tile) = (
            task / self.tiles.len(),
            &self.tiles[task % self.tiles.len()],
        );
        let tokens = chunk * count / chunks..(chunk + 1) * count / chunks;
        let bias = self.bias.as_ref().map(|bias| &bias[tile.columns.clone()]);

        with_scratch(tokens.len() * TILE, |sums| {
            with_simd!(step.isa, |s| {
                sums.fill(0.0);
                let product = &self.products[tile.product];
                // SAFETY: this operation writes only its output, which is none of its inputs.
                unsafe { product.multiply(s, tile.index, &tokens, count, sums) };
                for (token, sums) in tokens.clone().zip(sums.as_chunks::<TILE>().0) {
                    let row = token * self.output.width();
                    let columns = row + tile.columns.start..row + tile.columns.end;
                    // SAFETY: no other task has both this token and these columns.
                    write(s, sums, bias, unsafe { self.output.values_mut(columns) });
                }
            });
        });
    }
}

#[inline(always)]
fn write<S: Simd>(s: S, sums: &[f32; TILE], bias: Option<&[f32]>, output: &mut [f32]) {
    for at in vectors::<S>(output.len()) {
        let mut value = s.load(&sums[at..]);
        if let Some(bias) = bias {
            value = s.add(value, s.load_at(bias, at, 0.0));
        }
        s.store_at(output, at, value);
    }
}
