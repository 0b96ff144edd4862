//! A quantized matrix, repacked once into tiles. Every code, scale and zero stays as stored.

use std::array::from_fn;
use std::ops::Range;

use super::bit_layout::{Line, WIDTHS, arrange, arrange_by_row, with_width};
use super::codebook::{Codebook, MAX_CODE_BITS};
use super::integer::GainCache;
use super::scales::{ScaleSource, Scales, Zeros, fit};
use super::stored::{Reader, UNKNOWN_KIND, Writer};
use super::streams::{HalfLine, store, stream_len};
use super::table::{TableShape, cut};
use super::{QUANT_BLOCK, TILE};
use crate::memory::{Weights, prefetch};
use crate::{Result, ensure};

/// Consecutive stored rows with one bit width, and one scale and zero point in each column.
#[derive(Clone, Copy)]
pub struct Group {
    pub rows: usize,
    pub bits: usize,
}

/// A matrix as the loaders deliver it. Tables are row-major, `columns` wide.
pub struct PackedSource<'a> {
    pub columns: usize,
    pub groups: &'a [Group],
    /// Each column is a little-endian bit stream, group after group.
    pub words: &'a [u32],
    pub scales: ScaleSource<'a>,
    /// Whether every group is one block, with a scale for each half.
    pub has_half_blocks: bool,
    pub values: ValueSource<'a>,
}

