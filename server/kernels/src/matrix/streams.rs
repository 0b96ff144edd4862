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

/// The lines of one block, where they are stored.
#[derive(Clone, Copy)]
pub struct Lines<'a, const BITS: usize> {
    /// It has `2 * BITS` streams, and `index` is below their length.
    run: &'a [HalfLine],
    stream_len: usize,
    index: usize,
}

impl<'a, const BITS: usize> Lines<'a, BITS> {
    #[inline(always)]
    pub(super) fn new(run: &'a [HalfLine], index: usize) -> Self {
        let stream_len = run.len() / (2 * BITS);
        assert!(index < stream_len, "the run has no such block");
        Self {
            run,
            stream_len,
            index,
        }
    }

    /// The words of `line`, from `column` to the end of their cache line.
    #[inline(always)]
    pub fn words(self, line: usize, column: usize) -> &'a [u32] {
        assert!(line < BITS && column < TILE);
        let at = (2 * line + column / HALF) * self.stream_len + self.index;
        // SAFETY: the stream is one of the run's, and `new` has checked the index.
        let half = unsafe { self.run.get_unchecked(at) };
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
