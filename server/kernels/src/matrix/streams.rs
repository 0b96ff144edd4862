//! The order in which a run's blocks are stored.
//!
//! A core reads memory much faster from several places at once than from one, since the processor
//! prefetches each of them. So each cache line of a block belongs to another array, or *stream*,
//! which has that cache line of every block in the order of reading.

use std::array::from_fn;

use super::TILE;
use super::bit_layout::Line;
use crate::memory::prefetch;

/// Half of a [`Line`], which fills a cache line.
pub(super) type HalfLine = [u32; HALF];

const HALF: usize = TILE / 2;

/// How many blocks ahead a kernel prefetches.
const PREFETCH_BLOCKS: usize = 8;

/// The length of each stream of a run with that many blocks. It is an odd multiple of 8, which
/// spreads the streams over the sets of the L1 cache.
pub(super) fn stream_len(blocks: usize) -> usize {
    (blocks + 8).next_multiple_of(16) - 8
}

/// Stores the block that is read `index`-th.
pub(super) fn store<const BITS: usize>(run: &mut [HalfLine], index: usize, block: &[Line; BITS]) {
    let streams = run.chunks_mut(run.len() / (2 * BITS));
    for (stream, half) in streams.zip(block.as_flattened().as_chunks().0) {
        stream[index] = *half;
    }
}

/// Consecutive blocks of a run. Their bounds are checked once, and not in a kernel's loop.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a, const BITS: usize> {
    first: Lines<'a, BITS>,
    /// This many blocks from the first on are within the streams.
    count: usize,
}

impl<'a, const BITS: usize> Blocks<'a, BITS> {
    /// The `count` blocks from the one that is read `first`-th.
    #[inline(always)]
    pub fn new(run: &'a [HalfLine], first: usize, count: usize) -> Self {
        let stream_len = run.len() / (2 * BITS);
        let fits = count > 0 && count <= stream_len.saturating_sub(first);
        assert!(fits, "the run has no such blocks");
        let streams = &run[first..];
        let first = Lines {
            streams,
            stream_len,
        };
        Self { first, count }
    }

    #[inline(always)]
    pub fn lines(self, block: usize) -> Lines<'a, BITS> {
        assert!(block < self.count);
        // SAFETY: `new` has checked that `count` blocks follow.
        let streams = unsafe { self.first.streams.get_unchecked(block..) };
        Lines {
            streams,
            ..self.first
        }
    }
}

/// The lines of one block, where they are stored.
#[derive(Clone, Copy)]
pub struct Lines<'a, const BITS: usize> {
    /// It starts with the first of the block's `2 * BITS` cache lines, which lie `stream_len` apart.
    streams: &'a [HalfLine],
    stream_len: usize,
}

impl<'a, const BITS: usize> Lines<'a, BITS> {
    #[inline(always)]
    pub(super) fn new(run: &'a [HalfLine], index: usize) -> Self {
        Blocks::new(run, index, 1).first
    }

    /// The words of `line`, from `column` to the end of their cache line.
    #[inline(always)]
    pub fn words(self, line: usize, column: usize) -> &'a [u32] {
        assert!(line < BITS && column < TILE);
        let at = (2 * line + column / HALF) * self.stream_len;
        // SAFETY: this is one of the block's cache lines, which `streams` has.
        let half = unsafe { self.streams.get_unchecked(at) };
        &half[column % HALF..]
    }

    #[inline(always)]
    pub fn copied(self) -> [Line; BITS] {
        from_fn(|line| from_fn(|column| self.words(line, column)[0]))
    }

    /// If `column` starts a cache line of `line`, prefetches that one of a later block.
    #[inline(always)]
    pub fn prefetch_part(self, line: usize, column: usize) {
        if line < BITS && column.is_multiple_of(HALF) {
            let half = self.words(line, column).as_ptr().cast::<HalfLine>();
            prefetch(half.wrapping_add(PREFETCH_BLOCKS), 1);
        }
    }

    /// Prefetches the whole of a later block.
    #[inline(always)]
    pub fn prefetch_ahead(self) {
        for line in 0..BITS {
            self.prefetch_part(line, 0);
            self.prefetch_part(line, HALF);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_read_as_they_were_stored() {
        let block = |index| -> [Line; 3] {
            from_fn(|line| from_fn(|column| (index * 1000 + line * TILE + column) as u32))
        };
        for count in [1, 8, 9, 24, 64] {
            let mut run = vec![[0; HALF]; 6 * stream_len(count)];
            (0..count).for_each(|index| store(&mut run, index, &block(index)));
            assert!((0..count).all(|index| Lines::new(&run, index).copied() == block(index)));
        }
    }
}
