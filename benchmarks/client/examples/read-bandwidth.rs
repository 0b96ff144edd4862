//! Prints how many bytes a second this many threads can read from memory: the ceiling of decoding.
//!
//! A core's prefetchers do best with a number of sequential streams that depends on the processor,
//! so several are tried and the fastest pass counts.

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use memmap2::MmapMut;

/// A cache line.
type Line = [u64; 8];

const STREAM_COUNTS: [usize; 5] = [1, 2, 4, 8, 16];
const PASSES: usize = 3;
#[cfg(target_arch = "x86_64")]
const PREFETCH_LINES: usize = 32;

#[derive(Parser)]
struct Args {
    threads: NonZeroUsize,

    /// The buffer's size, which must be far above that of the last cache level
    #[arg(long, default_value = "1024")]
    mebibytes: NonZeroUsize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut buffer = MmapMut::map_anon(args.mebibytes.get() << 20)?;
    #[cfg(target_os = "linux")]
    if let Err(error) = buffer.advise(memmap2::Advice::HugePage) {
        eprintln!("warning: no huge pages ({error}), so the figure may be low");
    }
    let lines: &mut [Line] = bytemuck::cast_slice_mut(&mut buffer);
    let share = lines.len().div_ceil(args.threads.get());
    thread::scope(|scope| {
        // Pages that were never written, or are equal, could all be one page in the cache.
        for part in lines.chunks_mut(share) {
            scope.spawn(|| part.fill_with(|| [fastrand::u64(..); 8]));
        }
    });

    let mut best = 0_f64;
    for streams in STREAM_COUNTS.repeat(PASSES) {
        for prefetch in [false, true] {
            let started = Instant::now();
            thread::scope(|scope| {
                for part in lines.chunks(share) {
                    scope.spawn(move || black_box(read_widest(part, streams, prefetch)));
                }
            });
            best = best.max(size_of_val(lines) as f64 / started.elapsed().as_secs_f64());
        }
    }
    println!("{best:.0}");
    Ok(())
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
