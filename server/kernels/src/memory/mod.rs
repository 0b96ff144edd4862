//! Zeroed memory from `mmap`, whose pages cost nothing until they are touched.

mod arena;
mod weights;

use std::ops::Range;
use std::slice;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

pub use self::arena::Arena;
pub use self::weights::Weights;
use crate::{Error, Result};

const CACHE_LINE: usize = 64;

/// Prefetches `count` values from `start`, which need not be a valid address. They go to the L2
/// cache, since L1 allows too few outstanding requests to hide the latency of memory.
#[inline(always)]
pub fn prefetch<T>(start: *const T, count: usize) {
    for address in cache_lines(start, count) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address);
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack));
        }
    }
}

/// Takes the cache lines of `count` values from the other cores, ahead of a store.
#[inline(always)]
pub fn prefetch_to_write<T>(start: *const T, count: usize) {
    for address in cache_lines(start, count) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it never faults, and 64-bit processors that lack it take it for a NOP.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack));
        }
    }
}

#[inline(always)]
fn cache_lines<T>(start: *const T, count: usize) -> impl Iterator<Item = *const i8> {
    let lines = 0..(count * size_of::<T>()).div_ceil(CACHE_LINE);
    lines.map(move |line| start.cast::<i8>().wrapping_add(line * CACHE_LINE))
}

fn map(bytes: usize) -> Result<MmapRaw> {
    let mapping = MmapOptions::new()
        .len(bytes.max(1))
        .no_reserve_swap()
        .map_anon();
    mapping
        .map(MmapRaw::from)
        .map_err(|source| Error::Memory { bytes, source })
}

/// Memory whose parts are read and written by several threads at once.
pub struct Shared(MmapRaw);

impl From<MmapRaw> for Shared {
    fn from(mapping: MmapRaw) -> Self {
        Self(mapping)
    }
}

impl Shared {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        map(bytes).map(Self)
    }

    /// On huge pages where the system allows, for memory that is used from its start on.
    pub fn zeroed_huge(bytes: usize) -> Result<Self> {
        let mapping = map(bytes)?;
        weights::advise_huge_pages(&mapping);
        Ok(Self(mapping))
    }

    /// The first of the elements in `range`, which is checked to lie within the mapping.
    #[inline(always)]
    pub fn pointer<T: Pod>(&self, range: &Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.0.len() / size_of::<T>());
        self.0.as_mut_ptr().cast::<T>().wrapping_add(range.start)
    }

    /// # Safety
    /// Nothing may write to `range` while the slice lives.
    #[inline(always)]
    pub unsafe fn slice<T: Pod>(&self, range: Range<usize>) -> &[T] {
        // SAFETY: the range is inside a page-aligned mapping, any bytes are a valid `T`, and the
        // caller excludes writers.
        unsafe { slice::from_raw_parts(self.pointer(&range), range.len()) }
    }

    /// # Safety
    /// Nothing else may read or write `range` while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice_mut<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: as in `slice`, and the caller excludes every other access.
        unsafe { slice::from_raw_parts_mut(self.pointer(&range), range.len()) }
    }
}
