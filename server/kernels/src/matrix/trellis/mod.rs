//! EXL3's trellis-coded matrix, without the Hadamard transforms that surround it.
//!
//! The format has squares of 16 x 16 weights. Each is a ring of bits, and a weight is a function of
//! its *state*: 16 bits of the ring, most of which it shares with its neighbours. The ring falls
//! into eight *strands* of 32 weights, and strand c has columns c and c + 8.
//!
//! Here a lane is a strand. A block of a tile is two squares wide, so it has 16 strands, and two
//! squares deep. Its line i has the i-th 16 bits of each strand: those of the upper square in the
//! high half of a word, and those of the lower square in the low half. No bit is added or changed.

mod codebook;
mod integer;

use std::array::from_fn;
use std::ops::Range;

pub use self::codebook::TrellisCodebook;
use super::stored::{Reader, Writer};
use super::{FloatBlock, PREFETCH_BYTES, QUANT_BLOCK, TILE};
use crate::memory::{Weights, prefetch};
use crate::simd::{Simd, vectorized};
use crate::{Result, ensure};

/// Rows and columns in a square.
const SQUARE: usize = 16;

/// Strands in a square.
const RING: usize = 8;

/// Strands in a line.
const STRANDS: usize = TILE / 2;

/// A block has two lines for each bit of a weight, which has at most 8.
const MAX_LINES: usize = 16;

const CODEBOOKS: [TrellisCodebook; 3] = [
    TrellisCodebook::ThreeInst,
    TrellisCodebook::Mcg,
    TrellisCodebook::Mul1,
];

type Line = [u32; STRANDS];

/// A state is the 16 bits that end `shift` bits before the end of a line.
#[derive(Clone, Copy)]
struct StatePosition {
    line: u32,
    shift: u32,
}

pub struct TrellisMatrix {
    codebook: TrellisCodebook,
    columns: usize,
    blocks: usize,
    lines_per_block: usize,
    /// [tiles, blocks, lines of a block].
    lines: Weights<Line>,
    /// For each row of a square, and each of a strand's two columns.
    positions: Box<[[StatePosition; 2]; SQUARE]>,
}

impl TrellisMatrix {
    /// `trellis` is [rows / 16, columns / 16, 16 * bits], as in the file.
    pub fn new(
        trellis: &[u16],
        rows: usize,
        columns: usize,
        codebook: TrellisCodebook,
    ) -> Result<Self> {
        let (blocks, tiles) = (rows / QUANT_BLOCK, columns / TILE);
        let lines_per_block = trellis.len() / (2 * STRANDS * blocks * tiles).max(1);
        ensure(
            (blocks * QUANT_BLOCK, tiles * TILE) == (rows, columns)
                && (2..=MAX_LINES).contains(&lines_per_block)
                && trellis.len() == 2 * STRANDS * blocks * tiles * lines_per_block,
            "a trellis must be whole blocks and tiles, at 1 to 8 bits",
        )?;
        let mut lines = Weights::<Line>::zeroed(tiles * blocks * lines_per_block)?;
        let ring_length = RING * lines_per_block;
        let rings: Vec<_> = trellis.chunks(columns / SQUARE * ring_length).collect();
        for (block, squares) in rings.as_chunks::<2>().0.iter().enumerate() {
            for tile in 0..tiles {
                let [upper, lower] = squares.map(|row| &row[2 * tile * ring_length..]);
                let first = (tile * blocks + block) * lines_per_block;
                for (index, line) in lines[first..][..lines_per_block].iter_mut().enumerate() {
                    *line = from_fn(|strand| {
                        // The ring runs through little-endian words from their high ends.
                        let at = (strand * lines_per_block + index) ^ 1;
                        u32::from(upper[at]) << 16 | u32::from(lower[at])
                    });
                }
            }
        }
        Ok(Self {
            codebook,
            columns,
            blocks,
            lines_per_block,
            lines,
            positions: Box::new(state_positions(lines_per_block)),
        })
    }

    pub(super) fn save(&self, to: &mut Writer) -> Result<()> {
        to.choice(&CODEBOOKS, self.codebook)?;
        to.numbers([self.columns / TILE, self.blocks, self.lines_per_block]);
        to.array(&self.lines)
    }

