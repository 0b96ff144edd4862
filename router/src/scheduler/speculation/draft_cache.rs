//! Which positions a draft model's KV cache has.
//!
//! Its keys and values lie in blocks with the same numbers as the model's, but are computed only
//! when a request drafts. So they belong to a block, whoever holds it: they outlast a request in the
//! prefix cache, and are lost when the block is given other tokens.

pub struct DraftCache {
    block_size: usize,
    /// By block, how many of its first positions are computed, or will be by the steps in flight.
    /// Blocks past the end have none.
    filled: Vec<usize>,
}

impl DraftCache {
    pub fn new(block_size: usize) -> Self {
        Self {
            block_size,
            filled: Vec::new(),
        }
    }

    /// The first position of a request that the draft model lacks.
    pub fn first_missing(&self, block_table: &[u32]) -> usize {
        let filled = |block: &u32| self.filled.get(*block as usize).copied().unwrap_or(0);
        let is_whole = |block: &&u32| filled(block) == self.block_size;
        let num_whole = block_table.iter().take_while(is_whole).count();
        num_whole * self.block_size + block_table.get(num_whole).map_or(0, filled)
    }

    /// Notes that all of a request's positions before `end` are computed.
    pub fn fill(&mut self, block_table: &[u32], end: usize) {
        for (start, &block) in (0..end).step_by(self.block_size).zip(block_table) {
            let block = block as usize;
            self.filled.resize(self.filled.len().max(block + 1), 0);
            self.filled[block] = self.filled[block].max(self.block_size.min(end - start));
        }
    }

    pub fn clear(&mut self, block: u32) {
        if let Some(filled) = self.filled.get_mut(block as usize) {
            *filled = 0;
        }
    }
}
