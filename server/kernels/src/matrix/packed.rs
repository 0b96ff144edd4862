//! A quantized matrix, repacked once into tiles. Every integer, scale and zero stays as stored.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::bit_layout::{Line, WIDTHS, arrange, with_width};
use super::{QUANT_BLOCK, TILE};
use crate::memory::{Weights, prefetch};
use crate::simd::Simd;
use crate::{Result, ensure};

/// How many groups ahead scales and zero points are prefetched.
const ENTRIES_AHEAD: usize = 16;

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
    /// `None` means 2^(bits - 1) throughout.
    pub zeros: Option<&'a [u8]>,
}

pub enum ScaleSource<'a> {
    /// EXL2's 4-bit scales: scale = f16((code + 1)^2 * unit)
    Coded {
        codes: &'a [u8],
        units: &'a [f16],
    },
    Half(&'a [f16]),
    Float(&'a [f32]),
}

/// Four bits for each column of a tile: byte j has column j low, and column j + 16 high.
type Nibbles = [u8; TILE / 2];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Codes {
    codes: Nibbles,
    unit: f32,
}

/// One entry for each tile and group, tile-major.
enum Scales {
    Coded(Weights<Codes>),
    Half(Weights<[f16; TILE]>),
    Float(Weights<[f32; TILE]>),
}

/// One entry for each tile and group, tile-major.
enum Zeros {
    Midpoint,
    Nibbles(Weights<Nibbles>),
    Bytes(Weights<[u8; TILE]>),
}

/// Consecutive groups of one bit width, which one call of a kernel covers.
pub(super) struct Run {
    pub bits: usize,
    pub groups: Range<usize>,
    pub blocks: Range<usize>,
    /// The run's lines, counted from the start of a tile.
    lines: Range<usize>,
}

pub struct PackedMatrix {
    columns: usize,
    pub(super) runs: Vec<Run>,
    /// How many blocks each group has.
    pub(super) group_blocks: Vec<usize>,
    lines_per_tile: usize,
    /// The packed weights, as [tiles, blocks, lines of a block].
    lines: Weights<Line>,
    scales: Scales,
    zeros: Zeros,
}

impl PackedMatrix {
    pub fn new(source: &PackedSource) -> Result<Self> {
        let runs = runs(source.groups)?;
        let lines_per_tile = runs.last().map_or(0, |run| run.lines.end);
        let columns = source.columns;
        ensure(
            !source.words.is_empty() && source.words.len() == lines_per_tile * columns,
            "the groups must cover the packed words",
        )?;

        let tiles = columns.div_ceil(TILE);
        let mut lines = Weights::zeroed(tiles * lines_per_tile)?;
        for run in &runs {
            with_width!(run.bits, |BITS| {
                for first in run.lines.clone().step_by(BITS) {
                    for tile in 0..tiles {
                        let streams = from_fn(|i| cut(source.words, columns, first + i, tile));
                        let block = &mut lines[tile * lines_per_tile + first..][..BITS];
                        block.copy_from_slice(&arrange::<BITS>(&streams));
                    }
                }
            });
        }
        Ok(Self {
            columns,
            runs,
            group_blocks: source.groups.iter().map(|g| g.rows / QUANT_BLOCK).collect(),
            lines_per_tile,
            lines,
            scales: Scales::new(source)?,
            zeros: Zeros::new(source)?,
        })
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Whether every zero point is 2^(bits - 1).
    pub(super) fn is_symmetric(&self) -> bool {
        matches!(self.zeros, Zeros::Midpoint)
    }

    pub fn blocks(&self) -> usize {
        self.runs.last().map_or(0, |run| run.blocks.end)
    }

    #[inline(always)]
    pub(super) fn blocks_of<const BITS: usize>(&self, tile: usize, run: &Run) -> &[[Line; BITS]] {
        let lines = &self.lines[tile * self.lines_per_tile..][run.lines.clone()];
        lines.as_chunks().0
    }

    pub(super) fn tile_bytes(&self) -> usize {
        self.lines_per_tile * size_of::<Line>()
    }

    /// Prefetches those bytes of the weights, and roughly the scales and zero points for them.
    pub(super) fn prefetch(&self, bytes: Range<usize>) {
        prefetch(
            self.lines.as_ptr().cast::<u8>().wrapping_add(bytes.start),
            bytes.len(),
        );
        let entry = |byte| byte * self.group_blocks.len() / self.tile_bytes();
        let entries = entry(bytes.start)..entry(bytes.end) + 1;
        match &self.scales {
            Scales::Coded(table) => prefetch_entries(table, &entries),
            Scales::Half(table) => prefetch_entries(table, &entries),
            Scales::Float(table) => prefetch_entries(table, &entries),
        }
        match &self.zeros {
            Zeros::Midpoint => {}
            Zeros::Nibbles(table) => prefetch_entries(table, &entries),
            Zeros::Bytes(table) => prefetch_entries(table, &entries),
        }
    }

    /// The scales and zero points of one group in one tile.
    #[inline(always)]
    pub(super) fn decode_group<S: Simd>(
        &self,
        s: S,
        tile: usize,
        group: usize,
        bits: usize,
    ) -> GroupValues<S> {
        let entry = tile * self.group_blocks.len() + group;
        let vectors = TILE / S::LANES;
        let mut scales = [s.splat(0.0); MAX_VECTORS];
        match &self.scales {
            Scales::Coded(table) => {
                let Codes { codes, unit } = read_ahead(table, entry);
                for vector in 0..vectors {
                    let root = s.add(s.float(nibbles(s, codes, vector)), s.splat(1.0));
                    scales[vector] = s.round_to_f16(s.mul(s.mul(root, root), s.splat(*unit)));
                }
            }
            Scales::Half(table) => {
                let halves = read_ahead(table, entry);
                for vector in 0..vectors {
                    scales[vector] = s.load_f16(&halves[vector * S::LANES..]);
                }
            }
            Scales::Float(table) => {
                let floats = read_ahead(table, entry);
                for vector in 0..vectors {
                    scales[vector] = s.load(&floats[vector * S::LANES..]);
                }
            }
        }
        let mut zeros = [s.splat_int(1 << (bits - 1)); MAX_VECTORS];
        match &self.zeros {
            Zeros::Midpoint => {}
            Zeros::Nibbles(table) => {
                let packed = read_ahead(table, entry);
                for vector in 0..vectors {
                    zeros[vector] = nibbles(s, packed, vector);
                }
            }
            Zeros::Bytes(table) => {
                let bytes = read_ahead(table, entry);
                for vector in 0..vectors {
                    zeros[vector] = s.load_bytes(&bytes[vector * S::LANES..]);
                }
            }
        }
        GroupValues { scales, zeros }
    }
}

/// Vectors in a tile at the narrowest vector width.
pub(super) const MAX_VECTORS: usize = TILE / 4;

/// One vector for each `LANES` columns of a tile.
pub(super) struct GroupValues<S: Simd> {
    pub scales: [S::Floats; MAX_VECTORS],
    pub zeros: [S::Ints; MAX_VECTORS],
}

#[inline(always)]
fn read_ahead<T>(table: &[T], entry: usize) -> &T {
    prefetch(table.as_ptr().wrapping_add(entry + ENTRIES_AHEAD), 1);
    &table[entry]
}

#[inline(always)]
fn prefetch_entries<T>(table: &[T], entries: &Range<usize>) {
    prefetch(table.as_ptr().wrapping_add(entries.start), entries.len());
}

#[inline(always)]
fn nibbles<S: Simd>(s: S, packed: &Nibbles, vector: usize) -> S::Ints {
    let column = vector * S::LANES;
    let bytes = s.load_bytes(&packed[column % packed.len()..]);
    if column < packed.len() {
        s.and(bytes, s.splat_int(0xf))
    } else {
        s.shift_right(bytes, 4)
    }
}

fn pack_nibbles(values: [u8; TILE]) -> Nibbles {
    from_fn(|column| values[column] | values[column + TILE / 2] << 4)
}

fn runs(groups: &[Group]) -> Result<Vec<Run>> {
    ensure(
        (groups.iter())
            .all(|g| WIDTHS.contains(&g.bits) && g.rows > 0 && g.rows % QUANT_BLOCK == 0),
        "groups must be whole blocks of a supported width",
    )?;
    let (mut group, mut block, mut line) = (0, 0, 0);
    let advance = |cursor: &mut usize, count: usize| {
        *cursor += count;
        *cursor - count..*cursor
    };
    let runs = groups.chunk_by(|a, b| a.bits == b.bits).map(|members| {
        let bits = members[0].bits;
        let blocks = members.iter().map(|member| member.rows / QUANT_BLOCK).sum();
        Run {
            bits,
            groups: advance(&mut group, members.len()),
            blocks: advance(&mut block, blocks),
            lines: advance(&mut line, blocks * bits),
        }
    });
    Ok(runs.collect())
}

/// A tile's part of one row of a table. Columns past the end repeat the last one.
#[inline]
fn cut<T: Copy>(table: &[T], columns: usize, row: usize, tile: usize) -> [T; TILE] {
    let rest = &table[row * columns..][tile * TILE..columns];
    match rest.first_chunk() {
        Some(whole) => *whole,
        None => from_fn(|column| rest[column.min(rest.len() - 1)]),
    }
}

impl PackedSource<'_> {
    /// A [groups, columns] table's entries in tile-major order.
    fn entries<T: Copy>(&self, table: &[T]) -> Result<impl Iterator<Item = [T; TILE]>> {
        let (groups, columns) = (self.groups.len(), self.columns);
        let fits = table.len() == groups * columns;
        ensure(fits, "scales and zeros must be [groups, columns]")?;
        let entries = 0..columns.div_ceil(TILE) * groups;
        Ok(entries.map(move |entry| cut(table, columns, entry % groups, entry / groups)))
    }
}

fn store<T: Pod>(entries: impl Iterator<Item = T>) -> Result<Weights<T>> {
    Weights::copied(&entries.collect::<Vec<_>>())
}

impl Scales {
    fn new(source: &PackedSource) -> Result<Self> {
        let (codes, units) = match source.scales {
            ScaleSource::Half(table) => return store(source.entries(table)?).map(Self::Half),
            ScaleSource::Float(table) => return store(source.entries(table)?).map(Self::Float),
            ScaleSource::Coded { codes, units } => (codes, units),
        };
        ensure(fit(codes, 4), "scale codes must be below 16")?;
        let entries = source.entries(codes)?.zip(source.entries(units)?);
        let uniform = |units: [f16; TILE]| units.map(f16::to_bits) == [units[0].to_bits(); TILE];
        if source.entries(units)?.all(uniform) {
            let coded = entries.map(|(codes, units)| Codes {
                codes: pack_nibbles(codes),
                unit: units[0].to_f32(),
            });
            return store(coded).map(Self::Coded);
        }
        // Concatenated matrices meet inside a tile, which then has no single unit.
        let scale = |code: u8, unit: f16| f32::from(code + 1).powi(2) * unit.to_f32();
        let halves = entries.map(|(c, u)| from_fn(|i| f16::from_f32(scale(c[i], u[i]))));
        store(halves).map(Self::Half)
    }
}

impl Zeros {
    fn new(source: &PackedSource) -> Result<Self> {
        let Some(table) = source.zeros else {
            return Ok(Self::Midpoint);
        };
        let entries = source.entries(table)?;
        let mut rows = table.chunks(source.columns).zip(source.groups);
        let in_range = rows.all(|(row, group)| fit(row, group.bits));
        ensure(in_range, "zero points must fit their group's width")?;
        if fit(table, 4) {
            store(entries.map(pack_nibbles)).map(Self::Nibbles)
        } else {
            store(entries).map(Self::Bytes)
        }
    }
}

fn fit(values: &[u8], bits: usize) -> bool {
    u32::from(values.iter().fold(0, |all, value| all | value)) < 1 << bits
}
