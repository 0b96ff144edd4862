//! The blocks of layers with a sliding window, which a request gives up as its window moves on.

use std::collections::VecDeque;

use super::Scheduler;
use super::pool::Pool;
use super::prefix::PrefixId;
use super::running::RunningRequest;
use super::sequence::Sequence;

#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// How many positions a token sees, itself included.
    pub tokens: usize,
    pub block_size: usize,
}

impl Window {
    /// The first block that the token at `position` sees.
    pub fn first_block(self, position: usize) -> usize {
        (position + 1).saturating_sub(self.tokens) / self.block_size
    }

    /// The first block that is needed to resume after `point` whole blocks.
    pub fn first_block_at(self, point: usize) -> usize {
        self.first_block(point * self.block_size)
    }

    /// With this many blocks a request can go on for ever, with two tokens in flight.
    pub fn num_blocks(self) -> usize {
        self.tokens.div_ceil(self.block_size) + 1
    }
}

/// The end of a request's window table, which is as long as its block table.
pub struct WindowTable {
    window: Window,
    /// The index in the table of the first of `blocks`.
    first: usize,
    pub blocks: VecDeque<u32>,
}

impl WindowTable {
    pub fn new(window: Window) -> Self {
        Self {
            window,
            first: 0,
            blocks: VecDeque::new(),
        }
    }

    /// The blocks that it holds from `index` on.
    pub fn starting_at(&self, index: usize) -> impl ExactSizeIterator<Item = &u32> {
        self.blocks.range(index.saturating_sub(self.first)..)
    }

    /// Gives up the blocks that no token from `position` on can see.
    pub fn slide_to(&mut self, position: usize, pool: &mut Pool) {
        let first = self.window.first_block(position);
        let behind = (first - self.first).min(self.blocks.len());
        (self.blocks.drain(..behind)).for_each(|block| pool.release(block));
        self.first = first;
    }

    /// Takes the cached blocks that are needed to go on after `prefixes`, one for each block.
    pub fn resume(&mut self, prefixes: &[PrefixId], pool: &mut Pool) {
        self.slide_to(prefixes.len() * self.window.block_size, pool);
        let missing = &prefixes[self.first + self.blocks.len()..];
        (self.blocks).extend(missing.iter().map(|&prefix| pool.share(prefix)));
    }

    /// Adds the block that ends the last of `prefixes` to the cache.
    pub fn cache(&self, prefixes: &[PrefixId], pool: &mut Pool) {
        let index = prefixes.len() - 1;
        pool.cache(prefixes[index], self.blocks[index - self.first]);
    }
}

impl Scheduler {
    /// How many more window blocks the running requests need to make progress.
    pub(super) fn window_blocks_needed(&self) -> usize {
        self.running.iter().map(window_blocks_needed).sum()
    }

    /// Whether a request can have its window, as in [`Self::admit_oldest`]. A prefix hit may give it
    /// a full one at once, and its first row may then be a whole image.
    pub(super) fn has_window_for(&self, sequence: &Sequence) -> bool {
        self.cache.window.is_none_or(|window| {
            let whole = sequence.embedded().iter().filter(|run| run.is_indivisible);
            let image = whole.map(|run| run.positions.len()).max().unwrap_or(0);
            let most = window.num_blocks() + image.div_ceil(window.block_size);
            let needed = sequence.tokens.len().div_ceil(window.block_size).min(most);
            self.window_blocks_needed() + self.running.len() + needed
                <= self.cache.window_blocks.num_free()
        })
    }

    /// How many of a request's next `length` positions can have window blocks. A long row holds
    /// more than a window until it returns, and gets those only if no other request needs them.
    pub(super) fn fit_window(&self, index: usize, length: usize) -> usize {
        let running = &self.running[index];
        let own = window_blocks_needed(running);
        if running.window_table.is_none() || running.blocks_needed(length) <= own {
            return length;
        }
        let spare =
            (self.cache.window_blocks.num_free()).saturating_sub(self.window_blocks_needed());
        let end = (running.block_table.len() + own + spare) * self.capacity.block_size;
        length.min(end - running.num_scheduled)
    }
}

fn window_blocks_needed(running: &RunningRequest) -> usize {
    running.window_table.as_ref().map_or(0, |table| {
        let missing = table.window.num_blocks().saturating_sub(table.blocks.len());
        let for_next_row = match running.least_row_length() {
            1 => 0,
            length => running.blocks_needed(length),
        };
        (missing.max(for_next_row)).min(running.blocks_needed(running.num_pending()))
    })
}
