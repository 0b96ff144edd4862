//! The shared memory through which the shards of one machine all-reduce and all-gather.
//!
//! Data moves in rounds. In a round each shard writes its own slot, waits at a barrier, and reads
//! every slot. The slots are double-buffered, so one barrier is enough: no shard starts round r + 2
//! before all have arrived in round r + 1, and so have finished reading round r.

mod barrier;

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use memmap2::MmapRaw;

use self::barrier::Barrier;
use crate::memory::Shared;
use crate::pool::lock;
use crate::{Error, Result};

/// The most values that a shard sends in one round. They are few enough to stay in the CPU cache.
pub const SLOT_VALUES: usize = 1 << 16;

/// Words from one counter to the next, so that each has its own pair of cache lines.
const SPACING: usize = 32;

// The memory is 32-bit words: the barrier's two counters, then the slots, each a tag and values.
const ARRIVALS: usize = 0;
const SLEEPERS: usize = SPACING;
const FIRST_SLOT: usize = 2 * SPACING;
const SLOT_WORDS: usize = SPACING + SLOT_VALUES;

pub struct CommunicatorOptions {
    pub rank: usize,
    pub world_size: usize,
    /// Whether to spin at the barrier. A shard that shares its cores would only delay the others.
    pub spins: bool,
    /// How long to wait for the other shards at the barrier.
    pub timeout: Duration,
}

pub struct ShmCommunicator {
    memory: Shared,
    options: CommunicatorOptions,
    /// Collective operations built so far.
    collectives: AtomicU64,
    /// Rounds completed, wrapping.
    rounds: Mutex<u32>,
    /// A failure is permanent, since the shards no longer know which round the others are in.
    failure: OnceLock<&'static str>,
}

impl ShmCommunicator {
    /// `file` is empty before the first shard opens it, and only these shards may use it.
    pub fn open(file: &File, options: CommunicatorOptions) -> io::Result<Self> {
        assert!(options.rank < options.world_size);
        let words = FIRST_SLOT + 2 * options.world_size * SLOT_WORDS;
        file.set_len((words * size_of::<u32>()) as u64)?;
        Ok(Self {
            memory: MmapRaw::map_raw(file)?.into(),
            options,
            collectives: AtomicU64::new(0),
            rounds: Mutex::new(0),
            failure: OnceLock::new(),
        })
    }

    pub fn rank(&self) -> usize {
        self.options.rank
    }

    pub fn world_size(&self) -> usize {
        self.options.world_size
    }

    /// Numbers a new collective operation. All shards build theirs in the same order.
    pub fn next_collective_id(&self) -> u64 {
        self.collectives.fetch_add(1, Relaxed)
    }

    /// Returns the error of the round that failed, if one has.
    pub fn health(&self) -> Result<()> {
        (self.failure.get()).map_or(Ok(()), |why| Err(Error::Group(why)))
    }

    /// Sends `values`, then gives `read` each shard's rank and slot, in rank order.
    ///
    /// If the shards' tags differ or one is late, nothing is read and [`Self::health`] says why.
    pub fn round(&self, tag: u64, values: &[f32], mut read: impl FnMut(usize, &[f32])) {
        assert!(values.len() <= SLOT_VALUES);
        let mut rounds = lock(&self.rounds);
        if self.failure.get().is_some() {
            return;
        }
        let (options, set) = (&self.options, *rounds as usize % 2);
        let slot = |rank| FIRST_SLOT + (set * options.world_size + rank) * SLOT_WORDS;
        let payload = |rank, len| slot(rank) + SPACING..slot(rank) + SPACING + len;
        self.tag(slot(options.rank)).store(tag, Relaxed);
        // SAFETY: only this shard writes this slot, under the lock, and the others have left it.
        unsafe { self.memory.slice_mut(payload(options.rank, values.len())) }
            .copy_from_slice(values);

        *rounds = rounds.wrapping_add(1);
        let barrier = Barrier {
            arrivals: self.counter(ARRIVALS),
            sleepers: self.counter(SLEEPERS),
        };
        let goal = rounds.wrapping_mul(options.world_size as u32);
        if !barrier.wait(goal, options.spins, options.timeout) {
            (self.failure).get_or_init(|| "another shard has stopped answering");
        } else if (0..options.world_size).any(|rank| self.tag(slot(rank)).load(Relaxed) != tag) {
            (self.failure).get_or_init(|| "the shards are computing different steps");
        } else {
            for rank in 0..options.world_size {
                // SAFETY: the slot's owner has arrived, and writes it again only after this
                // shard's next arrival.
                let values = unsafe { self.memory.slice(payload(rank, SLOT_VALUES)) };
                read(rank, values);
            }
        }
    }

