//! The integer GEMM: packed weights times 8-bit activations.
//!
//! For each block in turn, `sum += (dot * weight scale) * input scale`, where
//! `dot = Σ (byte - zero) * input` is an exact integer. A kernel unpacks a block once, and sweeps
//! the tokens past it. All kernels round alike, so the number of tokens may choose among them.

mod decoding;
mod dot_product;
mod short_sums;

pub(super) use short_sums::GainCache;

use super::packed::Run;
use super::q8::{Q8Block, Q8Inputs};
use super::streams::{HalfLine, Lines};
use super::{PackedMatrix, Sums};
use crate::simd::Simd;

/// From this many tokens on, multiplying them in pairs repays the rearranging of the weights.
const MIN_TOKENS_TO_PAIR: usize = 8;

/// Adds one tile of the product to `sums`, which has an entry for each token.
#[inline(always)]
pub(super) fn gemm<S: Simd>(
    s: S,
    matrix: &PackedMatrix,
    tile: usize,
    inputs: Q8Inputs,
    sums: &mut [Sums],
) {
    for run in &matrix.runs {
        let run = &TileRun {
            matrix,
            tile,
            run,
            inputs,
        };
        if let Some(paired) = s.paired().filter(|_| sums.len() >= MIN_TOKENS_TO_PAIR) {
            dot_product::gemm(paired, run, sums);
        } else if !(S::SHORT_SUMS && short_sums::try_gemm(s, run, sums)) {
            dot_product::gemm(s, run, sums);
        }
    }
}

/// The groups of one bit width in one tile.
struct TileRun<'a> {
    matrix: &'a PackedMatrix,
    tile: usize,
    run: &'a Run,
    inputs: Q8Inputs<'a>,
}

impl<'a> TileRun<'a> {
    /// The number of each group, and how many blocks it has.
    #[inline(always)]
    fn groups(&self) -> impl Iterator<Item = (usize, usize)> {
        let counts = &self.matrix.group_blocks[self.run.groups.clone()];
        self.run.groups.clone().zip(counts.iter().copied())
    }

    #[inline(always)]
    fn blocks<const BITS: usize>(&self, tokens: usize) -> Blocks<'a, BITS> {
        Blocks {
            streams: self.matrix.streams_of(self.run),
            next_block: self.run.index_of(self.tile, self.run.blocks.start),
            inputs: self.inputs,
            next_input: self.run.blocks.start * self.inputs.stride,
            tokens,
        }
    }
}

/// Reads a run's blocks in order, each with the tokens' blocks that it multiplies.
struct Blocks<'a, const BITS: usize> {
    streams: &'a [HalfLine],
    next_block: usize,
    inputs: Q8Inputs<'a>,
    next_input: usize,
    tokens: usize,
}

impl<'a, const BITS: usize> Blocks<'a, BITS> {
    #[inline(always)]
    fn read(&mut self) -> (Lines<'a, BITS>, &'a [Q8Block]) {
        let tokens = &self.inputs.blocks[self.next_input..][..self.tokens];
        self.next_input += self.inputs.stride;
        self.next_block += 1;
        (Lines::new(self.streams, self.next_block - 1), tokens)
    }
}

/// Evaluates `$kernel` in a function of its own for each of these numbers of tokens. It is the same
/// code each time, but a known number of sums stays in registers.
macro_rules! with_token_count {
    ($s:ident, $sums:ident, [$($count:literal),*], $kernel:expr, else $other:expr) => {
        match $sums.len() {
            $($count => $crate::simd::vectorized!($s, {
                let stored: &mut [Sums; $count] = $sums.try_into().expect("the length matches");
                let $sums = &mut { *stored };
                $kernel;
                *stored = *$sums;
            }),)*
            _ => $other,
        }
    };
}

use with_token_count;
