//! The shards' pools, and the prefix cache that spans them.

use super::Capacity;
use super::branch_points::Worth;
use super::pool::{Pool, PoolSize};
use super::prefix::{PrefixId, PrefixTree};
use super::speculation::DraftCache;
use super::window::Window;

/// What a running request keeps idle: the end of its prompt, a fork, and its latest block.
const CHECKPOINTS_PER_REQUEST: usize = 4;
const WINDOWS_PER_REQUEST: usize = 2;

/// Every prefix in the tree has a block. It may also have a window block, for the same positions,
/// and a checkpoint of the recurrent state at its end.
pub struct Cache {
    pub blocks: Pool,
    pub window_blocks: Pool,
    pub checkpoints: Pool,
    pub drafts: DraftCache,
    pub window: Option<Window>,
    /// With recurrent states, the number of the first that is a checkpoint.
    pub first_checkpoint: Option<u32>,
    tree: PrefixTree,
}

/// What the prefix cache has of a request's next tokens.
pub struct Hit {
    /// A prefix for each block that the request can skip.
    pub prefixes: Vec<PrefixId>,
    /// How many blocks it could skip if it needed neither a checkpoint nor window blocks.
    pub num_matched: usize,
}

impl Cache {
    pub fn new(capacity: &Capacity) -> Self {
        let checkpoints = capacity.checkpoints.filter(|_| capacity.prefix_caching);
        let (window, window_blocks) = capacity.window.unzip();
        Self {
            blocks: Pool::new(PoolSize {
                size: capacity.num_blocks,
                max_idle: capacity.max_idle_blocks,
            }),
            window_blocks: Pool::new(window_blocks.unwrap_or_default()),
            checkpoints: Pool::new(checkpoints.unwrap_or_default()),
            drafts: DraftCache::new(capacity.block_size),
            window,
            first_checkpoint: capacity.checkpoints.map(|_| capacity.num_slots as u32),
            tree: PrefixTree::default(),
        }
    }

    /// A request holds all its blocks, but not its branch points, which must give way when a pool is
    /// full. So these would count against the limit on idle memory, which is not meant for them.
    pub fn set_num_running(&mut self, count: usize) {
        let window = self.window.map_or(0, Window::num_blocks);
        self.window_blocks.extra_idle = count * WINDOWS_PER_REQUEST * window;
        self.checkpoints.extra_idle = count * CHECKPOINTS_PER_REQUEST;
    }

    /// Raises the worth of what a request needs to resume after `prefixes`, one for each block,
    /// and counts it as used.
    pub fn keep(&mut self, prefixes: &[PrefixId], worth: Worth) {
        if let Some(&last) = prefixes.last() {
            self.checkpoints.raise_worth(last, worth);
        }
        if let Some(window) = self.window {
            for &prefix in &prefixes[window.first_block_at(prefixes.len())..] {
                self.window_blocks.raise_worth(prefix, worth);
            }
        }
    }

    /// Whether a request needs neither a checkpoint nor window blocks to take over a prefix.
    pub fn resumes_at_any_block(&self) -> bool {
        self.window.is_none() && self.first_checkpoint.is_none()
    }

    /// There must be a free block.
    pub fn allocate_block(&mut self) -> u32 {
        let (block, evicted) = self.blocks.allocate();
        self.drafts.clear(block);
        if let Some(prefix) = evicted {
            self.tree.remove(prefix);
            self.window_blocks.forget(prefix);
            self.checkpoints.forget(prefix);
        }
        block
    }

    pub fn release_blocks(&mut self, block_table: &[u32]) {
        // Releasing in reverse evicts a prefix from its end, and gives the next request the emptied
        // blocks in their original order.
        for &block in block_table.iter().rev() {
            self.blocks.release(block);
        }
    }

    /// Adds a held block to the prefix cache. Every position in it must have been computed.
    pub fn cache_block(&mut self, parent: PrefixId, tokens: &[u32], block: u32) -> PrefixId {
        let prefix = self.tree.insert(parent, tokens);
        self.blocks.cache(prefix, block);
        prefix
    }

    /// Looks up the `blocks` of tokens that follow `prefix`, which is `point` blocks long. The
    /// request must hold its window at that point.
    pub fn find(
        &self,
        mut prefix: PrefixId,
        point: usize,
        blocks: impl Iterator<Item = impl AsRef<[u32]>>,
    ) -> Hit {
        let matched = blocks.map_while(|tokens| {
            prefix = self.tree.get(prefix, tokens.as_ref())?;
            Some(prefix)
        });
        let mut prefixes: Vec<_> = matched.collect();
        let (mut num_usable, mut last_gap) = (0, 0);
        for (&prefix, count) in prefixes.iter().zip(1..) {
            if !self.window_blocks.contains(prefix) {
                last_gap = point + count;
            }
            let has_window = |window: Window| window.first_block_at(point + count) >= last_gap;
            if self.window.is_none_or(has_window)
                && (self.first_checkpoint.is_none() || self.checkpoints.contains(prefix))
            {
                num_usable = count;
            }
        }
        let num_matched = prefixes.len();
        prefixes.truncate(num_usable);
        Hit {
            prefixes,
            num_matched,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: PrefixId = PrefixId::Empty { adapter: 0 };

    fn cache_of(num_blocks: usize) -> Cache {
        Cache::new(&Capacity {
            num_blocks,
            ..Capacity::ROOMY
        })
    }

    /// Computes `tokens`, one to a block, and leaves them idle.
    fn compute(cache: &mut Cache, tokens: &[u32]) {
        let block_table: Vec<_> = tokens.iter().map(|_| cache.allocate_block()).collect();
        let mut prefix = EMPTY;
        for (tokens, &block) in tokens.chunks(1).zip(&block_table) {
            prefix = cache.cache_block(prefix, tokens, block);
        }
        cache.release_blocks(&block_table);
    }

    /// Uses the cached blocks of `tokens`, and leaves them idle.
    fn hits(cache: &mut Cache, tokens: &[u32]) -> Vec<u32> {
        let found = cache.find(EMPTY, 0, tokens.chunks(1)).prefixes.into_iter();
        let block_table: Vec<_> = found.map(|prefix| cache.blocks.share(prefix)).collect();
        cache.release_blocks(&block_table);
        block_table
    }

    #[test]
    fn a_block_is_found_only_after_the_same_tokens() {
        let mut cache = cache_of(8);
        compute(&mut cache, &[1, 2, 3]);
        compute(&mut cache, &[4]);
        assert_eq!(hits(&mut cache, &[1, 2, 3, 4]), [0, 1, 2]);
        assert_eq!(hits(&mut cache, &[1, 3]), [0]);
        assert_eq!(hits(&mut cache, &[4, 2]), [3]);
    }

    #[test]
    fn the_least_recently_used_prefix_is_evicted_from_its_end() {
        let mut cache = cache_of(4);
        compute(&mut cache, &[1, 2]);
        compute(&mut cache, &[3, 4]);
        hits(&mut cache, &[1, 2]);

        compute(&mut cache, &[5]);
        assert_eq!(hits(&mut cache, &[1, 2]), [0, 1]);
        assert_eq!(hits(&mut cache, &[3, 4]), [2]);
    }

    #[test]
    fn a_block_that_is_computed_again_keeps_what_followed_it() {
        let mut cache = cache_of(8);
        compute(&mut cache, &[1, 2]);
        compute(&mut cache, &[1]);
        assert_eq!(hits(&mut cache, &[1, 2]), [2, 1]);
        assert_eq!((cache.blocks.usage().idle, cache.blocks.num_free()), (2, 8));
    }
}
