//! Notices a shard that is alive but no longer answers.
//!
//! Once it has loaded, a shard prints [`LINE`] at a steady pace from a Python thread. The beats end
//! when the process is stopped or its interpreter is stuck. A step that hangs while the interpreter
//! runs is for the shard itself to notice.

use std::cell::Cell;
use std::fs;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::time::sleep;

/// What `heartbeat.py` prints, and the variable that tells it how many seconds apart.
pub const LINE: &str = "heartbeat";
pub const VARIABLE: &str = "SHARDLINE_HEARTBEAT_SECONDS";

const BEATS_PER_TIMEOUT: u32 = 10;
/// How many timeouts a shard may be silent for while it computes or waits for a core or a disk.
const TIMEOUTS_WHILE_BUSY: u32 = 4;

pub fn interval(timeout: Duration) -> Duration {
    timeout / BEATS_PER_TIMEOUT
}

#[derive(Default)]
pub struct Pulse {
    beats: Cell<u64>,
}

impl Pulse {
    pub fn beat(&self) {
        self.beats.set(self.beats.get() + 1);
    }

    pub fn has_begun(&self) -> bool {
        self.beats.get() > 0
    }

    /// Returns once the shard has been silent for too long, with how long that was.
    ///
    /// It counts its own wake-ups and never reads a clock. So the time for which the launcher was
    /// suspended, and could hear nothing, is not held against the shard.
    pub async fn lost(&self, shard: Pid, timeout: Duration) -> Duration {
        let mut missed = 0;
        loop {
            let before = self.beats.get();
            sleep(interval(timeout)).await;
            let allowed = (self.beats.get() == before)
                .then(|| beats_allowed_to_miss(Activity::of(shard), self.has_begun()));
            match allowed.flatten() {
                None => missed = 0,
                Some(allowed) if missed + 1 < allowed => missed += 1,
                Some(_) => return interval(timeout) * (missed + 1),
            }
        }
    }
}

fn beats_allowed_to_miss(activity: Activity, has_loaded: bool) -> Option<u32> {
    match (activity, has_loaded) {
        (Activity::Stopped, _) | (Activity::Asleep, true) => Some(BEATS_PER_TIMEOUT),
        (Activity::Busy, true) => Some(BEATS_PER_TIMEOUT * TIMEOUTS_WHILE_BUSY),
        // A large model on a slow disk takes as long as it takes.
        (Activity::Asleep | Activity::Busy, false) => None,
    }
}

/// What the kernel says of a process's threads; a later variant outranks an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Asleep,
    Busy,
    Stopped,
}

impl Activity {
    /// Where there is no `/proc`, every process counts as asleep.
    fn of(process: Pid) -> Self {
        let threads = fs::read_dir(format!("/proc/{process}/task"));
        (threads.into_iter().flatten().flatten())
            .filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok())
            .map(|stat| Self::from_stat(&stat))
            .max()
            .unwrap_or(Self::Asleep)
    }

    /// The state is the letter after the thread's name, which is in brackets and may contain any.
    fn from_stat(stat: &str) -> Self {
        let state = stat.rsplit_once(") ").map(|(_, rest)| rest.chars().next());
        match state.flatten() {
            Some('T' | 't') => Self::Stopped,
            Some('R' | 'D') => Self::Busy,
            _ => Self::Asleep,
        }
    }
}
