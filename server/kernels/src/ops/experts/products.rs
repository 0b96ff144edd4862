//! The two projections of the chosen experts. Each gathers its inputs, and then multiplies.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::groups::Chunk;
use super::weights::{Form, Projection};
use super::{Layer, Workspace};
use crate::matrix::float::Strided;
use crate::matrix::integer::{self, Block, Inputs};
use crate::matrix::{Matrix, TILE};
use crate::ops::rowwise::RowFunction;
use crate::ops::{Step, TaskOp, even_part, with_scratch};
use crate::simd::{Simd, vectors, with_simd};

/// Enough that a thread which is done early finds something to take over.
const TASKS_PER_THREAD: usize = 16;

#[derive(Clone, Copy)]
pub enum Stage {
    Up,
    Down,
}

impl Stage {
    fn of<'a>(self, layer: &'a Layer, chunk: &Chunk) -> &'a Projection {
        let expert = &layer.experts.all[chunk.expert];
        match self {
            Self::Up => &expert.up,
            Self::Down => &expert.down,
        }
    }
}

/// Where a chunk keeps its inputs in one form: within its slots' rows of `floats` or of `blocks`.
///
/// Floats lie slot after slot, and blocks as [`Inputs`] describes.
fn place(workspace: &Workspace, chunk: &Chunk, form: &Form) -> Range<usize> {
    let row_width = if form.rounded {
        workspace.widths.blocks
    } else {
        workspace.widths.floats
    };
    let start = chunk.slots.start * row_width + form.offset * chunk.slots.len();
    start..start + form.width * chunk.slots.len()
}

/// Gives each slot its input, permuted and rounded as its expert reads it.
pub struct Gather(pub Arc<Layer>, pub Stage);

impl Gather {
    /// # Safety
    /// Nothing else may read or write this slot's inputs, or write what they are made from.
    #[inline(always)]
    unsafe fn fill<S: Simd>(
        &self,
        s: S,
        chunk: &Chunk,
        slot: usize,
        row: usize,
        spare: &mut [f32],
    ) {
        let Self(layer, stage) = self;
        let (workspace, projection) = (&*layer.workspace, stage.of(layer, chunk));
        let (activated, permuted) = spare.split_at_mut(projection.inputs);
        let input = match stage {
            // SAFETY: passed on to the caller.
            Stage::Up => unsafe { layer.input.row(row) },
            Stage::Down => {
                let expert = &layer.experts.all[chunk.expert];
                // SAFETY: passed on to the caller.
                let expanded = unsafe { &workspace.products.row(slot)[..expert.up.columns] };
                expert.activation.apply(s, [expanded], activated);
                activated
            }
        };
        let index = slot - chunk.slots.start;
        for form in &projection.forms {
            let mut values = input;
            if let Some(order) = &form.order {
                order.apply(s, [input], &mut permuted[..order.0.len()]);
                values = &permuted[..order.0.len()];
            }
            let start = place(workspace, chunk, form).start;
            if form.rounded {
                for (block, values) in values.as_chunks().0.iter().enumerate() {
                    let at = start + block * chunk.slots.len() + index;
                    // SAFETY: the block is one of this slot's inputs.
                    let output = unsafe { workspace.blocks.values_mut(at..at + 1) };
                    Block::quantize(s, values, &mut output[0]);
                }
            } else {
                let at = start + index * form.width;
                // SAFETY: the floats are this slot's inputs.
                unsafe { workspace.floats.values_mut(at..at + form.width) }.copy_from_slice(values);
            }
        }
    }
}

impl TaskOp for Gather {
    fn task_count(&self, step: &Step) -> usize {
        self.0.slots(step).min(step.threads * TASKS_PER_THREAD)
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let groups = self.0.workspace.groups();
        for slot in even_part(groups.slots.len(), task, self.task_count(step)) {
            let (row, chunk) = (groups.slots[slot].row, groups.slots[slot].chunk);
            let chunk = &groups.chunks[chunk];
            let projection = self.1.of(&self.0, chunk);
            let stored_rows = projection.matrices.iter().map(|(it, _)| it.inputs());
            with_scratch(
                projection.inputs + stored_rows.fold(0, usize::max),
                |spare| {
                    // SAFETY: no other task has this slot, and all write nothing but their inputs.
                    with_simd!(step.isa, |s| unsafe {
                        self.fill(s, chunk, slot, row, spare)
                    });
                },
            );
        }
    }
}

/// Multiplies each chunk's inputs by its expert.
pub struct Multiply(pub Arc<Layer>, pub Stage);

impl Multiply {
    /// `tiles` are counted through all the projection's matrices. `sums` has a tile for each slot.
    ///
    /// # Safety
    /// Nothing else may read or write these tiles of the chunk's products, or write its inputs.
    #[inline(always)]
    unsafe fn multiply<S: Simd>(&self, s: S, chunk: &Chunk, tiles: Range<usize>, sums: &mut [f32]) {
        let (workspace, projection) = (&*self.0.workspace, self.1.of(&self.0, chunk));
        let (mut first_tile, mut first_column) = (0, 0);
        for (matrix, form) in &projection.matrices {
            let form = &projection.forms[*form];
            let inputs = place(workspace, chunk, form);
            let end_tile = first_tile + matrix.columns().div_ceil(TILE);
            let end_column = first_column + matrix.columns();
            for tile in tiles.start.max(first_tile)..tiles.end.min(end_tile) {
                let tile = tile - first_tile;
                sums.fill(0.0);
                match &**matrix {
                    Matrix::Packed(matrix) if form.rounded => {
                        let inputs = Inputs {
                            // SAFETY: passed on to the caller.
                            blocks: unsafe { workspace.blocks.values(inputs.clone()) },
                            stride: chunk.slots.len(),
                        };
                        integer::multiply(s, matrix, tile, inputs, cast_slice_mut(sums));
                    }
                    matrix => {
                        // SAFETY: passed on to the caller.
                        let values = unsafe { workspace.floats.values(inputs.clone()) };
                        matrix.multiply_floats(s, tile, Strided::new(values, form.width), sums);
                    }
                }
                let start = first_column + tile * TILE;
                // SAFETY: passed on to the caller.
                unsafe { self.write(s, chunk, start..end_column.min(start + TILE), sums) };
            }
            (first_tile, first_column) = (end_tile, end_column);
        }
    }

    /// # Safety
    /// Nothing else may read or write these columns of the chunk's products.
    #[inline(always)]
    unsafe fn write<S: Simd>(&self, s: S, chunk: &Chunk, columns: Range<usize>, sums: &[f32]) {
        let (products, bias) = (&self.0.workspace.products, &self.1.of(&self.0, chunk).bias);
        for (slot, sums) in chunk.slots.clone().zip(sums.as_chunks::<TILE>().0) {
            let start = slot * products.width() + columns.start;
            // SAFETY: passed on to the caller.
            let output = unsafe { products.values_mut(start..start + columns.len()) };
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

impl TaskOp for Multiply {
    fn task_count(&self, step: &Step) -> usize {
        self.0.slots(step).min(1) * step.threads * TASKS_PER_THREAD
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let groups = self.0.workspace.groups();
        let tiles = |chunk: &Chunk| self.1.of(&self.0, chunk).tiles;
        for (chunk, tiles) in groups.share(task, self.task_count(step), tiles) {
            with_scratch(chunk.slots.len() * TILE, |sums| {
                // SAFETY: no other task has these tiles of the chunk, and all write only products.
                with_simd!(step.isa, |s| unsafe {
                    self.multiply(s, chunk, tiles, sums)
                });
            });
        }
    }
}
