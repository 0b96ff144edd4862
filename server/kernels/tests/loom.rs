//! Model-checks the memory orderings of the thread pool and of the shards' barrier.
//!
//! The product's source files are compiled here against loom's primitives. Tasks pass data through
//! plain cells, so loom fails a test in any interleaving where a happens-before edge is missing.

#[path = "../src/communicator/barrier.rs"]
mod barrier;
#[path = "../src/pool/mod.rs"]
#[expect(dead_code, reason = "loom's threads cannot be pinned")]
mod pool;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use loom::cell::Cell;

use self::barrier::Barrier;
use self::pool::Pool;
use self::sync::{AtomicU32, thread};

mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
    pub use loom::sync::{Condvar, Mutex, MutexGuard};
    pub use loom::{hint, thread};
}

/// The kernel's side of a futex: it compares the word and sleeps under one lock. It has no
/// timeout, so a lost wake-up is a deadlock.
mod futex {
    use super::sync::{AtomicU32, Condvar, Mutex};
    use super::{Duration, SeqCst};

    loom::lazy_static! {
        pub static ref QUEUE: (Mutex<()>, Condvar) = Default::default();
    }

    pub fn wait(word: &AtomicU32, expected: u32, _: Duration) {
        let guard = QUEUE.0.lock().unwrap();
        if word.load(SeqCst) == expected {
            drop(QUEUE.1.wait(guard));
        }
    }

    pub fn wake_all(_: &AtomicU32) {
        let _guard = QUEUE.0.lock().unwrap();
        QUEUE.1.notify_all();
    }
}

/// Runs `model` in every interleaving that has at most this many preemptions, or as many as
/// `LOOM_MAX_PREEMPTIONS` says.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}

/// Memory with no synchronization of its own, like a buffer of activations.
struct Cells(Vec<Cell<usize>>);

// SAFETY: loom runs one thread at a time, and panics before any access that would be a data race.
unsafe impl Sync for Cells {}

impl Cells {
    fn new(count: usize) -> Self {
        Self((0..count).map(|_| Cell::new(0)).collect())
    }

    fn set(&self, index: usize, value: usize) {
        self.0[index].set(value);
    }

    fn get(&self, index: usize) -> usize {
        self.0[index].get()
    }
}

/// Runs a job in which every task reads what all tasks of earlier phases wrote.
fn run_dependent_phases(pool: &mut Pool, counts: &[usize]) {
    let first = |phase: usize| counts[..phase].iter().sum::<usize>();
    let runs = Cells::new(first(counts.len()));
    let all_ran_once = |count| (0..count).all(|task| runs.get(task) == 1);
    pool.run(counts, &|phase, task| {
        assert!(all_ran_once(first(phase)));
        runs.set(first(phase) + task, runs.get(first(phase) + task) + 1);
    });
    assert!(all_ran_once(first(counts.len())));
    // The caller may now reuse the memory, which races with any worker that still reads it.
    (0..first(counts.len())).for_each(|task| runs.set(task, 0));
}

#[test]
fn a_phase_sees_all_that_earlier_phases_wrote() {
    // Each preemption multiplies the interleavings by about ten, so longer jobs get fewer.
    for (preemptions, counts) in [
        (3, &[2][..]),
        (2, &[2, 1]),
        (2, &[1, 2]),
        (1, &[2, 2]),
        (1, &[3, 0, 1]),
    ] {
        explore(preemptions, || {
            run_dependent_phases(&mut Pool::new(2).unwrap(), counts)
        });
    }
}

#[test]
fn three_threads_share_a_phase() {
    explore(1, || run_dependent_phases(&mut Pool::new(3).unwrap(), &[3]));
}

#[test]
fn groups_count_their_tasks_apart_and_steal_from_each_other() {
    for (preemptions, threads, group, counts) in [(1, 2, 1, &[3, 1][..]), (1, 3, 2, &[3])] {
        explore(preemptions, move || {
            let mut pool = Pool::new(threads).unwrap().with_group_threads(group);
            run_dependent_phases(&mut pool, counts)
        });
    }
}

#[test]
fn a_worker_that_wakes_late_joins_the_next_job() {
    explore(1, || {
        let mut pool = Pool::new(2).unwrap();
        run_dependent_phases(&mut pool, &[2]);
        run_dependent_phases(&mut pool, &[2]);
    });
}

#[test]
fn no_task_is_still_running_when_a_panic_reaches_the_caller() {
    for failing in 0..2 {
        explore(3, move || {
            let (mut pool, cells) = (Pool::new(2).unwrap(), Cells::new(2));
            let work = |phase, task| {
                cells.set(task, phase);
                if task == failing {
                    resume_unwind(Box::new(task));
                }
            };
            let panic = catch_unwind(AssertUnwindSafe(|| pool.run(&[2, 2], &work)));
            assert_eq!(panic.unwrap_err().downcast_ref(), Some(&failing));
            assert_eq!([cells.get(0), cells.get(1)], [0, 0]);
        });
    }
}

/// Three rounds on double-buffered slots, as the communicator uses them.
#[test]
fn the_barrier_publishes_every_slot_and_wakes_every_sleeper() {
    explore(3, || {
        let _ = &*futex::QUEUE;
        let memory = Arc::new(([0, 0].map(AtomicU32::new), Cells::new(4)));
        // Loom orders a SeqCst load only against SeqCst stores, which an initial value is not.
        memory.0.iter().for_each(|counter| counter.store(0, SeqCst));
        let shard = move |rank: usize| {
            let ([arrivals, sleepers], slots) = &*memory;
            for round in 1..=3 {
                let set = round % 2 * 2;
                slots.set(set + rank, round);
                let barrier = Barrier { arrivals, sleepers };
                assert!(barrier.wait(2 * round as u32, false, Duration::MAX));
                assert_eq!([slots.get(set), slots.get(set + 1)], [round; 2]);
            }
        };
        let other = shard.clone();
        let other = thread::spawn(move || other(1));
        shard(0);
        other.join().unwrap();
    });
}
