//! Turns the way a child ended, and its last error, into one line for the operator.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::commits::Commits;

/// A dying shard can take the router or another shard with it, and their exit may be seen first.
/// The launcher waits this long for the exit that is the root cause.
pub const ROOT_CAUSE_WAIT: Duration = Duration::from_millis(250);

/// Output that is this old when a child aborts is not the cause. It allows for a slow core dump.
const MAX_ABORT_DELAY: Duration = Duration::from_secs(60);

/// Rust and clap print lines with these prefixes after the line that gives the cause.
const TRAILERS: [&str; 7] = [
    "note: ",
    "stack backtrace:",
    "skipping backtrace",
    "thread caused non-unwinding panic",
    "thread panicked while",
    "Usage: ",
    "For more information",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Download,
    Shard(u32),
    Router,
}

impl Role {
    pub fn is_shard(self) -> bool {
        matches!(self, Self::Shard(_))
    }

    pub fn is_router(self) -> bool {
        self == Self::Router
    }

    /// What to do when this child runs out of memory.
    fn memory_advice(self) -> &'static str {
        match self {
            Self::Download => "Give it more",
            Self::Shard(_) => {
                "Give it more, lower --max-batch-total-tokens, or serve a smaller checkpoint"
            }
            Self::Router => {
                "Give it more, or lower --max-concurrent-requests, --total-payload-limit or \
                 --validation-workers"
            }
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Download => f.write_str("download"),
            Self::Shard(rank) => write!(f, "shard-{rank}"),
            Self::Router => f.write_str("router"),
        }
    }
}

/// What may explain a child's exit, from the most reliable source to the least.
#[derive(Debug, Default)]
pub struct LastError {
    /// The error that the child reported on its status pipe.
    fatal: Option<String>,
    /// Its last output that was no log line, and when that came. A panic or a failed import ends
    /// this way, with no report.
    plain: Option<(Instant, String)>,
    /// Its last ERROR log line, which may be about some earlier trouble.
    logged: Option<String>,
}

impl LastError {
    pub fn record_fatal(&mut self, cause: &str) {
        self.fatal = Some(one_line(cause));
    }

    pub fn record_logged(&mut self, message: &str) {
        self.logged = Some(one_line(message));
    }

    /// Skips indented lines, which are the frames of a backtrace.
    pub fn record_plain(&mut self, line: &str, now: Instant) {
        // typer draws a box around its errors.
        let text = line.trim_matches(|c: char| c.is_whitespace() || ('─'..='╿').contains(&c));
        let is_trailer = TRAILERS.iter().any(|start| text.starts_with(start));
        if !(text.is_empty() || is_trailer || line.starts_with(char::is_whitespace)) {
            self.plain = Some((now, text.to_owned()));
        }
    }

    fn cause(&self) -> Option<&String> {
        let plain = self.plain.as_ref().map(|(_, line)| line);
        self.fatal.as_ref().or(plain).or(self.logged.as_ref())
    }

    /// A failed assertion or allocation prints its reason just before it aborts.
    fn cause_of_abort(&self, ended: Instant) -> Option<&str> {
        let (time, line) = self.plain.as_ref()?;
        (ended < *time + MAX_ABORT_DELAY).then_some(line)
    }
}

/// The message without its traceback and line breaks.
fn one_line(message: &str) -> String {
    let summary = message.split("\nTraceback").next().unwrap_or(message);
    summary.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[derive(Debug)]
pub struct Exit {
    pub role: Role,
    pub status: ExitStatus,
    pub ended: Instant,
    pub last_error: LastError,
    /// The commits that the child reported, if it was the download.
    pub commits: Commits,
    /// Whether the child had sent a heartbeat or reported ready.
    pub had_loaded: bool,
    /// How long the child had sent no heartbeat, if the launcher killed it for that.
    pub silence: Option<Duration>,
    /// The `ulimit` flags that bounded its memory, and their MiB.
    pub memory_limits: Vec<(char, u64)>,
}

/// The exit of a shard on any node, reduced to what decides whether to restart.
#[derive(Serialize, Deserialize)]
pub struct Crash {
    pub cause: String,
    /// Whether it ended with an error of its own while loading, which another try would repeat.
    /// A shard that was killed has not shown that it cannot load.
    pub cannot_load: bool,
}

impl From<&Exit> for Crash {
    fn from(exit: &Exit) -> Self {
        Self {
            cause: exit.to_string(),
            cannot_load: !exit.had_loaded && exit.status.code().is_some_and(|code| code != 0),
        }
    }
}

impl std::error::Error for Exit {}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.describe(f)?;
        // A limit too low for torch's libraries ends a shard in many ways, none of which names it.
        let has_explained = self.last_error.fatal.is_some();
        if self.role.is_shard() && !self.had_loaded && !has_explained {
            for (flag, mebibytes) in &self.memory_limits {
                write!(
                    f,
                    ". `ulimit -{flag}` allows {mebibytes} MiB, which may be too little"
                )?;
            }
        }
        Ok(())
    }
}

