//! The pages of a quantized KV cache.
//!
//! A key or a value is [transformed](super::hadamard), and rounded to `2^BITS` evenly spaced
//! levels around zero: `(code - zero) * scale`, with one scale for the whole head. Tokens share
//! nothing, so a token's bytes do not depend on when or with which others it was written.
//!
//! A page has the scales, the key tiles and the value tiles. A tile has 32 inputs and 32 columns,
//! as [`Simd::dot`] reads them: a word holds four consecutive inputs of a column, one to a byte. A
//! key tile's columns are positions, and a value tile's inputs are. No byte holds two positions.
//!
//! A scale is the 12 bits of a float32 that follow its sign. They are stored as three rows with a
//! byte for each position: the keys' exponents, the values' exponents, and both mantissas.

use super::hadamard::Hadamard;
use crate::batch::BLOCK_TOKENS;
use crate::matrix::TILE;
use crate::simd::{STEPS, Simd, math, vectors};

pub const SCALE_BYTES: usize = 3 * BLOCK_TOKENS;

/// The low bits of a float32 that a scale drops.
const DROPPED_BITS: u32 = 19;

const NAN_SCALE: u32 = 0xfff;
const LOW_NIBBLES: i32 = 0x0f0f_0f0f;

/// A layout of codes in a tile.
pub trait Codes {
    const BITS: usize;
    const TILE_WORDS: usize = Self::BITS * TILE * TILE / 32;
    const TILE_BYTES: usize = 4 * Self::TILE_WORDS;
    /// The code that would stand for 0, which lies between the middle two.
    const ZERO: f32 = ((1 << Self::BITS) - 1) as f32 / 2.0;

    /// One step's codes, each in an unsigned byte, for the vector of columns from `column` on.
    fn unpack<S: Simd>(s: S, tile: &[u32], step: usize, column: usize) -> S::Ints;

    /// Stores one position's codes.
    ///
    /// # Safety
    /// `tile` must be an aligned tile, whose position `offset` nothing else touches.
    unsafe fn put(tile: *mut u8, offset: usize, codes: &[u8; TILE]);
}

/// [steps, positions] words.
pub struct Keys8;

/// [steps, elements] words.
pub struct Values8;

/// [steps / 2, positions] words with an even step in the low nibbles and the next in the high ones,
/// and then a row of words whose bytes have the fifth bit of each step.
pub struct Keys5;

/// [steps, elements / 2] words, with the first half of the elements in the low nibbles.
pub struct Values4;

impl Codes for Keys8 {
    const BITS: usize = 8;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, tile: &[u32], step: usize, column: usize) -> S::Ints {
        s.load_words(&tile[step * TILE + column..])
    }

    #[inline(always)]
    unsafe fn put(tile: *mut u8, offset: usize, codes: &[u8; TILE]) {
        // SAFETY: passed on to the caller.
        unsafe { put_column(tile, offset, &bytemuck::cast::<_, [u32; STEPS]>(*codes)) };
    }
}

impl Codes for Values8 {
    const BITS: usize = 8;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, tile: &[u32], step: usize, column: usize) -> S::Ints {
        Keys8::unpack(s, tile, step, column)
    }

    #[inline(always)]
    unsafe fn put(tile: *mut u8, offset: usize, codes: &[u8; TILE]) {
        // SAFETY: passed on to the caller.
        unsafe { put_input(tile, offset, codes) };
    }
}

impl Codes for Keys5 {
    const BITS: usize = 5;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, tile: &[u32], step: usize, column: usize) -> S::Ints {
        let nibbles = s.load_words(&tile[step / 2 * TILE + column..]);
        let fifths = s.load_words(&tile[STEPS / 2 * TILE + column..]);
        let fifths = match step as u32 {
            step @ ..4 => s.shift_left(fifths, 4 - step),
            step => s.shift_right(fifths, step - 4),
        };
        let low = nibble(s, nibbles, step % 2);
        s.xor(low, s.and(fifths, s.splat_int(0x1010_1010)))
    }

    #[inline(always)]
    unsafe fn put(tile: *mut u8, offset: usize, codes: &[u8; TILE]) {
        let mut words = [0; Self::BITS];
        for (step, four) in (bytemuck::cast::<_, [u32; STEPS]>(*codes).into_iter()).enumerate() {
            words[step / 2] |= (four & LOW_NIBBLES as u32) << (step % 2 * 4);
            words[STEPS / 2] |= (four >> 4 & 0x0101_0101) << step;
        }
        // SAFETY: passed on to the caller.
        unsafe { put_column(tile, offset, &words) };
    }
}

impl Codes for Values4 {
    const BITS: usize = 4;

    #[inline(always)]
    fn unpack<S: Simd>(s: S, tile: &[u32], step: usize, column: usize) -> S::Ints {
        const HALF: usize = TILE / 2;
        let nibbles = s.load_words(&tile[step * HALF + column % HALF..]);
        nibble(s, nibbles, column / HALF)
    }

    #[inline(always)]
    unsafe fn put(tile: *mut u8, offset: usize, codes: &[u8; TILE]) {
        let bytes: [u8; TILE / 2] = std::array::from_fn(|i| codes[i] | codes[TILE / 2 + i] << 4);
        // SAFETY: passed on to the caller.
        unsafe { put_input(tile, offset, &bytes) };
    }
}

