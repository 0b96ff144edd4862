//! The randomized Hadamard transform that a head goes through before it is quantized.
//!
//! A few channels of a key are far larger than the rest, and would set its scale. The transform
//! spreads them over all channels. It is orthogonal, so a transformed query and key have the same
//! dot product, and a weighted sum of transformed values needs only one inverse at the end.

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

    /// Transforms `head`, padded with zeros, into the first half of `scratch`.
    #[inline(always)]
    pub fn apply<'a, S: Simd>(&self, s: S, head: &[f32], scratch: &'a mut [f32]) -> &'a mut [f32] {
        let (output, spare) = scratch.split_at_mut(self.size);
        for at in vectors::<S>(self.size) {
            s.store(&mut output[at..], s.load_at(head, at.min(head.len()), 0.0));
        }
        for pass in 0..self.passes() {
            let part = self.part(pass, output);
            self.multiply_by_signs(s, part);
            transform(s, part, spare);
        }
        output
    }

    /// Undoes [`Self::apply`] in place. `spare` is as long as `head`.
    #[inline(always)]
    pub fn invert<S: Simd>(&self, s: S, head: &mut [f32], spare: &mut [f32]) {
        for pass in (0..self.passes()).rev() {
            let part = self.part(pass, head);
            transform(s, part, spare);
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
        let signs = self.signs.chunks_exact(S::LANES);
        for (values, signs) in values.chunks_exact_mut(S::LANES).zip(signs) {
            s.store(values, s.mul(s.load(values), s.load(signs)));
        }
    }
}

/// Multiplies by Sylvester's matrix of ±1. The stages alternate between the two slices.
#[inline(always)]
fn transform<S: Simd>(s: S, values: &mut [f32], spare: &mut [f32]) {
    let (stages, spare) = (values.len().ilog2(), &mut spare[..values.len()]);
    for _ in 0..stages / 2 {
        butterflies(s, values, spare);
        butterflies(s, spare, values);
    }
    if stages % 2 == 1 {
        butterflies(s, values, spare);
        values.copy_from_slice(spare);
    }
}
