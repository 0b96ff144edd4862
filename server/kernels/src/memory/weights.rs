//! Arrays of weights, and the regions of memory that they are carved from.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use memmap2::MmapRaw;

use super::{Arena, CACHE_LINE, map};
use crate::Result;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// The least size of a region, so that small matrices share huge pages.
const REGION_BYTES: usize = 64 << 20;

/// A part of a mapping, of which the start has been handed out.
pub(super) struct Region {
    pub mapping: Arc<MmapRaw>,
    /// Where the region begins in the mapping.
    pub start: usize,
    pub used: usize,
    pub capacity: usize,
}

impl Region {
    /// Whole huge pages of zeros, with room for at least `bytes`.
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let pages = bytes.max(REGION_BYTES).div_ceil(HUGE_PAGE);
        // Older kernels do not align a mapping to a huge page, so it has one to spare.
        let mapping = map((pages + 1).saturating_mul(HUGE_PAGE))?;
        advise_huge_pages(&mapping);
        Ok(Self {
            start: mapping.as_ptr().align_offset(HUGE_PAGE),
            mapping: Arc::new(mapping),
            used: 0,
            capacity: pages * HUGE_PAGE,
        })
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        bytes <= self.capacity - self.used
    }

    pub fn carve<T: Pod>(&mut self, len: usize) -> Weights<T> {
        let (offset, bytes) = (self.used, len * size_of::<T>());
        assert!(self.has_room(bytes));
        self.used = (offset + bytes).next_multiple_of(CACHE_LINE);
        self.array(offset, len)
    }

    /// The elements at `offset`, which must have been handed out. Only `carve`'s may be written.
    pub fn array<T: Pod>(&self, offset: usize, len: usize) -> Weights<T> {
        const { assert!(align_of::<T>() <= CACHE_LINE) };
        assert!(offset.is_multiple_of(CACHE_LINE) && offset + len * size_of::<T>() <= self.used);
        Weights {
            mapping: self.mapping.clone(),
            offset: self.start + offset,
            len,
            element: PhantomData,
        }
    }

    /// Where `array` begins, if it is in this region.
    pub fn offset_of<T>(&self, array: &Weights<T>) -> Option<usize> {
        Arc::ptr_eq(&self.mapping, &array.mapping).then(|| array.offset - self.start)
    }
}

/// The advice may fail: without huge pages the same memory is somewhat slower.
pub(super) fn advise_huge_pages(mapping: &MmapRaw) {
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
}

/// An array of weights, on huge pages where the system allows. It is written only by the
/// constructor of the matrix that holds it.
pub struct Weights<T> {
    mapping: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Weights<T> {
    /// Within [`Arena::fill`] the array is part of that arena.
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        /// The region being filled. An earlier one is freed with the last of its arrays.
        static CURRENT: Mutex<Option<Region>> = Mutex::new(None);

        if let Some(array) = Arena::with_current(|arena| arena.zeroed(len)) {
            return array;
        }
        let bytes = len.saturating_mul(size_of::<T>());
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let mut region = match current.take() {
            Some(region) if region.has_room(bytes) => region,
            _ => Region::zeroed(bytes)?,
        };
        let array = region.carve(len);
        *current = (region.capacity == REGION_BYTES).then_some(region);
        Ok(array)
    }

    pub(crate) fn copied(from: &[T]) -> Result<Self> {
        let mut weights = Self::zeroed(from.len())?;
        weights.copy_from_slice(from);
        Ok(weights)
    }
}

impl<T> Weights<T> {
    #[inline(always)]
    fn start(&self) -> *mut T {
        self.mapping.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

impl<T: Pod> Deref for Weights<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `Region::array` checked that this aligned range is within the mapping, any bytes
        // are a valid `T`, and nothing writes to it once a second array can refer to it.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Weights<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`. Only a constructor writes, to a range that `carve` gave to it
        // alone, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}
