//! The running children: starts them, relays their logs, and reads their status pipes.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::io::{self, PipeWriter, Write};
use std::net::SocketAddr;
use std::pin::pin;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{Level, debug, info, warn};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use text_generation_common::status::Status;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::commands::Commands;
use crate::commits::{self, Commits};
use crate::exit::{Exit, LastError, Role};
use crate::heartbeat::Heartbeat;
use crate::logging::{self, LogLine};
use crate::topology::NodeAddresses;
use crate::{host, spawn};

/// How long to read a dead child's pipes, which a process that left its group may hold open.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// How long the log may be quiet while the shards load.
const LOADING_REMINDER: Duration = Duration::from_secs(10);
const REMINDER_POLL: Duration = Duration::from_millis(250);

pub struct Children<'a> {
    commands: Commands<'a>,
    /// Each child leads a process group, so that Ctrl-C reaches the launcher alone and the
    /// children can be stopped in order.
    groups: Vec<(Role, Pid)>,
    exits: JoinSet<Exit>,
    /// The standard input of each shard that waits for the download.
    waiting: Vec<PipeWriter>,
    shard_timeout: Option<Duration>,
    /// The running shards that have reported ready, and the router if it ever has.
    ready: watch::Sender<HashSet<Role>>,
}

impl<'a> Children<'a> {
    pub fn new(commands: Commands<'a>, shard_timeout: Option<Duration>) -> Self {
        Self {
            commands,
            groups: Vec::new(),
            exits: JoinSet::new(),
            waiting: Vec::new(),
            shard_timeout,
            ready: watch::Sender::default(),
        }
    }

    pub fn start_download(&mut self, commits: &Commits) -> Result<()> {
        self.start(
            Role::Download,
            self.commands.download(commits),
            Stdio::null(),
        )
    }

    /// Starts the shards of a launch on one node during its download. They import torch, which is
    /// most of a start from cached weights, and then wait for [`Self::start_shards`].
    pub fn start_shards_early(&mut self) -> Result<()> {
        self.commands.sockets.prepare()?;
        for rank in self.commands.sockets.ranks() {
            let (reader, writer) = io::pipe().context("Cannot open a pipe; see `ulimit -n`")?;
            let mut command = self.commands.shard(rank, None, &Commits::default());
            command.env(commits::VARIABLE, commits::ON_STDIN);
            self.start(Role::Shard(rank), command, reader.into())?;
            self.waiting.push(writer);
        }
        Ok(())
    }

    /// Starts all of this node's shards, or lets those that wait go on.
    pub fn start_shards(&mut self, nodes: Option<NodeAddresses>, commits: &Commits) -> Result<()> {
        if !self.waiting.is_empty() {
            for mut input in self.waiting.drain(..) {
                // This fails only if the shard has ended, and its exit then gives the cause.
                let _ = writeln!(input, "{}", commits.to_json());
            }
            return Ok(());
        }
        self.commands.sockets.prepare()?;
        for rank in self.commands.sockets.ranks() {
            let command = self.commands.shard(rank, nodes, commits);
            self.start(Role::Shard(rank), command, Stdio::null())?;
        }
        Ok(())
    }

    pub fn start_router(&mut self, gpu_name: Option<&str>, remote: &[SocketAddr]) -> Result<()> {
        let command = self.commands.router(gpu_name, remote);
        self.start(Role::Router, command, Stdio::null())
    }

