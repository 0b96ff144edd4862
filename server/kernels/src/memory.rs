//! Zeroed memory from `mmap`, whose pages cost nothing until they are touched.

use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

const CACHE_LINE: usize = 64;

/// Weights are carved from regions of this size, so that small matrices share huge pages.
const REGION_BYTES: usize = 64 << 20;

/// Prefetches `count` values from `start`, which need not be a valid address. They go to the L2
/// cache, since L1 allows too few outstanding requests to hide the latency of memory.
#[inline(always)]
pub fn prefetch<T>(start: *const T, count: usize) {
    for line in 0..(count * size_of::<T>()).div_ceil(CACHE_LINE) {
        let address = start.cast::<i8>().wrapping_add(line * CACHE_LINE);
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

fn map(bytes: usize) -> Result<MmapRaw> {
    let mapping = MmapOptions::new()
        .len(bytes.max(1))
        .no_reserve_swap()
        .map_anon();
    mapping
        .map(MmapRaw::from)
        .map_err(|source| Error::Memory { bytes, source })
}

/// An array of weights with one owner, on huge pages where the system allows.
pub struct Weights<T> {
    region: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    element: std::marker::PhantomData<T>,
}

impl<T: Pod> Weights<T> {
    pub fn zeroed(len: usize) -> Result<Self> {
        /// The region being filled, and its first free byte.
        static CURRENT: Mutex<Option<(Arc<MmapRaw>, usize)>> = Mutex::new(None);
        const { assert!(align_of::<T>() <= CACHE_LINE) };

        let bytes = len.saturating_mul(size_of::<T>());
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let (region, offset) = match current.take() {
            Some((region, free)) if bytes <= region.len().saturating_sub(free) => (region, free),
            _ => {
                let region = map(bytes.max(REGION_BYTES))?;
                // The advice may fail: without huge pages the same memory is somewhat slower.
                #[cfg(target_os = "linux")]
                let _ = region.advise(memmap2::Advice::HugePage);
                (Arc::new(region), 0)
            }
        };
        let free = (offset + bytes).next_multiple_of(CACHE_LINE);
        *current = (free < region.len()).then(|| (region.clone(), free));
        Ok(Self {
            region,
            offset,
            len,
            element: std::marker::PhantomData,
        })
    }

    pub fn copied(from: &[T]) -> Result<Self> {
        let mut weights = Self::zeroed(from.len())?;
        weights.copy_from_slice(from);
        Ok(weights)
    }
}

impl<T> Weights<T> {
    #[inline(always)]
    fn start(&self) -> *mut T {
        self.region.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

impl<T: Pod> Deref for Weights<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` gave this aligned range of the region to `self` alone, and any bytes
        // are a valid `T`.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Weights<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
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
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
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
