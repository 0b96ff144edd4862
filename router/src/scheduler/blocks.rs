//! The KV cache's blocks.

/// Hands out the most recently freed block, else the lowest that was never used. So the cache's
/// memory is touched only up to the peak of demand, and what is reused is likely still warm.
pub struct BlockAllocator {
    freed: Vec<u32>,
    untouched: std::ops::Range<u32>,
}

impl BlockAllocator {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            freed: Vec::new(),
            untouched: 0..num_blocks as u32,
        }
    }

    pub fn num_free(&self) -> usize {
        self.freed.len() + self.untouched.len()
    }

    pub fn allocate(&mut self) -> Option<u32> {
        self.freed.pop().or_else(|| self.untouched.next())
    }

    pub fn free(&mut self, table: Vec<u32>) {
        // Reversed, so that the next request walks through memory in the same direction.
        self.freed.extend(table.into_iter().rev());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_proptest())]

        #[test]
        fn blocks_have_one_owner_and_stay_below_the_peak_of_demand(
            num_blocks in 0..40_usize,
            actions in prop::collection::vec((any::<bool>(), 0..8_usize), 0..100),
        ) {
            let mut allocator = BlockAllocator::new(num_blocks);
            let mut tables: Vec<Vec<u32>> = Vec::new();
            let mut peak = 0;
            for (allocate, n) in actions {
                if allocate {
                    let available = allocator.num_free();
                    let table: Vec<_> = (0..n).filter_map(|_| allocator.allocate()).collect();
                    prop_assert_eq!(table.len(), n.min(available));
                    tables.push(table);
                } else if n < tables.len() {
                    allocator.free(tables.remove(n));
                }
                let held = tables.concat();
                peak = peak.max(held.len());
                prop_assert_eq!(held.iter().collect::<HashSet<_>>().len(), held.len());
                prop_assert_eq!(held.len() + allocator.num_free(), num_blocks);
                prop_assert!(held.iter().all(|&block| (block as usize) < peak));
            }
        }
    }
}