    fn start(&mut self, role: Role, command: Command, input: Stdio) -> Result<()> {
        let program = command.get_program().display().to_string();
        debug!(
            "Running {program} {:?}",
            command.get_args().collect::<Vec<_>>()
        );
        let mut command = tokio::process::Command::from(command);
        command
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        spawn::die_with_launcher(&mut command);
        let (reader, writer) = io::pipe().context("Cannot open a status pipe; see `ulimit -n`")?;
        let status_pipe = pipe::Receiver::from_owned_fd(reader.into())?;
        spawn::pass_status_pipe(&mut command, writer);

        let child = command.spawn().with_context(|| {
            format!("Cannot start {program}; if it was moved, install it again")
        })?;
        let group = Pid::from_raw(child.id().expect("it has not been awaited").cast_signed());
        self.groups.push((role, group));
        let watcher = Watcher {
            role,
            group,
            timeout: self.shard_timeout.filter(|_| role.is_shard()),
            heartbeat: Heartbeat::default(),
            last_error: RefCell::default(),
            commits: RefCell::default(),
            has_loaded: Cell::new(false),
            ready: self.ready.clone(),
        };
        self.exits.spawn_local(watcher.watch(child, status_pipe));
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

    /// Whether the router has opened its port. This stays true after it exits.
    pub fn was_router_ready(&self) -> bool {
        self.ready.borrow().contains(&Role::Router)
    }

    /// Waits until this node's shards have reported ready. There is no time limit, because a
    /// large model on a slow disk can take any time to load.
    pub fn shards_ready(&self, since: Instant) -> impl Future<Output = ()> + use<> {
        let (ranks, mut ready) = (self.commands.sockets.ranks(), self.ready.subscribe());
        async move {
            let all = |ready: &HashSet<_>| ranks.clone().all(|r| ready.contains(&Role::Shard(r)));
            while timeout(REMINDER_POLL, ready.wait_for(all)).await.is_err() {
                // Shards log their own progress, except while they import or compile.
                if logging::time_since_last_line().min(since.elapsed()) >= LOADING_REMINDER {
                    let seconds = since.elapsed().as_secs();
                    info!("Still loading the model after {seconds} s");
                }
            }
        }
    }

    /// Signals the chosen children, and whatever they have started.
    pub fn signal(&self, chosen: impl Fn(Role) -> bool, signal: Signal) {
        for (_, group) in self.groups.iter().filter(|(role, _)| chosen(*role)) {
            // This fails only if the group has just ended.
            let _ = killpg(*group, signal);
        }
    }
}

/// Follows one child from its start to its end.
struct Watcher {
    role: Role,
    group: Pid,
    /// The child is killed after this long without a heartbeat.
    timeout: Option<Duration>,
    heartbeat: Heartbeat,
    last_error: RefCell<LastError>,
    commits: RefCell<Commits>,
    has_loaded: Cell<bool>,
    ready: watch::Sender<HashSet<Role>>,
}

impl Watcher {
    async fn watch(self, mut child: Child, status_pipe: pipe::Receiver) -> Exit {
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let reports = for_each_line(status_pipe, |line| self.handle_status(line));
        let stdout = for_each_line(stdout.expect("it is piped"), |line| self.relay(line));
        let stderr = for_each_line(stderr.expect("it is piped"), |line| self.relay(line));
        let mut output = pin!(async { tokio::join!(reports, stdout, stderr) });
        let mut end = pin!(self.wait(child));

        let ((status, silence), is_output_open) = tokio::select! {
            end = &mut end => (end, true),
            _ = &mut output => (end.await, false),
        };
        // Kill anything that the child started.
        let _ = killpg(self.group, Signal::SIGKILL);
        if is_output_open {
            let _ = timeout(DRAIN_TIMEOUT, output).await;
        }
        if self.role.is_shard() {
            self.ready
                .send_if_modified(|ready| ready.remove(&self.role));
        }
        Exit {
            role: self.role,
            status: status.expect("a process can wait for its own child"),
            ended: Instant::now(),
            last_error: self.last_error.take(),
            commits: self.commits.take(),
            had_loaded: self.has_loaded.get() || self.heartbeat.has_begun(),
            silence,
            memory_limits: host::memory_limits(),
        }
    }

    /// Waits for the child to end, or kills it and returns how long it had sent no heartbeat.
    async fn wait(&self, mut child: Child) -> (io::Result<ExitStatus>, Option<Duration>) {
        let lost = async { Some(self.heartbeat.timed_out(self.group, self.timeout?).await) };
        tokio::select! {
            status = child.wait() => (status, None),
            Some(silence) = lost => {
                let _ = killpg(self.group, Signal::SIGKILL);
                (child.wait().await, Some(silence))
            }
        }
    }

    fn handle_status(&self, line: &str) {
        match serde_json::from_str(line) {
            Ok(Status::Ready) => {
                self.has_loaded.set(true);
                self.ready.send_if_modified(|ready| ready.insert(self.role));
            }
            Ok(Status::Heartbeat) => self.heartbeat.beat(),
            Ok(Status::Commits(commits)) => *self.commits.borrow_mut() = Commits(commits),
            Ok(Status::Fatal(cause)) => self.last_error.borrow_mut().record_fatal(&cause),
            Err(error) => warn!(
                "{} sent an unreadable status ({error}); install Shardline again",
                self.role
            ),
        }
    }

    /// Copies a line of output to the log. One that is not a JSON log line becomes a warning.
    fn relay(&self, text: &str) {
        let (source, mut last_error) = (self.role.to_string(), self.last_error.borrow_mut());
        if let Some(line) = LogLine::from_json(text) {
            if line.is_process_error() {
                last_error.record_logged(&line.message);
            }
            return logging::relay(&source, &line);
        }
        // Progress bars end their lines with a carriage return.
        for text in text.split('\r').filter(|text| !text.trim().is_empty()) {
            last_error.record_plain(text, Instant::now());
            logging::relay(&source, &LogLine::new(Level::Warn, text.to_owned()));
        }
    }
}

/// Reads `pipe` until it closes.
async fn for_each_line(pipe: impl AsyncRead + Unpin, handle: impl Fn(&str)) {
    let mut lines = BufReader::new(pipe).split(b'\n');
    while let Ok(Some(bytes)) = lines.next_segment().await {
        handle(&String::from_utf8_lossy(&bytes));
    }
}
