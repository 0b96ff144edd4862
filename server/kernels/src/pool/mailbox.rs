//! Hands a job to the workers. There is no lock, for which a large pool would queue at every job.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::job::Job;
use super::{Counter, pause, wait_until};
use crate::sync::thread::{self, Thread};
use crate::sync::{AtomicBool, AtomicPtr};

/// The unit of the generation in [`Mailbox::state`]. It is more than any number of workers.
const GENERATION: usize = 1 << 16;

#[derive(Default)]
pub struct Mailbox {
    /// A generation, plus the number of workers that have entered. The generation rises when a job
    /// opens and when it closes, so it is odd while one is open.
    state: Counter,
    /// The lifetime is erased. The job lives until it is closed and every worker has left.
    job: AtomicPtr<Job<'static>>,
    shutdown: AtomicBool,
}

impl Mailbox {
    /// Opens `job`, wakes `children`, and works on it as thread 0.
    ///
    /// # Safety
    /// Only one thread at a time may call this.
    pub unsafe fn share(&self, job: &Job, children: &[Thread]) {
        let erased = ptr::from_ref(job).cast_mut().cast();
        self.job.store(erased, Relaxed);
        self.state.0.fetch_add(GENERATION, Release);
        children.iter().for_each(Thread::unpark);
        // Nothing unwinds before the last worker has left, since this catches panics.
        job.participate(0);
        self.state.0.fetch_add(GENERATION, Relaxed);
        wait_until(|| self.state.0.load(Acquire).is_multiple_of(GENERATION));
    }

    /// Joins jobs as thread number `thread`, until the shutdown. For each it wakes `children`, and
    /// after each it polls `lingering_polls` times before it sleeps.
    pub fn serve(&self, thread: usize, children: &[Thread], lingering_polls: usize) {
        let (mut joined, mut polls) = (0, lingering_polls);
        while !self.shutdown.load(Acquire) {
            let generation = self.state.0.load(Relaxed) / GENERATION;
            if is_open(generation) && generation != joined {
                (joined, polls) = (self.join(thread, children), 0);
            } else if polls < lingering_polls {
                pause(polls);
                polls += 1;
            } else {
                thread::park();
            }
        }
    }

    /// Works on the open job, if there still is one, and returns the generation that it found.
    fn join(&self, thread: usize, children: &[Thread]) -> usize {
        let generation = self.state.0.fetch_add(1, Acquire) / GENERATION;
        if is_open(generation) {
            children.iter().for_each(Thread::unpark);
            // SAFETY: this worker entered before the job closed, so `share` waits for it to leave.
            unsafe { &*self.job.load(Relaxed) }.participate(thread);
        }
        self.state.0.fetch_sub(1, Release);
        generation
    }

    /// Makes each worker return from [`Self::serve`] once it is awake.
    pub fn shut_down(&self) {
        self.shutdown.store(true, Release);
    }
}

fn is_open(generation: usize) -> bool {
    generation % 2 == 1
}
