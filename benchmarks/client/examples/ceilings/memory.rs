//! Plain reads of a buffer that is far larger than the last cache level.

use std::hint::black_box;
use std::thread;

/// A cache line.
type Line = [u64; 8];

const BUFFER_BYTES: usize = 1 << 30;
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// What one call reads, about 8 MB. Its streams are not a power of two apart, which would make
/// them compete for the same cache sets.
const CHUNK_LINES: usize = 16 * 8_219;
#[cfg(target_arch = "x86_64")]
const PREFETCH_LINES: usize = 32;

/// How many sequential streams a thread reads, and whether it prefetches. The best depends on the
/// processor.
pub type Pattern = (usize, bool);

pub fn patterns() -> Vec<Pattern> {
    let both = |streams| [(streams, false), (streams, true)];
    [1, 2, 4, 8, 16].into_iter().flat_map(both).collect()
}

/// One thread's part of the buffer, which it reads round and round.
pub struct Region {
    lines: &'static [Line],
    next_chunk: usize,
}

pub fn regions(threads: usize) -> Vec<Region> {
    let chunks = (BUFFER_BYTES / size_of::<Line>() / CHUNK_LINES).div_ceil(threads);
    // Each is filled by a thread of its own, which spreads them over the NUMA nodes.
    let fill = |_| thread::spawn(move || Region::new(chunks * CHUNK_LINES));
    let threads = Vec::from_iter((0..threads).map(fill));
    threads.into_iter().map(|t| t.join().unwrap()).collect()
}

impl Region {
    fn new(count: usize) -> Self {
        let words = vec![0_u64; (count * size_of::<Line>() + HUGE_PAGE_BYTES) / 8].leak();
        let start = words.as_ptr().align_offset(HUGE_PAGE_BYTES);
        let lines = &mut words[start..].as_chunks_mut().0[..count];
        #[cfg(target_os = "linux")]
        advise_huge_pages(lines);
        // Pages that were never written, or are equal, could all be one page in the cache.
        for line in lines.iter_mut() {
            *line = [line.as_ptr().addr() as u64; 8];
        }
        Self {
            lines,
            next_chunk: 0,
        }
    }

    /// Reads the next chunk, and returns its size in bytes.
    pub fn read(&mut self, (streams, prefetch): Pattern) -> usize {
        let chunk = &self.lines[self.next_chunk * CHUNK_LINES..][..CHUNK_LINES];
        self.next_chunk = (self.next_chunk + 1) % (self.lines.len() / CHUNK_LINES);
        black_box(read_widest(chunk, streams, prefetch));
        size_of_val(chunk)
    }
}

#[cfg(target_os = "linux")]
fn advise_huge_pages(lines: &mut [Line]) {
    use std::ffi::{c_int, c_void};
    const MADV_HUGEPAGE: c_int = 14;
    unsafe extern "C" {
        fn madvise(start: *mut c_void, length: usize, advice: c_int) -> c_int;
    }
    // SAFETY: the range is this slice's own, and the advice does not change its contents.
    if unsafe { madvise(lines.as_mut_ptr().cast(), size_of_val(lines), MADV_HUGEPAGE) } != 0 {
        let error = std::io::Error::last_os_error();
        eprintln!("warning: no huge pages ({error}), so the bandwidth may be low");
    }
}

fn read_widest(lines: &[Line], streams: usize, prefetch: bool) -> Line {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(lines: &[Line], streams: usize, prefetch: bool) -> Line {
            read(lines, streams, prefetch)
        }
        #[target_feature(enable = "avx2")]
        fn avx2(lines: &[Line], streams: usize, prefetch: bool) -> Line {
            read(lines, streams, prefetch)
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the feature.
            return unsafe { avx512(lines, streams, prefetch) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            return unsafe { avx2(lines, streams, prefetch) };
        }
    }
    read(lines, streams, prefetch)
}

/// Sums the lines, walking `streams` equal parts of them side by side.
#[inline(always)]
fn read(lines: &[Line], streams: usize, prefetch: bool) -> Line {
    let length = lines.len() / streams;
    let mut sum = Line::default();
    let mut add = |line: &Line| sum = std::array::from_fn(|i| sum[i].wrapping_add(line[i]));
    for offset in 0..length {
        for stream in 0..streams {
            let line = &lines[stream * length + offset];
            if prefetch {
                prefetch_beyond(line);
            }
            add(line);
        }
    }
    lines[streams * length..].iter().for_each(add);
    sum
}

#[inline(always)]
fn prefetch_beyond(_line: &Line) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let ahead = std::ptr::from_ref(_line).wrapping_add(PREFETCH_LINES);
        // SAFETY: every x86-64 processor has SSE, and a prefetch of any address is harmless.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(ahead.cast()) };
    }
}
