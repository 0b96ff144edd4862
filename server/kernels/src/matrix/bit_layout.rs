//! The bit layout of a block of packed weights.
//!
//! A block of `BITS`-bit weights is `BITS` lines. A line has one word for each column of the tile,
//! and byte j of a word belongs to input 4 * step + j. Within the bytes, each step's weight is one
//! to three [`BitField`]s, placed so that most steps unpack with a single mask.

use std::array::from_fn;

use super::TILE;
use super::streams::Lines;
use crate::simd::{STEPS, Simd};

pub type Line = [u32; TILE];

/// Bits `to..to + width` of a weight, stored at bits `from..from + width` of a byte of line `line`.
#[derive(Clone, Copy)]
struct BitField {
    line: usize,
    from: u32,
    to: u32,
    width: u32,
}

const fn field(line: usize, from: u32, to: u32, width: u32) -> BitField {
    BitField {
        line,
        from,
        to,
        width,
    }
}

const NONE: BitField = field(0, 0, 0, 0);

impl BitField {
    /// The field's bits in four unpacked weights. `from >= to`, so unpacking only shifts right.
    const fn mask(self) -> u32 {
        (((1 << self.width) - 1) << self.to) * 0x0101_0101
    }
}

/// The first steps are one field each, in the low bits of the lines. The rest share the high bits.
const fn bit_fields(bits: usize) -> [[BitField; 3]; STEPS] {
    let width = bits as u32;
    let mut steps = [[NONE; 3]; STEPS];
    let mut step = 0;
    while step < 8 / bits * bits {
        steps[step][0] = field(step % bits, (step / bits) as u32 * width, 0, width);
        step += 1;
    }
    match bits {
        3 => {
            steps[6] = [field(0, 6, 0, 2), field(2, 6, 2, 1), NONE];
            steps[7] = [field(1, 6, 0, 2), field(2, 7, 2, 1), NONE];
        }
        5 => {
            steps[5] = [field(0, 5, 0, 3), field(3, 5, 3, 2), NONE];
            steps[6] = [field(1, 5, 0, 3), field(4, 5, 3, 2), NONE];
            steps[7] = [field(2, 5, 0, 3), field(3, 7, 3, 1), field(4, 7, 4, 1)];
        }
        6 => {
            steps[6] = [field(0, 6, 0, 2), field(1, 6, 2, 2), field(2, 6, 4, 2)];
            steps[7] = [field(3, 6, 0, 2), field(4, 6, 2, 2), field(5, 6, 4, 2)];
        }
        _ => {}
    }
    steps
}

/// Rearranges a block whose columns are little-endian bit streams, one word to a line.
pub fn arrange<const BITS: usize>(streams: &[Line; BITS]) -> [Line; BITS] {
    let mut lines = [[0; TILE]; BITS];
    for (step, bit_fields) in const { bit_fields(BITS) }.into_iter().enumerate() {
        let (word, shift) = (step * 4 * BITS / 32, step * 4 * BITS % 32);
        let (low, high) = (&streams[word], &streams[(word + 1).min(BITS - 1)]);
        let mut weights = [0; TILE];
        for column in 0..TILE {
            let fields = low[column] >> shift | high[column] << (31 - shift) << 1;
            for byte in 0..4 {
                weights[column] |= (fields >> (byte * BITS) & ((1 << BITS) - 1)) << (8 * byte);
            }
        }
        for field in bit_fields {
            for column in 0..TILE {
                let bits = weights[column] & field.mask();
                lines[field.line][column] |= bits << (field.from - field.to);
            }
        }
    }
    lines
}

/// Rearranges a block of 8-bit streams into rows of one byte for each column, for FP8's loads.
pub fn arrange_by_row<const BITS: usize>(streams: &[Line; BITS]) -> [Line; BITS] {
    let mut lines = [[0; TILE]; BITS];
    for (line, words) in lines.iter_mut().zip(streams) {
        let rows: [[u8; TILE]; 4] = from_fn(|byte| words.map(|word| (word >> (8 * byte)) as u8));
        *line = bytemuck::cast(rows);
    }
    lines
}

/// Unpacks one vector of columns. For each step, a lane has four weights, one in each byte.
#[inline(always)]
pub fn unpack<S: Simd, const BITS: usize>(
    s: S,
    lines: Lines<BITS>,
    first_column: usize,
) -> [S::Ints; STEPS] {
    let layout = const { bit_fields(BITS) };
    let mut steps = [s.splat_int(0); STEPS];
    for step in 0..STEPS {
        steps[step] = join_fields(s, lines, first_column, &layout[step]);
    }
    steps
}

/// One step of [`unpack`].
#[inline(always)]
pub fn unpack_step<S: Simd, const BITS: usize>(
    s: S,
    lines: Lines<BITS>,
    first_column: usize,
    step: usize,
) -> S::Ints {
    join_fields(s, lines, first_column, &const { bit_fields(BITS) }[step])
}

#[inline(always)]
fn join_fields<S: Simd, const BITS: usize>(
    s: S,
    lines: Lines<BITS>,
    first_column: usize,
    fields: &[BitField; 3],
) -> S::Ints {
    let mut weights = s.splat_int(0);
    for index in 0..3 {
        let field = fields[index];
        if field.width > 0 {
            let words = s.load_words(lines.words(field.line, first_column));
            let moved = s.shift_right(words, field.from - field.to);
            weights = s.xor(weights, s.and(moved, s.splat_int(field.mask() as i32)));
        }
    }
    weights
}

/// Evaluates `$body` with the constant `$BITS` equal to `$bits`, one of [`WIDTHS`].
macro_rules! with_width {
    ($bits:expr, |$BITS:ident| $body:expr) => {
        with_width!(@arms $bits, $BITS, $body, 2 3 4 5 6 8)
    };
    (@arms $bits:expr, $BITS:ident, $body:expr, $($width:literal)*) => {
        match $bits {
            $($width => {
                const $BITS: usize = $width;
                $body
            })*
            _ => unreachable!("widths are checked when a matrix is packed"),
        }
    };
}

pub(super) use with_width;

pub const WIDTHS: [usize; 6] = [2, 3, 4, 5, 6, 8];
