//! The prefix cache's index, from tokens to the block that holds their keys and values.
//!
//! Blocks form a tree for each adapter: one is found by its parent and its own tokens, compared
//! exactly. A parent is named by an id that is never used again, so a block whose parent was
//! evicted is out of reach, and cannot be taken for the child of whatever takes the parent's place.

use std::collections::HashMap;
use std::sync::Arc;

/// Names a sequence of whole blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PrefixId {
    /// Each adapter has its own root, because it computes different keys and values.
    Empty {
        adapter: u32,
    },
    Computed(u64),
}

type Key = (PrefixId, Arc<[u32]>);

#[derive(Clone, Copy)]
pub struct Entry {
    pub block: u32,
    /// The prefix that ends with this block.
    pub prefix: PrefixId,
}

#[derive(Default)]
pub struct PrefixTree {
    entries: HashMap<Key, Entry>,
    keys: HashMap<u32, Key>,
    last_id: u64,
}

impl PrefixTree {
    pub fn get(&self, parent: PrefixId, tokens: &[u32]) -> Option<Entry> {
        self.entries.get(&(parent, tokens.into())).copied()
    }

    pub fn contains(&self, block: u32) -> bool {
        self.keys.contains_key(&block)
    }

    /// Maps these tokens to `block`. If it replaces another block, it inherits that one's children.
    pub fn insert(&mut self, parent: PrefixId, tokens: &[u32], block: u32) -> PrefixId {
        let key = (parent, Arc::from(tokens));
        let prefix = if let Some(replaced) = self.entries.get(&key) {
            self.keys.remove(&replaced.block);
            replaced.prefix
        } else {
            self.last_id += 1;
            PrefixId::Computed(self.last_id)
        };
        self.keys.insert(block, key.clone());
        self.entries.insert(key, Entry { block, prefix });
        prefix
    }

    pub fn remove(&mut self, block: u32) {
        if let Some(key) = self.keys.remove(&block) {
            self.entries.remove(&key);
        }
    }
}
