//! Tables with a value for each group and column, in tiles: scales, offsets and zero points.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::Pod;
use half::f16;

use super::TILE;
use super::coded_scales::{CodedScales, Decoder, scale};
use super::scale_rows::{HalfRows, NestedRows};
use super::stored::{Reader, UNKNOWN_KIND, Writer};
use crate::memory::{Weights, prefetch};
use crate::simd::{E4M3_GAIN, Simd};
use crate::{Result, ensure};

/// How many rows ahead a table is prefetched.
const ROWS_AHEAD: usize = 16;

/// Vectors in a tile at the narrowest vector width.
pub(super) const MAX_VECTORS: usize = TILE / 4;

/// One row of a table in one tile, as a vector for each `LANES` columns.
pub(super) type Vectors<T> = [T; MAX_VECTORS];

/// A row-major table of scales or offsets, as the loaders deliver it.
#[derive(Clone, Copy)]
pub enum ScaleSource<'a> {
    Plain(PlainSource<'a>),
    /// EXL2's 4-bit scales: scale = f16((code + 1)^2 * unit)
    Coded {
        codes: &'a [u8],
        units: &'a [f16],
    },
    /// The scales of K-quants and NVFP4: scale = code * unit
    Nested {
        codes: &'a [u8],
        /// Whether the codes are E4M3 numbers. If not, they are signed bytes.
        is_e4m3: bool,
        /// One row for each `span` rows of codes. `span` is a power of two.
        units: PlainSource<'a>,
        span: usize,
    },
}

#[derive(Clone, Copy)]
pub enum PlainSource<'a> {
    Half(&'a [f16]),
    Float(&'a [f32]),
}

/// An entry for each tile and row, tile-major.
pub(super) struct Table<T> {
    rows: usize,
    entries: Weights<T>,
}

impl<T: Pod> Table<T> {
    fn new(rows: usize, entries: impl Iterator<Item = T>) -> Result<Self> {
        let entries = Weights::copied(&entries.collect::<Vec<_>>())?;
        Ok(Self { rows, entries })
    }

    /// `kind` tells the reader which variant holds this table.
    fn save(&self, kind: usize, to: &mut Writer) -> Result<()> {
        to.numbers([kind]);
        to.array(&self.entries)
    }

    fn restore(from: &mut Reader, TableShape { rows, columns }: TableShape) -> Result<Self> {
        let entries = from.array(&[columns.div_ceil(TILE), rows])?;
        Ok(Self { rows, entries })
    }

    #[inline(always)]
    fn read(&self, tile: usize, row: usize) -> &T {
        read_ahead(&self.entries, tile * self.rows + row)
    }

    #[inline(always)]
    fn of_tile(&self, tile: usize) -> &[T] {
        &self.entries[tile * self.rows..][..self.rows]
    }

    /// Prefetches the entries for `bytes` of the weights, of which a tile has `tile_bytes`.
    fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
        let [first, last] = [bytes.start, bytes.end].map(|byte| byte * self.rows / tile_bytes);
        prefetch(self.entries.as_ptr().wrapping_add(first), last - first + 1);
    }
}

#[inline(always)]
pub(super) fn read_ahead<T>(entries: &[T], index: usize) -> &T {
    prefetch(entries.as_ptr().wrapping_add(index + ROWS_AHEAD), 1);
    &entries[index]
}

/// The sizes of a row-major table.
#[derive(Clone, Copy)]
pub(super) struct TableShape {
    pub rows: usize,
    pub columns: usize,
}

impl TableShape {
    /// The table's entries in tile-major order.
    fn entries<T: Copy>(self, table: &[T]) -> Result<impl Iterator<Item = [T; TILE]>> {
        let Self { rows, columns } = self;
        let fits = table.len() == rows * columns;
        ensure(fits, "scales and zeros must be [groups, columns]")?;
        let entries = 0..columns.div_ceil(TILE) * rows;
        Ok(entries.map(move |entry| cut(table, columns, entry % rows, entry / rows)))
    }

    fn tiled<T: Pod>(self, table: &[T]) -> Result<Table<[T; TILE]>> {
        Table::new(self.rows, self.entries(table)?)
    }
}

/// A tile's part of one row of a table. Columns past the end repeat the last one.
#[inline]
pub(super) fn cut<T: Copy>(table: &[T], columns: usize, row: usize, tile: usize) -> [T; TILE] {
    let rest = &table[row * columns..][tile * TILE..columns];
    match rest.first_chunk() {
        Some(whole) => *whole,
        None => from_fn(|column| rest[column.min(rest.len() - 1)]),
    }
}

/// Evaluates to the [`Vectors`] whose vector at each `$column` is `$value`.
macro_rules! vectors {
    ($fill:expr, |$column:ident| $value:expr) => {{
        let mut vectors = [$fill; MAX_VECTORS];
        for vector in 0..TILE / S::LANES {
            let $column = vector * S::LANES;
            vectors[vector] = $value;
        }
        vectors
    }};
}

