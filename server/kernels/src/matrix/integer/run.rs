//! The loops over tiles and blocks, which every integer kernel shares.

use std::ops::Range;

use crate::matrix::packed::Run;
use crate::matrix::q8::{Q8Block, Q8Inputs};
use crate::matrix::scale_rows::ScaleRows;
use crate::matrix::streams::{Blocks, Lines};
use crate::matrix::{PackedMatrix, Sums};
use crate::simd::{Simd, vectorized};

/// One run's part of a GEMM, for some neighbouring tiles and some of the tokens.
pub(super) struct RunGemm<'a> {
    pub matrix: &'a PackedMatrix,
    pub run: &'a Run,
    pub tiles: Range<usize>,
    pub tokens: Range<usize>,
    pub inputs: Q8Inputs<'a>,
    /// Tile after tile, an entry for each token, whether or not it is among `tokens`.
    pub sums: &'a mut [Sums],
}

impl<'a> RunGemm<'a> {
    #[inline(always)]
    pub fn for_tokens(&mut self, tokens: Range<usize>) -> RunGemm<'_> {
        RunGemm {
            tiles: self.tiles.clone(),
            tokens,
            sums: self.sums,
            ..*self
        }
    }

    /// Splits the tokens evenly into as few passes of at most `max_tokens` as it can. Later passes
    /// find the tiles in the cache.
    #[inline(always)]
    pub fn for_each_pass(&mut self, max_tokens: usize, mut pass: impl FnMut(&mut Self)) {
        let Range { mut start, end } = self.tokens;
        for passes in (1..=self.tokens.len().div_ceil(max_tokens)).rev() {
            self.tokens = start..start + (end - start) / passes;
            start = self.tokens.end;
            pass(self);
        }
    }

    /// Calls `kernel` with each tile and its sums, from a function compiled for the instruction set.
    #[inline(always)]
    pub fn for_each_tile<S: Simd>(&mut self, s: S, kernel: impl Fn(&TileRun<'a>, &mut [Sums])) {
        vectorized!(s, self.walk(self.tokens.len(), kernel));
    }

    /// As [`Self::for_each_tile`], compiled for exactly `TOKENS` tokens. That unrolls the kernel's
    /// loops over them, and keeps a single token's sums in registers.
    #[inline(always)]
    pub fn for_each_tile_with<S: Simd, const TOKENS: usize>(
        &mut self,
        s: S,
        kernel: impl Fn(&TileRun<'a>, &mut [Sums]),
    ) {
        assert_eq!(self.tokens.len(), TOKENS);
        vectorized!(
            s,
            self.walk(
                TOKENS,
                #[inline(always)]
                |tile, sums| if TOKENS == 1 {
                    let mut copy = [sums[0]];
                    kernel(tile, &mut copy);
                    sums[0] = copy[0];
                } else {
                    kernel(tile, sums);
                }
            )
        );
    }

    #[inline(always)]
    fn walk(&mut self, tokens: usize, kernel: impl Fn(&TileRun<'a>, &mut [Sums])) {
        let (matrix, run, stride) = (self.matrix, self.run, self.inputs.stride);
        let first = run.blocks.start * stride + self.tokens.start;
        let inputs = &self.inputs.blocks[first..][..(run.blocks.len() - 1) * stride + tokens];
        let sums = self.sums.chunks_mut(self.sums.len() / self.tiles.len());
        for (tile, sums) in self.tiles.clone().zip(sums) {
            let scales = matrix.scales.of_tile(tile);
            if let ScaleRows::Coded(rows) = scales {
                rows.prefetch_later_tile(run.groups.start);
            }
            let tile = TileRun {
                matrix,
                run,
                tile,
                scales,
                blocks: run.blocks.len(),
                inputs,
                stride,
                tokens,
            };
            kernel(&tile, &mut sums[self.tokens.start..][..tokens]);
        }
    }
}

/// The groups of one bit width in one tile.
pub(super) struct TileRun<'a> {
    pub matrix: &'a PackedMatrix,
    pub run: &'a Run,
    pub tile: usize,
    pub scales: ScaleRows<'a>,
    blocks: usize,
    /// It has `tokens` inputs for each of the `blocks`, which start `stride` apart.
    inputs: &'a [Q8Block],
    stride: usize,
    tokens: usize,
}

impl<'a> TileRun<'a> {
    /// Visits each block in order, with what `read_group` gave for its group, and the tokens' inputs.
    #[inline(always)]
    pub fn for_each_block<G, const BITS: usize>(
        &self,
        read_group: impl Fn(usize) -> G,
        mut visit: impl FnMut(&G, Lines<'a, BITS>, &'a [Q8Block]),
    ) {
        let (weights, sizes) = (self.weights(), &self.matrix.group_blocks[..]);
        let mut number = self.run.groups.start;
        let (mut group, mut end) = (read_group(number), sizes[number]);
        // An inner loop over a group's blocks would set up its pointers again for every group.
        for block in 0..self.blocks {
            if block == end {
                number += 1;
                (group, end) = (read_group(number), end + sizes[number]);
            }
            visit(&group, weights.lines(block), self.inputs(block));
        }
    }

    /// [`Self::for_each_block`] for a `G` so large that replacing it in a loop would copy it.
    #[inline(always)]
    pub fn for_each_block_by_group<G, const BITS: usize>(
        &self,
        read_group: impl Fn(usize) -> G,
        mut visit: impl FnMut(&G, Lines<'a, BITS>, &'a [Q8Block]),
    ) {
        let (weights, groups, mut first) = (self.weights(), self.run.groups.clone(), 0);
        for (number, size) in groups.clone().zip(&self.matrix.group_blocks[groups]) {
            let group = read_group(number);
            for block in first..first + size {
                visit(&group, weights.lines(block), self.inputs(block));
            }
            first += size;
        }
    }

    /// [`Self::for_each_block`] where each group is one block. For one token it is a tenth faster.
    #[inline(always)]
    pub fn for_each_one_block_group<G, const BITS: usize>(
        &self,
        read_group: impl Fn(usize) -> G,
        mut visit: impl FnMut(&G, Lines<'a, BITS>, &'a [Q8Block]),
    ) {
        assert!(self.run.has_one_block_groups());
        let (weights, first) = (self.weights(), self.run.groups.start);
        for block in 0..self.blocks {
            let group = read_group(first + block);
            visit(&group, weights.lines(block), self.inputs(block));
        }
    }

    #[inline(always)]
    fn weights<const BITS: usize>(&self) -> Blocks<'a, BITS> {
        let first = self.run.index_of(self.tile, self.run.blocks.start);
        Blocks::new(self.matrix.streams_of(self.run), first, self.blocks)
    }

    #[inline(always)]
    fn inputs(&self, block: usize) -> &'a [Q8Block] {
        // The compiler drops this check from a loop over the blocks, but not the slice's own.
        assert!(block < self.blocks);
        let first = block * self.stride;
        // SAFETY: `walk` has cut `inputs` to end with those of the last block.
        unsafe { self.inputs.get_unchecked(first..first + self.tokens) }
    }
}
