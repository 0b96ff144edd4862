//! Weights in memory that is laid out as a file, so that it can be written and mapped again.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::{mem, slice, thread};

use bytemuck::{Pod, cast_slice};
use memmap2::{MmapOptions, MmapRaw};
use twox_hash::XxHash3_128;

use super::CACHE_LINE;
use super::weights::{HUGE_PAGE, Region, Weights, advise_huge_pages};
use crate::{Error, Result};

const OUTSIDE: Error = Error::Invalid("an array lies outside its arena");

thread_local! {
    /// The arena that this thread is filling.
    static CURRENT: RefCell<Option<Arena>> = const { RefCell::new(None) };
}

/// Regions that follow each other in a file, each in whole huge pages. A *position* is an offset
/// in that file. Arrays are only ever added.
#[derive(Default)]
pub struct Arena {
    /// Each region, after its position.
    regions: Vec<(usize, Region)>,
}

impl Arena {
    /// The arena that was written to the first `size` bytes of `file`. This reads nothing.
    pub fn mapped(file: &File, size: usize) -> io::Result<Self> {
        let region = Region {
            mapping: Arc::new(map_file(file, 0, size)?),
            start: 0,
            used: size,
            capacity: size,
        };
        let regions = vec![(0, region)];
        Ok(Self { regions })
    }

    /// As [`Self::mapped`], but a copy in private memory.
    pub fn copied(file: &File, size: usize) -> io::Result<Self> {
        check_range(file, 0, size)?;
        let mut arena = Self::default();
        let mut bytes = arena.zeroed::<u8>(size).map_err(io::Error::other)?;
        file.read_exact_at(&mut bytes, 0)?;
        Ok(arena)
    }

    /// The bytes that it takes in a file.
    pub fn size(&self) -> usize {
        let end = |(position, region): &(usize, Region)| position + pages(region).len();
        self.regions.last().map_or(0, end)
    }

