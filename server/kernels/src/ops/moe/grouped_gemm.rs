//! The up and down projections of the selected experts. Each is a gather and a grouped GEMM.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::sort::Chunk;
use super::weights::{InputFormat, Projection};
use super::{MoeLayer, MoeWorkspace};
use crate::matrix::float::Strided;
use crate::matrix::q8::{Q8Block, Q8Inputs};
use crate::matrix::{TILE, tiles_at_once};
use crate::ops::elementwise::RowFunction;
use crate::ops::{Step, TaskOp, even_part, with_scratch};
use crate::simd::{Simd, vectors, with_simd};

/// There are enough tasks that a thread which finishes early finds some to steal.
const TASKS_PER_THREAD: usize = 16;

#[derive(Clone, Copy)]
pub enum Stage {
    Up,
    Down,
}

impl Stage {
    fn of<'a>(self, layer: &'a MoeLayer, chunk: &Chunk) -> &'a Projection {
        let expert = &layer.weights.experts[chunk.expert];
        match self {
            Self::Up => &expert.up,
            Self::Down => &expert.down,
        }
    }
}

/// Where a chunk keeps its inputs in one format: within its pairs' rows of `floats` or of `blocks`.
///
/// Floats lie pair after pair, and blocks as [`Q8Inputs`] describes.
fn input_range(workspace: &MoeWorkspace, chunk: &Chunk, format: &InputFormat) -> Range<usize> {
    let row_width = if format.quantized {
        workspace.widths.blocks
    } else {
        workspace.widths.floats
    };
    let start = chunk.pairs.start * row_width + format.offset * chunk.pairs.len();
    start..start + format.width * chunk.pairs.len()
}

/// Gives each pair its input, transformed and quantized as its expert reads it.
pub struct Gather(pub Arc<MoeLayer>, pub Stage);

impl Gather {
    /// # Safety
    /// Nothing else may read or write this pair's inputs, or write what they are made from.
    #[inline(always)]
    unsafe fn fill<S: Simd>(
        &self,
        s: S,
        chunk: &Chunk,
        pair: usize,
        row: usize,
        spare: &mut [f32],
    ) {
        let Self(layer, stage) = self;
        let (workspace, projection) = (&*layer.workspace, stage.of(layer, chunk));
        let (activated, spare) = spare.split_at_mut(projection.inputs);
        let input = match stage {
            // SAFETY: passed on to the caller.
            Stage::Up => unsafe { layer.input.row(row) },
            Stage::Down => {
                let expert = &layer.weights.experts[chunk.expert];
                // SAFETY: passed on to the caller.
                let expanded = expert
                    .up
                    .finish(s, unsafe { workspace.outputs.row(pair) }, spare);
                expert.activation.apply(s, [expanded], activated);
                activated
            }
        };
        let index = pair - chunk.pairs.start;
        for format in &projection.formats {
            let mut values = input;
            if let Some(transform) = &format.transform {
                let transformed = &mut spare[..format.stored_rows];
                transform.apply(s, [input], transformed);
                values = transformed;
            }
            let start = input_range(workspace, chunk, format).start;
            if format.quantized {
                for (block, values) in values.as_chunks().0.iter().enumerate() {
                    let at = start + block * chunk.pairs.len() + index;
                    // SAFETY: the block is one of this pair's inputs.
                    let output = unsafe { workspace.blocks.values_mut(at..at + 1) };
                    Q8Block::quantize(s, values, &mut output[0]);
                }
            } else {
                let at = start + index * format.width;
                // SAFETY: the floats are this pair's inputs.
                unsafe { workspace.floats.values_mut(at..at + format.width) }
                    .copy_from_slice(values);
            }
        }
    }
}

impl TaskOp for Gather {
    fn task_count(&self, step: &Step) -> usize {
        self.0.pairs(step).min(step.threads * TASKS_PER_THREAD)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        // SAFETY: only tasks of this operation run meanwhile.
        let sorted = unsafe { self.0.workspace.sorted() };
        for pair in even_part(sorted.pairs.len(), task, self.task_count(step)) {
            let (row, chunk) = (sorted.pairs[pair].row, sorted.pairs[pair].chunk);
            let chunk = &sorted.chunks[chunk];
            let projection = self.1.of(&self.0, chunk);
            let stored_rows = projection.matrices.iter().map(|(it, _)| it.inputs());
            // After the activation's output, the space holds first the gate's and up's finished
            // outputs, and then a transformed input.
            with_scratch(
                projection.inputs + stored_rows.fold(2 * projection.inputs, usize::max),
                |spare| {
                    // SAFETY: no other task has this pair, and all write nothing but their inputs.
                    with_simd!(step.isa, |s| unsafe {
                        self.fill(s, chunk, pair, row, spare)
                    });
                },
            );
        }
    }
}

