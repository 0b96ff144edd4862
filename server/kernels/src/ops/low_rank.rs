//! LoRA: each row's adapter adds `x @ a @ b` to a projection's outputs.
//!
//! `a` is only a few columns wide, so threads share it by segments of its inputs, at fixed places.
//! Their partial products are added in order. Rows of the base model are never touched.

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
const TILES_PER_TASK: usize = 8;
const MAX_ROWS_PER_TASK: usize = 48;

/// What one adapter adds to the outputs from `first_column` on.
pub struct Update<'a> {
    /// Counted from 1.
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
    /// Every `a` side by side, cut into segments.
    segments: Vec<DenseMatrix>,
    expansions: Vec<Expansion>,
    /// Each tile of each expansion, as their two indices.
    tiles: Vec<(usize, usize)>,
}

struct Expansion {
    b: DenseMatrix,
    first_rank: usize,
    columns: Range<usize>,
}

impl Adapter {
    fn new(updates: &[&Update], inputs: usize) -> Result<Self> {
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

    /// The sum of its ranks, in whole tiles.
    fn rank_tiles(&self) -> usize {
        (self.segments.first()).map_or(0, |a| a.columns().div_ceil(TILE))
    }
}

fn dense(transposed: &[f32], inputs: usize) -> Result<DenseMatrix> {
    DenseMatrix::new(cast_slice(transposed), Dtype::Float32, inputs)
}

/// Every adapter's updates to one projection.
pub struct LowRank {
    inputs: usize,
    /// By their number. The base model's is empty.
    adapters: Vec<Adapter>,
}

impl LowRank {
    pub fn new(updates: &[Update]) -> Result<Self> {
        let inputs = updates.first().map_or(0, |it| it.a.len() / it.rank.max(1));
        let fits = |it: &Update| it.adapter > 0 && it.rank > 0 && it.a.len() == it.rank * inputs;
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

    /// The values that a row needs for its partial products.
    pub fn partials_width(&self) -> usize {
        self.most(|adapter| adapter.segments.len() * adapter.rank_tiles() * TILE)
    }

    fn most(&self, count: impl Fn(&Adapter) -> usize) -> usize {
        self.adapters.iter().map(count).fold(0, usize::max)
    }
}

/// Two operations, to run in turn, that add to `output`. `adapters` has each row's number.
pub fn update(
    weights: Arc<LowRank>,
    input: Buffer,
    adapters: Buffer,
    partials: Buffer,
    output: Buffer,
) -> Result<[Op; 2]> {
    let columns = weights.most(|adapter| {
        let ends = adapter.expansions.iter().map(|it| it.columns.end);
        ends.fold(0, usize::max)
    });
    let read = [&input, &adapters];
    ensure(
        (read.iter()).all(|it| partials.can_follow(it) && output.can_follow(it))
            && output.can_follow(&partials)
            && read.map(Buffer::width) == [weights.inputs, 1]
            && partials.width() == weights.partials_width()
            && output.width() >= columns,
        "the buffers do not fit the adapters",
    )?;
    let segments = weights.inputs.div_ceil(SEGMENT_INPUTS);
    let tile_groups = (weights.most(|adapter| adapter.tiles.len())).div_ceil(TILES_PER_TASK);
    let operands = Arc::new(Operands {
        weights,
        input,
        adapters,
        partials,
        output,
    });
    let halves = [(Factor::A, segments), (Factor::B, tile_groups)];
    Ok(halves.map(|(factor, pieces)| {
        Op::Tasks(Arc::new(Half {
            operands: operands.clone(),
            factor,
            pieces,
        }))
    }))
}

struct Operands {
    weights: Arc<LowRank>,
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
            adapter.segments[segment].multiply(s, tile, inputs, sums);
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
            b.multiply(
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

enum Factor {
    A,
    B,
}

/// The product with one factor. A task is one of its `pieces` for one chunk of the rows.
struct Half {
    operands: Arc<Operands>,
    factor: Factor,
    pieces: usize,
}

impl Checked for Half {
    fn shape(&self) -> Shape {
        self.operands.output.shape()
    }
}

impl TaskOp for Half {
    fn task_count(&self, step: &Step) -> usize {
        let chunks = (step.batch.count(self.shape().rows)).div_ceil(MAX_ROWS_PER_TASK);
        usize::from(step.batch.has_adapters()) * chunks * self.pieces
    }

    unsafe fn run(&self, step: &Step, task: usize) {
        let (operands, piece) = (&*self.operands, task % self.pieces);
        let count = step.batch.count(self.shape().rows);
        let chunk = even_part(count, task / self.pieces, count.div_ceil(MAX_ROWS_PER_TASK));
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
                with_simd!(step.isa, |s| match self.factor {
                    // SAFETY: no other task has both these rows and this segment.
                    Factor::A => unsafe { operands.shrink(s, adapter, rows, piece, sums) },
                    Factor::B => {
                        let tiles = even_part(adapter.tiles.len(), piece, self.pieces);
                        // SAFETY: no other task has both these rows and these tiles, and an
                        // adapter's tiles share no column.
                        unsafe { operands.expand(s, adapter, rows, tiles, (sums, ranks)) };
                    }
                });
            });
        }
    }
}
