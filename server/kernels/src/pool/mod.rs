//! The thread pool. It runs a job's phases in order, and each phase's tasks in parallel.

mod affinity;
mod job;
mod mailbox;

use std::io;
use std::ops::Range;
use std::sync::{Arc, PoisonError};

use self::affinity::Affinity;
use self::job::Job;
use self::mailbox::Mailbox;
use crate::sync::{AtomicUsize, Mutex, MutexGuard, hint, thread};

/// After this many spins, a waiting thread yields its core between polls.
const SPINS_BEFORE_YIELDING: usize = 1 << 10;

/// How many threads share one counter. Eight cores often share a last-level cache.
const GROUP_THREADS: usize = 8;

/// How many others a thread wakes. The system calls for a large pool are thus made in parallel.
const WAKE_FAN_OUT: usize = 4;

/// Between jobs, the workers of a pool with at least this many threads stay awake for a while. In a
/// smaller pool they wake quickly, and the router needs one of their cores at just that time.
const MIN_LINGERING_THREADS: usize = 4;

/// How often a lingering worker polls before it sleeps, which takes about a millisecond.
const LINGERING_POLLS: usize = 1 << 12;

pub trait Work: Sync {
    /// Runs consecutive tasks of one phase.
    fn run(&self, phase: usize, tasks: Range<usize>);

    /// Prefetches the `part`-th few kilobytes that `tasks` will read. Returns false past the end.
    /// Threads call this while they wait for an earlier phase.
    fn prefetch(&self, _phase: usize, _tasks: Range<usize>, _part: usize) -> bool {
        false
    }
}

impl<F: Fn(usize, usize) + Sync> Work for F {
    fn run(&self, phase: usize, tasks: Range<usize>) {
        tasks.for_each(|task| self(phase, task));
    }
}

pub struct Pool {
    mailbox: Arc<Mailbox>,
    /// Thread 0 is the caller of [`Self::run`], and these are the others, from the last down.
    workers: Vec<thread::JoinHandle<()>>,
    /// The workers that the caller wakes.
    children: Vec<thread::Thread>,
    callers_core: Option<Affinity>,
    group_threads: usize,
}

impl Pool {
    /// `threads` counts the caller of [`Self::run`], which works too.
    pub fn new(threads: usize) -> io::Result<Self> {
        Self::start(threads, &[])
    }

    /// A pool with a thread for each core, which is given as its logical processors. The caller of
    /// [`Self::run`] is on the first only during a job, so that threads which it starts are free.
    pub fn pinned(cores: &[Vec<usize>]) -> io::Result<Self> {
        let cores = cores.iter().map(|core| Affinity::new(core));
        let cores = cores.collect::<io::Result<Vec<_>>>()?;
        Self::start(cores.len(), &cores)
    }

    fn start(threads: usize, cores: &[Affinity]) -> io::Result<Self> {
        let polls = usize::from(threads >= MIN_LINGERING_THREADS) * LINGERING_POLLS;
        let mut pool = Self {
            mailbox: Arc::default(),
            workers: Vec::new(),
            children: Vec::new(),
            callers_core: cores.first().copied(),
            group_threads: GROUP_THREADS,
        };
        let children = |workers: &[thread::JoinHandle<()>], parent: usize| -> Vec<_> {
            let numbers = (parent * WAKE_FAN_OUT + 1..threads).take(WAKE_FAN_OUT);
            let handle = |number: usize| workers[threads - 1 - number].thread().clone();
            numbers.map(handle).collect()
        };
        for index in (1..threads).rev() {
            let (mailbox, core) = (pool.mailbox.clone(), cores.get(index).copied());
            let children = children(&pool.workers, index);
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            pool.workers.push(builder.spawn(move || {
                let _pinned = core.as_ref().and_then(Affinity::enter);
                mailbox.serve(index, &children, polls);
            })?);
        }
        pool.children = children(&pool.workers, 0);
        Ok(pool)
    }

    /// Sets how many threads share one counter, so that a small pool can have several groups.
    pub fn with_group_threads(mut self, threads: usize) -> Self {
        self.group_threads = threads.max(1);
        self
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs each of the `task_counts[phase]` tasks of each phase once. Everything in a phase
    /// happens before anything in the next. A task's panic is resumed here.
    pub fn run(&mut self, task_counts: &[usize], work: &dyn Work) {
        let job = Job::new(task_counts, work, self.threads(), self.group_threads);
        if self.workers.is_empty() || task_counts.iter().all(|&count| count <= 1) {
            job.participate(0);
        } else {
            let _pinned = self.callers_core.as_ref().and_then(Affinity::enter);
            // SAFETY: the pool is borrowed exclusively, so no other job is being shared.
            unsafe { self.mailbox.share(&job, &self.children) };
        }
        job.resume_panic();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.mailbox.shut_down();
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

/// A counter padded against false sharing. Some processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

fn wait_until(condition: impl Fn() -> bool) {
    let mut polls = 0;
    while !condition() {
        pause(polls);
        polls += 1;
    }
}

/// Waits a moment, after `polls` that found nothing.
fn pause(polls: usize) {
    if polls < SPINS_BEFORE_YIELDING {
        hint::spin_loop();
    } else {
        thread::yield_now();
    }
}

/// Locks `mutex` and ignores poisoning, since no panic leaves its contents half updated.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