impl Exit {
    fn describe(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.role {
            // This step also checks local files, where nothing is downloaded.
            Role::Download => write!(f, "Preparing the model ")?,
            Role::Shard(rank) => write!(f, "Shard {rank} ")?,
            Role::Router => write!(f, "The router ")?,
        }
        if let Some(silence) = self.silence {
            return write!(
                f,
                "gave no sign of life for {} s and was killed: it was probably suspended by \
                 SIGSTOP or a debugger, or stuck in native code. If it was only slow, raise \
                 --shard-timeout",
                silence.as_secs()
            );
        }
        let Some(code) = self.status.code() else {
            return self.describe_signal(f);
        };
        match (code, self.last_error.cause()) {
            (0, _) => write!(
                f,
                "stopped unasked, probably on a SIGTERM from another program"
            ),
            (1, Some(cause)) => write!(f, "failed: {cause}"),
            (_, Some(cause)) => write!(f, "failed with status {code}: {cause}"),
            (_, None) => write!(f, "failed with status {code} and gave no reason"),
        }
    }

    /// The signal that killed the child, if one did.
    pub fn signal(&self) -> Option<Signal> {
        Signal::try_from(self.status.signal()?).ok()
    }

    fn describe_signal(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(signal) = self.signal() else {
            return write!(f, "ended with {}", self.status);
        };
        write!(f, "was killed by {signal}: ")?;
        let advice = self.role.memory_advice();
        match (signal, self.last_error.cause_of_abort(self.ended)) {
            // Threads that fail together mix their lines, so the size is not quoted.
            (Signal::SIGABRT, Some(line))
                if line.contains("memory allocation of") || line.ends_with("bytes failed") =>
            {
                write!(f, "it ran out of memory. {advice}")
            }
            (Signal::SIGABRT, Some(line)) => f.write_str(line),
            (Signal::SIGKILL, _) => write!(f, "the system probably ran out of memory. {advice}"),
            _ => f.write_str(self.likely_reason(signal)),
        }
    }