/// How a code and its scale make a weight.
#[derive(Clone, Copy)]
pub enum ValueSource<'a> {
    /// `(code - zero) * scale`. `None` means 2^(bits - 1) throughout.
    Zeros(Option<&'a [u8]>),
    /// `code * scale + offset`
    Offsets(ScaleSource<'a>),
    /// `values[code] * scale`. The integer GEMM rounds the values to multiples of `step`.
    Codebook { values: &'a [f32], step: f32 },
    /// `code * scale`, where the code is an FP8 number. The integer GEMM cannot take these.
    E4m3,
}

/// As [`ValueSource`].
pub(super) enum Values {
    Zeros(Zeros),
    Offsets(Scales),
    Codebook(Codebook),
    E4m3,
}

/// Consecutive groups of one bit width, which one call of a kernel covers.
pub(super) struct Run {
    pub bits: usize,
    pub groups: Range<usize>,
    pub blocks: Range<usize>,
    pub gains: GainCache,
    /// The run's lines in one tile, counted from the first run's.
    lines: Range<usize>,
    /// Its part of the matrix's streams.
    streams: Range<usize>,
}

impl Run {
    #[inline(always)]
    pub fn has_one_block_groups(&self) -> bool {
        self.groups.len() == self.blocks.len()
    }

    /// How many of the run's blocks are read before this `block` of the matrix, in `tile`.
    #[inline(always)]
    pub fn index_of(&self, tile: usize, block: usize) -> usize {
        tile * self.blocks.len() + block - self.blocks.start
    }
}

pub struct PackedMatrix {
    columns: usize,
    pub(super) runs: Vec<Run>,
    /// How many blocks each group has.
    pub(super) group_blocks: Vec<usize>,
    lines_per_tile: usize,
    /// The packed weights, as the streams of run after run. A run's blocks are read tile after tile.
    streams: Weights<HalfLine>,
    /// A row for each group, or two with half blocks. Offsets have the same rows.
    pub(super) scales: Scales,
    pub(super) has_half_blocks: bool,
    pub(super) values: Values,
}

impl PackedMatrix {
    pub fn new(source: &PackedSource) -> Result<Self> {
        let runs = runs(source.groups, source.columns)?;
        let lines_per_tile = runs.last().map_or(0, |run| run.lines.end);
        let (columns, has_half_blocks) = (source.columns, source.has_half_blocks);
        ensure(
            !source.words.is_empty() && source.words.len() == lines_per_tile * columns,
            "the groups must cover the packed words",
        )?;
        let shape = table_shape(source.groups, has_half_blocks, columns)?;
        let values = Values::new(source, shape)?;
        values.check(source.groups, has_half_blocks)?;

        let mut streams = Weights::zeroed(streams_len(&runs))?;
        for run in &runs {
            with_width!(run.bits, |BITS| {
                let arrange = match values {
                    Values::E4m3 => arrange_by_row::<BITS>,
                    _ => arrange::<BITS>,
                };
                let stored = &mut streams[run.streams.clone()];
                for (block, first) in run.blocks.clone().zip(run.lines.clone().step_by(BITS)) {
                    for tile in 0..columns.div_ceil(TILE) {
                        let words = from_fn(|i| cut(source.words, columns, first + i, tile));
                        store(stored, run.index_of(tile, block), &arrange(&words));
                    }
                }
            });
        }
        Ok(Self {
            columns,
            runs,
            group_blocks: source.groups.iter().map(|g| g.rows / QUANT_BLOCK).collect(),
            lines_per_tile,
            streams,
            scales: Scales::new(source.scales, shape)?,
            has_half_blocks,
            values,
        })
    }

    pub(super) fn save(&self, to: &mut Writer) -> Result<()> {
        let has_half_blocks = usize::from(self.has_half_blocks);
        to.numbers([self.columns, has_half_blocks, self.group_blocks.len()]);
        for run in &self.runs {
            for blocks in &self.group_blocks[run.groups.clone()] {
                to.numbers([blocks * QUANT_BLOCK, run.bits]);
            }
        }
        self.values.save(to)?;
        to.array(&self.streams)?;
        self.scales.save(to)
    }

    pub(super) fn restore(from: &mut Reader) -> Result<Self> {
        let (columns, has_half_blocks, count) = (from.size()?, from.flag()?, from.size()?);
        let groups = (0..count).map(|_| {
            let (rows, bits) = (from.size()?, from.size()?);
            Ok(Group { rows, bits })
        });
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let runs = runs(&groups, columns)?;
        let lines_per_tile = runs.last().map_or(0, |run| run.lines.end);
        let shape = table_shape(&groups, has_half_blocks, columns)?;
        let values = Values::restore(from, shape)?;
        values.check(&groups, has_half_blocks)?;
        let streams = from.array(&[streams_len(&runs)])?;
        Ok(Self {
            columns,
            runs,
            group_blocks: groups.iter().map(|g| g.rows / QUANT_BLOCK).collect(),
            lines_per_tile,
            streams,
            scales: Scales::restore(from, shape)?,
            has_half_blocks,
            values,
        })
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn blocks(&self) -> usize {
        self.runs.last().map_or(0, |run| run.blocks.end)
    }

    pub(super) fn takes_q8(&self) -> bool {
        !matches!(self.values, Values::E4m3)
    }

    #[inline(always)]
    pub(super) fn streams_of(&self, run: &Run) -> &[HalfLine] {
        &self.streams[run.streams.clone()]
    }

    pub(super) fn tile_bytes(&self) -> usize {
        self.lines_per_tile * size_of::<Line>()
    }

    /// Prefetches roughly those bytes of the weights, counted in the order of reading, and the
    /// scales and zero points for them.
    pub(super) fn prefetch(&self, bytes: Range<usize>) {
        let [first, end] =
            [bytes.start, bytes.end].map(|byte| byte * self.blocks() / self.tile_bytes());
        for index in first..end {
            let (tile, block) = (index / self.blocks(), index % self.blocks());
            let run = &self.runs[self.runs.partition_point(|run| run.blocks.end <= block)];
            let streams = self.streams_of(run);
            for stream in streams.chunks(streams.len() / (2 * run.bits)) {
                prefetch(&stream[run.index_of(tile, block)], 1);
            }
        }
        self.scales.prefetch(&bytes, self.tile_bytes());
        match &self.values {
            Values::Zeros(zeros) => zeros.prefetch(&bytes, self.tile_bytes()),
            Values::Offsets(offsets) => offsets.prefetch(&bytes, self.tile_bytes()),
            Values::Codebook(_) | Values::E4m3 => {}
        }
    }
}

impl Values {
    fn new(source: &PackedSource, shape: TableShape) -> Result<Self> {
        let mut widths = source.groups.iter().map(|group| group.bits);
        match source.values {
            ValueSource::Zeros(None) => Ok(Self::Zeros(Zeros::Midpoint)),
            ValueSource::Zeros(Some(table)) => {
                let mut rows = table.chunks(shape.columns).zip(widths);
                let in_range = rows.all(|(row, bits)| fit(row, bits));
                ensure(in_range, "zero points must fit their group's width")?;
                Zeros::new(table, shape).map(Self::Zeros)
            }
            ValueSource::Offsets(table) => Scales::new(table, shape).map(Self::Offsets),
            ValueSource::Codebook { values, step } => {
                let covers = widths.all(|bits| values.len() == 1 << bits);
                ensure(covers, "a codebook needs one value for each code")?;
                Codebook::new(values, step).map(Self::Codebook)
            }
            ValueSource::E4m3 => Ok(Self::E4m3),
        }
    }

    /// Refuses the groups for which no kernel takes these values.
    fn check(&self, groups: &[Group], has_half_blocks: bool) -> Result<()> {
        let mut widths = groups.iter().map(|group| group.bits);
        match self {
            Self::Zeros(Zeros::Midpoint) => Ok(()),
            Self::Zeros(_) => ensure(!has_half_blocks, "zero points need whole blocks"),
            Self::Offsets(_) => ensure(
                widths.all(|bits| bits < 8),
                "offsets need codes of fewer than 8 bits",
            ),
            Self::Codebook(_) => ensure(
                widths.all(|bits| bits <= MAX_CODE_BITS),
                "a codebook needs one value for each code",
            ),
            Self::E4m3 => ensure(widths.all(|bits| bits == 8), "FP8 codes have 8 bits"),
        }
    }

    fn save(&self, to: &mut Writer) -> Result<()> {
        match self {
            Self::Zeros(zeros) => zeros.save(to.kind(0))?,
            Self::Offsets(offsets) => offsets.save(to.kind(1))?,
            Self::Codebook(codebook) => codebook.save(to.kind(2)),
            Self::E4m3 => to.numbers([3]),
        }
        Ok(())
    }

    fn restore(from: &mut Reader, shape: TableShape) -> Result<Self> {
        match from.number()? {
            0 => Zeros::restore(from, shape).map(Self::Zeros),
            1 => Scales::restore(from, shape).map(Self::Offsets),
            2 => Codebook::restore(from).map(Self::Codebook),
            3 => Ok(Self::E4m3),
            _ => Err(UNKNOWN_KIND),
        }
    }
}

fn table_shape(groups: &[Group], has_half_blocks: bool, columns: usize) -> Result<TableShape> {
    ensure(
        !has_half_blocks || groups.iter().all(|group| group.rows == QUANT_BLOCK),
        "only groups of one block can have two scales",
    )?;
    let rows = groups.len() * (1 + usize::from(has_half_blocks));
    Ok(TableShape { rows, columns })
}

fn streams_len(runs: &[Run]) -> usize {
    runs.last().map_or(0, |run| run.streams.end)
}

fn runs(groups: &[Group], columns: usize) -> Result<Vec<Run>> {
    ensure(
        (groups.iter())
            .all(|g| WIDTHS.contains(&g.bits) && g.rows > 0 && g.rows % QUANT_BLOCK == 0),
        "groups must be whole blocks of a supported width",
    )?;
    let (mut group, mut block, mut line, mut stored) = (0, 0, 0, 0);
    let advance = |cursor: &mut usize, count: usize| {
        *cursor += count;
        *cursor - count..*cursor
    };
    let runs = groups.chunk_by(|a, b| a.bits == b.bits).map(|members| {
        let bits = members[0].bits;
        let blocks: usize = members.iter().map(|member| member.rows / QUANT_BLOCK).sum();
        Run {
            bits,
            groups: advance(&mut group, members.len()),
            blocks: advance(&mut block, blocks),
            gains: GainCache::default(),
            lines: advance(&mut line, blocks * bits),
            streams: advance(
                &mut stored,
                2 * bits * stream_len(blocks * columns.div_ceil(TILE)),
            ),
        }
    });
    Ok(runs.collect())
}
