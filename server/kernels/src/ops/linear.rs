//! Matrix products.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};

use super::rowwise::{Activation, RowFunction};
use super::{Checked, Op, Step, TaskOp, even_part, with_scratch};
use crate::buffer::{Buffer, Shape};
use crate::matrix::float::Strided;
use crate::matrix::integer::{self, Block, Inputs};
use crate::matrix::{BLOCK, Matrix, TILE};
use crate::simd::{Simd, vectors, with_simd};
use crate::{Result, ensure};

/// Tokens in a task at most: their sums for a tile must stay in the first-level cache.
pub(super) const MAX_TOKENS_PER_TASK: usize = 128;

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

    fn fits<T: Pod>(&self, output: &Buffer<T>) -> bool {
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
                matrix.multiply_floats(s, tile, Strided { values, stride }, sums);
            }
        }
    }
}

/// Where the products go.
pub enum Output {
    Floats(Buffer),
    /// Through an activation and into the next product's input, while they are still in the cache.
    /// Every matrix must be whole tiles.
    Activated(Activation, Buffer<Block>),
}

/// The products side by side, plus `bias`.
pub fn linear(products: Vec<Product>, bias: Option<Vec<f32>>, output: Output) -> Result<Op> {
    let mut tiles = Vec::new();
    let mut width = 0;
    for (product, part) in products.iter().enumerate() {
        let end = width + part.matrix().columns();
        let firsts = (width..end).step_by(TILE).enumerate();
        tiles.extend(firsts.map(|(index, first)| Tile {
            product,
            index,
            columns: first..end.min(first + TILE),
        }));
        width = end;
    }
    let (fits, tasks_per_chunk) = match &output {
        Output::Floats(buffer) => (
            products.iter().all(|product| product.fits(buffer)) && buffer.width() == width,
            tiles.len(),
        ),
        Output::Activated(activation, buffer) => (
            products.iter().all(|product| product.fits(buffer))
                && tiles.len() * TILE == width
                && activation.fits([width], buffer.width() * BLOCK),
            buffer.width(),
        ),
    };
    ensure(
        fits && width > 0 && bias.as_ref().is_none_or(|bias| bias.len() == width),
        "the buffers do not fit the matrices",
    )?;
    Ok(Op::Tasks(Arc::new(Linear {
        products,
        tiles,
        tasks_per_chunk,
        bias,
        output,
    })))
}

struct Tile {
    product: usize,
    /// Within its matrix.
    index: usize,
    /// Among all the products' columns.
    columns: Range<usize>,
}

/// A task is one tile for one chunk of the tokens, or a tile of gates with the one that it gates.
struct Linear {
    products: Vec<Product>,
    tiles: Vec<Tile>,
    tasks_per_chunk: usize,
    bias: Option<Vec<f32>>,
    output: Output,
}

impl Linear {
    fn tiles_per_task(&self) -> usize {
        self.tiles.len() / self.tasks_per_chunk
    }

    fn tile(&self, task: usize, which: usize) -> &Tile {
        &self.tiles[task % self.tasks_per_chunk + which * self.tasks_per_chunk]
    }

    #[inline(always)]
    fn add_bias<S: Simd>(&self, s: S, tile: &Tile, sums: &mut [f32]) {
        let Some(bias) = &self.bias else { return };
        let bias = &bias[tile.columns.clone()];
        for sums in sums.as_chunks_mut::<TILE>().0 {
            for at in vectors::<S>(bias.len()) {
                let value = s.add(s.load(&sums[at..]), s.load_at(bias, at, 0.0));
                s.store(&mut sums[at..], value);
            }
        }
    }

    /// `sums` has the task's tiles in turn, each with a row for each of `tokens`, out of `count`.
    ///
    /// # Safety
    /// Nothing else may read or write these tokens' part of the output meanwhile.
    #[inline(always)]
    unsafe fn write<S: Simd>(
        &self,
        s: S,
        tile: &Tile,
        tokens: Range<usize>,
        count: usize,
        sums: &[f32],
    ) {
        let (first, second) = sums.as_chunks::<TILE>().0.split_at(tokens.len());
        match &self.output {
            Output::Floats(buffer) => {
                for (token, sums) in tokens.zip(first) {
                    let start = token * buffer.width() + tile.columns.start;
                    // SAFETY: passed on to the caller.
                    let output = unsafe { buffer.values_mut(start..start + tile.columns.len()) };
                    for at in vectors::<S>(output.len()) {
                        s.store_at(output, at, s.load(&sums[at..]));
                    }
                }
            }
            Output::Activated(activation, buffer) => {
                let start = tile.columns.start / BLOCK * count;
                // SAFETY: passed on to the caller.
                let blocks = unsafe { buffer.values_mut(start + tokens.start..start + tokens.end) };
                for (token, block) in blocks.iter_mut().enumerate() {
                    let up = second.get(token).map_or(&[][..], |up| up);
                    let mut values = [0.0; BLOCK];
                    activation.apply_from(s, tile.columns.start, &first[token], up, &mut values);
                    Block::quantize(s, &values, block);
                }
            }
        }
    }
}

impl Checked for Linear {
    fn shape(&self) -> Shape {
        match &self.output {
            Output::Floats(buffer) => buffer.shape(),
            Output::Activated(_, buffer) => buffer.shape(),
        }
    }
}

impl TaskOp for Linear {
    fn task_count(&self, step: &Step) -> usize {
        let count = step.batch.count(self.shape().rows);
        count.div_ceil(MAX_TOKENS_PER_TASK) * self.tasks_per_chunk
    }

    fn prefetch(&self, _: &Step, tasks: Range<usize>, part: usize) -> bool {
        let streams = self.tiles_per_task();
        let Tile { product, index, .. } = *self.tile(tasks.start, part % streams);
        (self.products[product].matrix()).prefetch(index..index + tasks.len(), part / streams)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let count = step.batch.count(self.shape().rows);
        let chunks = count.div_ceil(MAX_TOKENS_PER_TASK);
        let tokens = even_part(count, task / self.tasks_per_chunk, chunks);
        let tile_sums = tokens.len() * TILE;
        with_scratch(self.tiles_per_task() * tile_sums, |sums| {
            with_simd!(step.isa, |s| {
                for (which, sums) in sums.chunks_mut(tile_sums).enumerate() {
                    let tile = self.tile(task, which);
                    sums.fill(0.0);
                    let product = &self.products[tile.product];
                    // SAFETY: this operation writes only its output, which is none of its inputs.
                    unsafe { product.multiply(s, tile.index, &tokens, count, sums) };
                    self.add_bias(s, tile, sums);
                }
                // SAFETY: no other task has both these tokens and these columns.
                unsafe { self.write(s, self.tile(task, 0), tokens, count, sums) };
            });
        });
    }
}
