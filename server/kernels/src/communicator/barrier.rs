//! A barrier between processes, on two counters in their shared memory.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::futex;
use crate::sync::{AtomicU32, hint};

/// How long to spin before sleeping. It covers the usual lag between shards, which is far shorter
/// than the time that waking a sleeper takes.
const SPIN_TIME: Duration = Duration::from_millis(2);

pub struct Barrier<'a> {
    /// Every arrival so far, wrapping. It is never reset.
    pub arrivals: &'a AtomicU32,
    /// How many shards may be asleep. The last to arrive skips its system call if none is.
    pub sleepers: &'a AtomicU32,
}

impl Barrier<'_> {
    /// Arrives, and returns whether the count of all arrivals reached `goal` within `timeout`.
    pub fn wait(&self, goal: u32, spins: bool, timeout: Duration) -> bool {
        let Self { arrivals, sleepers } = self;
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
            if spins && waited < SPIN_TIME {
                hint::spin_loop();
            } else if waited < timeout {
                // No wake-up is lost: the last to arrive either sees this sleeper, or has already
                // changed `arrivals`, in which case the futex returns at once.
                sleepers.fetch_add(1, SeqCst);
                futex::wait(arrivals, seen, timeout - waited);
                sleepers.fetch_sub(1, SeqCst);
            } else {
                return false;
            }
        }
    }
}
