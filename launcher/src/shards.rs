//! The shards of all nodes as one group. They load together, and all restart when one crashes.
//!
//! They come back at the same sockets. The router finds them there and resumes its requests, so
//! the launcher need not tell it.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::{error, info, warn};
use nix::sys::signal::Signal;
use tokio::time::sleep_until;

use crate::children::Children;
use crate::commits::Commits;
use crate::exit::{Crash, Exit, ROOT_CAUSE_WAIT, Role};
use crate::nodes::Followers;

/// The router fails a request that has been in three crashes, so one request cannot cause this many.
const MAX_CRASHES: usize = 6;
const CRASH_WINDOW: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, Default)]
enum GroupState {
    #[default]
    Serving,
    /// A shard has crashed, and the others have been sent SIGKILL.
    Killing,
    Reloading {
        since: Instant,
    },
}

#[derive(Default)]
pub struct ShardGroup {
    pub followers: Followers,
    commits: Commits,
    state: GroupState,
    /// An error while reloading, and the time at which it ends the launch. Until then, the shard
    /// may turn out to have failed only because another was killed.
    load_error: Option<(Instant, String)>,
    crashes: Crashes,
}

impl ShardGroup {
    /// Starts the shards for the first time, and waits until they are ready. This start and every
    /// later one load `commits`, on every node.
    pub async fn load(&mut self, commits: Commits, children: &mut Children<'_>) -> Result<()> {
        self.followers.pin(&commits);
        self.commits = commits;
        if !self.followers.are_idle() {
            info!("Waiting for the other nodes to prepare the model");
        }
        while !self.followers.are_idle() {
            self.followers.next_message().await?;
        }
        self.start(children)?;
        let mut ready = pin!(children.shards_ready(Instant::now()));
        loop {
            tokio::select! {
                exit = children.next_exit() => return Err(exit.into()),
                message = self.followers.next_message() => if let Some(crash) = message? {
                    bail!(crash.cause);
                },
                () = &mut ready, if self.followers.have_loaded() => return Ok(()),
            }
        }
    }

    /// Restarts the shards as needed until the router ends, and returns its exit. An error means
    /// that they are lost for good. Safe to cancel: the next call carries on with a restart.
    pub async fn keep_alive(&mut self, children: &mut Children<'_>) -> Result<Exit> {
        loop {
            let all_exited = !children.running().any(Role::is_shard) && self.followers.are_idle();
            if matches!(self.state, GroupState::Killing) && all_exited {
                self.start(children)?;
                let since = Instant::now();
                self.state = GroupState::Reloading { since };
            }
            let state = self.state;
            let reloading = match state {
                GroupState::Reloading { since } if self.followers.have_loaded() => {
                    Some((children.shards_ready(since), since))
                }
                _ => None,
            };
            let reloaded = async {
                let (ready, since) = reloading?;
                ready.await;
                Some(since.elapsed())
            };
            let load_error = self.load_error.clone();
            let failed = async {
                let (deadline, cause) = load_error?;
                sleep_until(deadline.into()).await;
                Some(cause)
            };
            tokio::select! {
                biased;
                exit = children.next_exit() => match (exit.role, state) {
                    (Role::Router, _) => return Ok(exit),
                    (_, GroupState::Killing) if exit.signal() == Some(Signal::SIGKILL) => {}
                    _ => self.handle_crash(&Crash::from(&exit), children)?,
                },
                message = self.followers.next_message() => if let Some(crash) = message? {
                    self.handle_crash(&crash, children)?;
                },
                Some(cause) = failed => bail!("The restart failed. {cause}"),
                Some(outage) = reloaded, if self.load_error.is_none() => {
                    info!("The shards are back after {:.1} s", outage.as_secs_f32());
                    self.crashes.in_a_row = 0;
                    self.state = GroupState::Serving;
                }
            }
        }
    }

    fn handle_crash(
        &mut self,
        Crash { cause, cannot_load }: &Crash,
        children: &Children,
    ) -> Result<()> {
        match self.state {
            // A shard that lost a peer may exit before the peer does, so every exit is logged.
            GroupState::Killing => warn!("{cause}"),
            // Only a failure to load is final. A shard that has loaded can crash in this state too,
            // because the router may send it a step before the other shards have reported ready.
            GroupState::Reloading { .. } if *cannot_load => {
                self.load_error
                    .get_or_insert_with(|| (Instant::now() + ROOT_CAUSE_WAIT, cause.clone()));
            }
            // A crash in the first warm-up would recur in every later one.
            _ if !children.was_router_ready() => bail!("{cause}"),
            GroupState::Serving | GroupState::Reloading { .. } => {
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
                self.state = GroupState::Killing;
            }
        }
        Ok(())
    }

    fn start(&mut self, children: &mut Children) -> Result<()> {
        children.start_shards(self.followers.addresses, &self.commits)?;
        self.followers.start_shards();
        Ok(())
    }
}

#[derive(Default)]
struct Crashes {
    /// The times of the crashes within the window, oldest first.
    recent: VecDeque<Instant>,
    /// The crashes since the shards last served. A slow load that is killed every time would never
    /// fill the window.
    in_a_row: usize,
}

impl Crashes {
    /// Returns how many crashes count against the limit, this one included, and over what span.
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
