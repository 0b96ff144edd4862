//! EXL2's 4-bit scales: `scale = f16((code + 1)^2 * unit)`.
//!
//! Looking scales up is several times faster than computing them, so each unit is stored as the
//! table of its sixteen scales. A group has one unit for all the columns of a checkpoint's matrix.
//! So the tiles share one set of tables, unless several matrices were concatenated.

use std::array::from_fn;
use std::ops::Range;

use half::f16;

use super::TILE;
use super::scale_rows::CodedRows;
use super::stored::{Reader, Writer};
use super::table::{Nibbles, Table, TableShape, pack_nibbles};
use crate::simd::HalfTable;
use crate::{Result, ensure};

pub(super) fn scale(code: u8, unit: f16) -> f16 {
    f16::from_f32(f32::from(code + 1).powi(2) * unit.to_f32())
}

pub(super) struct CodedScales {
    codes: Table<Nibbles>,
    /// Its "tiles" are the sets of tables.
    tables: Table<HalfTable>,
    /// Which set each tile reads.
    sets: Vec<usize>,
}

impl CodedScales {
    /// Gives `None` if concatenated matrices meet inside a tile, which then has no single unit.
    pub fn new(codes: &[u8], units: &[f16], shape: TableShape) -> Result<Option<Self>> {
        let mut tile_units = Vec::new();
        for units in shape.entries(units)? {
            if units.map(f16::to_bits) != [units[0].to_bits(); TILE] {
                return Ok(None);
            }
            tile_units.push(units[0].to_bits());
        }
        let (mut distinct, mut sets) = (Vec::new(), Vec::new());
        for units in tile_units.chunks(shape.rows) {
            if distinct.last() != Some(&units) {
                distinct.push(units);
            }
            sets.push(distinct.len() - 1);
        }
        let table = |unit| HalfTable::new(from_fn(|code| scale(code as u8, f16::from_bits(unit))));
        Ok(Some(Self {
            codes: Table::new(shape.rows, shape.entries(codes)?.map(pack_nibbles))?,
            tables: Table::new(shape.rows, distinct.concat().into_iter().map(table))?,
            sets,
        }))
    }

    pub fn save(&self, to: &mut Writer) -> Result<()> {
        self.codes.save(to)?;
        to.numbers(self.sets.iter().copied());
        self.tables.save(to)
    }

    pub fn restore(from: &mut Reader, shape: TableShape) -> Result<Self> {
        let (codes, tiles) = (Table::restore(from, shape)?, shape.tiles());
        let sets = (0..tiles).map(|_| from.number());
        let sets = sets.collect::<Result<Vec<_>>>()?;
        let last = sets.iter().copied().max().unwrap_or_default();
        ensure(last < tiles, "a stored matrix has more scales than tiles")?;
        let columns = (last + 1) * TILE;
        let tables = Table::restore(from, TableShape { columns, ..shape })?;
        Ok(Self {
            codes,
            tables,
            sets,
        })
    }

    #[inline(always)]
    pub fn of_tile(&self, tile: usize) -> CodedRows<'_> {
        CodedRows {
            codes: self.codes.of_tile(tile),
            tables: self.tables.of_tile(self.sets[tile]),
        }
    }

    pub fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
        self.codes.prefetch(bytes, tile_bytes);
    }
}
