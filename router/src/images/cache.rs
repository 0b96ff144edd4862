//! What the shard has made of recent images, within a limit on its bytes.

use std::sync::Arc;

use bytes::Bytes;
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use crate::pb;
use crate::scheduler::Digest;

pub type ImageCache<V> = Cache<Digest, V, BySize>;

#[derive(Clone, Default)]
pub struct BySize;

impl Weighter<Digest, Bytes> for BySize {
    fn weight(&self, _: &Digest, values: &Bytes) -> u64 {
        values.len() as u64
    }
}

impl Weighter<Digest, Arc<pb::ImageLayout>> for BySize {
    fn weight(&self, _: &Digest, layout: &Arc<pb::ImageLayout>) -> u64 {
        (layout.text.len() + size_of::<(Digest, pb::ImageLayout)>()) as u64
    }
}

/// It has one shard, so that a single entry may take most of it.
pub fn with_capacity<V: Clone>(bytes: u64) -> ImageCache<V>
where
    BySize: Weighter<Digest, V>,
{
    let mut options = OptionsBuilder::new();
    (options.shards(1).weight_capacity(bytes)).estimated_items_capacity(256);
    let options = options.build().expect("both capacities are set");
    Cache::with_options(options, BySize, Default::default(), Default::default())
}
