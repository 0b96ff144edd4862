//! Memory that the shards of one machine share, through which each shows values to the others.
//!
//! They go in rounds. In each, a shard writes its slot, waits until all have, and reads them all.
//! There are two sets of slots, used in turn: nobody starts round r + 2 before all have arrived in
//! round r + 1, and so have finished reading round r.

use std::fs::File;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{hint, io};

use memmap2::MmapRaw;

use crate::memory::Shared;
use crate::pool::lock;
use crate::{Error, Result};

/// Values that a shard shows in one round at most. They stay in the caches on their way.
pub const SLOT_VALUES: usize = 1 << 16;

/// Words from one counter to the next, so that each has its own pair of cache lines.
const SPACING: usize = 32;

/// Covers the usual lag between shards, and spares them the far longer time that waking takes.
const SPIN_TIME: Duration = Duration::from_millis(2);

// The memory is 32-bit words: these two counters, then the slots, each a label and its values.
const ARRIVALS: usize = 0;
const SLEEPERS: usize = SPACING;
const FIRST_SLOT: usize = 2 * SPACING;
const SLOT_WORDS: usize = SPACING + SLOT_VALUES;

pub struct Member {
    pub rank: usize,
    pub shards: usize,
    /// Whether it has cores of its own. If not, spinning would hold up the shard that it awaits.
    pub spins: bool,
    /// How long it waits for the others.
    pub patience: Duration,
}

pub struct Exchange {
    memory: Shared,
    member: Member,
    /// Rounds completed, wrapping.
    rounds: Mutex<u32>,
    /// Final: after it, nobody knows which round the others are in.
    failure: OnceLock<&'static str>,
}

impl Exchange {
    /// `file` is empty before the first shard opens it, and only these shards may use it.
    pub fn open(file: &File, member: Member) -> io::Result<Self> {
        assert!(member.rank < member.shards);
        let words = FIRST_SLOT + 2 * member.shards * SLOT_WORDS;
        file.set_len((words * size_of::<u32>()) as u64)?;
        Ok(Self {
            memory: MmapRaw::map_raw(file)?.into(),
            member,
            rounds: Mutex::new(0),
            failure: OnceLock::new(),
        })
    }

    pub fn rank(&self) -> usize {
        self.member.rank
    }

    pub fn shards(&self) -> usize {
        self.member.shards
    }

    /// Whether every round so far has worked.
    pub fn health(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |why| Err(Error::Group(why)))
    }

    /// Shows `values`, then gives `read` each shard's rank and slot, in rank order.
    ///
    /// All shards must give the same `label`. A failure shows in [`Self::health`].
    pub fn round(&self, label: u32, values: &[f32], mut read: impl FnMut(usize, &[f32])) {
        assert!(values.len() <= SLOT_VALUES);
        let mut rounds = lock(&self.rounds);
        if self.failure.get().is_some() {
            return;
        }
        let set = *rounds as usize % 2;
        let slot = |rank| FIRST_SLOT + (set * self.shards() + rank) * SLOT_WORDS;
        let own = slot(self.rank());
        self.counter(own).store(label, Relaxed);
        // SAFETY: only this shard writes this slot, under the lock, and the others have left it.
        unsafe {
            self.memory
                .slice_mut(own + SPACING..own + SPACING + values.len())
        }
        .copy_from_slice(values);

        *rounds = rounds.wrapping_add(1);
        if !self.meet(rounds.wrapping_mul(self.shards() as u32)) {
            self.failure
                .get_or_init(|| "another shard has stopped answering");
        } else if (0..self.shards()).any(|rank| self.counter(slot(rank)).load(Relaxed) != label) {
            self.failure
                .get_or_init(|| "the shards are computing different steps");
        } else {
            for rank in 0..self.shards() {
                // SAFETY: its owner has arrived, and writes it again only after this shard's next
                // arrival.
                read(rank, unsafe {
                    self.memory
                        .slice(slot(rank) + SPACING..slot(rank) + SLOT_WORDS)
                });
            }
        }
    }

    /// Arrives, and says whether the count of all arrivals reached `goal` in time.
    fn meet(&self, goal: u32) -> bool {
        let (arrivals, sleepers) = (self.counter(ARRIVALS), self.counter(SLEEPERS));
        if arrivals.fetch_add(1, SeqCst).wrapping_add(1) == goal {
            if sleepers.load(SeqCst) > 0 {
                futex::wake_all(arrivals);
            }
            return true;
        }
        let start = Instant::now();
        loop {
            let seen = arrivals.load(SeqCst);
            if seen.wrapping_sub(goal).cast_signed() >= 0 {
                return true;
            }
            let waited = start.elapsed();
            if self.member.spins && waited < SPIN_TIME {
                hint::spin_loop();
            } else if waited < self.member.patience {
                // The last to arrive either sees this sleeper, or has changed `seen` already.
                sleepers.fetch_add(1, SeqCst);
                futex::wait(arrivals, seen, self.member.patience - waited);
                sleepers.fetch_sub(1, SeqCst);
            } else {
                return false;
            }
        }
    }

    fn counter(&self, word: usize) -> &AtomicU32 {
        // SAFETY: the word is aligned, lives as long as `self`, and is only accessed atomically.
        unsafe { AtomicU32::from_ptr(self.memory.pointer(&(word..word + 1))) }
    }
}

/// Sleeping on a word of memory, across processes.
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

    fn group(name: &str, shards: usize, patience: Duration) -> Vec<Exchange> {
        let path = std::env::temp_dir().join(format!("exchange-{}-{name}", std::process::id()));
        let file = File::create_new(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        let member = |rank| Member {
            rank,
            shards,
            spins: false,
            patience,
        };
        (0..shards)
            .map(|rank| Exchange::open(&file, member(rank)).unwrap())
            .collect()
    }

    #[test]
    fn every_shard_reads_each_round_whole_and_in_rank_order() {
        let shards = group("rounds", 3, Duration::from_secs(60));
        thread::scope(|scope| {
            for exchange in &shards {
                scope.spawn(move || {
                    for round in 0..500 {
                        let values = |rank| [(3 * round + rank) as f32; 100];
                        let mut seen = Vec::new();
                        exchange.round(7, &values(exchange.rank()), |_, slot| {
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
        let shards = group("labels", 2, Duration::from_secs(60));
        thread::scope(|scope| {
            for (label, exchange) in (0..).zip(&shards) {
                scope.spawn(move || {
                    exchange.round(label, &[1.0], |_, _| panic!("it is another step's"));
                    assert!(
                        exchange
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