/// Evaluates `$body` with `$K` and `$V` naming the [`Codes`] of a `Width`'s keys and values.
macro_rules! with_codes {
    ($width:expr, |$K:ident, $V:ident| $body:expr) => {{
        use $crate::ops::kv_cache::{Width, codes};
        match $width {
            Width::Int8 => {
                type $K = codes::Keys8;
                type $V = codes::Values8;
                $body
            }
            Width::Int4 => {
                type $K = codes::Keys5;
                type $V = codes::Values4;
                $body
            }
        }
    }};
}

pub(crate) use with_codes;

/// Nibble `index` of each byte.
#[inline(always)]
fn nibble<S: Simd>(s: S, words: S::Ints, index: usize) -> S::Ints {
    let shifted = s.shift_right(words, 4 * index as u32);
    s.and(shifted, s.splat_int(LOW_NIBBLES))
}

/// # Safety
/// `tile` must be [`words.len()`, `TILE`] aligned words, whose `column` nothing else touches.
#[inline(always)]
unsafe fn put_column(tile: *mut u8, column: usize, words: &[u32]) {
    for (row, &word) in words.iter().enumerate() {
        // SAFETY: the word is in the caller's column.
        unsafe { tile.cast::<u32>().add(row * TILE + column).write(word) };
    }
}

/// # Safety
/// `tile` must be [`STEPS`, `bytes.len()`] words, whose `input` nothing else touches.
#[inline(always)]
unsafe fn put_input(tile: *mut u8, input: usize, bytes: &[u8]) {
    for (column, &byte) in bytes.iter().enumerate() {
        let word = input / 4 * bytes.len() + column;
        // SAFETY: the byte belongs to the caller's input.
        unsafe { tile.add(4 * word + input % 4).write(byte) };
    }
}

/// Quantizes a key and a value into position `offset`. `scratch` has room for a padded head.
///
/// # Safety
/// `page` must be a page for `hadamard`'s size, whose position `offset` nothing else touches.
#[inline(always)]
pub unsafe fn write<S: Simd, K: Codes, V: Codes>(
    s: S,
    hadamard: &Hadamard,
    page: *mut u8,
    offset: usize,
    [key, value]: [&[f32]; 2],
    scratch: &mut [f32],
) {
    // SAFETY: these are the parts of the caller's page, and only its position is written.
    unsafe {
        let key = hadamard.apply(s, key, scratch);
        let keys = page.add(SCALE_BYTES);
        let values = keys.add(key.len() / TILE * K::TILE_BYTES);
        let key_scale = quantize::<S, K>(s, key, keys, offset);
        let value_scale = quantize::<S, V>(s, hadamard.apply(s, value, scratch), values, offset);
        let mantissas = key_scale & 0xf | value_scale << 4;
        for (row, byte) in [key_scale >> 4, value_scale >> 4, mantissas]
            .iter()
            .enumerate()
        {
            page.add(row * BLOCK_TOKENS + offset).write(*byte as u8);
        }
    }
}

/// Stores the codes of `head`, and returns its scale, which is NaN if any element is not finite.
///
/// # Safety
/// As for [`Codes::put`], with a tile for each 32 elements.
#[inline(always)]
unsafe fn quantize<S: Simd, C: Codes>(s: S, head: &[f32], tiles: *mut u8, offset: usize) -> u32 {
    let largest = math::largest_magnitude(s, head);
    if !largest.is_finite() {
        return NAN_SCALE;
    }
    // The scale is rounded up, so that no element is off by more than half of it.
    let rounded = (largest / (C::ZERO + 0.5))
        .to_bits()
        .div_ceil(1 << DROPPED_BITS);
    let scale = f32::from_bits(rounded << DROPPED_BITS);
    let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };
    for (tile, elements) in head.as_chunks::<TILE>().0.iter().enumerate() {
        let mut codes = [0; TILE];
        for at in vectors::<S>(TILE) {
            // These are not fused, so that every instruction set stores the same bytes.
            let level = s.mul(s.load(&elements[at..]), s.splat(inverse));
            let level = s.max(s.splat(0.0), s.add(level, s.splat(C::ZERO)));
            let code = s.round(s.min(s.splat(2.0 * C::ZERO), level));
            s.store_bytes(&mut codes[at..], s.add_int(code, s.splat_int(-128)));
        }
        let codes = std::array::from_fn(|index| codes[index] as u8 ^ 0x80);
        // SAFETY: passed on to the caller.
        unsafe { C::put(tiles.add(tile * C::TILE_BYTES), offset, &codes) };
    }
    rounded
}

/// The scales of a page's keys and values, for the vector of positions from `at` on.
#[inline(always)]
pub fn scales<S: Simd>(s: S, page: &[u8], at: usize) -> [S::Floats; 2] {
    let mantissas = s.load_bytes(&page[2 * BLOCK_TOKENS + at..]);
    let mut scales = [s.splat(0.0); 2];
    for row in 0..2 {
        let exponent = s.shift_left(s.load_bytes(&page[row * BLOCK_TOKENS + at..]), 4);
        let scale = s.xor(exponent, nibble(s, mantissas, row));
        scales[row] = s.as_floats(s.shift_left(scale, DROPPED_BITS));
    }
    scales
}