pub(super) enum Plain {
    Half(Table<[f16; TILE]>),
    Float(Table<[f32; TILE]>),
}

impl Plain {
    fn new(source: PlainSource, shape: TableShape) -> Result<Self> {
        match source {
            PlainSource::Half(table) => shape.tiled(table).map(Self::Half),
            PlainSource::Float(table) => shape.tiled(table).map(Self::Float),
        }
    }

    fn save(&self, to: &mut Writer) -> Result<()> {
        match self {
            Self::Half(table) => table.save(0, to),
            Self::Float(table) => table.save(1, to),
        }
    }

    fn restore(from: &mut Reader, shape: TableShape) -> Result<Self> {
        match from.number()? {
            0 => Table::restore(from, shape).map(Self::Half),
            1 => Table::restore(from, shape).map(Self::Float),
            _ => Err(UNKNOWN_KIND),
        }
    }

    #[inline(always)]
    fn load<S: Simd>(&self, s: S, tile: usize, row: usize) -> Vectors<S::Floats> {
        match self {
            Self::Half(table) => {
                let halves = table.read(tile, row);
                vectors!(s.splat(0.0), |column| s.load_f16(&halves[column..]))
            }
            Self::Float(table) => {
                let floats = table.read(tile, row);
                vectors!(s.splat(0.0), |column| s.load(&floats[column..]))
            }
        }
    }

    fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
        match self {
            Self::Half(table) => table.prefetch(bytes, tile_bytes),
            Self::Float(table) => table.prefetch(bytes, tile_bytes),
        }
    }
}

/// Four bits for each column of a tile: byte j has column j low, and column j + 16 high.
type Nibbles = [u8; TILE / 2];

pub(super) enum Scales {
    Plain(Plain),
    Coded(Table<CodedScales>, Decoder),
    Nested {
        codes: Table<[u8; TILE]>,
        is_e4m3: bool,
        units: Plain,
        span_shift: u32,
    },
}

impl Scales {
    pub fn new(source: ScaleSource, shape: TableShape) -> Result<Self> {
        match source {
            ScaleSource::Plain(table) => Plain::new(table, shape).map(Self::Plain),
            ScaleSource::Coded { codes, units } => Self::coded(codes, units, shape),
            ScaleSource::Nested {
                codes,
                is_e4m3,
                units,
                span,
            } => {
                ensure(span.is_power_of_two(), "a span must be a power of two")?;
                let rows = shape.rows.div_ceil(span);
                Ok(Self::Nested {
                    codes: shape.tiled(codes)?,
                    is_e4m3,
                    units: Plain::new(units, TableShape { rows, ..shape })?,
                    span_shift: span.ilog2(),
                })
            }
        }
    }

    pub fn save(&self, to: &mut Writer) -> Result<()> {
        match self {
            Self::Plain(table) => {
                to.numbers([0]);
                table.save(to)
            }
            Self::Coded(table, _) => table.save(1, to),
            Self::Nested {
                codes,
                is_e4m3,
                units,
                span_shift,
            } => {
                codes.save(2, to)?;
                to.numbers([usize::from(*is_e4m3), 1 << span_shift]);
                units.save(to)
            }
        }
    }

    pub fn restore(from: &mut Reader, shape: TableShape) -> Result<Self> {
        match from.number()? {
            0 => Plain::restore(from, shape).map(Self::Plain),
            1 => Table::restore(from, shape).map(|table| Self::Coded(table, Decoder::new())),
            2 => {
                let codes = Table::restore(from, shape)?;
                let (is_e4m3, span) = (from.flag()?, from.size()?);
                ensure(span.is_power_of_two(), "a span must be a power of two")?;
                let rows = shape.rows.div_ceil(span);
                Ok(Self::Nested {
                    codes,
                    is_e4m3,
                    units: Plain::restore(from, TableShape { rows, ..shape })?,
                    span_shift: span.ilog2(),
                })
            }
            _ => Err(UNKNOWN_KIND),
        }
    }

    fn coded(codes: &[u8], units: &[f16], shape: TableShape) -> Result<Self> {
        ensure(fit(codes, 4), "scale codes must be below 16")?;
        let entries = shape.entries(codes)?.zip(shape.entries(units)?);
        let uniform = |units: [f16; TILE]| units.map(f16::to_bits) == [units[0].to_bits(); TILE];
        if shape.entries(units)?.all(uniform) {
            let coded = entries.map(|(codes, units)| CodedScales {
                codes: pack_nibbles(codes),
                unit: units[0],
            });
            return Table::new(shape.rows, coded).map(|table| Self::Coded(table, Decoder::new()));
        }
        // Concatenated matrices meet inside a tile, which then has no single unit.
        let halves = entries.map(|(c, u)| from_fn(|i| scale(c[i], u[i])));
        Ok(Self::Plain(Plain::Half(Table::new(shape.rows, halves)?)))
    }

