//! LoRA: each row's adapter adds `x @ a @ b` to a projection's outputs.
//!
//! There are two GEMMs: shrink multiplies by `a`, and expand by `b`. Since `a` is only a few
//! columns wide, shrink is a split-K GEMM over fixed segments of the inputs, whose partial products
//! are added in order. Rows of the base model are never touched.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;

use super::{Checked, Op, Step, TaskOp, even_part, with_scratch};
use crate::buffer::{Buffer, Shape};
use crate::element::Dtype;
use crate::matrix::float::Strided;
use crate::matrix::{DenseMatrix, TILE};
use crate::simd::{Simd, math, with_simd};
use crate::{Result, ensure};

const SEGMENT_INPUTS: usize = 512;
const MAX_TILES_PER_TASK: usize = 8;
const MAX_ROWS_PER_TASK: usize = 48;

/// What one adapter adds to the outputs from `first_column` on.
pub struct LoraWeights<'a> {
    /// The adapter's id, counted from 1.
    pub adapter: usize,
    pub first_column: usize,
    pub rank: usize,
    /// The transpose of `a`: row-major [rank, inputs].
    pub a: &'a [f32],
    /// The transpose of `b`: row-major [columns, rank].
    pub b: &'a [f32],
}

/// One adapter's updates to a projection.
#[derive(Default)]
struct Adapter {
    /// Every `a` concatenated along the rank, and cut into segments of the inputs.
    segments: Vec<DenseMatrix>,
    expansions: Vec<Expansion>,
    /// Every tile of every `b`, as indices into `expansions` and into that matrix.
    tiles: Vec<(usize, usize)>,
}

struct Expansion {
    b: DenseMatrix,
    first_rank: usize,
    columns: Range<usize>,
}

impl Adapter {
    fn new(updates: &[&LoraWeights], inputs: usize) -> Result<Self> {
        let mut adapter = Self::default();
        if updates.is_empty() {
            return Ok(adapter);
        }
        for start in (0..inputs).step_by(SEGMENT_INPUTS) {
            let segment = start..inputs.min(start + SEGMENT_INPUTS);
            let ranks = updates.iter().flat_map(|update| update.a.chunks(inputs));
            let values: Vec<_> = ranks.map(|rank| &rank[segment.clone()]).collect();
            (adapter.segments).push(dense(&values.concat(), segment.len())?);
        }
        let mut first_rank = 0;
        for (index, update) in updates.iter().enumerate() {
            let b = dense(update.b, update.rank)?;
            let columns = update.first_column..update.first_column.saturating_add(b.columns());
            let apart = |other: &Expansion| {
                other.columns.end <= columns.start || columns.end <= other.columns.start
            };
            let disjoint = adapter.expansions.iter().all(apart);
            ensure(disjoint, "an adapter's updates must share no column")?;
            let tiles = 0..b.columns().div_ceil(TILE);
            adapter.tiles.extend(tiles.map(|tile| (index, tile)));
            adapter.expansions.push(Expansion {
                b,
                first_rank,
                columns,
            });
            first_rank += update.rank;
        }
        Ok(adapter)
    }

    /// The sum of the adapter's ranks, in whole tiles.
    fn rank_tiles(&self) -> usize {
        (self.segments.first()).map_or(0, |a| a.columns().div_ceil(TILE))
    }
}

fn dense(transposed: &[f32], inputs: usize) -> Result<DenseMatrix> {
    DenseMatrix::new(cast_slice(transposed), Dtype::Float32, inputs)
}

/// Every adapter's updates to one projection.
pub struct Lora {
    inputs: usize,
    /// Indexed by the adapter's id. The base model's entry is empty.
    adapters: Vec<Adapter>,
}

