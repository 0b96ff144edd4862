//! Linear layers: one or more GEMMs whose outputs are concatenated.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};

use super::elementwise::{Activation, RowFunction};
use super::{Checked, Op, Step, TaskOp, even_part, with_scratch};
use crate::buffer::{Buffer, Shape};
use crate::matrix::float::Strided;
use crate::matrix::q8::{Q8Block, Q8Inputs};
use crate::matrix::{Matrix, QUANT_BLOCK, TILE};
use crate::simd::{Simd, vectors, with_simd};
use crate::{Result, ensure};

/// The most tokens in one task. Their sums for a tile must stay in the L1 cache.
pub(super) const MAX_TOKENS_PER_TASK: usize = 128;

/// The rows of a wide output share their cache sets, so more would evict one another.
const MAX_PREFETCHED_TOKENS: usize = 8;

/// A matrix and its input, already permuted to match it. The input's type chooses the kernel.
pub enum Gemm {
    Floats(Arc<Matrix>, Buffer),
    Q8(Arc<Matrix>, Buffer<Q8Block>),
}

impl Gemm {
    fn matrix(&self) -> &Matrix {
        let (Self::Floats(matrix, _) | Self::Q8(matrix, _)) = self;
        matrix
    }

    fn fits<T: Pod>(&self, output: &Buffer<T>) -> bool {
        match self {
            Self::Floats(matrix, input) => {
                output.can_be_output_for(input) && input.width() == matrix.inputs()
            }
            Self::Q8(matrix, input) => {
                matrix.takes_q8()
                    && output.can_be_output_for(input)
                    && input.width() * QUANT_BLOCK == matrix.inputs()
            }
        }
    }

    /// Adds one tile of the product for `tokens`, out of `count`, to `sums`.
    ///
    /// # Safety
    /// Nothing may write to the input meanwhile.
    #[inline(always)]
    unsafe fn run<S: Simd>(
        &self,
        s: S,
        tile: usize,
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
                matrix.gemm_q8(s, tile, inputs, cast_slice_mut(sums));
            }
            Self::Floats(matrix, input) => {
                let stride = input.width();
                // SAFETY: passed on to the caller.
                let values = unsafe { input.values(tokens.start * stride..tokens.end * stride) };
                matrix.gemm_f32(s, tile, Strided { values, stride }, sums);
            }
        }
    }
}

/// Where the results of the GEMMs go.
pub enum Output {
    Floats(Buffer),
    /// A fused epilogue: results are activated and quantized for the next GEMM while they are still
    /// in the cache. Every matrix must be whole tiles.
    Activated(Activation, Buffer<Q8Block>),
}

/// Concatenates the outputs of `gemms`, and adds `bias`.
pub fn linear(gemms: Vec<Gemm>, bias: Option<Vec<f32>>, output: Output) -> Result<Op> {
    let (mut tiles, mut width) = (0, 0);
    let mut starts = Vec::new();
    for gemm in &gemms {
        starts.push(Start {
            tile: tiles,
            column: width,
        });
        tiles += gemm.matrix().columns().div_ceil(TILE);
        width += gemm.matrix().columns();
    }
    let (fits, tasks_per_chunk) = match &output {
        Output::Floats(buffer) => (
            gemms.iter().all(|gemm| gemm.fits(buffer)) && buffer.width() == width,
            tiles,
        ),
        Output::Activated(activation, buffer) => (
            gemms.iter().all(|gemm| gemm.fits(buffer))
                && tiles * TILE == width
                && activation.fits([width], buffer.width() * QUANT_BLOCK),
            buffer.width(),
        ),
    };
    ensure(
        fits && width > 0 && bias.as_ref().is_none_or(|bias| bias.len() == width),
        "the buffers do not fit the matrices",
    )?;
    Ok(Op::Tasks(Arc::new(Linear {
        gemms,
        starts,
        tiles_per_task: tiles / tasks_per_chunk,
        tasks_per_chunk,
        bias,
        output,
    })))
}

/// Where a GEMM's output begins in the concatenated one.
struct Start {
    tile: usize,
    column: usize,
}

struct OutputTile {
    gemm: usize,
    /// The tile's index within its matrix.
    index: usize,
    /// The tile's columns in the concatenated output.
    columns: Range<usize>,
}

