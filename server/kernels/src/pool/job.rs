//! Work stealing among the threads of one job.
//!
//! Each thread owns an equal, contiguous share of every phase, so it streams through memory, and
//! steals from the other shares when its own is done. A phase ends when its tasks are done, not
//! when every thread has arrived, so a thread that wakes late holds nobody up. A thread that has
//! to wait prefetches for its next shares, which keeps memory busy across the barrier.
//!
//! Neighbouring threads form a group. Finished tasks are counted in their group first, so the
//! counter that everyone polls is written once for each group and not for each thread. A thief
//! likewise reads one word to pass over a group that has nothing left.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{Counter, Work, lock, wait_until};
use crate::sync::{AtomicBool, Mutex};

/// The most parts that a waiting thread prefetches. They must fit in its L2 cache.
const MAX_PREFETCH_PARTS: usize = 64;

/// How many phases a waiting thread prefetches for, counting the current one.
const LOOKAHEAD_PHASES: usize = 5;

/// The counters of some neighbouring threads' shares.
struct Group {
    threads: Range<usize>,
    /// How many of their tasks in the current phase are done.
    done: Counter,
    /// The end of a phase in which all their tasks have been claimed. It may lag behind.
    claimed: Counter,
}

/// A phase, and the job-wide numbers of its tasks.
struct Phase {
    index: usize,
    tasks: Range<usize>,
}

/// Tasks are numbered consecutively across phases, so the cursors and `done` are never reset.
pub struct Job<'a> {
    task_counts: &'a [usize],
    work: &'a dyn Work,
    /// For each thread's share, the number after the last task taken from it.
    cursors: Vec<Counter>,
    groups: Vec<Group>,
    done: Counter,
    failed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl<'a> Job<'a> {
    pub fn new(
        task_counts: &'a [usize],
        work: &'a dyn Work,
        threads: usize,
        group_threads: usize,
    ) -> Self {
        let group = |first: usize| Group {
            threads: first..threads.min(first + group_threads),
            done: Counter::default(),
            claimed: Counter::default(),
        };
        Self {
            task_counts,
            work,
            cursors: (0..threads).map(|_| Counter::default()).collect(),
            groups: (0..threads).step_by(group_threads).map(group).collect(),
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
        let own_group = (self.groups).partition_point(|group| group.threads.end <= thread);
        let mut lookahead = Lookahead::default();
        let mut first = 0;
        // The thread that ended a phase runs a following single task, which saves a hand-over.
        let mut ended_last = thread == 0;
        for (index, &count) in self.task_counts.iter().enumerate() {
            let tasks = first..first + count;
            let phase = Phase { index, tasks };
            let mut prefetch =
                || while !self.has_ended(&phase) && lookahead.advance(self, thread, index) {};
            if count == 1 && ended_last {
                self.work.run(index, 0..1);
                self.done.0.store(phase.tasks.end, Release);
            } else if count > 1 {
                // A thread with no share gives the owners a head start: they have prefetched.
                if self.share(index, thread..thread + 1).is_empty() {
                    prefetch();
                }
                ended_last = self.work_on(&phase, thread, own_group);
            }
            prefetch();
            wait_until(|| self.has_ended(&phase) || self.failed.load(Relaxed));
            if self.failed.load(Relaxed) {
                return;
            }
            first = phase.tasks.end;
        }
    }

    fn has_ended(&self, phase: &Phase) -> bool {
        self.done.0.load(Acquire) >= phase.tasks.end
    }

    /// Runs the thread's own share, then what is left in its group, and then in the other groups.
    /// Returns whether it finished the phase's last task.
    fn work_on(&self, phase: &Phase, thread: usize, own_group: usize) -> bool {
        let seat = thread - self.groups[own_group].threads.start;
        for group in starting_at(0..self.groups.len(), own_group).map(|at| &self.groups[at]) {
            let is_claimed = || group.claimed.0.load(Relaxed) >= phase.tasks.end;
            if !group.threads.contains(&thread) && is_claimed() {
                continue;
            }
            for owner in starting_at(group.threads.clone(), seat) {
                let share = self.share(phase.index, owner..owner + 1);
                let mut finished = 0;
                while let Some(tasks) = self.take(owner, phase.tasks.start, &share) {
                    finished += tasks.len();
                    self.work.run(phase.index, tasks);
                }
                if finished > 0 && self.count_done(phase, group, finished) {
                    return true;
                }
                if self.has_ended(phase) {
                    return false;
                }
            }
            if self.groups.len() > 1 && !is_claimed() {
                group.claimed.0.store(phase.tasks.end, Relaxed);
            }
        }
        false
    }

    /// Records that `finished` tasks of `group` are done, and returns whether they end the phase.
    fn count_done(&self, phase: &Phase, group: &Group, mut finished: usize) -> bool {
        if self.groups.len() > 1 {
            let all = self.share(phase.index, group.threads.clone()).len();
            if group.done.0.fetch_add(finished, AcqRel) + finished < all {
                return false;
            }
            // No task of the next phase can be counted before the addition below.
            group.done.0.store(0, Relaxed);
            finished = all;
        }
        self.done.0.fetch_add(finished, AcqRel) + finished == phase.tasks.end
    }

    /// The tasks of a phase that belong to `owners`.
    fn share(&self, phase: usize, owners: Range<usize>) -> Range<usize> {
        let bound = |owner: usize| (self.task_counts[phase] * owner).div_ceil(self.cursors.len());
        bound(owners.start)..bound(owners.end)
    }

    /// Claims half of the tasks left in a share. An atomic update for each would be too slow.
    fn take(&self, owner: usize, first: usize, share: &Range<usize>) -> Option<Range<usize>> {
        if share.is_empty() {
            return None;
        }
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

/// All of `range`, from `offset` to its end and then from its start.
fn starting_at(range: Range<usize>, offset: usize) -> impl Iterator<Item = usize> {
    let middle = range.end.min(range.start + offset);
    (middle..range.end).chain(range.start..middle)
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
        let share = job.share(self.phase, thread..thread + 1);
        if !share.is_empty() && job.work.prefetch(self.phase, share, self.part) {
            self.part += 1;
        } else {
            (self.phase, self.part) = (self.phase + 1, 0);
        }
        true
    }
}
