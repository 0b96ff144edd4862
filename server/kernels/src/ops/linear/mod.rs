//! Linear layers: one or more GEMMs whose outputs are concatenated.

mod gemm;
mod output;

use std::ops::Range;
use std::sync::Arc;

pub use self::gemm::Gemm;
pub use self::output::Output;
use self::output::Region;
use super::elementwise::RowFunction;
use super::{Checked, Op, Step, TaskOp, even_part, with_scratch};
use crate::buffer::Shape;
use crate::matrix::{QUANT_BLOCK, TILE, tiles_at_once};
use crate::simd::{Simd, vectors, with_simd};
use crate::{Result, ensure};

/// The most tokens in one task. Their sums for a tile must stay in the L1 cache.
pub(super) const MAX_TOKENS_PER_TASK: usize = 128;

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

/// Neighbouring tiles of one GEMM.
struct Tiles<'a> {
    gemm: &'a Gemm,
    /// Their indices within the matrix.
    indices: Range<usize>,
    /// Their columns in the concatenated output.
    columns: Range<usize>,
}

impl Tiles<'_> {
    #[inline(always)]
    fn columns_of(&self, tile: usize) -> Range<usize> {
        let start = self.columns.start + tile * TILE;
        start..self.columns.end.min(start + TILE)
    }
}

/// A task computes one tile of the output for one chunk of the tokens.
struct Linear {
    gemms: Vec<Gemm>,
    starts: Vec<Start>,
    tasks_per_chunk: usize,
    bias: Option<Vec<f32>>,
    output: Output,
}

impl Linear {
    /// One operand of the output's `tiles`, or of as many of them as its first GEMM has.
    #[inline(always)]
    fn operand(&self, tiles: &Range<usize>, operand: usize) -> Tiles<'_> {
        let tile = tiles.start + operand * self.tasks_per_chunk;
        let index = self.starts.partition_point(|start| start.tile <= tile) - 1;
        let (gemm, start) = (&self.gemms[index], &self.starts[index]);
        let first = tile - start.tile;
        let end = gemm.matrix().columns().min((first + tiles.len()) * TILE);
        Tiles {
            gemm,
            indices: first..end.div_ceil(TILE),
            columns: start.column + first * TILE..start.column + end,
        }
    }

    /// Computes the first few of the output's `tiles` for `tokens` out of `count`, and returns how
    /// many. `scratch` has room for [`tiles_at_once`] of each operand.
    ///
    /// # Safety
    /// Nothing else may read or write that part of the output meanwhile, or write the inputs.
    #[inline(always)]
    unsafe fn run_some<S: Simd>(
        &self,
        s: S,
        tiles: &Range<usize>,
        tokens: &Range<usize>,
        count: usize,
        scratch: &mut [f32],
    ) -> usize {
        let operands = self.output.operands();
        let mut tiles = tiles.start..tiles.end.min(tiles.start + tiles_at_once(tokens.len()));
        for operand in 0..operands {
            tiles.end = tiles.start + self.operand(&tiles, operand).indices.len();
        }
        let output = self.operand(&tiles, 0);
        let region = |columns| Region {
            columns,
            tokens,
            count,
        };
        self.output.prefetch(region(output.columns.clone()));

        let rows = tiles.len() * tokens.len();
        let sums = &mut scratch[..operands * rows * TILE];
        sums.fill(0.0);
        for (operand, sums) in sums.chunks_mut(rows * TILE).enumerate() {
            let tiles = self.operand(&tiles, operand);
            // SAFETY: passed on to the caller.
            unsafe { (tiles.gemm).run(s, tiles.indices.clone(), tokens, count, sums) };
            self.add_bias(s, &tiles, tokens.len(), sums);
        }

        let (sums, up) = sums.as_chunks_mut().0.split_at_mut(rows);
        let mut up = up.chunks(tokens.len());
        for (tile, sums) in sums.chunks_mut(tokens.len()).enumerate() {
            let (region, up) = (region(output.columns_of(tile)), up.next());
            // SAFETY: passed on to the caller.
            unsafe { self.output.write(s, region, sums, up.unwrap_or_default()) };
        }
        tiles.len()
    }

    #[inline(always)]
    fn add_bias<S: Simd>(&self, s: S, tiles: &Tiles, tokens: usize, sums: &mut [f32]) {
        let Some(bias) = &self.bias else { return };
        for (tile, sums) in sums.chunks_mut(tokens * TILE).enumerate() {
            let bias = &bias[tiles.columns_of(tile)];
            for sums in sums.as_chunks_mut::<TILE>().0 {
                for at in vectors::<S>(bias.len()) {
                    let value = s.add(s.load(&sums[at..]), s.load_at(bias, at, 0.0));
                    s.store(&mut sums[at..], value);
                }
            }
        }
    }
}

impl Checked for Linear {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl TaskOp for Linear {
    fn task_count(&self, step: &Step) -> usize {
        let count = step.batch.count(self.shape().rows);
        step.row_chunks(count, MAX_TOKENS_PER_TASK, self.tasks_per_chunk) * self.tasks_per_chunk
    }

    fn prefetch(&self, _: &Step, tasks: Range<usize>, part: usize) -> bool {
        let (first, operands) = (tasks.start % self.tasks_per_chunk, self.output.operands());
        let tiles = self.operand(&(first..first + tasks.len()), part % operands);
        tiles.gemm.matrix().prefetch(tiles.indices, part / operands)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.run_all(step, task..task + 1) };
    }

    unsafe fn run_all(&self, step: &Step, mut tasks: Range<usize>) {
        let (count, per_chunk) = (step.batch.count(self.shape().rows), self.tasks_per_chunk);
        let chunks = step.row_chunks(count, MAX_TOKENS_PER_TASK, per_chunk);
        while !tasks.is_empty() {
            let (chunk, first) = (tasks.start / per_chunk, tasks.start % per_chunk);
            let tiles = first..per_chunk.min(first + tasks.len());
            let tokens = even_part(count, chunk, chunks);
            let rows = self.output.operands() * tiles_at_once(tokens.len()) * tokens.len();
            tasks.start += with_scratch(rows * TILE, |scratch| {
                // SAFETY: no other task has both these tokens and these tiles, and the output is
                // none of the inputs.
                with_simd!(step.isa, |s| unsafe {
                    self.run_some(s, &tiles, &tokens, count, scratch)
                })
            });
        }
    }
}