impl Lora {
    pub fn new(updates: &[LoraWeights]) -> Result<Self> {
        let inputs = updates.first().map_or(0, |it| it.a.len() / it.rank.max(1));
        let fits =
            |it: &LoraWeights| it.adapter > 0 && it.rank > 0 && it.a.len() == it.rank * inputs;
        ensure(
            inputs > 0 && updates.iter().all(fits),
            "updates need an adapter from 1 on, a rank, and the same inputs",
        )?;
        let last = updates.iter().map(|it| it.adapter).fold(0, usize::max);
        let adapters = (0..=last).map(|number| {
            let own: Vec<_> = updates.iter().filter(|it| it.adapter == number).collect();
            Adapter::new(&own, inputs)
        });
        Ok(Self {
            inputs,
            adapters: adapters.collect::<Result<_>>()?,
        })
    }

    /// How many values a row needs for its split-K partial products.
    pub fn partials_width(&self) -> usize {
        self.max_of(|adapter| adapter.segments.len() * adapter.rank_tiles() * TILE)
    }

    fn max_of(&self, count: impl Fn(&Adapter) -> usize) -> usize {
        self.adapters.iter().map(count).fold(0, usize::max)
    }
}

/// Returns shrink and expand, to run in order, which add to `output`. `adapters` has each row's id.
pub fn add_lora(
    weights: Arc<Lora>,
    input: Buffer,
    adapters: Buffer,
    partials: Buffer,
    output: Buffer,
) -> Result<[Op; 2]> {
    let columns = weights.max_of(|adapter| {
        let ends = adapter.expansions.iter().map(|it| it.columns.end);
        ends.fold(0, usize::max)
    });
    let read = [&input, &adapters];
    ensure(
        (read.iter()).all(|it| partials.can_be_output_for(it) && output.can_be_output_for(it))
            && output.can_be_output_for(&partials)
            && read.map(Buffer::width) == [weights.inputs, 1]
            && partials.width() == weights.partials_width()
            && output.width() >= columns,
        "the buffers do not fit the adapters",
    )?;
    let segments = weights.inputs.div_ceil(SEGMENT_INPUTS);
    let tiles = weights.max_of(|adapter| adapter.tiles.len());
    let operands = Arc::new(Operands {
        weights,
        input,
        adapters,
        partials,
        output,
    });
    let stages = [(LoraStage::Shrink, segments), (LoraStage::Expand, tiles)];
    Ok(stages.map(|(stage, units)| {
        Op::Tasks(Arc::new(LoraGemm {
            operands: operands.clone(),
            stage,
            units,
        }))
    }))
}

struct Operands {
    weights: Arc<Lora>,
    input: Buffer,
    adapters: Buffer,
    /// For each row, [segments, rank tiles, `TILE`].
    partials: Buffer,
    output: Buffer,
}

impl Operands {
    /// Multiplies one segment of the inputs of `rows` by `a`.
    ///
    /// # Safety
    /// Nothing else may read or write this segment of the rows' partials, or write the input.
    #[inline(always)]
    unsafe fn shrink<S: Simd>(
        &self,
        s: S,
        adapter: &Adapter,
        rows: Range<usize>,
        segment: usize,
        sums: &mut [f32],
    ) {
        let stride = self.input.width();
        // SAFETY: passed on to the caller.
        let values = unsafe { self.input.values(rows.start * stride..rows.end * stride) };
        let inputs = Strided::new(values, stride).skip(segment * SEGMENT_INPUTS);
        for tile in 0..adapter.rank_tiles() {
            sums.fill(0.0);
            adapter.segments[segment].gemm(s, tile, inputs, sums);
            for (row, sums) in rows.clone().zip(sums.as_chunks::<TILE>().0) {
                let at =
                    row * self.partials.width() + (segment * adapter.rank_tiles() + tile) * TILE;
                // SAFETY: passed on to the caller.
                unsafe { self.partials.values_mut(at..at + TILE) }.copy_from_slice(sums);
            }
        }
    }

