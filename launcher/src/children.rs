//! The running children: starts them, relays their output, and reports each one's end.

use std::cell::RefCell;
use std::pin::pin;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{Level, debug};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::Child;
use tokio::task::JoinSet;

use crate::exit::{Exit, LastWords, Role};
use crate::logging::{self, Line};

/// How long to read a dead child's pipes, which a process that left its group may hold open.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Children {
    /// Each child leads a process group, so that Ctrl-C reaches the launcher alone and the
    /// children can be stopped in order.
    groups: Vec<(Role, Pid)>,
    exits: JoinSet<Exit>,
}

impl Children {
    pub fn start(&mut self, role: Role, command: Command) -> Result<()> {
        let program = command.get_program().display().to_string();
        debug!(
            "Running {program} {:?}",
            command.get_args().collect::<Vec<_>>()
        );
        let mut command = tokio::process::Command::from(command);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        #[cfg(target_os = "linux")]
        die_with_launcher(&mut command);

        let child = command.spawn().with_context(|| {
            format!("Cannot start {program}; if it was moved, install it again")
        })?;
        let group = Pid::from_raw(child.id().expect("it has not been awaited").cast_signed());
        self.groups.push((role, group));
        self.exits.spawn_local(watch(role, child, group));
        Ok(())
    }

    /// Waits until a child has ended and its output is in the log. Safe to cancel.
    pub async fn next_exit(&mut self) -> Exit {
        let Some(exit) = self.exits.join_next().await else {
            return std::future::pending().await;
        };
        let exit = exit.expect("watching a child does not panic");
        self.groups.retain(|(role, _)| *role != exit.role);
        exit
    }

    pub fn running(&self) -> impl Iterator<Item = Role> {
        self.groups.iter().map(|(role, _)| *role)
    }

    /// Signals the chosen children, and whatever they have started.
    pub fn signal(&self, chosen: impl Fn(Role) -> bool, signal: Signal) {
        for (_, group) in self.groups.iter().filter(|(role, _)| chosen(*role)) {
            // This fails only if the group has just ended.
            let _ = killpg(*group, signal);
        }
    }
}

/// Has the kernel kill the child when the launcher dies, even by SIGKILL.
#[cfg(target_os = "linux")]
fn die_with_launcher(command: &mut tokio::process::Command) {
    let launcher = Pid::this();
    let request = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The launcher may have died before the request took effect.
        if Pid::parent() != launcher {
            return Err(nix::errno::Errno::ESRCH.into());
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes two system calls, prctl and getppid. It
    // neither allocates nor takes a lock.
    unsafe { command.pre_exec(request) };
}

async fn watch(role: Role, mut child: Child, group: Pid) -> Exit {
    let last_words = RefCell::new(LastWords::default());
    let stdout = relay(role, child.stdout.take().expect("it is piped"), &last_words);
    let stderr = relay(role, child.stderr.take().expect("it is piped"), &last_words);
    let mut output = pin!(async { tokio::join!(stdout, stderr) });

    let (status, is_output_open) = tokio::select! {
        status = child.wait() => (status, true),
        _ = &mut output => (child.wait().await, false),
    };
    // Anything that the child started goes with it.
    let _ = killpg(group, Signal::SIGKILL);
    if is_output_open {
        let _ = tokio::time::timeout(LAST_OUTPUT, output).await;
    }
    let status = status.expect("a process can wait for its own child");
    Exit {
        role,
        status,
        last_words: last_words.take(),
    }
}

/// Copies a pipe to the log until it closes. What is not a JSON log line becomes a warning.
async fn relay(role: Role, pipe: impl AsyncRead + Unpin, last_words: &RefCell<LastWords>) {
    let source = role.to_string();
    let mut lines = BufReader::new(pipe).split(b'\n');
    while let Ok(Some(bytes)) = lines.next_segment().await {
        let text = String::from_utf8_lossy(&bytes);
        if let Some(line) = Line::from_json(&text) {
            if line.level == Level::Error {
                last_words
                    .borrow_mut()
                    .hear_error(&line.message, Instant::now());
            }
            logging::relay(&source, &line);
            continue;
        }
        // Progress bars end their lines with a carriage return.
        for text in text.split('\r').filter(|text| !text.trim().is_empty()) {
            last_words.borrow_mut().hear_plain(text, Instant::now());
            logging::relay(&source, &Line::new(Level::Warn, text.to_owned()));
        }
    }
}
