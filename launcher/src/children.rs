//! The running children: starts them, relays their output, and reports each one's end.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::pin;
use std::process::{Command, ExitStatus, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{Level, debug};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::Child;
use tokio::task::JoinSet;

use crate::commits::Commits;
use crate::exit::{Exit, LastWords, Role};
use crate::heartbeat::{self, Pulse};
use crate::logging::{self, Line};

/// How long to read a dead child's pipes, which a process that left its group may hold open.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

/// What the router logs once its port is open, whatever the log level.
const CONNECTED: &str = "Connected";

pub struct Children {
    /// Each child leads a process group, so that Ctrl-C reaches the launcher alone and the
    /// children can be stopped in order.
    groups: Vec<(Role, Pid)>,
    exits: JoinSet<Exit>,
    shard_timeout: Option<Duration>,
    router_connected: Rc<Cell<bool>>,
}

impl Children {
    pub fn new(shard_timeout: Option<Duration>) -> Self {
        Self {
            groups: Vec::new(),
            exits: JoinSet::new(),
            shard_timeout,
            router_connected: Rc::default(),
        }
    }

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
        die_with_launcher(&mut command);

        let child = command.spawn().with_context(|| {
            format!("Cannot start {program}; if it was moved, install it again")
        })?;
        let group = Pid::from_raw(child.id().expect("it has not been awaited").cast_signed());
        self.groups.push((role, group));
        let watcher = Watcher {
            role,
            group,
            timeout: self.shard_timeout.filter(|_| role.is_shard()),
            pulse: Pulse::default(),
            last_words: RefCell::default(),
            commits: RefCell::default(),
            router_connected: Rc::clone(&self.router_connected),
        };
        self.exits.spawn_local(watcher.watch(child));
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

    pub fn has_router_connected(&self) -> bool {
        self.router_connected.get()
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
pub fn die_with_launcher(command: &mut tokio::process::Command) {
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

#[cfg(not(target_os = "linux"))]
pub fn die_with_launcher(_: &mut tokio::process::Command) {}

/// Follows one child from its start to its end.
struct Watcher {
    role: Role,
    group: Pid,
    /// The silence after which it is killed.
    timeout: Option<Duration>,
    pulse: Pulse,
    last_words: RefCell<LastWords>,
    commits: RefCell<Commits>,
    router_connected: Rc<Cell<bool>>,
}

impl Watcher {
    async fn watch(self, mut child: Child) -> Exit {
        let stdout = self.relay(child.stdout.take().expect("it is piped"));
        let stderr = self.relay(child.stderr.take().expect("it is piped"));
        let mut output = pin!(async { tokio::join!(stdout, stderr) });
        let mut end = pin!(self.wait(child));

        let ((status, silence), is_output_open) = tokio::select! {
            end = &mut end => (end, true),
            _ = &mut output => (end.await, false),
        };
        // Anything that the child started goes with it.
        let _ = killpg(self.group, Signal::SIGKILL);
        if is_output_open {
            let _ = tokio::time::timeout(LAST_OUTPUT, output).await;
        }
        Exit {
            role: self.role,
            status: status.expect("a process can wait for its own child"),
            ended: Instant::now(),
            last_words: self.last_words.take(),
            commits: self.commits.take(),
            had_loaded: self.pulse.has_begun(),
            silence,
            memory_limits: crate::host::memory_limits(),
        }
    }

    /// Waits for the child to end, or ends it and says for how long it had been silent.
    async fn wait(&self, mut child: Child) -> (io::Result<ExitStatus>, Option<Duration>) {
        let lost = async { Some(self.pulse.lost(self.group, self.timeout?).await) };
        tokio::select! {
            status = child.wait() => (status, None),
            Some(silence) = lost => {
                let _ = killpg(self.group, Signal::SIGKILL);
                (child.wait().await, Some(silence))
            }
        }
    }

    /// Copies a pipe to the log until it closes.
    async fn relay(&self, pipe: impl AsyncRead + Unpin) {
        let source = self.role.to_string();
        let mut lines = BufReader::new(pipe).split(b'\n');
        while let Ok(Some(bytes)) = lines.next_segment().await {
            match &*String::from_utf8_lossy(&bytes) {
                heartbeat::LINE => self.pulse.beat(),
                text => match Commits::from_report(text) {
                    Some(commits) => *self.commits.borrow_mut() = commits,
                    None => self.hear(&source, text),
                },
            }
        }
    }

    /// What is not a JSON log line becomes a warning.
    fn hear(&self, source: &str, text: &str) {
        let mut last_words = self.last_words.borrow_mut();
        if let Some(line) = Line::from_json(text) {
            if line.level == Level::Error && !line.is_about_a_request() {
                last_words.hear_error(&line.message, Instant::now());
            }
            if self.role.is_router() && line.message == CONNECTED {
                self.router_connected.set(true);
            }
            return logging::relay(source, &line);
        }
        // Progress bars end their lines with a carriage return.
        for text in text.split('\r').filter(|text| !text.trim().is_empty()) {
            last_words.hear_plain(text, Instant::now());
            logging::relay(source, &Line::new(Level::Warn, text.to_owned()));
        }
    }
}