    /// Adds up the partials of `rows` in `ranks`, and adds their product with `tiles` of `b`.
    ///
    /// # Safety
    /// Nothing else may read or write these tiles of the rows' output, or write the partials.
    #[inline(always)]
    unsafe fn expand<S: Simd>(
        &self,
        s: S,
        adapter: &Adapter,
        rows: Range<usize>,
        tiles: Range<usize>,
        (sums, ranks): (&mut [f32], &mut [f32]),
    ) {
        let width = adapter.rank_tiles() * TILE;
        ranks.fill(0.0);
        for (row, ranks) in rows.clone().zip(ranks.chunks_mut(width)) {
            // SAFETY: passed on to the caller.
            let partials = unsafe { self.partials.row(row) };
            for partial in partials.chunks(width).take(adapter.segments.len()) {
                math::add_scaled(s, partial, 1.0, ranks);
            }
        }
        for &(expansion, tile) in &adapter.tiles[tiles] {
            let Expansion {
                b,
                first_rank,
                columns,
            } = &adapter.expansions[expansion];
            sums.fill(0.0);
            b.gemm(
                s,
                tile,
                Strided::new(&*ranks, width).skip(*first_rank),
                sums,
            );
            let first = columns.start + tile * TILE;
            let count = TILE.min(columns.end - first);
            for (row, sums) in rows.clone().zip(sums.as_chunks::<TILE>().0) {
                let at = row * self.output.width() + first;
                // SAFETY: passed on to the caller.
                let output = unsafe { self.output.values_mut(at..at + count) };
                math::add_scaled(s, sums, 1.0, output);
            }
        }
    }
}

enum LoraStage {
    Shrink,
    Expand,
}

/// Shrink or expand. For one chunk of the rows, a task is a segment of `a`, or some tiles of `b`.
struct LoraGemm {
    operands: Arc<Operands>,
    stage: LoraStage,
    /// The number of segments, or the most tiles that an adapter has.
    units: usize,
}

impl LoraGemm {
    /// The number of chunks of rows, and of tasks for each.
    fn grid(&self, step: &Step) -> (usize, usize) {
        let count = step.batch.count(self.shape().rows);
        let chunks = step.row_chunks(count, MAX_ROWS_PER_TASK, self.units);
        let fewest = match self.stage {
            LoraStage::Shrink => self.units,
            LoraStage::Expand => self.units.div_ceil(MAX_TILES_PER_TASK),
        };
        (chunks, step.pieces_wanted(chunks).clamp(fewest, self.units))
    }
}

impl Checked for LoraGemm {
    fn shape(&self) -> Shape {
        self.operands.output.shape()
    }
}

impl TaskOp for LoraGemm {
    fn task_count(&self, step: &Step) -> usize {
        let (chunks, parts) = self.grid(step);
        usize::from(step.batch.has_adapters()) * chunks * parts
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let (chunks, parts) = self.grid(step);
        let (operands, part) = (&*self.operands, task % parts);
        let chunk = even_part(step.batch.count(self.shape().rows), task / parts, chunks);
        let mut next = chunk.start;
        // SAFETY: this operation writes only the partials or the output, which are other buffers.
        for run in unsafe { operands.adapters.values(chunk) }.chunk_by(f32::eq) {
            let rows = next..next + run.len();
            next = rows.end;
            let adapter = operands.weights.adapters.get(run[0] as usize);
            let Some(adapter) = adapter.filter(|adapter| !adapter.tiles.is_empty()) else {
                continue;
            };
            with_scratch((1 + adapter.rank_tiles()) * run.len() * TILE, |scratch| {
                let (sums, ranks) = scratch.split_at_mut(run.len() * TILE);
                with_simd!(step.isa, |s| match self.stage {
                    // SAFETY: no other task has both these rows and this segment.
                    LoraStage::Shrink => unsafe { operands.shrink(s, adapter, rows, part, sums) },
                    LoraStage::Expand => {
                        let tiles = even_part(adapter.tiles.len(), part, parts);
                        // SAFETY: no other task has both these rows and these tiles, and an
                        // adapter's tiles share no column.
                        unsafe { operands.expand(s, adapter, rows, tiles, (sums, ranks)) };
                    }
                });
            });
        }
    }
}
