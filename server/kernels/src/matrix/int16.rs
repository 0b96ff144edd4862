//! A dense matrix rounded to 16-bit integers, which x86 multiplies twice as fast as float32.
//!
//! Each column, and each row of the input, is scaled to the same Euclidean length, [`LENGTH`]. By
//! the Cauchy-Schwarz inequality no sum can then overflow 32 bits, so a whole dot product is one
//! exact integer. Rounding moves a vector of n values by about `sqrt(n / 12) / LENGTH` of its
//! length, whatever outliers it has. That is 0.03% for n = 1,024, which is as fine as float16.

use std::ops::Range;

use super::float::Strided;
use super::scale_rows::MAX_VECTORS;
use super::stored::{Reader, Writer};
use super::{FloatBlock, Matrix, QUANT_BLOCK, TILE};
use crate::memory::{Weights, prefetch};
use crate::simd::{Isa, Simd, math, vectorized, vectors, with_simd};
use crate::{Result, ensure};

/// One value may take all of it, and must still fit 16 bits after an error in its last digit.
const LENGTH: f32 = 32_700.0;

/// The most rows that share one load of weights.
const MAX_ROWS: usize = 6;

/// Rounds `values` to pairs, in which the low half is value i and the high half value i + n / 2.
///
/// Returns the scale that restores them, which is NaN if they are not finite.
#[inline(always)]
pub fn round_to_pairs<S: Simd>(s: S, values: &[f32], pairs: &mut [u32]) -> f32 {
    let length = math::dot(s, values, values).sqrt();
    if !length.is_normal() {
        pairs.fill(0);
        return length * 0.0;
    }
    let (gain, (low, high)) = (s.splat(LENGTH / length), values.split_at(pairs.len()));
    for at in vectors::<S>(pairs.len()) {
        let low = s.round(s.mul(s.load(&low[at..]), gain));
        let high = s.round(s.mul(s.load(&high[at..]), gain));
        let pair = s.xor(s.and(low, s.splat_int(0xFFFF)), s.shift_left(high, 16));
        s.store_words(&mut pairs[at..], pair);
    }
    length / LENGTH
}

pub struct Int16Matrix {
    inputs: usize,
    columns: usize,
    /// [tiles, `inputs / 2`, `TILE`].
    pairs: Weights<u32>,
    /// [tiles, `TILE`].
    scales: Weights<f32>,
}

impl Int16Matrix {
    /// The width of a rounded row of the input: its pairs, and then the bits of its scale.
    pub fn row_words(inputs: usize) -> usize {
        inputs / 2 + 1
    }

    pub fn new(isa: Isa, exact: &Matrix) -> Result<Self> {
        let (inputs, columns) = (exact.inputs(), exact.columns());
        let is_whole = inputs.is_multiple_of(QUANT_BLOCK);
        ensure(is_whole, "only whole blocks can be rounded to 16 bits")?;
        let mut pairs = Weights::zeroed(columns.next_multiple_of(TILE) * inputs / 2)?;
        let mut scales = Weights::zeroed(columns.next_multiple_of(TILE))?;
        let (mut values, mut own) = (vec![0.0; inputs], vec![0; inputs / 2]);
        for column in 0..columns {
            scales[column] = with_simd!(isa, |s| {
                exact.read_column(s, column, &mut values);
                round_to_pairs(s, &values, &mut own)
            });
            let tile = &mut pairs[column / TILE * TILE * own.len()..];
            for (row, &pair) in tile.chunks_mut(TILE).zip(&own) {
                row[column % TILE] = pair;
            }
        }
        Ok(Self {
            inputs,
            columns,
            pairs,
            scales,
        })
    }

    pub(super) fn save(&self, to: &mut Writer) -> Result<()> {
        to.numbers([self.inputs / QUANT_BLOCK, self.columns]);
        to.array(&self.pairs)?;
        to.array(&self.scales)
    }