    /// Runs `make`, and places all the weights that it allocates on this thread in this arena.
    pub fn fill<R>(&mut self, make: impl FnOnce() -> R) -> R {
        /// Takes the arena back, even if `make` panics.
        struct Lent<'a>(&'a mut Arena, Option<Arena>);

        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                *self.0 = CURRENT.replace(self.1.take()).expect("it was lent");
            }
        }

        let outer = CURRENT.replace(Some(mem::take(self)));
        let _lent = Lent(self, outer);
        make()
    }

    pub(super) fn with_current<R>(action: impl FnOnce(&mut Self) -> R) -> Option<R> {
        CURRENT.with_borrow_mut(|current| current.as_mut().map(action))
    }

    pub(super) fn zeroed<T: Pod>(&mut self, len: usize) -> Result<Weights<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        if !matches!(self.regions.last(), Some((_, last)) if last.has_room(bytes)) {
            self.regions.push((self.size(), Region::zeroed(bytes)?));
        }
        let (_, last) = self.regions.last_mut().expect("there is one with room");
        Ok(last.carve(len))
    }

    pub(crate) fn position_of<T>(&self, array: &Weights<T>) -> Result<usize> {
        let mut regions = self.regions.iter().rev();
        let found = regions.find_map(|(start, region)| Some(start + region.offset_of(array)?));
        found.ok_or(OUTSIDE)
    }

    /// The array at `position`, which is checked to lie within the arena.
    pub(crate) fn array<T: Pod>(&self, position: usize, len: usize) -> Result<Weights<T>> {
        let mut regions = self.regions.iter();
        let (start, region) = (regions.rfind(|(start, _)| *start <= position)).ok_or(OUTSIDE)?;
        let offset = position - start;
        let end = offset.saturating_add(len.saturating_mul(size_of::<T>()));
        let is_within = offset.is_multiple_of(CACHE_LINE) && end <= region.used;
        is_within.then(|| region.array(offset, len)).ok_or(OUTSIDE)
    }

    /// Adds `content` after a cache line with its length, and returns the position of both.
    pub fn save_record(&mut self, content: &[u8]) -> Result<usize> {
        let mut array = self.zeroed::<u8>(CACHE_LINE + content.len())?;
        array[..size_of::<usize>()].copy_from_slice(&content.len().to_ne_bytes());
        array[CACHE_LINE..].copy_from_slice(content);
        self.position_of(&array)
    }

    pub fn record(&self, position: usize) -> Result<Vec<u8>> {
        let len = self.array::<usize>(position, 1)?[0];
        let array = self.array::<u8>(position, len.saturating_add(CACHE_LINE))?;
        Ok(array[CACHE_LINE..].to_vec())
    }

    /// XXH3 of the XXH3 of each huge page. It leaves the pages of a mapped file in memory.
    pub fn checksum(&self, threads: usize) -> io::Result<u128> {
        let all: Vec<_> = (self.regions.iter())
            .flat_map(|(_, region)| pages(region).chunks(HUGE_PAGE))
            .collect();
        let hash = |share: &[&[u8]]| -> io::Result<Vec<u128>> {
            let hash = |page: &&[u8]| populate(page).map(|()| XxHash3_128::oneshot(page));
            share.iter().map(hash).collect()
        };
        let mut shares = all.chunks(all.len().div_ceil(threads.max(1)).max(1));
        let digests = thread::scope(|scope| {
            let own = shares.next().unwrap_or_default();
            let spawn = |share| thread::Builder::new().spawn_scoped(scope, move || hash(share));
            let helpers = shares.map(spawn).collect::<io::Result<Vec<_>>>()?;
            let mut digests = hash(own)?;
            for helper in helpers {
                digests.extend(helper.join().expect("hashing does not panic")?);
            }
            io::Result::Ok(digests)
        })?;
        Ok(XxHash3_128::oneshot(cast_slice(&digests)))
    }

    /// Writes whole, aligned huge pages, which a file system with large folios caches as such.
    pub fn write(&self, file: &File) -> io::Result<()> {
        (self.regions.iter())
            .try_for_each(|(position, region)| file.write_all_at(pages(region), *position as u64))
    }

    /// Replaces the arena's memory with the pages of `file`, at the same addresses. Kernels may be
    /// reading it meanwhile.
    ///
    /// # Safety
    /// `file` must hold what [`Self::write`] would write now, and must never change.
    #[cfg(target_os = "linux")]
    pub unsafe fn move_to(&mut self, file: &File) -> io::Result<()> {
        /// Each piece is in memory twice while it is moved, so the pieces are small.
        const MOVED_AT_ONCE: usize = 4 * HUGE_PAGE;

        for (position, region) in &mut self.regions {
            let len = pages(region).len();
            (region.used, region.capacity) = (len, len); // From now on it is read-only.
            for offset in (0..len).step_by(MOVED_AT_ONCE) {
                let len = MOVED_AT_ONCE.min(len - offset);
                let source = map_file(file, *position + offset, len)?;
                // SAFETY: the mapping has `len` bytes, which the caller keeps from changing.
                populate(unsafe { slice::from_raw_parts(source.as_ptr(), len) })?;
                let from = source.as_mut_ptr().cast();
                let to = region.mapping.as_ptr().wrapping_add(region.start + offset);
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                // SAFETY: the target lies within the region's own mapping, and the kernel replaces
                // its pages in one step with pages that have the same bytes.
                if unsafe { libc::mremap(from, len, len, flags, to) } == libc::MAP_FAILED {
                    return Err(io::Error::last_os_error());
                }
                mem::forget(source); // Its address may already belong to another mapping.
            }
        }
        Ok(())
    }

    /// # Safety
    /// This does nothing: only Linux can move a mapping.
    #[cfg(not(target_os = "linux"))]
    pub unsafe fn move_to(&mut self, _: &File) -> io::Result<()> {
        Ok(())
    }
}

/// The used part of a region, in whole huge pages.
fn pages(region: &Region) -> &[u8] {
    let start = region.mapping.as_ptr().wrapping_add(region.start);
    // SAFETY: the capacity is whole huge pages within the mapping. Arrays are written only while
    // the arena is borrowed exclusively.
    unsafe { slice::from_raw_parts(start, region.used.next_multiple_of(HUGE_PAGE)) }
}

/// Reading a mapping beyond the end of its file would raise SIGBUS.
fn check_range(file: &File, position: usize, len: usize) -> io::Result<()> {
    let fits = position.saturating_add(len) as u64 <= file.metadata()?.len();
    if !fits || len == 0 || !len.is_multiple_of(HUGE_PAGE) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it has the wrong size",
        ));
    }
    Ok(())
}

fn map_file(file: &File, position: usize, len: usize) -> io::Result<MmapRaw> {
    check_range(file, position, len)?;
    let mut options = MmapOptions::new();
    let mapping = (options.offset(position as u64).len(len)).map_raw_read_only(file)?;
    advise_huge_pages(&mapping); // It also makes the kernel read the file in huge pages.
    Ok(mapping)
}

/// Faults `pages` in. A disk's failure is then an error, where reading them would raise SIGBUS.
fn populate(pages: &[u8]) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        let start = pages.as_ptr().cast_mut().cast();
        // SAFETY: the advice only reads, and the slice is mapped.
        if unsafe { libc::madvise(start, pages.len(), libc::MADV_POPULATE_READ) } != 0 {
            let error = io::Error::last_os_error();
            // Linux before 5.14 lacks this advice, and faults each page in as it is read.
            if error.kind() != io::ErrorKind::InvalidInput {
                return Err(error);
            }
        }
    }
    Ok(())
}
