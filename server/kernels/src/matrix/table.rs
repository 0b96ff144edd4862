//! A table with a value for each group and column, cut into tiles.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::Pod;

use super::TILE;
use super::stored::{Reader, Writer};
use crate::memory::{Weights, prefetch};
use crate::{Result, ensure};

/// How many rows ahead a table is prefetched.
pub(super) const ROWS_AHEAD: usize = 16;

/// An entry for each tile and row, tile-major.
pub(super) struct Table<T> {
    rows: usize,
    entries: Weights<T>,
}

impl<T: Pod> Table<T> {
    pub fn new(rows: usize, entries: impl Iterator<Item = T>) -> Result<Self> {
        let entries = Weights::copied(&entries.collect::<Vec<_>>())?;
        Ok(Self { rows, entries })
    }

    pub fn save(&self, to: &mut Writer) -> Result<()> {
        to.array(&self.entries)
    }

    pub fn restore(from: &mut Reader, shape: TableShape) -> Result<Self> {
        let rows = shape.rows;
        let entries = from.array(&[shape.tiles(), rows])?;
        Ok(Self { rows, entries })
    }

    #[inline(always)]
    pub fn of_tile(&self, tile: usize) -> &[T] {
        &self.entries[tile * self.rows..][..self.rows]
    }

    /// Prefetches the entries for `bytes` of the weights, of which a tile has `tile_bytes`.
    pub fn prefetch(&self, bytes: &Range<usize>, tile_bytes: usize) {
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
    pub fn tiles(self) -> usize {
        self.columns.div_ceil(TILE)
    }

    /// The table's entries in tile-major order.
    pub fn entries<T: Copy>(self, table: &[T]) -> Result<impl Iterator<Item = [T; TILE]>> {
        let Self { rows, columns } = self;
        let fits = table.len() == rows * columns;
        ensure(fits, "scales and zeros must be [groups, columns]")?;
        let entries = 0..self.tiles() * rows;
        Ok(entries.map(move |entry| cut(table, columns, entry % rows, entry / rows)))
    }

    pub fn tiled<T: Pod>(self, table: &[T]) -> Result<Table<[T; TILE]>> {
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

/// Four bits for each column of a tile: byte j has column j low, and column j + 16 high.
pub(super) type Nibbles = [u8; TILE / 2];

pub(super) fn pack_nibbles(values: [u8; TILE]) -> Nibbles {
    from_fn(|column| values[column] | values[column + TILE / 2] << 4)
}