    fn counter(&self, word: usize) -> &AtomicU32 {
        // SAFETY: the word is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { AtomicU32::from_ptr(self.memory.pointer(&(word..word + 1))) }
    }

    fn tag(&self, slot: usize) -> &AtomicU64 {
        // SAFETY: as in `counter`, for the first two words of a slot.
        unsafe { AtomicU64::from_ptr(self.memory.pointer(&(slot / 2..slot / 2 + 1))) }
    }
}

/// Sleeps on a word of shared memory, and wakes the processes that do.
#[cfg(target_os = "linux")]
mod futex {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    /// Returns at once unless `word` is `expected`, and may return early anyway.
    pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
        let limit = libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos().into(),
        };
        // SAFETY: both pointers are valid for the call, which only reads through them.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                word.as_ptr(),
                libc::FUTEX_WAIT,
                expected,
                &raw const limit,
            )
        };
    }

    pub fn wake_all(word: &AtomicU32) {
        // SAFETY: the pointer is valid, and only names the word.
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}

#[cfg(not(target_os = "linux"))]
mod futex {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    pub fn wait(_: &AtomicU32, _: u32, _: Duration) {
        std::thread::sleep(Duration::from_micros(50));
    }

    pub fn wake_all(_: &AtomicU32) {}
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn group(name: &str, shards: usize, timeout: Duration) -> Vec<ShmCommunicator> {
        let path = std::env::temp_dir().join(format!("communicator-{}-{name}", std::process::id()));
        let file = File::create_new(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        let options = |rank| CommunicatorOptions {
            rank,
            world_size: shards,
            spins: false,
            timeout,
        };
        (0..shards)
            .map(|rank| ShmCommunicator::open(&file, options(rank)).unwrap())
            .collect()
    }

    #[test]
    fn every_shard_reads_each_round_whole_and_in_rank_order() {
        let shards = group("rounds", 3, Duration::from_secs(60));
        thread::scope(|scope| {
            for communicator in &shards {
                scope.spawn(move || {
                    for round in 0..500 {
                        let values = |rank| [(3 * round + rank) as f32; 100];
                        let mut seen = Vec::new();
                        communicator.round(7, &values(communicator.rank()), |_, slot| {
                            seen.extend_from_slice(&slot[..100])
                        });
                        assert_eq!(seen, [values(0), values(1), values(2)].concat());
                    }
                });
            }
        });
    }

    #[test]
    fn a_shard_gives_up_on_one_that_never_comes() {
        let shards = group("absent", 2, Duration::from_millis(20));
        shards[0].round(1, &[1.0], |_, _| panic!("there is nothing to read"));
        assert!(
            shards[0]
                .health()
                .unwrap_err()
                .to_string()
                .contains("stopped answering")
        );
    }

    #[test]
    fn shards_that_are_out_of_step_read_nothing() {
        let shards = group("tags", 2, Duration::from_secs(60));
        thread::scope(|scope| {
            for (tag, communicator) in (0..).zip(&shards) {
                scope.spawn(move || {
                    communicator.round(tag, &[1.0], |_, _| panic!("it is another step's"));
                    assert!(
                        communicator
                            .health()
                            .unwrap_err()
                            .to_string()
                            .contains("different steps")
                    );
                });
            }
        });
    }
}