    #[inline(always)]
    pub fn load<S: Simd>(&self, s: S, tile: usize, row: usize) -> Vectors<S::Floats> {
        match self {
            Self::Plain(table) => table.load(s, tile, row),
            Self::Coded(table, decoder) => {
                let halves = decoder.decode(s, table.read(tile, row));
                vectors!(s.splat(0.0), |column| s.load_f16(&halves[column..]))
            }
            Self::Nested {
                codes,
                is_e4m3,
                units,
                span_shift,
            } => {
                let codes = codes.read(tile, row);
                let units = units.load(s, tile, row >> span_shift);
                vectors!(s.splat(0.0), |column| {
                    let code = if *is_e4m3 {
                        s.mul(s.load_e4m3(&codes[column..]), s.splat(E4M3_GAIN))
                    } else {
                        s.float(s.load_signed_bytes(bytemuck::cast_slice(&codes[column..])))
                    };
                    s.mul(code, units[column / S::LANES])
                })
            }
        }
    }

    /// A tile's rows, if the scales are float16 numbers.
    #[inline(always)]
    pub fn halves(&self, tile: usize) -> Option<HalfRows<'_>> {
        match self {
            Self::Plain(Plain::Half(table)) => Some(HalfRows::Plain(table.of_tile(tile))),
            Self::Coded(table, decoder) => Some(HalfRows::Coded(table.of_tile(tile), *decoder)),
            _ => None,
        }
    }

    /// A tile's rows, if the scales are those of K-quants.
    #[inline(always)]
    pub fn nested(&self, tile: usize) -> Option<NestedRows<'_>> {
        match self {
            &Self::Nested {
                ref codes,
                is_e4m3: false,
                units: Plain::Half(ref units),
                span_shift,
            } => Some(NestedRows {
                codes: codes.of_tile(tile),
                units: units.of_tile(tile),
                span_shift,
            }),
            _ => None,
        }
    }

    pub fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
        match self {
            Self::Plain(table) => table.prefetch(bytes, tile_bytes),
            Self::Coded(table, _) => table.prefetch(bytes, tile_bytes),
            Self::Nested { codes, units, .. } => {
                codes.prefetch(bytes, tile_bytes);
                units.prefetch(bytes, tile_bytes);
            }
        }
    }
}

pub(super) enum Zeros {
    /// 2^(bits - 1) throughout.
    Midpoint,
    Nibbles(Table<Nibbles>),
    Bytes(Table<[u8; TILE]>),
}

impl Zeros {
    pub fn new(table: &[u8], shape: TableShape) -> Result<Self> {
        if fit(table, 4) {
            Table::new(shape.rows, shape.entries(table)?.map(pack_nibbles)).map(Self::Nibbles)
        } else {
            shape.tiled(table).map(Self::Bytes)
        }
    }

    pub fn save(&self, to: &mut Writer) -> Result<()> {
        match self {
            Self::Midpoint => to.numbers([0]),
            Self::Nibbles(table) => table.save(1, to)?,
            Self::Bytes(table) => table.save(2, to)?,
        }
        Ok(())
    }

    pub fn restore(from: &mut Reader, shape: TableShape) -> Result<Self> {
        match from.number()? {
            0 => Ok(Self::Midpoint),
            1 => Table::restore(from, shape).map(Self::Nibbles),
            2 => Table::restore(from, shape).map(Self::Bytes),
            _ => Err(UNKNOWN_KIND),
        }
    }

    #[inline(always)]
    pub fn load<S: Simd>(&self, s: S, tile: usize, row: usize, bits: usize) -> Vectors<S::Ints> {
        let midpoint = s.splat_int(1 << (bits - 1));
        match self {
            Self::Midpoint => [midpoint; MAX_VECTORS],
            Self::Nibbles(table) => {
                let packed = table.read(tile, row);
                vectors!(midpoint, |column| nibbles(s, packed, column))
            }
            Self::Bytes(table) => {
                let bytes = table.read(tile, row);
                vectors!(midpoint, |column| s.load_bytes(&bytes[column..]))
            }
        }
    }

    pub fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
        match self {
            Self::Midpoint => {}
            Self::Nibbles(table) => table.prefetch(bytes, tile_bytes),
            Self::Bytes(table) => table.prefetch(bytes, tile_bytes),
        }
    }
}

#[inline(always)]
fn nibbles<S: Simd>(s: S, packed: &Nibbles, column: usize) -> S::Ints {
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

/// Whether every value is below 2^`bits`.
pub(super) fn fit(values: &[u8], bits: usize) -> bool {
    u32::from(values.iter().fold(0, |all, value| all | value)) < 1 << bits
}
