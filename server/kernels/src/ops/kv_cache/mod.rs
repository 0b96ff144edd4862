//! The paged KV cache of one layer.

pub(super) mod codes;
mod hadamard;
mod rope;

use self::codes::{Codes, SCALE_BYTES, with_codes};
use self::hadamard::Hadamard;
pub use self::rope::{RotateHeads, rotate_and_cache};
use crate::batch::{BLOCK_TOKENS, Batch, BlockPool};
use crate::cache_file::{Paged, Pages};
use crate::element::{Dtype, Element, with_element};
use crate::matrix::TILE;
use crate::memory::{Shared, prefetch_to_write};
use crate::simd::{Simd, vectors};
use crate::{Result, ensure};

/// The numbers of query heads and of KV heads, and the size of a head.
#[derive(Clone, Copy)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
    /// In latent attention the value is this many last elements of the key. Otherwise this is 0.
    pub latent: usize,
}

impl Heads {
    /// How many query heads share a KV head.
    pub(super) fn group(self) -> usize {
        self.query / self.key_value
    }

    pub fn value_size(self) -> usize {
        if self.latent > 0 {
            self.latent
        } else {
            self.size
        }
    }

    /// The width of a row of queries, keys and values.
    pub(super) fn qkv_width(self) -> usize {
        (self.query + self.key_value * (1 + usize::from(self.latent == 0))) * self.size
    }

    /// How many tiles cover the width of one value head.
    pub(super) fn value_tiles(self) -> usize {
        self.value_size().div_ceil(TILE)
    }

    /// The size of a head in a quantized cache, which pads it to whole tiles.
    pub(super) fn padded_size(self) -> usize {
        self.size.next_multiple_of(TILE)
    }

    /// The bytes of a page's keys, with any scales, and of its values.
    fn page_parts(self, dtype: CacheDtype) -> [usize; 2] {
        let tiles = usize::from(self.latent == 0) * self.value_tiles();
        match dtype {
            CacheDtype::Float(dtype) => {
                [self.size, tiles * TILE].map(|size| size * BLOCK_TOKENS * dtype.size())
            }
            CacheDtype::Quantized(width) => with_codes!(width, |K, V| {
                [SCALE_BYTES + tiles * K::TILE_BYTES, tiles * V::TILE_BYTES]
            }),
        }
    }

    pub fn block_bytes(self, dtype: CacheDtype) -> usize {
        self.key_value * self.page_parts(dtype).iter().sum::<usize>()
    }
}

#[derive(Clone, Copy)]
pub enum CacheDtype {
    Float(Dtype),
    Quantized(Width),
}

#[derive(Clone, Copy)]
pub enum Width {
    Int8,
    /// Values have 4 bits. Keys have 5, since their errors cost several times as much.
    Int4,
}

/// One head's pages of this many blocks are adjacent. Longer runs would spread the first blocks in
/// use over more huge pages, and shorter ones would crowd a head into a few sets of the L2 cache.
pub const RUN_BLOCKS: usize = 16;

/// The cache is [runs, KV heads, [`RUN_BLOCKS`]] pages, each with its keys and then its values.
///
/// Float keys are [head size, positions], and values [value tiles, positions, `TILE`]. So both are
/// matrix tiles that the float GEMM reads in place. In latent attention a page has only the keys.
/// [`codes`] describes a quantized page.
pub struct KvCache {
    pub(super) heads: Heads,
    pub(super) dtype: CacheDtype,
    pub(super) pool: BlockPool,
    /// The rotation of a quantized cache's keys and values.
    pub(super) hadamard: Hadamard,
    blocks: usize,
    key_bytes: usize,
    page_bytes: usize,
    memory: Shared,
}

const _: () = assert!(BLOCK_TOKENS == TILE);

impl Paged for KvCache {
    #[inline(always)]
    fn pages(&self) -> Pages<'_> {
        Pages {
            memory: &self.memory,
            parts: self.heads.key_value,
            entries: self.blocks,
            run_entries: RUN_BLOCKS,
            page_bytes: self.page_bytes,
        }
    }
}

