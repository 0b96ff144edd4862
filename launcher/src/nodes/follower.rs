//! A node other than 0: it runs its shards when the leader says so, and reports on them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use log::{error, info, warn};
use nix::sys::signal::Signal;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::link::{self, Link, Message};
use super::{JOIN_PATIENCE, Route, WAITING_REMINDER};
use crate::children::Children;
use crate::commands::Commands;
use crate::commits::Commits;
use crate::exit::{Crash, Role};
use crate::layout::{Layout, Master};
use crate::sockets::Sockets;

const RETRY: Duration = Duration::from_millis(250);

pub struct Follower<'a> {
    commands: &'a Commands<'a>,
    sockets: &'a Sockets,
    link: Link,
    phase: Phase,
    commits: Commits,
    /// Known once node 0 has finished its own download.
    leaders_commits: Option<Commits>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The download is running, or the shards have been sent SIGKILL.
    Clearing,
    Loading {
        since: Instant,
    },
    /// The next move is the leader's.
    Settled,
}

impl<'a> Follower<'a> {
    /// Waits until node 0 listens, and asks to join.
    pub async fn join(
        layout: &Layout,
        silence: Option<Duration>,
        commands: &'a Commands<'a>,
        sockets: &'a Sockets,
    ) -> Result<Self> {
        let master = layout.master.as_ref().expect("there are several nodes");
        let link = Link::new(connect(master).await?, silence)?;
        link.send(Message::Hello {
            secret: master.secret.clone(),
            node: layout.node,
            setup: link::setup(layout),
        });
        Ok(Self {
            commands,
            sockets,
            link,
            phase: Phase::Clearing,
            commits: Commits::default(),
            leaders_commits: None,
        })
    }

    /// Obeys the leader until it ends. The download must have been started. Safe to cancel.
    pub async fn follow(&mut self, children: &mut Children) -> Result<()> {
        loop {
            let (phase, leader) = (self.phase, self.link.peer);
            if phase == Phase::Clearing
                && children.running().next().is_none()
                && let Some(commits) = &self.leaders_commits
            {
                if self.commits.adopt(commits) {
                    children.start(Role::Download, self.commands.download(&self.commits))?;
                } else {
                    self.settle(Message::Idle);
                }
                continue;
            }
            let loaded = async {
                match phase {
                    Phase::Loading { since } => self.sockets.wait_until_listening(since).await,
                    Phase::Clearing | Phase::Settled => std::future::pending().await,
                }
            };
            tokio::select! {
                message = self.link.receive() => {
                    match message.with_context(|| format!("Lost node 0 at {}", leader.ip()))? {
                        Message::Pin(commits) => self.leaders_commits = Some(commits),
                        Message::Start => self.start(children)?,
                        Message::Kill => {
                            warn!("Restarting the shards, with those of the other nodes");
                            children.signal(Role::is_shard, Signal::SIGKILL);
                            self.phase = Phase::Clearing;
                        }
                        Message::Bye(None) => return Ok(()),
                        Message::Bye(Some(cause)) => bail!("Node 0 says: {cause}"),
                        _ => bail!("Node 0 spoke out of turn"),
                    }
                }
                exit = children.next_exit() => match exit.role {
                    Role::Download if exit.status.success() => self.commits = exit.commits,
                    Role::Download => return Err(exit.into()),
                    _ if phase == Phase::Clearing && exit.signal() == Some(Signal::SIGKILL) => {}
                    _ => {
                        error!("{exit}");
                        self.link.send(Message::Crashed(Crash::from(&exit)));
                    }
                },
                () = loaded => {
                    info!("This node's shards are ready; node 0 serves HTTP");
                    self.settle(Message::Loaded);
                }
            }
        }
    }

    /// Asks the leader to finish its requests and end.
    pub fn give_notice(&self) {
        self.link.send(Message::Leaving);
    }

    pub async fn leave(self, failure: Option<String>) {
        self.link.close(failure).await;
    }

    fn start(&mut self, children: &mut Children) -> Result<()> {
        self.sockets.prepare()?;
        let route = Some(Route {
            master: self.link.peer.ip(),
            own: self.link.local.ip(),
        });
        self.phase = Phase::Loading {
            since: Instant::now(),
        };
        (self.sockets.ranks()).try_for_each(|rank| {
            children.start(
                Role::Shard(rank),
                self.commands.shard(rank, route, &self.commits),
            )
        })
    }

    fn settle(&mut self, report: Message) {
        self.link.send(report);
        self.phase = Phase::Settled;
    }
}

/// Tries again and again, since the nodes start in any order, and a name may resolve only later.
async fn connect(Master { host, port, .. }: &Master) -> Result<TcpStream> {
    let (start, mut reminded) = (Instant::now(), None::<Instant>);
    loop {
        let problem =
            match timeout(WAITING_REMINDER, TcpStream::connect((host.as_str(), *port))).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => error.into(),
                Err(_) => anyhow!("no answer"),
            };
        if start.elapsed() > JOIN_PATIENCE {
            let minutes = JOIN_PATIENCE.as_secs() / 60;
            bail!(
                "Node 0 has not answered at {host}:{port} in {minutes} minutes ({problem}); \
                 check that it runs, and --master-addr"
            );
        }
        if reminded.is_none_or(|then| then.elapsed() >= WAITING_REMINDER) {
            info!("Waiting for node 0 at {host}:{port} ({problem})");
            reminded = Some(Instant::now());
        }
        sleep(RETRY).await;
    }
}