    pub(super) fn restore(from: &mut Reader) -> Result<Self> {
        let (inputs, columns) = (from.size()? * QUANT_BLOCK, from.size()?);
        Ok(Self {
            inputs,
            columns,
            pairs: from.array(&[columns.next_multiple_of(TILE), inputs / 2])?,
            scales: from.array(&[columns.next_multiple_of(TILE)])?,
        })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub(super) fn tile_bytes(&self) -> usize {
        self.inputs * TILE * size_of::<i16>()
    }

    pub(super) fn prefetch(&self, bytes: Range<usize>) {
        let start: *const u8 = self.pairs.as_ptr().cast();
        prefetch(start.wrapping_add(bytes.start), bytes.len());
    }

    pub(super) fn for_each_block(&self, tile: usize, mut visit: impl FnMut(usize, &FloatBlock)) {
        let ((pairs, scales), mut block) = (self.tile(tile), FloatBlock::ZERO);
        for index in 0..self.inputs / QUANT_BLOCK {
            for (input, row) in (index * QUANT_BLOCK..).zip(&mut block.0) {
                let (words, shift) = (&pairs[input % pairs.len()], input / pairs.len() * 16);
                *row =
                    std::array::from_fn(|at| f32::from((words[at] >> shift) as i16) * scales[at]);
            }
            visit(index, &block);
        }
    }

    /// Adds one tile of the product to `sums`, [`TILE`] to a row. `inputs` has rounded rows.
    #[inline(always)]
    pub fn gemm<S: Simd>(&self, s: S, tile: usize, inputs: Strided<&[u32]>, sums: &mut [f32]) {
        let ((pairs, scales), sums) = (self.tile(tile), sums.as_chunks_mut::<TILE>().0);
        // Each group of rows prefetches its share of the next tile.
        let (mut first, share) = (0, size_of_val(pairs).div_ceil(sums.len()));
        while first < sums.len() {
            let inputs = Strided::new(&inputs.values[first * inputs.stride..], inputs.stride);
            let sums = &mut sums[first..];
            let upcoming: *const u8 = pairs.as_ptr_range().end.cast();
            prefetch(
                upcoming.wrapping_add(first * share),
                sums.len().min(MAX_ROWS) * share,
            );
            macro_rules! rows {
                ($count:expr) => {{
                    vectorized!(s, kernel::<_, { $count }>(s, inputs, pairs, scales, sums));
                    $count
                }};
            }
            first += match sums.len() {
                1 => rows!(1),
                2 | 3 => rows!(2),
                4 | 5 | 7 | 8 => rows!(4),
                _ => rows!(MAX_ROWS),
            };
        }
    }

    #[inline(always)]
    fn tile(&self, tile: usize) -> (&[[u32; TILE]], &[f32; TILE]) {
        let pairs = &self.pairs.as_chunks().0[tile * self.inputs / 2..][..self.inputs / 2];
        (pairs, &self.scales.as_chunks().0[tile])
    }
}

#[inline(always)]
fn kernel<S: Simd, const ROWS: usize>(
    s: S,
    inputs: Strided<&[u32]>,
    pairs: &[[u32; TILE]],
    scales: &[f32; TILE],
    sums: &mut [[f32; TILE]],
) {
    let vectors = const {
        let (fitting, all) = (1 << (S::ACCUMULATORS / ROWS).ilog2(), TILE / S::LANES);
        if fitting < all { fitting } else { all }
    };
    let mut rows = [inputs.values; ROWS];
    for row in 0..ROWS {
        rows[row] = &inputs.values[row * inputs.stride..][..pairs.len()];
    }
    for first_column in (0..TILE).step_by(vectors * S::LANES) {
        let mut totals = [[s.splat_int(0); MAX_VECTORS]; ROWS];
        for k in 0..pairs.len() {
            let mut loaded = [s.splat_int(0); MAX_VECTORS];
            for vector in 0..vectors {
                loaded[vector] = s.load_words(&pairs[k][first_column + vector * S::LANES..]);
            }
            for row in 0..ROWS {
                let input = s.splat_int(rows[row][k] as i32);
                for vector in 0..vectors {
                    // In any other order, the products would not fit the spare registers.
                    let total = s.dot_i16(totals[row][vector], input, loaded[vector]);
                    totals[row][vector] = s.opaque(total);
                }
            }
        }
        for row in 0..ROWS {
            let own = f32::from_bits(inputs.values[row * inputs.stride + pairs.len()]);
            for vector in 0..vectors {
                let at = first_column + vector * S::LANES;
                let scale = s.mul(s.load(&scales[at..]), s.splat(own));
                let sum = s.mul_add(
                    s.float(totals[row][vector]),
                    scale,
                    s.load(&sums[row][at..]),
                );
                s.store(&mut sums[row][at..], sum);
            }
        }
    }
}
