//! The kinds of a packed matrix's scales, offsets and zero points.

use std::array::from_fn;
use std::ops::Range;

use half::f16;

use super::TILE;
use super::coded_scales::{CodedScales, scale};
use super::scale_rows::{NestedRows, PlainRows, ScaleRows, ZeroRows};
use super::stored::{Reader, UNKNOWN_KIND, Writer};
use super::table::{Nibbles, Table, TableShape, pack_nibbles};
use crate::{Result, ensure};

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
            Self::Half(table) => table.save(to.kind(0)),
            Self::Float(table) => table.save(to.kind(1)),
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
    fn of_tile(&self, tile: usize) -> PlainRows<'_> {
        match self {
            Self::Half(table) => PlainRows::Half(table.of_tile(tile)),
            Self::Float(table) => PlainRows::Float(table.of_tile(tile)),
        }
    }

    fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
        match self {
            Self::Half(table) => table.prefetch(bytes, tile_bytes),
            Self::Float(table) => table.prefetch(bytes, tile_bytes),
        }
    }
}

pub(super) enum Scales {
    Plain(Plain),
    Coded(CodedScales),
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
            Self::Plain(table) => table.save(to.kind(0)),
            Self::Coded(table) => table.save(to.kind(1)),
            Self::Nested {
                codes,
                is_e4m3,
                units,
                span_shift,
            } => {
                codes.save(to.kind(2))?;
                to.numbers([usize::from(*is_e4m3), 1 << span_shift]);
                units.save(to)
            }
        }
    }

    pub fn restore(from: &mut Reader, shape: TableShape) -> Result<Self> {
        match from.number()? {
            0 => Plain::restore(from, shape).map(Self::Plain),
            1 => CodedScales::restore(from, shape).map(Self::Coded),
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
        if let Some(coded) = CodedScales::new(codes, units, shape)? {
            return Ok(Self::Coded(coded));
        }
        let entries = shape.entries(codes)?.zip(shape.entries(units)?);
        let halves = entries.map(|(c, u)| from_fn(|i| scale(c[i], u[i])));
        Ok(Self::Plain(Plain::Half(Table::new(shape.rows, halves)?)))
    }

    #[inline(always)]
    pub fn of_tile(&self, tile: usize) -> ScaleRows<'_> {
        match self {
            Self::Plain(table) => ScaleRows::Plain(table.of_tile(tile)),
            Self::Coded(table) => ScaleRows::Coded(table.of_tile(tile)),
            Self::Nested {
                codes,
                is_e4m3,
                units,
                span_shift,
            } => ScaleRows::Nested(NestedRows {
                codes: codes.of_tile(tile),
                is_e4m3: *is_e4m3,
                units: units.of_tile(tile),
                span_shift: *span_shift,
            }),
        }
    }

    pub fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
        match self {
            Self::Plain(table) => table.prefetch(bytes, tile_bytes),
            Self::Coded(table) => table.prefetch(bytes, tile_bytes),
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
            Self::Nibbles(table) => table.save(to.kind(1))?,
            Self::Bytes(table) => table.save(to.kind(2))?,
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
    pub fn of_tile(&self, tile: usize) -> ZeroRows<'_> {
        match self {
            Self::Midpoint => ZeroRows::Midpoint,
            Self::Nibbles(table) => ZeroRows::Nibbles(table.of_tile(tile)),
            Self::Bytes(table) => ZeroRows::Bytes(table.of_tile(tile)),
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

/// Whether every value is below 2^`bits`.
pub(super) fn fit(values: &[u8], bits: usize) -> bool {
    u32::from(values.iter().fold(0, |all, value| all | value)) < 1 << bits
}