/// A task computes one tile for one chunk of the tokens. With a gated activation it computes two:
/// a gate tile and the matching up tile.
struct Linear {
    gemms: Vec<Gemm>,
    starts: Vec<Start>,
    tiles_per_task: usize,
    tasks_per_chunk: usize,
    bias: Option<Vec<f32>>,
    output: Output,
}

impl Linear {
    #[inline(always)]
    fn tile(&self, task: usize, which: usize) -> OutputTile {
        let tile = task % self.tasks_per_chunk + which * self.tasks_per_chunk;
        let gemm = self.starts.partition_point(|start| start.tile <= tile) - 1;
        let Start {
            tile: first,
            column,
        } = self.starts[gemm];
        let index = tile - first;
        let end = self.gemms[gemm].matrix().columns().min((index + 1) * TILE);
        OutputTile {
            gemm,
            index,
            columns: column + index * TILE..column + end,
        }
    }

    /// Another core has read the output last. If a store had to wait for it, so would the next task.
    #[inline(always)]
    fn prefetch_output(&self, tile: &OutputTile, tokens: &Range<usize>, count: usize) {
        for token in tokens.clone().take(MAX_PREFETCHED_TOKENS) {
            match &self.output {
                Output::Floats(buffer) => {
                    let start = token * buffer.width() + tile.columns.start;
                    buffer.prefetch_to_write(start..start + tile.columns.len());
                }
                Output::Activated(_, buffer) => {
                    let start = tile.columns.start / QUANT_BLOCK * count + token;
                    buffer.prefetch_to_write(start..start + 1);
                }
            }
        }
    }

    #[inline(always)]
    fn add_bias<S: Simd>(&self, s: S, tile: &OutputTile, sums: &mut [f32]) {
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
        tile: &OutputTile,
        tokens: Range<usize>,
        count: usize,
        sums: &mut [f32],
    ) {
        let (first, second) = sums.as_chunks_mut::<TILE>().0.split_at_mut(tokens.len());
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
                let start = tile.columns.start / QUANT_BLOCK * count;
                // SAFETY: passed on to the caller.
                let blocks = unsafe { buffer.values_mut(start + tokens.start..start + tokens.end) };
                // In separate loops, the long chains of operations overlap from token to token.
                for (token, values) in first.iter_mut().enumerate() {
                    let up = second.get(token).map_or(&[][..], |up| up);
                    activation.apply_from(s, tile.columns.start, &{ *values }, up, values);
                }
                for (values, block) in first.iter().zip(blocks) {
                    Q8Block::quantize(s, values, block);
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
        step.row_chunks(count, MAX_TOKENS_PER_TASK, self.tasks_per_chunk) * self.tasks_per_chunk
    }

    fn prefetch(&self, _: &Step, tasks: Range<usize>, part: usize) -> bool {
        let streams = self.tiles_per_task;
        let OutputTile { gemm, index, .. } = self.tile(tasks.start, part % streams);
        (self.gemms[gemm].matrix()).prefetch(index..index + tasks.len(), part / streams)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let count = step.batch.count(self.shape().rows);
        let chunks = step.row_chunks(count, MAX_TOKENS_PER_TASK, self.tasks_per_chunk);
        let tokens = even_part(count, task / self.tasks_per_chunk, chunks);
        let first_tile = self.tile(task, 0);
        self.prefetch_output(&first_tile, &tokens, count);
        let tile_sums = tokens.len() * TILE;
        with_scratch(self.tiles_per_task * tile_sums, |sums| {
            with_simd!(step.isa, |s| {
                for (which, sums) in sums.chunks_mut(tile_sums).enumerate() {
                    let tile = self.tile(task, which);
                    sums.fill(0.0);
                    let gemm = &self.gemms[tile.gemm];
                    // SAFETY: this operation writes only its output, which is none of its inputs.
                    unsafe { gemm.run(s, tile.index, &tokens, count, sums) };
                    self.add_bias(s, &tile, sums);
                }
                // SAFETY: no other task has both these tokens and these columns.
                unsafe { self.write(s, &first_tile, tokens.clone(), count, sums) };
            });
        });
    }
}
