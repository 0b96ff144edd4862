//! The gated delta rule (Yang et al., 2024). With unit keys and queries, each token computes:
//!
//! ```text
//! delta  = beta * (v - decay * k @ S)
//! output = decay * q @ S + (q . k) * delta
//! S      = decay * S + outer(k, delta)
//! ```
//!
//! The output equals `q @ S` after the update. Written this way, one pass over the state gives both
//! products, and a second updates it. The state's columns are independent, so each tile of them
//! stays in the L1 cache while all of a span's tokens pass.

use std::ops::Range;

use super::{Recurrence, StateLayout};
use crate::matrix::TILE;
use crate::matrix::float::{Strided, accumulate};
use crate::simd::{Simd, math, vectors};
use crate::{Result, ensure};

const UNIT_LENGTH_EPSILON: f32 = 1e-6;

/// Above this, softplus is the identity in float32.
const SOFTPLUS_THRESHOLD: f32 = 20.0;

/// Consecutive value heads share a key head.
#[derive(Clone, Copy)]
pub struct DeltaHeads {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl DeltaHeads {
    /// A part is a value head, whose state is [value tiles, `key_size`, `TILE`]. A record is a tile
    /// that starts with the decay, beta and `q . k`, then the value's tiles, the query and the key.
    pub fn layout(self) -> StateLayout {
        let padded = self.value_size.next_multiple_of(TILE);
        StateLayout {
            parts: self.value_heads,
            state_len: self.key_size * padded,
            record_len: TILE + padded + 2 * self.key_size,
            output_len: padded,
        }
    }
}

pub struct GatedDelta {
    heads: DeltaHeads,
    decay_rate: Vec<f32>,
    dt_bias: Vec<f32>,
}

impl GatedDelta {
    pub fn new(heads: DeltaHeads, decay_rate: Vec<f32>, dt_bias: Vec<f32>) -> Result<Self> {
        ensure(
            heads.value_heads * heads.key_size * heads.value_size > 0
                && heads.value_heads.is_multiple_of(heads.key_heads)
                && [decay_rate.len(), dt_bias.len()] == [heads.value_heads; 2],
            "value heads must be a multiple of the key heads, and each needs a decay and a bias",
        )?;
        Ok(Self {
            heads,
            decay_rate,
            dt_bias,
        })
    }
}

impl Recurrence<2> for GatedDelta {
    fn layout(&self) -> StateLayout {
        self.heads.layout()
    }

    fn fits(&self, [qkv, gates]: [usize; 2], output: usize) -> bool {
        let heads = self.heads;
        output == heads.value_heads * heads.value_size
            && qkv == 2 * heads.key_heads * heads.key_size + output
            && gates == 2 * heads.value_heads
    }

    fn slices(&self) -> usize {
        self.heads.value_size.div_ceil(TILE)
    }

    fn columns(&self, head: usize) -> Range<usize> {
        head * self.heads.value_size..(head + 1) * self.heads.value_size
    }

    #[inline(always)]
    fn gather<S: Simd>(&self, s: S, head: usize, [qkv, gates]: [&[f32]; 2], record: &mut [f32]) {
        let (heads, size) = (self.heads, self.heads.key_size);
        let (scalars, record) = record.split_at_mut(TILE);
        let (value, record) = record.split_at_mut(record.len() - 2 * size);
        let (query, key) = record.split_at_mut(size);
        let (queries, rest) = qkv.split_at(heads.key_heads * size);
        let (keys, values) = rest.split_at(queries.len());

        let start = head / (heads.value_heads / heads.key_heads) * size;
        let query_length = (size as f32).sqrt().recip();
        with_length(s, &queries[start..start + size], query_length, query);
        with_length(s, &keys[start..start + size], 1.0, key);
        let (used, padding) = value.split_at_mut(heads.value_size);
        used.copy_from_slice(&values[self.columns(head)]);
        padding.fill(0.0);

        let (b, a) = (gates[head], gates[heads.value_heads + head]);
        let decay = (-self.decay_rate[head] * softplus(a + self.dt_bias[head])).exp();
        let beta = (1.0 + (-b).exp()).recip();
        scalars[..3].copy_from_slice(&[decay, beta, math::dot(s, query, key)]);
    }

    #[inline(always)]
    fn absorb<S: Simd>(
        &self,
        s: S,
        (_, first_tile): (usize, usize),
        state: &mut [f32],
        records: &[f32],
        outputs: &mut [f32],
    ) {
        let (layout, size) = (self.layout(), self.heads.key_size);
        let tiles = state.as_chunks_mut::<TILE>().0.chunks_mut(size);
        for (tile, state) in (first_tile..).zip(tiles) {
            let outputs = outputs.chunks_mut(layout.output_len);
            for (record, output) in records.chunks(layout.record_len).zip(outputs) {
                let [decay, beta, overlap] = [0, 1, 2].map(|index| record[index]);
                let (decay, value) = (s.splat(decay), &record[(1 + tile) * TILE..][..TILE]);
                let query_and_key = &record[record.len() - 2 * size..];

                let mut products = [0.0; 2 * TILE];
                let (inputs, next_tile) = (Strided::new(query_and_key, size), state.as_ptr_range());
                let sums = Strided::new(&mut products[..], TILE);
                accumulate(s, 2, inputs, state, sums, next_tile.end);

                let (mut delta, output) = ([0.0; TILE], &mut output[tile * TILE..][..TILE]);
                for at in vectors::<S>(TILE) {
                    let recalled = s.mul(decay, s.load(&products[TILE + at..]));
                    let step = s.mul(s.splat(beta), s.sub(s.load(&value[at..]), recalled));
                    let before = s.mul(decay, s.load(&products[at..]));
                    s.store(&mut output[at..], s.mul_add(s.splat(overlap), step, before));
                    s.store(&mut delta[at..], step);
                }
                for (row, &key) in state.iter_mut().zip(&query_and_key[size..]) {
                    for at in vectors::<S>(TILE) {
                        let kept = s.mul(decay, s.load(&row[at..]));
                        let updated = s.mul_add(s.splat(key), s.load(&delta[at..]), kept);
                        s.store(&mut row[at..], updated);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn with_length<S: Simd>(s: S, input: &[f32], length: f32, output: &mut [f32]) {
    let norm = (math::dot(s, input, input) + UNIT_LENGTH_EPSILON).sqrt();
    math::scale(s, input, length / norm, output);
}

fn softplus(x: f32) -> f32 {
    if x > SOFTPLUS_THRESHOLD {
        x
    } else {
        x.exp().ln_1p()
    }
}
