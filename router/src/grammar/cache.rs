//! Keeps compiled grammars, because an agent sends the same tools with every turn.

use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use super::{CompiledGrammar, Grammar};

const MAX_CACHE_BYTES: u64 = 32 << 20;
/// About this many grammars of a few tools fit. The cache sizes its bookkeeping by it.
const EXPECTED_GRAMMARS: usize = 64;

pub type GrammarCache = Cache<Grammar, CompiledGrammar, Memory>;

/// Weighs an entry by an estimate of its memory.
#[derive(Clone)]
pub struct Memory;

impl Weighter<Grammar, CompiledGrammar> for Memory {
    fn weight(&self, source: &Grammar, compiled: &CompiledGrammar) -> u64 {
        (source.size() + compiled.memory()) as u64
    }
}

pub fn new() -> GrammarCache {
    // By default the capacity is split into parts, each too small for a large grammar.
    let options = OptionsBuilder::new()
        .shards(1)
        .estimated_items_capacity(EXPECTED_GRAMMARS)
        .weight_capacity(MAX_CACHE_BYTES)
        .build()
        .expect("both capacities are set");
    Cache::with_options(options, Memory, <_>::default(), <_>::default())
}
