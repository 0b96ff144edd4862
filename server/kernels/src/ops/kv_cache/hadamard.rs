//! The randomized Hadamard transform that a head goes through before it is quantized.
//!
//! A few channels of a key are far larger than the rest, and would set its scale. The transform
//! spreads them over all channels. It is orthogonal, so a transformed query and key have the same
//! dot product, and a weighted sum of transformed values needs only one inverse at the end.

use crate::matrix::TILE;
use crate::ops::transform::butterflies;
use crate::simd::{Simd, vectors};

/// The transform covers the largest power of two that fits. If that leaves elements over, a second
/// one covers as many at the head's end.
pub struct Hadamard {
    size: usize,
    /// Pseudo-random signs, times the factor that makes a transform orthogonal.
    signs: Vec<f32>,
}

impl Hadamard {
    /// `size` must be a whole number of tiles.
    pub fn new(size: usize) -> Self {
        let len = 1_u32 << size.ilog2();
        let normalizer = (len as f32).sqrt().recip();
        // The top bits of a quadratic Weyl sequence. The reference backend has the same.
        let is_negative = |index: u32| index.wrapping_pow(2).wrapping_mul(0x9e37_79b1) >> 31 == 1;
        let signs = (0..len).map(|i| [normalizer, -normalizer][usize::from(is_negative(i))]);
        Self {
            size,
            signs: signs.collect(),
        }
    }

    /// Transforms `head`, padded with zeros, into the start of `scratch`.
    #[inline(always)]
    pub fn apply<'a, S: Simd>(&self, s: S, head: &[f32], scratch: &'a mut [f32]) -> &'a mut [f32] {
        let output = &mut scratch[..self.size];
        for at in vectors::<S>(self.size) {
            s.store(&mut output[at..], s.load_at(head, at.min(head.len()), 0.0));
        }
        for pass in 0..self.passes() {
            let part = self.part(pass, output);
            self.multiply_by_signs(s, part);
            transform(s, part);
        }
        output
    }

    /// Undoes [`Self::apply`] in place.
    #[inline(always)]
    pub fn invert<S: Simd>(&self, s: S, head: &mut [f32]) {
        for pass in (0..self.passes()).rev() {
            let part = self.part(pass, head);
            transform(s, part);
            self.multiply_by_signs(s, part);
        }
    }

    #[inline(always)]
    fn passes(&self) -> usize {
        1 + usize::from(self.size > self.signs.len())
    }

    #[inline(always)]
    fn part<'a>(&self, pass: usize, head: &'a mut [f32]) -> &'a mut [f32] {
        &mut head[pass * (self.size - self.signs.len())..][..self.signs.len()]
    }

    #[inline(always)]
    fn multiply_by_signs<S: Simd>(&self, s: S, values: &mut [f32]) {
        for at in vectors::<S>(values.len()) {
            let product = s.mul(s.load(&values[at..]), s.load(&self.signs[at..]));
            s.store(&mut values[at..], product);
        }
    }
}

/// Multiplies by Sylvester's matrix of ±1. Each tile is transformed in registers, and then the
/// tiles are combined.
#[inline(always)]
fn transform<S: Simd>(s: S, values: &mut [f32]) {
    let tiles = values.as_chunks_mut::<TILE>().0;
    for tile in tiles.iter_mut() {
        for _ in 0..TILE.ilog2() {
            let pairs = *tile;
            butterflies(s, &pairs, tile);
        }
    }
    for stage in 0..tiles.len().ilog2() {
        for first in (0..tiles.len()).filter(|tile| tile >> stage & 1 == 0) {
            let second = first + (1 << stage);
            for at in vectors::<S>(TILE) {
                let (a, b) = (s.load(&tiles[first][at..]), s.load(&tiles[second][at..]));
                s.store(&mut tiles[first][at..], s.add(a, b));
                s.store(&mut tiles[second][at..], s.sub(a, b));
            }
        }
    }
}
