//! Work stealing among the threads of one job.
//!
//! Each thread owns an equal, contiguous share of every phase, so it streams through memory, and
//! steals from the other shares when its own is done. A phase ends when its tasks are done, not
//! when every thread has arrived, so a thread that wakes late holds nobody up. A thread that has
//! to wait prefetches for its next shares, which keeps memory busy across the barrier.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{Work, lock, wait_until};
use crate::sync::{AtomicBool, AtomicUsize, Mutex};

/// The most parts that a waiting thread prefetches. They must fit in its L2 cache.
const MAX_PREFETCH_PARTS: usize = 64;

/// How many phases a waiting thread prefetches for, counting the current one.
const LOOKAHEAD_PHASES: usize = 5;

/// A counter padded against false sharing. Some processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Tasks are numbered consecutively across phases, so no counter is ever reset.
pub struct Job<'a> {
    task_counts: &'a [usize],
    work: &'a dyn Work,
    /// For each thread's share, the number after the last task taken from it.
    cursors: Vec<Counter>,
    done: Counter,
    failed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl<'a> Job<'a> {
    pub fn new(task_counts: &'a [usize], work: &'a dyn Work, threads: usize) -> Self {
        Self {
            task_counts,
            work,
            cursors: (0..threads).map(|_| Counter::default()).collect(),
            done: Counter::default(),
            failed: AtomicBool::new(false),
            panic: Mutex::new(None),
        }
    }

    /// Resumes a task's panic, if there was one.
    pub fn resume_panic(&self) {
        if let Some(panic) = lock(&self.panic).take() {
            resume_unwind(panic);
        }
    }

    /// Works as thread number `thread` until the job is done or has failed. Thread 0 must call
    /// this, and the others may.
    pub fn participate(&self, thread: usize) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.walk_phases(thread))) {
            *lock(&self.panic) = Some(panic);
            self.failed.store(true, Relaxed);
        }
    }

    fn walk_phases(&self, thread: usize) {
        let threads = self.cursors.len();
        let mut lookahead = Lookahead::default();
        let mut first = 0;
        // The thread that ended a phase runs a following single task, which saves a hand-over.
        let mut ended_last = thread == 0;
        for (phase, &count) in self.task_counts.iter().enumerate() {
            let end = first + count;
            let ended = || self.done.0.load(Acquire) >= end;
            if count == 1 && ended_last {
                self.work.run(phase, 0);
                self.done.0.store(end, Release);
            } else if count > 1 {
                ended_last = false;
                for owner in (thread..threads).chain(0..thread) {
                    let mut finished = 0;
                    while let Some(tasks) = self.take(owner, first, self.share(phase, owner)) {
                        finished += tasks.len();
                        tasks.for_each(|task| self.work.run(phase, task));
                    }
                    if finished > 0 {
                        ended_last = self.done.0.fetch_add(finished, AcqRel) + finished == end;
                    }
                    if ended() {
                        break;
                    }
                }
            }
            while !ended() && lookahead.advance(self, thread, phase) {}
            wait_until(|| ended() || self.failed.load(Relaxed));
            if self.failed.load(Relaxed) {
                return;
            }
            first = end;
        }
    }

    fn share(&self, phase: usize, owner: usize) -> Range<usize> {
        let bound = |owner: usize| (self.task_counts[phase] * owner).div_ceil(self.cursors.len());
        bound(owner)..bound(owner + 1)
    }

    /// Claims half of the tasks left in a share. An atomic update for each would be too slow.
    fn take(&self, owner: usize, first: usize, share: Range<usize>) -> Option<Range<usize>> {
        let next = |cursor: usize| {
            let start = cursor.saturating_sub(first).max(share.start);
            (start < share.end).then(|| start..start + (share.end - start).div_ceil(2))
        };
        let advance = |cursor| next(cursor).map(|taken| first + taken.end);
        let cursor = self.cursors[owner]
            .0
            .fetch_update(Relaxed, Relaxed, advance);
        cursor.ok().and_then(next)
    }
}

/// How far a thread has prefetched its shares of the phases to come.
#[derive(Default)]
struct Lookahead {
    phase: usize,
    part: usize,
}

impl Lookahead {
    /// Prefetches one more part, and returns whether there is more to prefetch.
    fn advance(&mut self, job: &Job, thread: usize, current: usize) -> bool {
        if self.phase <= current {
            (self.phase, self.part) = (current + 1, 0);
        }
        if self.phase >= job.task_counts.len().min(current + LOOKAHEAD_PHASES)
            || self.part == MAX_PREFETCH_PARTS
        {
            return false;
        }
        let share = job.share(self.phase, thread);
        if !share.is_empty() && job.work.prefetch(self.phase, share, self.part) {
            self.part += 1;
        } else {
            (self.phase, self.part) = (self.phase + 1, 0);
        }
        true
    }
}
