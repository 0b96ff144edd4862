//! A node other than 0: it runs its shards when the leader says so, and reports on them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::OptionFuture;
use log::{error, info, warn};
use nix::sys::signal::Signal;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::link::{self, JOIN_TIMEOUT, Link, Message, WAITING_REMINDER};
use crate::children::Children;
use crate::commits::Commits;
use crate::exit::{Crash, Role};
use crate::topology::{Master, NodeAddresses, Topology};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub struct Follower {
    link: Link,
    state: FollowerState,
    commits: Commits,
    /// These arrive once node 0 has finished its own download.
    leaders_commits: Option<Commits>,
}

#[derive(Clone, Copy, PartialEq)]
enum FollowerState {
    /// The download is running, or the shards have been sent SIGKILL.
    Preparing,
    Loading {
        since: Instant,
    },
    /// The node has reported to the leader, and waits for its next message.
    Waiting,
}

impl Follower {
    /// Waits until node 0 listens, and asks to join.
    pub async fn join(topology: &Topology, silence: Option<Duration>) -> Result<Self> {
        let master = topology.master.as_ref().expect("there are several nodes");
        let link = Link::new(connect(master).await?, silence)?;
        link.send(Message::Hello {
            secret: master.secret.clone(),
            node: topology.node,
            setup: link::describe_setup(topology),
        });
        Ok(Self {
            link,
            state: FollowerState::Preparing,
            commits: Commits::default(),
            leaders_commits: None,
        })
    }

    /// Obeys the leader until it ends. The download must have been started. Safe to cancel.
    pub async fn follow(&mut self, children: &mut Children<'_>) -> Result<()> {
        loop {
            let (state, leader) = (self.state, self.link.peer);
            if state == FollowerState::Preparing
                && children.running().next().is_none()
                && let Some(commits) = &self.leaders_commits
            {
                if self.commits.adopt(commits) {
                    children.start_download(&self.commits)?;
                } else {
                    self.report(Message::Idle);
                }
                continue;
            }
            let loading = match state {
                FollowerState::Loading { since } => Some(children.shards_ready(since)),
                FollowerState::Preparing | FollowerState::Waiting => None,
            };
            tokio::select! {
                message = self.link.receive() => {
                    match message.with_context(|| format!("Lost node 0 at {}", leader.ip()))? {
                        Message::Pin(commits) => self.leaders_commits = Some(commits),
                        Message::Start => self.start(children)?,
                        Message::Kill => {
                            warn!("Restarting the shards, with those of the other nodes");
                            children.signal(Role::is_shard, Signal::SIGKILL);
                            self.state = FollowerState::Preparing;
                        }
                        Message::Bye(None) => return Ok(()),
                        Message::Bye(Some(cause)) => bail!("Node 0 says: {cause}"),
                        _ => bail!("Node 0 spoke out of turn"),
                    }
                }
                exit = children.next_exit() => match exit.role {
                    Role::Download if exit.status.success() => self.commits = exit.commits,
                    Role::Download => return Err(exit.into()),
                    _ if state == FollowerState::Preparing
                        && exit.signal() == Some(Signal::SIGKILL) => {}
                    _ => {
                        error!("{exit}");
                        self.link.send(Message::Crashed(Crash::from(&exit)));
                    }
                },
                Some(()) = OptionFuture::from(loading) => {
                    info!("This node's shards are ready; node 0 serves HTTP");
                    self.report(Message::Loaded);
                }
            }
        }
    }

    /// Asks the leader to finish its requests and end.
    pub fn request_shutdown(&self) {
        self.link.send(Message::ShutdownRequest);
    }

    pub async fn close(self, failure: Option<String>) {
        self.link.close(failure).await;
    }

    fn start(&mut self, children: &mut Children) -> Result<()> {
        let addresses = Some(NodeAddresses {
            master: self.link.peer.ip(),
            own: self.link.local.ip(),
        });
        self.state = FollowerState::Loading {
            since: Instant::now(),
        };
        children.start_shards(addresses, &self.commits)
    }

    fn report(&mut self, message: Message) {
        self.link.send(message);
        self.state = FollowerState::Waiting;
    }
}

/// Retries, since the nodes start in any order, and a name may resolve only later.
async fn connect(Master { host, port, .. }: &Master) -> Result<TcpStream> {
    let (start, mut reminded) = (Instant::now(), None::<Instant>);
    loop {
        let problem =
            match timeout(WAITING_REMINDER, TcpStream::connect((host.as_str(), *port))).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => error.into(),
                Err(_) => anyhow!("no answer"),
            };
        if start.elapsed() > JOIN_TIMEOUT {
            let minutes = JOIN_TIMEOUT.as_secs() / 60;
            bail!(
                "Node 0 has not answered at {host}:{port} in {minutes} minutes ({problem}); \
                 check that it runs, and --master-addr"
            );
        }
        if reminded.is_none_or(|then| then.elapsed() >= WAITING_REMINDER) {
            info!("Waiting for node 0 at {host}:{port} ({problem})");
            reminded = Some(Instant::now());
        }
        sleep(RETRY_INTERVAL).await;
    }
}
