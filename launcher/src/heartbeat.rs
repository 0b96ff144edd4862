//! Notices a shard that is alive but no longer answers.
//!
//! Once it has loaded, a shard sends heartbeats from a Python thread. They end when the process is
//! stopped or its interpreter is stuck. The shard's own watchdog notices a step that hangs while
//! the interpreter runs.

use std::cell::Cell;
use std::fs;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::time::sleep;

/// The environment variable that tells `heartbeat.py` the seconds between heartbeats.
pub const VARIABLE: &str = "SHARDLINE_HEARTBEAT_SECONDS";

const BEATS_PER_TIMEOUT: u32 = 10;
/// How many timeouts a shard may be silent for while it computes or waits for a core or a disk.
const TIMEOUTS_WHILE_BUSY: u32 = 4;

pub fn interval(timeout: Duration) -> Duration {
    timeout / BEATS_PER_TIMEOUT
}

#[derive(Default)]
pub struct Heartbeat {
    beats: Cell<u64>,
}

impl Heartbeat {
    pub fn beat(&self) {
        self.beats.set(self.beats.get() + 1);
    }

    pub fn has_begun(&self) -> bool {
        self.beats.get() > 0
    }

    /// Returns once the shard has been silent for too long, with how long that was.
    ///
    /// It counts its own wake-ups and never reads a clock. So the time for which the launcher was
    /// itself suspended does not count towards the timeout.
    pub async fn timed_out(&self, shard: Pid, timeout: Duration) -> Duration {
        let mut missed = 0;
        loop {
            let before = self.beats.get();
            sleep(interval(timeout)).await;
            let allowed = (self.beats.get() == before)
                .then(|| beats_allowed_to_miss(ProcessState::of(shard), self.has_begun()));
            match allowed.flatten() {
                None => missed = 0,
                Some(allowed) if missed + 1 < allowed => missed += 1,
                Some(_) => return interval(timeout) * (missed + 1),
            }
        }
    }
}

fn beats_allowed_to_miss(state: ProcessState, has_loaded: bool) -> Option<u32> {
    match (state, has_loaded) {
        (ProcessState::Stopped, _) | (ProcessState::Sleeping, true) => Some(BEATS_PER_TIMEOUT),
        (ProcessState::Busy, true) => Some(BEATS_PER_TIMEOUT * TIMEOUTS_WHILE_BUSY),
        // A large model on a slow disk can take any time to load.
        (ProcessState::Sleeping | ProcessState::Busy, false) => None,
    }
}

/// The state of a process is the greatest of its threads' states in `/proc`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ProcessState {
    Sleeping,
    Busy,
    Stopped,
}

impl ProcessState {
    /// Where there is no `/proc`, every process counts as sleeping.
    fn of(process: Pid) -> Self {
        let threads = fs::read_dir(format!("/proc/{process}/task"));
        (threads.into_iter().flatten().flatten())
            .filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok())
            .map(|stat| Self::from_stat(&stat))
            .max()
            .unwrap_or(Self::Sleeping)
    }

    /// The state follows the thread's name, which is in brackets and may itself contain them.
    fn from_stat(stat: &str) -> Self {
        let state = stat.rsplit_once(") ").map(|(_, rest)| rest.chars().next());
        match state.flatten() {
            Some('T' | 't') => Self::Stopped,
            Some('R' | 'D') => Self::Busy,
            _ => Self::Sleeping,
        }
    }
}
