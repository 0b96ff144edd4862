//! An unquantized matrix, in tiles and in the type that the checkpoint stores.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::float::{Strided, accumulate};
use super::stored::{Reader, Writer};
use super::{PREFETCH_BYTES, TILE};
use crate::element::{Dtype, Element, with_element};
use crate::memory::{Weights, prefetch};
use crate::simd::Simd;
use crate::{Result, ensure};

/// Inputs in a panel, whose weights stay in the L1 cache while every row uses them.
const PANEL_INPUTS: usize = 64;

const DTYPES: [Dtype; 3] = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];

pub struct DenseMatrix {
    dtype: Dtype,
    inputs: usize,
    columns: usize,
    /// [tiles, inputs, `TILE`] elements of `dtype`.
    bytes: Weights<u8>,
}

impl DenseMatrix {
    /// `weight` is the bytes of a row-major [columns, inputs] array, aligned for `dtype`.
    pub fn new(weight: &[u8], dtype: Dtype, inputs: usize) -> Result<Self> {
        let column_bytes = inputs * dtype.size();
        let whole = !weight.is_empty() && weight.len().is_multiple_of(column_bytes);
        ensure(whole, "a dense matrix must be [columns, inputs]")?;
        let columns = weight.len() / column_bytes;
        let mut bytes = Weights::zeroed(columns.next_multiple_of(TILE) * column_bytes)?;
        with_element!(dtype, |E| {
            let tiles = cast_slice_mut::<u8, [E; TILE]>(&mut bytes).chunks_mut(inputs);
            for (tile, source) in tiles.zip(cast_slice::<u8, E>(weight).chunks(TILE * inputs)) {
                for (column, values) in source.chunks(inputs).enumerate() {
                    for (row, &value) in tile.iter_mut().zip(values) {
                        row[column] = value;
                    }
                }
            }
        });
        Ok(Self {
            dtype,
            inputs,
            columns,
            bytes,
        })
    }

    pub(super) fn save(&self, to: &mut Writer) -> Result<()> {
        to.choice(&DTYPES, self.dtype)?;
        to.numbers([self.inputs, self.columns]);
        to.array(&self.bytes)
    }

    pub(super) fn restore(from: &mut Reader) -> Result<Self> {
        let (dtype, inputs, columns) = (from.choice(&DTYPES)?, from.size()?, from.size()?);
        let bytes = from.array(&[columns.next_multiple_of(TILE), inputs, dtype.size()])?;
        Ok(Self {
            dtype,
            inputs,
            columns,
            bytes,
        })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub(super) fn tile_bytes(&self) -> usize {
        self.inputs * TILE * self.dtype.size()
    }

    pub(super) fn prefetch(&self, bytes: Range<usize>) {
        prefetch(self.bytes.as_ptr().wrapping_add(bytes.start), bytes.len());
    }

    pub(super) fn read_column(&self, column: usize, to: &mut [f32]) {
        with_element!(self.dtype, |E| {
            let rows = self.tile::<E>(column / TILE).iter();
            let values: Vec<E> = rows.map(|row| row[column % TILE]).collect();
            E::widen(&values, to);
        });
    }

    /// Adds one tile of the product to `sums`, [`TILE`] to a row.
    #[inline(always)]
    pub fn gemm<S: Simd>(&self, s: S, tile: usize, inputs: Strided<&[f32]>, sums: &mut [f32]) {
        let rows = sums.len() / TILE;
        with_element!(self.dtype, |E| {
            for (index, panel) in self.tile::<E>(tile).chunks(PANEL_INPUTS).enumerate() {
                let inputs = inputs.skip(index * PANEL_INPUTS);
                let sums = Strided::new(&mut *sums, TILE);
                let upcoming = panel.as_ptr().wrapping_byte_add(PREFETCH_BYTES);
                accumulate(s, rows, inputs, panel, sums, upcoming);
            }
        });
    }

    #[inline(always)]
    fn tile<E: Element>(&self, tile: usize) -> &[[E; TILE]] {
        &cast_slice(&self.bytes)[tile * self.inputs..][..self.inputs]
    }
}
