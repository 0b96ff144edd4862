//! The connection between two launchers: a line of JSON for each message, and heartbeats.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::commits::Commits;
use crate::exit::Crash;
use crate::topology::Topology;

/// How long launchers wait for each other to start. Downloads come after that, and have no limit.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(10 * 60);
pub const WAITING_REMINDER: Duration = Duration::from_secs(10);

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// With `--shard-timeout 0`, a dead link must still be noticed.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_LINE_BYTES: u64 = 1 << 16;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// A follower's first message says who it is.
    Hello {
        secret: String,
        node: u32,
        setup: String,
    },
    /// The follower has the model's files, and none of its shards runs.
    Idle,
    /// All the follower's shards are ready.
    Loaded,
    /// One of the follower's shards has exited unexpectedly.
    Crashed(Crash),
    /// The follower got a signal, and serves only until the requests in flight are done.
    ShutdownRequest,
    /// The leader names the commits to load, once. A follower answers `Idle` when it has them.
    Pin(Commits),
    /// The leader tells a follower to start its shards.
    Start,
    /// The leader tells a follower to kill its shards, and then to answer `Idle`.
    Kill,
    /// Either side's last message says that it has ended, with the cause if it failed.
    Bye(Option<String>),
}

/// What all nodes must agree on, in words for the operator.
pub fn describe_setup(topology: &Topology) -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!(
        "version {version} with --nnodes {} --num-shard {}",
        topology.nodes, topology.shards
    )
}

pub struct Link {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    outbox: UnboundedSender<Message>,
    inbox: UnboundedReceiver<Result<Message>>,
    task: JoinHandle<()>,
}

impl Link {
    /// The link counts as lost after `silence` without a message or a heartbeat.
    pub fn new(stream: TcpStream, silence: Option<Duration>) -> Result<Self> {
        stream.set_nodelay(true)?;
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let (incoming, inbox) = mpsc::unbounded_channel();
        Ok(Self {
            local: stream.local_addr()?,
            peer: stream.peer_addr()?,
            outbox,
            inbox,
            // This is a task, so that the heartbeat goes on whatever the launcher is waiting for.
            task: spawn_local(async move {
                let silence = silence.unwrap_or(DEFAULT_TIMEOUT);
                if let Err(error) = run(stream, silence, outgoing, &incoming).await {
                    incoming.send(Err(error)).ok();
                }
            }),
        })
    }

    /// A broken link shows in [`Self::receive`].
    pub fn send(&self, message: Message) {
        self.outbox.send(message).ok();
    }

    /// Safe to cancel.
    pub async fn receive(&mut self) -> Result<Message> {
        self.inbox
            .recv()
            .await
            .context("the connection is closed")?
    }

    pub async fn close(self, failure: Option<String>) {
        self.send(Message::Bye(failure));
        drop(self.outbox);
        timeout(CLOSE_TIMEOUT, self.task).await.ok();
    }
}

/// Runs until the link is dropped or lost. An empty line is a heartbeat.
async fn run(
    mut stream: TcpStream,
    silence: Duration,
    mut outgoing: UnboundedReceiver<Message>,
    incoming: &UnboundedSender<Result<Message>>,
) -> Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut line) = (BufReader::new(reader).take(MAX_LINE_BYTES), Vec::new());
    // Heartbeats are counted, not timed, so a launcher that was suspended does not blame the other.
    let (mut beats, mut missed) = (interval(HEARTBEAT_INTERVAL), 0);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let text = tokio::select! {
            read = reader.read_until(b'\n', &mut line) => {
                if read? == 0 || line.pop() != Some(b'\n') {
                    bail!("the connection was closed");
                }
                if !line.is_empty() {
                    // The parser's own error could quote a secret.
                    let message = serde_json::from_slice(&line).ok();
                    incoming.send(Ok(message.context("it is no launcher of this version")?)).ok();
                }
                line.clear();
                reader.set_limit(MAX_LINE_BYTES);
                missed = 0;
                continue;
            }
            message = outgoing.recv() => match message {
                Some(message) => serde_json::to_string(&message)?,
                None => return Ok(()),
            },
            _ = beats.tick() => {
                if HEARTBEAT_INTERVAL * missed > silence {
                    bail!("nothing has come from it for {} s", silence.as_secs());
                }
                missed += 1;
                String::new()
            }
        };
        // A write error is ignored: reading finds it too, but first gets the peer's `Bye`.
        timeout(silence, writer.write_all((text + "\n").as_bytes()))
            .await
            .ok();
    }
}
