//! The threads that run a job: phases in order, and each phase's tasks in parallel.

mod job;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use self::job::Job;
use crate::sync::{AtomicUsize, Condvar, Mutex, MutexGuard, hint, thread};

/// Waits longer than this many spins give up the core between looks.
const SPINS_BEFORE_YIELDING: usize = 1 << 10;

pub trait Work: Sync {
    fn run(&self, phase: usize, task: usize);

    /// Asks for the `part`-th few kilobytes that `tasks` will read, and says whether there is one.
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

/// The default has no thread but the caller's.
#[derive(Default)]
pub struct Pool {
    board: Arc<Board>,
    workers: Vec<thread::JoinHandle<()>>,
}

/// Where the calling thread posts a job for the workers, who sleep while there is none.
#[derive(Default)]
struct Board {
    notice: Mutex<Notice>,
    posted: Condvar,
    /// Workers that hold a reference to the posted job.
    visitors: AtomicUsize,
}

#[derive(Default)]
struct Notice {
    /// Not really `'static`: valid while it is posted, and after that to its visitors.
    job: Option<&'static Job<'static>>,
    serial: u64,
    closed: bool,
}

impl Pool {
    /// `threads` counts the caller of [`Self::run`], which works too.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self::default();
        for index in 1..threads {
            let board = pool.board.clone();
            let builder = thread::Builder::new().name(format!("kernels-{index}"));
            pool.workers
                .push(builder.spawn(move || board.serve(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs each task of each phase once; a phase's tasks are numbered below `task_counts[phase]`. Everything in a
    /// phase happens before anything in the next. A task's panic is resumed here.
    pub fn run(&mut self, task_counts: &[usize], work: &dyn Work) {
        let job = Job::new(task_counts, work, self.threads());
        if task_counts.iter().any(|&count| count > 1) {
            let mut notice = lock(&self.board.notice);
            // SAFETY: only the lifetime changes. `job` is taken down below, and outlives its last
            // visitor; nothing in between unwinds, since `take_part` catches panics.
            notice.job = Some(unsafe { std::mem::transmute::<&Job, &'static Job>(&job) });
            notice.serial += 1;
            drop(notice);
            self.board.posted.notify_all();
        }
        job.take_part(0);
        lock(&self.board.notice).job = None;
        wait_until(|| self.board.visitors.load(Acquire) == 0);
        job.resume_panic();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.board.notice).closed = true;
        self.board.posted.notify_all();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl Board {
    fn serve(&self, thread: usize) {
        let mut seen = 0;
        loop {
            let mut notice = lock(&self.notice);
            while notice.serial == seen && !notice.closed {
                notice = (self.posted.wait(notice)).unwrap_or_else(PoisonError::into_inner);
            }
            if notice.closed {
                return;
            }
            seen = notice.serial;
            if let Some(job) = notice.job {
                self.visitors.fetch_add(1, Relaxed);
                drop(notice);
                job.take_part(thread);
                self.visitors.fetch_sub(1, Release);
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

/// No invariant here can be broken halfway, so a poisoned lock is as good as any.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