/// Multiplies each chunk's inputs by its expert.
pub struct GroupedGemm(pub Arc<MoeLayer>, pub Stage);

impl GroupedGemm {
    /// `tiles` are numbered across all the projection's matrices. `sums` has room for the tiles
    /// that are multiplied at once, with a row for each pair.
    ///
    /// # Safety
    /// Nothing else may read or write these tiles of the chunk's output, or write its inputs.
    #[inline(always)]
    unsafe fn run_tiles<S: Simd>(
        &self,
        s: S,
        chunk: &Chunk,
        tiles: Range<usize>,
        sums: &mut [f32],
    ) {
        let (workspace, projection) = (&*self.0.workspace, self.1.of(&self.0, chunk));
        let tile_sums = chunk.pairs.len() * TILE;
        let (mut first_tile, mut first_column) = (0, 0);
        for (matrix, format) in &projection.matrices {
            let format = &projection.formats[*format];
            let inputs = input_range(workspace, chunk, format);
            let end_tile = first_tile + matrix.columns().div_ceil(TILE);
            let end_column = first_column + matrix.columns();
            let (at_once, end) = (sums.len() / tile_sums, tiles.end.min(end_tile));
            for start in (tiles.start.max(first_tile)..end).step_by(at_once) {
                let tiles = start - first_tile..end.min(start + at_once) - first_tile;
                let sums = &mut sums[..tiles.len() * tile_sums];
                sums.fill(0.0);
                if format.quantized {
                    let inputs = Q8Inputs {
                        // SAFETY: passed on to the caller.
                        blocks: unsafe { workspace.blocks.values(inputs.clone()) },
                        stride: chunk.pairs.len(),
                    };
                    matrix.gemm_q8(s, tiles.clone(), inputs, cast_slice_mut(sums));
                } else {
                    // SAFETY: passed on to the caller.
                    let values = unsafe { workspace.floats.values(inputs.clone()) };
                    matrix.gemm_f32(s, tiles.clone(), Strided::new(values, format.width), sums);
                }
                for (tile, sums) in tiles.zip(sums.chunks(tile_sums)) {
                    let start = first_column + tile * TILE;
                    // SAFETY: passed on to the caller.
                    unsafe { self.write(s, chunk, start..end_column.min(start + TILE), sums) };
                }
            }
            (first_tile, first_column) = (end_tile, end_column);
        }
    }

    /// # Safety
    /// Nothing else may read or write these columns of the chunk's output.
    #[inline(always)]
    unsafe fn write<S: Simd>(&self, s: S, chunk: &Chunk, columns: Range<usize>, sums: &[f32]) {
        let (outputs, bias) = (&self.0.workspace.outputs, &self.1.of(&self.0, chunk).bias);
        for (pair, sums) in chunk.pairs.clone().zip(sums.as_chunks::<TILE>().0) {
            let start = pair * outputs.width() + columns.start;
            // SAFETY: passed on to the caller.
            let output = unsafe { outputs.values_mut(start..start + columns.len()) };
            for at in vectors::<S>(output.len()) {
                let mut value = s.load(&sums[at..]);
                if let Some(bias) = bias {
                    value = s.add(value, s.load_at(&bias[columns.clone()], at, 0.0));
                }
                s.store_at(output, at, value);
            }
        }
    }
}

impl TaskOp for GroupedGemm {
    fn task_count(&self, step: &Step) -> usize {
        self.0.pairs(step).min(1) * step.threads * TASKS_PER_THREAD
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        // SAFETY: only tasks of this operation run meanwhile.
        let sorted = unsafe { self.0.workspace.sorted() };
        let tiles = |chunk: &Chunk| self.1.of(&self.0, chunk).tiles;
        for (chunk, tiles) in sorted.share(task, self.task_count(step), tiles) {
            let pairs = chunk.pairs.len();
            with_scratch(tiles_at_once(pairs) * pairs * TILE, |sums| {
                // SAFETY: no other task has these tiles of the chunk, and all write only outputs.
                with_simd!(step.isa, |s| unsafe {
                    self.run_tiles(s, chunk, tiles, sums)
                });
            });
        }
    }
}