impl KvCache {
    pub fn new(heads: Heads, dtype: CacheDtype, pool: BlockPool, blocks: usize) -> Result<Self> {
        ensure(
            heads.query > 0
                && heads.query.is_multiple_of(heads.key_value)
                && heads.size >= heads.latent.max(1),
            "query heads must be a multiple of the KV heads, and as wide as any latent",
        )?;
        ensure(
            heads.latent == 0 || matches!(dtype, CacheDtype::Float(_)),
            "the cache of latent attention cannot be quantized",
        )?;
        let [key_bytes, value_bytes] = heads.page_parts(dtype);
        Ok(Self {
            memory: Shared::zeroed_huge(blocks.saturating_mul(heads.block_bytes(dtype)))?,
            hadamard: Hadamard::new(heads.padded_size()),
            page_bytes: key_bytes + value_bytes,
            key_bytes,
            heads,
            dtype,
            pool,
            blocks,
        })
    }

    pub(super) fn check(&self, batch: &Batch) -> Result<()> {
        let inside = batch.blocks_needed(self.pool) <= self.blocks;
        ensure(inside, "a block is outside the KV cache")
    }

    /// Where a page starts, and its length in bytes. They are good only for a prefetch.
    #[inline(always)]
    pub(super) fn page_address(&self, head: usize, block: usize) -> (*const u8, usize) {
        let start = self.memory.pointer::<u8>(&self.pages().range(head, block));
        (start, self.page_bytes)
    }

    /// Writing one position's key touches every cache line of a page's keys, one store at a time.
    #[inline(always)]
    fn prefetch_keys(&self, head: usize, block: usize) {
        prefetch_to_write(self.page_address(head, block).0, self.key_bytes);
    }

    /// One head's keys and values in one block.
    ///
    /// # Safety
    /// Nothing may write to the cache while they are in use.
    #[inline(always)]
    pub(super) unsafe fn page(&self, head: usize, block: usize) -> Page<'_> {
        // SAFETY: passed on to the caller.
        let bytes = unsafe { self.memory.slice(self.pages().range(head, block)) };
        let (keys, values) = bytes.split_at(self.key_bytes);
        Page { keys, values }
    }

    /// `scratch` has room for a padded head.
    ///
    /// # Safety
    /// Nothing else may read or write that slot of the cache meanwhile.
    #[inline(always)]
    unsafe fn write<S: Simd>(
        &self,
        s: S,
        head: usize,
        slot: usize,
        [key, value]: [&[f32]; 2],
        scratch: &mut [f32],
    ) {
        let page = self.pages().range(head, slot / BLOCK_TOKENS);
        let (page, offset) = (self.memory.pointer::<u8>(&page), slot % BLOCK_TOKENS);
        assert!(key.len() == self.heads.size && value.len() <= key.len());
        // SAFETY: the page is in bounds and was sized for heads of this length and type, and the
        // caller excludes others from the slot.
        unsafe {
            match self.dtype {
                CacheDtype::Float(dtype) => with_element!(dtype, |E| {
                    write_floats::<S, E>(s, page.cast(), offset, key, value);
                }),
                CacheDtype::Quantized(width) => with_codes!(width, |K, V| {
                    codes::write::<S, K, V>(s, &self.hadamard, page, offset, [key, value], scratch);
                }),
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    pub keys: &'a [u8],
    pub values: &'a [u8],
}

/// # Safety
/// `page` must be a page for such a key and value, whose position `offset` nothing else touches.
#[inline(always)]
unsafe fn write_floats<S: Simd, E: Element>(
    s: S,
    page: *mut E,
    offset: usize,
    key: &[f32],
    value: &[f32],
) {
    for (part, key) in key.chunks(TILE).enumerate() {
        for (index, &element) in narrow::<S, E>(s, key)[..key.len()].iter().enumerate() {
            let row = part * TILE + index;
            // SAFETY: the page has a row for each element of the key, and column `offset` is ours.
            unsafe { page.add(row * TILE + offset).write(element) };
        }
    }
    for (tile, value) in value.chunks(TILE).enumerate() {
        let row = key.len() + tile * BLOCK_TOKENS + offset;
        // SAFETY: the page has this tile, and its row `offset` is ours.
        unsafe { page.cast::<[E; TILE]>().add(row).write(narrow(s, value)) };
    }
}

/// Converts up to a tile's width of values, and pads them with zeros.
#[inline(always)]
fn narrow<S: Simd, E: Element>(s: S, values: &[f32]) -> [E; TILE] {
    let mut row = [E::zeroed(); TILE];
    for at in vectors::<S>(TILE) {
        E::store(
            s,
            &mut row[at..],
            s.load_at(values, at.min(values.len()), 0.0),
        );
    }
    row
}
