//! The shards of all nodes as one group: they load together, and when one crashes they all start again.
//!
//! They come back at the same sockets. The router finds them there and resumes its requests, so
//! nothing needs to be said to it.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::{error, info, warn};
use nix::sys::signal::Signal;
use tokio::time::sleep_until;

use crate::children::Children;
use crate::commands::Commands;
use crate::commits::Commits;
use crate::exit::{Crash, Exit, KNOCK_ON, Role};
use crate::nodes::Followers;
use crate::sockets::Sockets;

/// The router fails a request that has been in three crashes, so one request cannot cause this many.
const MAX_CRASHES: usize = 6;
const CRASH_WINDOW: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy)]
enum Phase {
    Serving,
    /// One has crashed, and the others have been sent SIGKILL.
    Ending,
    Reloading {
        since: Instant,
    },
}

pub struct Shards<'a> {
    commands: &'a Commands<'a>,
    sockets: &'a Sockets,
    pub followers: Followers,
    commits: Commits,
    phase: Phase,
    /// An error while reloading, and when it ends the launch. Until then, the shard may turn out to
    /// have failed only because another was killed.
    load_error: Option<(Instant, String)>,
    crashes: Crashes,
}

impl<'a> Shards<'a> {
    pub fn new(commands: &'a Commands, sockets: &'a Sockets) -> Self {
        Self {
            commands,
            sockets,
            followers: Followers::default(),
            commits: Commits::default(),
            phase: Phase::Serving,
            load_error: None,
            crashes: Crashes::default(),
        }
    }

    /// Starts the shards for the first time, and waits until they listen. This start and every
    /// later one load `commits`, on every node.
    pub async fn load(&mut self, commits: Commits, children: &mut Children) -> Result<()> {
        self.followers.pin(&commits);
        self.commits = commits;
        if !self.followers.are_idle() {
            info!("Waiting for the other nodes to prepare the model");
        }
        while !self.followers.are_idle() {
            self.followers.next_news().await?;
        }
        self.start(children)?;
        let mut listening = pin!(self.sockets.wait_until_listening(Instant::now()));
        loop {
            tokio::select! {
                exit = children.next_exit() => return Err(exit.into()),
                news = self.followers.next_news() => if let Some(crash) = news? {
                    bail!(crash.cause);
                },
                () = &mut listening, if self.followers.have_loaded() => return Ok(()),
            }
        }
    }

    /// Restarts the shards as needed until the router ends, and returns its exit. An error means
    /// that they are lost for good. Safe to cancel: the next call carries on with a restart.
    pub async fn keep_alive(&mut self, children: &mut Children) -> Result<Exit> {
        loop {
            let is_clear = !children.running().any(Role::is_shard) && self.followers.are_idle();
            if matches!(self.phase, Phase::Ending) && is_clear {
                self.start(children)?;
                let since = Instant::now();
                self.phase = Phase::Reloading { since };
            }
            let (phase, have_others_loaded) = (self.phase, self.followers.have_loaded());
            let reloaded = async {
                match phase {
                    Phase::Reloading { since } if have_others_loaded => {
                        self.sockets.wait_until_listening(since).await;
                        since.elapsed()
                    }
                    _ => std::future::pending().await,
                }
            };
            let load_error = self.load_error.clone();
            let failed = async {
                let (deadline, cause) = load_error?;
                sleep_until(deadline.into()).await;
                Some(cause)
            };
            tokio::select! {
                biased;
                exit = children.next_exit() => match (exit.role, phase) {
                    (Role::Router, _) => return Ok(exit),
                    (_, Phase::Ending) if exit.signal() == Some(Signal::SIGKILL) => {}
                    _ => self.handle(&Crash::from(&exit), children)?,
                },
                news = self.followers.next_news() => if let Some(crash) = news? {
                    self.handle(&crash, children)?;
                },
                Some(cause) = failed => bail!("The restart failed. {cause}"),
                outage = reloaded, if self.load_error.is_none() => {
                    info!("The shards are back after {:.1} s", outage.as_secs_f32());
                    self.crashes.in_a_row = 0;
                    self.phase = Phase::Serving;
                }
            }
        }
    }

    fn handle(&mut self, Crash { cause, cannot_load }: &Crash, children: &Children) -> Result<()> {
        match self.phase {
            // A shard that lost a peer may be seen to end before the peer, so each is heard.
            Phase::Ending => warn!("{cause}"),
            // The router may reach a shard, and crash it, before the launcher finds it listening.
            Phase::Reloading { .. } if *cannot_load => {
                self.load_error
                    .get_or_insert_with(|| (Instant::now() + KNOCK_ON, cause.clone()));
            }
            // What crashes in the first warm-up would do so in every other.
            _ if !children.has_router_connected() => bail!("{cause}"),
            Phase::Serving | Phase::Reloading { .. } => {
                self.load_error = None;
                let (count, span) = self.crashes.record(Instant::now());
                if count >= MAX_CRASHES {
                    bail!("Giving up after {count} crashes {span}. {cause}");
                }
                error!("{cause}");
                warn!(
                    "Restarting the shards: crash {count} {span}, of {MAX_CRASHES} that end the server"
                );
                children.signal(Role::is_shard, Signal::SIGKILL);
                self.followers.kill_shards();
                self.phase = Phase::Ending;
            }
        }
        Ok(())
    }

    fn start(&mut self, children: &mut Children) -> Result<()> {
        self.sockets.prepare()?;
        self.followers.start_shards();
        let route = self.followers.route;
        (self.sockets.ranks()).try_for_each(|rank| {
            children.start(
                Role::Shard(rank),
                self.commands.shard(rank, route, &self.commits),
            )
        })
    }
}

#[derive(Default)]
struct Crashes {
    /// The times of those within the window, oldest first.
    recent: VecDeque<Instant>,
    /// Those since the shards last served. A slow load that is killed every time would never fill
    /// the window.
    in_a_row: usize,
}

impl Crashes {
    /// Returns how many count against the limit, this one included, and over what span.
    fn record(&mut self, now: Instant) -> (usize, String) {
        self.recent.retain(|&crash| now - crash < CRASH_WINDOW);
        self.recent.push_back(now);
        self.in_a_row += 1;
        if self.in_a_row > self.recent.len() {
            return (self.in_a_row, "in a row".into());
        }
        let minutes = CRASH_WINDOW.as_secs() / 60;
        (self.recent.len(), format!("in {minutes} minutes"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_is_forgotten_after_five_minutes() {
        let (mut crashes, start) = (Crashes::default(), Instant::now());
        let counts = [0, 10, 299, 301, 900].map(|seconds| {
            crashes.in_a_row = 0;
            crashes.record(start + Duration::from_secs(seconds)).0
        });
        assert_eq!(counts, [1, 2, 3, 3, 1]);
    }

    #[test]
    fn no_crash_is_forgotten_until_the_shards_are_back() {
        let (mut crashes, start) = (Crashes::default(), Instant::now());
        let [.., last] = [0, 400, 800].map(|s| crashes.record(start + Duration::from_secs(s)));
        assert_eq!(last, (3, "in a row".into()));
    }
}
