//! Rounds a matrix that the integer GEMM cannot take to 8-bit weights, which it can.
//!
//! As in GGUF's K-quants, each block of a column has a small integer for a scale, which multiplies
//! the unit of its super-block. That takes 8.4 bits a weight, and works at any magnitude.

use super::{
    FloatBlock, Group, Matrix, PackedMatrix, PackedSource, PlainSource, QUANT_BLOCK, ScaleSource,
    TILE, ValueSource,
};
use crate::simd::{Simd, math, vectorized};
use crate::{Result, ensure};

/// Blocks in a super-block.
const SPAN: usize = 8;

/// The largest level of a weight, and the largest code of a scale.
const LARGEST: f32 = 127.0;

impl Matrix {
    /// Every weight must be finite, as the readers ensure: a NaN would come out as a number.
    pub fn round_to_bytes<S: Simd>(&self, s: S) -> Result<PackedMatrix> {
        let is_quantized = !matches!(self, Self::Dense(_));
        ensure(is_quantized, "only a quantized matrix can be rounded")?;
        let (blocks, columns) = (self.inputs() / QUANT_BLOCK, self.columns());
        let mut words = vec![0; blocks * QUANT_BLOCK / 4 * columns];
        let mut codes = vec![0; blocks * columns];
        let mut units = vec![0.0; blocks.div_ceil(SPAN) * columns];
        let mut peaks = vec![[0.0; TILE]; blocks];
        for tile in 0..columns.div_ceil(TILE) {
            self.for_each_block(s, tile, |block, weights| {
                peaks[block] = vectorized!(s, largest_magnitudes(s, weights));
            });
            let tile_units: Vec<_> = peaks.chunks(SPAN).map(super_block_units).collect();
            for (row, values) in tile_units.iter().enumerate() {
                paste(&mut units, columns, row, tile, values);
            }
            self.for_each_block(s, tile, |block, FloatBlock(weights)| {
                let (block_codes, inverses) =
                    block_scales(&peaks[block], &tile_units[block / SPAN]);
                paste(&mut codes, columns, block, tile, &block_codes);
                for (index, rows) in weights.as_chunks().0.iter().enumerate() {
                    let packed = vectorized!(s, pack_bytes(s, rows, &inverses));
                    let row = block * QUANT_BLOCK / 4 + index;
                    paste(&mut words, columns, row, tile, &packed);
                }
            });
        }
        let rows = QUANT_BLOCK;
        PackedMatrix::new(&PackedSource {
            columns,
            groups: &vec![Group { rows, bits: 8 }; blocks],
            words: &words,
            scales: ScaleSource::Nested {
                codes: &codes,
                is_e4m3: false,
                units: PlainSource::Float(&units),
                span: SPAN,
            },
            has_half_blocks: false,
            values: ValueSource::Zeros(None),
        })
    }
}

#[inline(always)]
fn largest_magnitudes<S: Simd>(s: S, FloatBlock(weights): &FloatBlock) -> [f32; TILE] {
    let mut peaks = [0.0; TILE];
    for column in (0..TILE).step_by(S::LANES) {
        let mut peak = s.splat(0.0);
        for row in weights {
            peak = s.max(peak, math::abs(s, s.load(&row[column..])));
        }
        s.store(&mut peaks[column..], peak);
    }
    peaks
}

/// The units with which the largest weight of a super-block gets the largest level and code.
fn super_block_units(peaks: &[[f32; TILE]]) -> [f32; TILE] {
    std::array::from_fn(|column| {
        let peak = peaks.iter().map(|it| it[column]).fold(0.0, f32::max);
        (peak / LARGEST / LARGEST).max(f32::MIN_POSITIVE)
    })
}

/// The codes of the least scales that hold a block's weights, and the inverses of those scales.
fn block_scales(peaks: &[f32; TILE], units: &[f32; TILE]) -> ([u8; TILE], [f32; TILE]) {
    let (mut codes, mut inverses) = ([0; TILE], [0.0; TILE]);
    for column in 0..TILE {
        let code = (peaks[column] / LARGEST / units[column]).min(LARGEST - 1.0) as u8 + 1;
        (codes[column], inverses[column]) = (code, (f32::from(code) * units[column]).recip());
    }
    (codes, inverses)
}

/// Rounds four rows, and packs each column's four bytes into its word.
#[inline(always)]
fn pack_bytes<S: Simd>(s: S, rows: &[[f32; TILE]; 4], inverses: &[f32; TILE]) -> [u32; TILE] {
    let mut words = [0; TILE];
    for column in (0..TILE).step_by(S::LANES) {
        let (mut packed, inverse) = (s.splat_int(0), s.load(&inverses[column..]));
        for byte in 0..4 {
            let levels = s.round(s.mul(s.load(&rows[byte][column..]), inverse));
            let codes = s.add_int(levels, s.splat_int(128));
            packed = s.xor(packed, s.shift_left(codes, 8 * byte as u32));
        }
        s.store_words(&mut words[column..], packed);
    }
    words
}

/// Writes a tile's part of one row of a row-major table, without the columns past its end.
fn paste<T: Copy>(table: &mut [T], columns: usize, row: usize, tile: usize, values: &[T; TILE]) {
    let width = TILE.min(columns - tile * TILE);
    table[row * columns + tile * TILE..][..width].copy_from_slice(&values[..width]);
}
