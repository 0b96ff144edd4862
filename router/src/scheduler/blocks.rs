//! The KV cache's blocks: who holds them, and which are kept for later requests.

use std::collections::BTreeMap;

use super::prefix::{Entry, PrefixId, PrefixTree};

/// A block is held by requests, idle (computed, and kept in case its tokens come again), or empty.
pub struct BlockPool {
    num_blocks: usize,
    max_idle: usize,
    /// The blocks that were ever handed out. They are the lowest, so the rest of the cache's
    /// memory stays untouched.
    touched: Vec<BlockState>,
    /// Touched blocks that are empty again. The last is reused first, while it is still warm.
    emptied: Vec<u32>,
    /// The idle blocks by `released_at`, so the first is the least recently used.
    idle: BTreeMap<u64, u32>,
    num_releases: u64,
    tree: PrefixTree,
}

#[derive(Default)]
struct BlockState {
    num_holders: u32,
    released_at: u64,
}

impl BlockPool {
    /// Once `max_idle` blocks are idle, they are evicted before new memory is touched.
    pub fn new(num_blocks: usize, max_idle: usize) -> Self {
        Self {
            num_blocks,
            max_idle,
            touched: Vec::new(),
            emptied: Vec::new(),
            idle: BTreeMap::new(),
            num_releases: 0,
            tree: PrefixTree::default(),
        }
    }

    /// The blocks that no request holds, idle ones included.
    pub fn num_free(&self) -> usize {
        self.emptied.len() + self.idle.len() + self.num_blocks - self.touched.len()
    }

    pub fn num_idle(&self) -> usize {
        self.idle.len()
    }

    pub fn is_held(&self, block: u32) -> bool {
        self.touched[block as usize].num_holders > 0
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let block = if let Some(block) = self.emptied.pop() {
            block
        } else if self.touched.len() < self.num_blocks && self.idle.len() < self.max_idle.max(1) {
            self.touched.push(BlockState::default());
            self.touched.len() as u32 - 1
        } else {
            let (_, block) = self.idle.pop_first()?;
            self.tree.remove(block);
            block
        };
        self.touched[block as usize].num_holders = 1;
        Some(block)
    }

    pub fn release(&mut self, block_table: Vec<u32>) {
        // Releasing in reverse evicts a prefix from its end, and gives the next request the emptied
        // blocks in their original order.
        for block in block_table.into_iter().rev() {
            let state = &mut self.touched[block as usize];
            state.num_holders -= 1;
            if state.num_holders == 0 && self.tree.contains(block) {
                self.num_releases += 1;
                state.released_at = self.num_releases;
                self.idle.insert(self.num_releases, block);
            } else if state.num_holders == 0 {
                self.emptied.push(block);
            }
        }
    }

    /// The computed blocks that follow `prefix` and hold the leading `blocks` of tokens.
    pub fn find<'a>(
        &self,
        mut prefix: PrefixId,
        blocks: impl Iterator<Item = &'a [u32]>,
    ) -> impl Iterator<Item = Entry> {
        blocks.map_while(move |tokens| {
            let entry = self.tree.get(prefix, tokens)?;
            prefix = entry.prefix;
            Some(entry)
        })
    }

    /// Adds a holder to a block that [`Self::find`] gave.
    pub fn share(&mut self, block: u32) {
        let state = &mut self.touched[block as usize];
        if state.num_holders == 0 {
            self.idle.remove(&state.released_at);
        }
        state.num_holders += 1;
    }

    /// Adds a held block to the prefix cache. Every position in it must have been computed.
    pub fn cache(&mut self, parent: PrefixId, tokens: &[u32], block: u32) -> PrefixId {
        if let Some(duplicate) = self.tree.get(parent, tokens) {
            if self.is_held(duplicate.block) {
                return duplicate.prefix;
            }
            // An idle duplicate is replaced, because evicting it would orphan the blocks after it.
            let released_at = self.touched[duplicate.block as usize].released_at;
            self.emptied.extend(self.idle.remove(&released_at));
        }
        self.tree.insert(parent, tokens, block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: PrefixId = PrefixId::Empty { adapter: 0 };

    /// Computes `tokens`, one to a block, and leaves them idle.
    fn compute(pool: &mut BlockPool, tokens: &[u32]) {
        let block_table: Vec<_> = tokens.iter().map(|_| pool.allocate().unwrap()).collect();
        let mut prefix = EMPTY;
        for (tokens, &block) in tokens.chunks(1).zip(&block_table) {
            prefix = pool.cache(prefix, tokens, block);
        }
        pool.release(block_table);
    }

    fn hits(pool: &BlockPool, tokens: &[u32]) -> Vec<u32> {
        let found = pool.find(EMPTY, tokens.chunks(1));
        found.map(|entry| entry.block).collect()
    }

    #[test]
    fn a_block_is_found_only_after_the_same_tokens() {
        let mut pool = BlockPool::new(8, 8);
        compute(&mut pool, &[1, 2, 3]);
        compute(&mut pool, &[4]);
        assert_eq!(hits(&pool, &[1, 2, 3, 4]), [0, 1, 2]);
        assert_eq!(hits(&pool, &[1, 3]), [0]);
        assert_eq!(hits(&pool, &[4, 2]), [3]);
    }

    #[test]
    fn the_least_recently_used_prefix_is_evicted_from_its_end() {
        let mut pool = BlockPool::new(4, 4);
        compute(&mut pool, &[1, 2]);
        compute(&mut pool, &[3, 4]);
        let used_again = hits(&pool, &[1, 2]);
        used_again.iter().for_each(|&block| pool.share(block));
        pool.release(used_again);

        compute(&mut pool, &[5]);
        assert_eq!(hits(&pool, &[1, 2]), [0, 1]);
        assert_eq!(hits(&pool, &[3, 4]), [2]);
    }

    #[test]
    fn a_block_that_is_computed_again_keeps_what_followed_it() {
        let mut pool = BlockPool::new(8, 8);
        compute(&mut pool, &[1, 2]);
        compute(&mut pool, &[1]);
        assert_eq!(hits(&pool, &[1, 2]), [2, 1]);
        assert_eq!((pool.num_idle(), pool.num_free()), (2, 8));
    }

    #[test]
    fn idle_blocks_beyond_the_limit_touch_no_more_memory() {
        let mut pool = BlockPool::new(100, 3);
        (0..50).for_each(|token| compute(&mut pool, &[token]));
        assert_eq!(pool.touched.len(), 3);

        // Requests can still have every block.
        assert_eq!(std::iter::from_fn(|| pool.allocate()).count(), 100);
    }
}