    pub(super) fn restore(from: &mut Reader) -> Result<Self> {
        let codebook = from.choice(&CODEBOOKS)?;
        let (tiles, blocks, lines_per_block) = (from.size()?, from.size()?, from.size()?);
        let has_width = (2..=MAX_LINES).contains(&lines_per_block);
        ensure(has_width, "a trellis has 1 to 8 bits")?;
        Ok(Self {
            codebook,
            columns: tiles * TILE,
            blocks,
            lines_per_block,
            lines: from.array(&[tiles, blocks, lines_per_block])?,
            positions: Box::new(state_positions(lines_per_block)),
        })
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    pub(super) fn takes_q8(&self) -> bool {
        self.codebook == TrellisCodebook::Mul1
    }

    pub(super) fn tile_bytes(&self) -> usize {
        self.blocks * self.lines_per_block * size_of::<Line>()
    }

    pub(super) fn prefetch(&self, bytes: Range<usize>) {
        let start = self.lines.as_ptr().wrapping_byte_add(bytes.start);
        prefetch(start.cast::<u8>(), bytes.len());
    }

    /// Calls `visit` with the index and the weights of each block of a tile, in order.
    #[inline(always)]
    pub(super) fn for_each_block<S: Simd>(
        &self,
        s: S,
        tile: usize,
        mut visit: impl FnMut(usize, &FloatBlock),
    ) {
        let mut weights = FloatBlock::ZERO;
        for (block, lines) in self.blocks_of(tile).enumerate() {
            vectorized!(s, self.dequantize(s, lines, &mut weights));
            visit(block, &weights);
        }
    }

    #[inline(always)]
    fn blocks_of(&self, tile: usize) -> impl Iterator<Item = &[Line]> {
        let length = self.blocks * self.lines_per_block;
        let blocks = self.lines[tile * length..][..length].chunks_exact(self.lines_per_block);
        blocks.inspect(|lines| {
            let upcoming = lines.as_ptr().wrapping_byte_add(PREFETCH_BYTES);
            prefetch(upcoming, lines.len());
        })
    }

    #[inline(always)]
    fn dequantize<S: Simd>(&self, s: S, lines: &[Line], FloatBlock(weights): &mut FloatBlock) {
        self.for_each_state(
            s,
            lines,
            #[inline(always)]
            |row, lane, states| {
                let upper = self.codebook.values(s, s.shift_right(states, 16));
                let lower = self.codebook.values(s, s.and(states, s.splat_int(0xffff)));
                s.store(&mut weights[row][lane..], upper);
                s.store(&mut weights[SQUARE + row][lane..], lower);
            },
        );
        weights.iter_mut().for_each(swap_lane_order);
    }

    /// Calls `visit` with each row of the upper square, a first lane, and a vector of states. A
    /// lane's high half is the state of that row, and its low half that of the lower square's.
    #[inline(always)]
    fn for_each_state<S: Simd>(
        &self,
        s: S,
        lines: &[Line],
        mut visit: impl FnMut(usize, usize, S::Ints),
    ) {
        // A strand's first states begin in the last bits of the strand before it in the ring.
        let (last, mut before_first) = (&lines[lines.len() - 1], [0; STRANDS]);
        for strand in 0..STRANDS {
            before_first[strand] = last[strand / RING * RING + (strand + RING - 1) % RING];
        }
        for row in 0..SQUARE {
            for side in 0..2 {
                let StatePosition { line, shift } = self.positions[row][side];
                let previous = lines.get((line as usize).wrapping_sub(1));
                let (high, low) = (previous.unwrap_or(&before_first), &lines[line as usize]);
                for first in (0..STRANDS).step_by(S::LANES) {
                    let (high, low) = (s.load_words(&high[first..]), s.load_words(&low[first..]));
                    visit(
                        row,
                        side * STRANDS + first,
                        s.funnel_shift_u16(high, low, shift),
                    );
                }
            }
        }
    }
}

/// A strand's weight p ends at its bit `floor((p + 1) * bits)`. With p's bits named p4 to p0, it is
/// in row `8 p1 + 4 p4 + 2 p3 + p0` of the square, and p2 chooses between the two columns.
fn state_positions(lines: usize) -> [[StatePosition; 2]; SQUARE] {
    from_fn(|row| {
        from_fn(|side| {
            let weight = (row & 0b110) << 2 | side << 2 | (row & 0b1000) >> 2 | row & 1;
            let end = (weight + 1) * lines / 2;
            let line = (end - 1) / 16;
            StatePosition {
                line: line as u32,
                shift: (16 * (line + 1) - end) as u32,
            }
        })
    })
}

/// Converts between the order of a tile's columns and that of the lanes, in which every strand's
/// first column comes before any second one.
#[inline(always)]
fn swap_lane_order(values: &mut [f32; TILE]) {
    values.as_chunks_mut::<RING>().0.swap(1, 2);
}
