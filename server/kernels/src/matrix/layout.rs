//! Where the bits of a block of weights lie.
//!
//! A block of `BITS`-bit weights is `BITS` lines. A line has one word for each column of the tile,
//! and byte j of a word belongs to input 4 * step + j. Within the bytes, each step's weight is one
//! to three [`Piece`]s, placed so that most steps unpack with a single mask.

use super::TILE;
use crate::simd::{STEPS, Simd};

pub type Line = [u32; TILE];

/// `width` bits of a weight, from its bit `to`, kept from bit `from` of the bytes of line `line`.
#[derive(Clone, Copy)]
struct Piece {
    line: usize,
    from: u32,
    to: u32,
    width: u32,
}

const fn piece(line: usize, from: u32, to: u32, width: u32) -> Piece {
    Piece {
        line,
        from,
        to,
        width,
    }
}

const NONE: Piece = piece(0, 0, 0, 0);

impl Piece {
    /// The piece's bits in four unpacked weights. No piece moves left to get there.
    const fn mask(self) -> u32 {
        (((1 << self.width) - 1) << self.to) * 0x0101_0101
    }
}

/// The first steps lie whole in the low bits of the lines; the rest share what is left over.
const fn pieces(bits: usize) -> [[Piece; 3]; STEPS] {
    let width = bits as u32;
    let mut steps = [[NONE; 3]; STEPS];
    let mut step = 0;
    while step < 8 / bits * bits {
        steps[step][0] = piece(step % bits, (step / bits) as u32 * width, 0, width);
        step += 1;
    }
    match bits {
        3 => {
            steps[6] = [piece(0, 6, 0, 2), piece(2, 6, 2, 1), NONE];
            steps[7] = [piece(1, 6, 0, 2), piece(2, 7, 2, 1), NONE];
        }
        5 => {
            steps[5] = [piece(0, 5, 0, 3), piece(3, 5, 3, 2), NONE];
            steps[6] = [piece(1, 5, 0, 3), piece(4, 5, 3, 2), NONE];
            steps[7] = [piece(2, 5, 0, 3), piece(3, 7, 3, 1), piece(4, 7, 4, 1)];
        }
        6 => {
            steps[6] = [piece(0, 6, 0, 2), piece(1, 6, 2, 2), piece(2, 6, 4, 2)];
            steps[7] = [piece(3, 6, 0, 2), piece(4, 6, 2, 2), piece(5, 6, 4, 2)];
        }
        _ => {}
    }
    steps
}

/// Rearranges a block whose columns are little-endian bit streams, one word to a line.
pub fn arrange<const BITS: usize>(streams: &[Line; BITS]) -> [Line; BITS] {
    let mut lines = [[0; TILE]; BITS];
    for (step, pieces) in const { pieces(BITS) }.into_iter().enumerate() {
        let (word, shift) = (step * 4 * BITS / 32, step * 4 * BITS % 32);
        let (low, high) = (&streams[word], &streams[(word + 1).min(BITS - 1)]);
        let mut weights = [0; TILE];
        for column in 0..TILE {
            let fields = low[column] >> shift | high[column] << (31 - shift) << 1;
            for byte in 0..4 {
                weights[column] |= (fields >> (byte * BITS) & ((1 << BITS) - 1)) << (8 * byte);
            }
        }
        for piece in pieces {
            for column in 0..TILE {
                let bits = weights[column] & piece.mask();
                lines[piece.line][column] |= bits << (piece.from - piece.to);
            }
        }
    }
    lines
}

/// The weights of a vector of columns: for each step, four to a lane and one to a byte.
#[inline(always)]
pub fn unpack<S: Simd, const BITS: usize>(
    s: S,
    lines: &[Line; BITS],
    first_column: usize,
) -> [S::Ints; STEPS] {
    let layout = const { pieces(BITS) };
    let mut steps = [s.splat_int(0); STEPS];
    for step in 0..STEPS {
        for index in 0..3 {
            let piece = layout[step][index];
            if piece.width > 0 {
                let words = s.load_words(&lines[piece.line][first_column..]);
                let moved = s.shift_right(words, piece.from - piece.to);
                let bits = s.and(moved, s.splat_int(piece.mask() as i32));
                steps[step] = s.xor(steps[step], bits);
            }
        }
    }
    steps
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
