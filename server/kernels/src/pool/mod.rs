//! The thread pool. It runs a job's phases in order, and each phase's tasks in parallel.

mod job;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use self::job::Job;
use crate::sync::{AtomicUsize, Condvar, Mutex, MutexGuard, hint, thread};

/// After this many spins, a waiting thread yields its core between polls.
const SPINS_BEFORE_YIELDING: usize = 1 << 10;

pub trait Work: Sync {
    fn run(&self, phase: usize, task: usize);

    /// Prefetches the `part`-th few kilobytes that `tasks` will read. Returns false past the end.
    /// Threads call this while they wait for an earlier phase.
    fn prefetch(&self, _phase: usize, _tasks: Range<usize>, _part: usize) -> bool {
        false
    }
}

impl<F: Fn(usize, usize) + Sync> Work for F {
    fn run(&self, phase: usize, task: usize) {
        self(phase, task);
    }
}

/// The default pool has no workers, and runs everything on the calling thread.
#[derive(Default)]
pub struct Pool {
    mailbox: Arc<Mailbox>,
    workers: Vec<thread::JoinHandle<()>>,
}

/// Where the calling thread posts a job for the workers, who sleep while there is none.
#[derive(Default)]
struct Mailbox {
    state: Mutex<MailboxState>,
    posted: Condvar,
    /// Workers that hold a reference to the posted job.
    active_workers: AtomicUsize,
}

#[derive(Default)]
struct MailboxState {
    /// The lifetime is erased. The job lives while it is posted or `active_workers` is not zero.
    job: Option<&'static Job<'static>>,
    /// Counts the posted jobs, so that a worker joins each at most once.
    generation: u64,
    shutdown: bool,
}

impl Pool {
    /// `threads` counts the caller of [`Self::run`], which works too.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self::default();
        for index in 1..threads {
            let mailbox = pool.mailbox.clone();
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            pool.workers
                .push(builder.spawn(move || mailbox.worker_loop(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs each of the `task_counts[phase]` tasks of each phase once. Everything in a phase
    /// happens before anything in the next. A task's panic is resumed here.
    pub fn run(&mut self, task_counts: &[usize], work: &dyn Work) {
        let job = Job::new(task_counts, work, self.threads());
        if task_counts.iter().any(|&count| count > 1) {
            let mut state = lock(&self.mailbox.state);
            // SAFETY: only the lifetime changes. Below, `job` is withdrawn and its last worker is
            // awaited. Nothing in between unwinds, since `participate` catches panics.
            state.job = Some(unsafe { std::mem::transmute::<&Job, &'static Job>(&job) });
            state.generation += 1;
            drop(state);
            self.mailbox.posted.notify_all();
        }
        job.participate(0);
        lock(&self.mailbox.state).job = None;
        wait_until(|| self.mailbox.active_workers.load(Acquire) == 0);
        job.resume_panic();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.mailbox.state).shutdown = true;
        self.mailbox.posted.notify_all();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl Mailbox {
    fn worker_loop(&self, thread: usize) {
        let mut seen = 0;
        loop {
            let mut state = lock(&self.state);
            while state.generation == seen && !state.shutdown {
                state = (self.posted.wait(state)).unwrap_or_else(PoisonError::into_inner);
            }
            if state.shutdown {
                return;
            }
            seen = state.generation;
            if let Some(job) = state.job {
                self.active_workers.fetch_add(1, Relaxed);
                drop(state);
                job.participate(thread);
                self.active_workers.fetch_sub(1, Release);
            }
        }
    }
}

fn wait_until(condition: impl Fn() -> bool) {
    let mut spins = 0;
    while !condition() {
        if spins < SPINS_BEFORE_YIELDING {
            spins += 1;
            hint::spin_loop();
        } else {
            thread::yield_now();
        }
    }
}

/// Locks `mutex` and ignores poisoning, since no panic leaves its contents half updated.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
