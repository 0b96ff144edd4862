//! The order in which a run's blocks are stored.
//!
//! A core reads memory faster from a few places at once than from one. So the blocks, in the order
//! of reading, are dealt in turn to [`STREAMS`] arrays, which lie one after the other.

use std::array::from_fn;

use crate::memory::prefetch;

/// It is odd, so that the streams of a matrix whose sides are powers of two share no cache sets.
const STREAMS: usize = 3;

/// How far ahead each stream is prefetched.
const PREFETCH_BYTES: usize = 1024;

/// Where the block that is read `index`-th, out of `count`, is stored.
#[inline(always)]
pub(super) fn position(index: usize, count: usize) -> usize {
    let stream = index % STREAMS;
    stream * (count / STREAMS) + stream.min(count % STREAMS) + index / STREAMS
}

/// Prefetches what lies a few blocks after `part` of a block, in the same stream.
#[inline(always)]
pub(super) fn prefetch_ahead<T>(part: &T) {
    prefetch(
        std::ptr::from_ref(part).wrapping_byte_add(PREFETCH_BYTES),
        1,
    );
}

/// Reads blocks in order.
pub(super) struct Streams<'a, T> {
    blocks: &'a [T],
    /// The positions of the next few blocks, each in another stream.
    next: [usize; STREAMS],
}

impl<'a, T> Streams<'a, T> {
    #[inline(always)]
    pub fn new(blocks: &'a [T], first: usize) -> Self {
        let next = from_fn(|ahead| position(first + ahead, blocks.len()));
        Self { blocks, next }
    }

    #[inline(always)]
    pub fn read(&mut self) -> &'a T {
        let [first, second, third] = self.next;
        self.next = [second, third, first + 1];
        &self.blocks[first]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_read_in_order_from_any_start() {
        for count in 1..12 {
            let mut blocks = vec![usize::MAX; count];
            (0..count).for_each(|index| blocks[position(index, count)] = index);
            for first in 0..count {
                let mut streams = Streams::new(&blocks, first);
                assert!((first..count).all(|index| *streams.read() == index));
            }
        }
    }
}