    fn likely_reason(&self, signal: Signal) -> &'static str {
        match signal {
            Signal::SIGBUS if self.role.is_router() => {
                "its program file was probably overwritten while it ran"
            }
            Signal::SIGBUS => "a weights file probably changed while in use, or a disk is full",
            Signal::SIGILL => "this build probably needs instructions that the processor lacks",
            Signal::SIGSEGV | Signal::SIGABRT | Signal::SIGFPE => {
                "native code crashed, which is a bug. Please report it with this log"
            }
            Signal::SIGXCPU | Signal::SIGXFSZ => "it passed a resource limit; see `ulimit -a`",
            _ => "another program probably sent it",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exited(code: i32) -> ExitStatus {
        ExitStatus::from_raw(code << 8)
    }

    fn killed(signal: Signal) -> ExitStatus {
        ExitStatus::from_raw(signal as i32)
    }

    fn describe(error: Option<&str>, seconds: u64, output: &str, status: ExitStatus) -> String {
        shard_exit(error, seconds, output, status).to_string()
    }

    /// A shard that reported the fatal `error`, printed `output` some seconds later and ended.
    fn shard_exit(error: Option<&str>, seconds: u64, output: &str, status: ExitStatus) -> Exit {
        let (mut last_error, start) = (LastError::default(), Instant::now());
        if let Some(message) = error {
            last_error.record_fatal(message);
        }
        for line in output.lines() {
            last_error.record_plain(line, start + Duration::from_secs(seconds));
        }
        Exit {
            role: Role::Shard(0),
            status,
            ended: start + Duration::from_secs(seconds),
            last_error,
            commits: Commits::default(),
            had_loaded: true,
            silence: None,
            memory_limits: Vec::new(),
        }
    }

    fn describe_after_logged_error(output: &str, status: ExitStatus) -> String {
        let mut exit = shard_exit(None, 0, output, status);
        exit.last_error
            .record_logged("A step failed\nTraceback (most recent call last):");
        exit.to_string()
    }

    fn as_router(exit: Exit) -> String {
        let role = Role::Router;
        Exit { role, ..exit }.to_string()
    }

    #[test]
    fn a_shard_that_dies_unexplained_before_it_has_loaded_is_told_of_the_ulimit() {
        for (error, status, had_loaded, is_named) in [
            (None, exited(1), false, true),
            (None, killed(Signal::SIGSEGV), false, true),
            (Some("No such model"), exited(1), false, false),
            (None, killed(Signal::SIGSEGV), true, false),
        ] {
            let exit = Exit {
                had_loaded,
                memory_limits: vec![('v', 2000)],
                ..shard_exit(error, 0, "ImportError: failed to map segment", status)
            };
            assert_eq!(
                exit.to_string().contains("`ulimit -v` allows 2000 MiB"),
                is_named
            );
        }
    }

    #[test]
    fn a_router_that_runs_out_of_memory_gets_its_own_advice() {
        let output = "memory allocation of 632 bytes failed\n\
                      note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace\n\
                      memory allocation of 72 bytes failed\n\
                      skipping backtrace printing to avoid potential recursion";
        for signal in [Signal::SIGABRT, Signal::SIGKILL] {
            let line = as_router(shard_exit(None, 0, output, killed(signal)));
            assert!(
                line.contains(
                    "ran out of memory. Give it more, or lower --max-concurrent-requests"
                ),
                "{line}"
            );
        }
        let line = as_router(shard_exit(None, 0, "", killed(Signal::SIGBUS)));
        assert!(line.contains("its program file"), "{line}");
    }

    #[test]
    fn a_router_that_fails_on_purpose_is_quoted_however_long_its_requests_take() {
        let exit = shard_exit(Some("The weights changed"), 60, "Noise", exited(1));
        assert_eq!(as_router(exit), "The router failed: The weights changed");
    }

    #[test]
    fn an_abort_is_not_blamed_on_what_was_printed_long_before() {
        let mut exit = shard_exit(None, 0, "An old warning", killed(Signal::SIGABRT));
        exit.ended += Duration::from_secs(3600);
        assert!(exit.to_string().contains("native code crashed"), "{exit}");
    }

    #[test]
    fn a_fatal_error_outranks_the_noise_after_it_and_becomes_one_line() {
        let error = "No such model.\n  Check the id.\nTraceback (most recent call last):\n  File";
        let line = describe(Some(error), 1, "UserWarning: leaked semaphore", exited(1));
        assert_eq!(line, "Shard 0 failed: No such model. Check the id.");
    }

    #[test]
    fn a_traceback_outranks_an_old_error() {
        let output = "Traceback (most recent call last):\n  File \"a.py\"\nKeyError: 'q'\n";
        let line = describe_after_logged_error(output, exited(1));
        assert_eq!(line, "Shard 0 failed: KeyError: 'q'");
    }

    #[test]
    fn the_cause_is_picked_out_of_panics_and_usage_errors() {
        for (output, cause) in [
            (
                "thread 'main' panicked at a.rs:1:1:\nno blocks\nstack backtrace:\n   0: f\nnote: x",
                "no blocks",
            ),
            (
                "error: bad flag\n\nUsage: router\n\nFor more information, try",
                "error: bad flag",
            ),
            (
                "╭─ Error ─╮\n│ No such option: --x │\n╰─────────╯",
                "No such option: --x",
            ),
        ] {
            let line = describe_after_logged_error(output, exited(2));
            assert_eq!(line, format!("Shard 0 failed with status 2: {cause}"));
        }
    }

    #[test]
    fn a_signal_is_named_with_its_likely_cause() {
        let line = describe_after_logged_error("", killed(Signal::SIGKILL));
        assert!(line.starts_with("Shard 0 was killed by SIGKILL: the system probably ran out of"));
        let line = describe(None, 0, "memory allocation failed", killed(Signal::SIGABRT));
        assert_eq!(
            line,
            "Shard 0 was killed by SIGABRT: memory allocation failed"
        );
    }

    #[test]
    fn a_logged_error_is_quoted_if_there_is_nothing_better() {
        let line = describe_after_logged_error("", exited(1));
        assert_eq!(line, "Shard 0 failed: A step failed");
    }

    #[test]
    fn silence_is_reported_as_such() {
        let line = describe(None, 0, "", exited(3));
        assert_eq!(line, "Shard 0 failed with status 3 and gave no reason");
    }
}
