//! Moves one block of a KV cache, or one recurrent state, between a file and all its layers.
//!
//! A file has the pages of each layer in turn, and then the XXH3 of a key and those pages. The key
//! is not stored, so a file that was written under another key fails like a damaged one.

use std::fs::File;
use std::io::{self, BufWriter, IoSliceMut, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use twox_hash::XxHash3_128;

use crate::memory::Shared;
use crate::{Result, ensure};

const CHECKSUM_BYTES: usize = size_of::<u128>();
/// Bytes are hashed and copied this many at a time, so that the second pass finds them in L2.
const CHUNK_BYTES: usize = 256 << 10;

/// Memory of the shape [runs, `parts`, `run_entries`, `page_bytes`], whose last run may be shorter.
/// An entry is a block or a state.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    pub(crate) memory: &'a Shared,
    pub(crate) entries: usize,
    pub(crate) parts: usize,
    pub(crate) run_entries: usize,
    pub(crate) page_bytes: usize,
}

impl Pages<'_> {
    /// The bytes that an entry has in one part.
    #[inline(always)]
    pub(crate) fn range(self, part: usize, entry: usize) -> Range<usize> {
        let first = entry - entry % self.run_entries;
        let run_entries = self.run_entries.min(self.entries - first);
        let page = first * self.parts + part * run_entries + entry - first;
        page * self.page_bytes..(page + 1) * self.page_bytes
    }
}

/// One layer's cache.
pub trait Paged: Send + Sync {
    fn pages(&self) -> Pages<'_>;
}

/// The caches of the layers that share a numbering of their entries.
pub struct CachePool(pub Vec<Arc<dyn Paged>>);

impl CachePool {
    pub fn file_bytes(&self) -> usize {
        let layers = self.layers().map(|pages| pages.parts * pages.page_bytes);
        layers.sum::<usize>() + CHECKSUM_BYTES
    }

    pub fn check(&self, entry: usize) -> Result<()> {
        let inside = self.layers().all(|pages| entry < pages.entries);
        ensure(inside, "a block or a state is outside its pool")
    }

    /// # Safety
    /// Nothing may write to the entry meanwhile.
    pub unsafe fn write(&self, entry: usize, key: &[u8], mut file: &File) -> io::Result<()> {
        let hasher = hasher(key);
        // The buffer gathers the small pages, so that one system call writes many.
        let mut writer = BufWriter::with_capacity(CHUNK_BYTES, HashingWriter { file, hasher });
        for (memory, range) in self.chunks(entry) {
            // SAFETY: passed on to the caller.
            writer.write_all(unsafe { memory.slice(range) })?;
        }
        file.write_all(&writer.into_inner()?.hasher.finish_128().to_le_bytes())
    }

    /// Reads a file straight into the entry. After an error the entry is all zeros.
    ///
    /// # Safety
    /// Nothing else may read or write the entry meanwhile.
    pub unsafe fn read(&self, entry: usize, key: &[u8], file: &File) -> io::Result<()> {
        let chunks = self.chunks(entry);
        // SAFETY: the chunks do not overlap, and the caller excludes every other access.
        let chunks = chunks.map(|(memory, range)| unsafe { memory.slice_mut(range) });
        let mut chunks: Vec<_> = chunks.collect();
        let outcome = match file.metadata()?.len() == self.file_bytes() as u64 {
            true => read_checked(&mut chunks, key, file),
            false => Err(damaged("it has the wrong size")),
        };
        outcome.inspect_err(|_| chunks.iter_mut().for_each(|chunk| chunk.fill(0)))
    }

    fn layers(&self) -> impl Iterator<Item = Pages<'_>> {
        self.0.iter().map(|layer| layer.pages())
    }

    /// The entry's pages in the file's order, with the long ones cut up.
    fn chunks(&self, entry: usize) -> impl Iterator<Item = (&Shared, Range<usize>)> {
        self.layers().flat_map(move |pages| {
            let memory = pages.memory;
            (0..pages.parts)
                .map(move |part| pages.range(part, entry))
                .flat_map(move |page| {
                    let starts = page.clone().step_by(CHUNK_BYTES);
                    starts.map(move |start| (memory, start..page.end.min(start + CHUNK_BYTES)))
                })
        })
    }
}

fn read_checked(chunks: &mut [&mut [u8]], key: &[u8], mut file: &File) -> io::Result<()> {
    let mut hasher = hasher(key);
    let longest = chunks.iter().map(|chunk| chunk.len()).max().unwrap_or(1);
    for batch in chunks.chunks_mut(CHUNK_BYTES / longest) {
        read_exact_vectored(file, batch)?;
        batch.iter().for_each(|chunk| hasher.write(chunk));
    }
    let mut checksum = [0; CHECKSUM_BYTES];
    file.read_exact(&mut checksum)?;
    match checksum == hasher.finish_128().to_le_bytes() {
        true => Ok(()),
        false => Err(damaged("it has the wrong checksum")),
    }
}

fn read_exact_vectored(mut file: &File, chunks: &mut [&mut [u8]]) -> io::Result<()> {
    let mut slices: Vec<_> = chunks.iter_mut().map(|of| IoSliceMut::new(of)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match file.read_vectored(rest) {
            Ok(0) => return Err(damaged("it ends early")),
            Ok(count) => IoSliceMut::advance_slices(&mut rest, count),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn hasher(key: &[u8]) -> XxHash3_128 {
    let mut hasher = XxHash3_128::new();
    hasher.write(key);
    hasher
}

fn damaged(symptom: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, symptom)
}

struct HashingWriter<'a> {
    file: &'a File,
    hasher: XxHash3_128,
}

impl Write for HashingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        self.hasher.write(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
