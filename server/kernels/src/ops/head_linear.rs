//! A matrix for each head of a row, as latent attention uses to enter and leave the latent space.

use std::ops::Range;
use std::sync::Arc;

use super::linear::MAX_TOKENS_PER_TASK;
use super::{Checked, Op, Step, TaskOp, even_part, with_scratch};
use crate::buffer::{Buffer, Shape};
use crate::matrix::float::Strided;
use crate::matrix::{Matrix, TILE};
use crate::simd::with_simd;
use crate::{Result, ensure};

/// A head has `passed` elements before its matrix's inputs, which are copied before its outputs.
pub fn head_linear(
    matrices: Vec<Arc<Matrix>>,
    passed: usize,
    input: Buffer,
    output: Buffer,
) -> Result<Op> {
    let fits = |matrix: &Arc<Matrix>| {
        input.width() == matrices.len() * (passed + matrix.inputs())
            && output.width() == matrices.len() * (passed + matrix.columns())
    };
    ensure(
        !matrices.is_empty() && matrices.iter().all(fits) && output.can_be_output_for(&input),
        "the buffers do not fit the heads' matrices",
    )?;
    Ok(Op::Tasks(Arc::new(HeadLinear {
        matrices,
        passed,
        input,
        output,
    })))
}

/// A task computes some tiles of one head, for one chunk of the tokens.
struct HeadLinear {
    matrices: Vec<Arc<Matrix>>,
    passed: usize,
    input: Buffer,
    output: Buffer,
}

impl HeadLinear {
    fn tiles(&self) -> usize {
        self.matrices[0].columns().div_ceil(TILE)
    }

    /// The number of chunks of tokens, and of tasks for each chunk and head.
    fn grid(&self, step: &Step) -> (usize, usize) {
        let (count, heads) = (step.batch.count(self.shape().rows), self.matrices.len());
        let chunks = step.row_chunks(count, MAX_TOKENS_PER_TASK, heads * self.tiles());
        (chunks, step.pieces_wanted(chunks * heads).min(self.tiles()))
    }

    /// A task's rows, head and tiles.
    fn task(&self, step: &Step, task: usize) -> (Range<usize>, usize, Range<usize>) {
        let ((chunks, pieces), heads) = (self.grid(step), self.matrices.len());
        let count = step.batch.count(self.shape().rows);
        let rows = even_part(count, task / (pieces * heads), chunks);
        let tiles = even_part(self.tiles(), task % pieces, pieces);
        (rows, task / pieces % heads, tiles)
    }

    /// Writes `values` into one head of a row, from element `first` on.
    ///
    /// # Safety
    /// Nothing else may read or write those elements meanwhile.
    unsafe fn write(&self, row: usize, head: usize, first: usize, values: &[f32]) {
        let head_width = self.output.width() / self.matrices.len();
        let start = row * self.output.width() + head * head_width + first;
        let len = values.len().min(head_width - first);
        // SAFETY: passed on to the caller.
        unsafe { self.output.values_mut(start..start + len) }.copy_from_slice(&values[..len]);
    }
}

impl Checked for HeadLinear {
    fn shape(&self) -> Shape {
        self.output.shape()
    }
}

impl TaskOp for HeadLinear {
    fn task_count(&self, step: &Step) -> usize {
        let (chunks, pieces) = self.grid(step);
        chunks * self.matrices.len() * pieces
    }

    fn prefetch(&self, step: &Step, tasks: Range<usize>, part: usize) -> bool {
        let (_, head, tiles) = self.task(step, tasks.start);
        self.matrices[head].prefetch(tiles, part)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let (rows, head, tiles) = self.task(step, task);
        let (heads, stride) = (self.matrices.len(), self.input.width());
        let start = rows.start * stride + head * (stride / heads);
        // SAFETY: this operation writes only its output, which is not its input.
        let input = unsafe { self.input.values(start..rows.end * stride) };
        if tiles.start == 0 {
            for (row, values) in rows.clone().zip(input.chunks(stride)) {
                // SAFETY: no other task has this row, this head and its first tile.
                unsafe { self.write(row, head, 0, &values[..self.passed]) };
            }
        }
        with_scratch(rows.len() * TILE, |sums| {
            let (matrix, inputs) = (&self.matrices[head], Strided::new(input, stride));
            for tile in tiles {
                sums.fill(0.0);
                let inputs = inputs.skip(self.passed);
                with_simd!(step.isa, |s| matrix.gemm_f32(
                    s,
                    tile..tile + 1,
                    inputs,
                    sums
                ));
                for (row, sums) in rows.clone().zip(sums.chunks(TILE)) {
                    // SAFETY: no other task has this row, this head and this tile.
                    unsafe { self.write(row, head, self.passed + tile * TILE, sums) };
                }
            }
        });
    }
}
