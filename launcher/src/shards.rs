//! The shards as one group: they load together, and when one crashes they all start again.
//!
//! They come back at the same sockets. The router finds them there and resumes its requests, so
//! nothing needs to be said to it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::{error, info, warn};
use nix::sys::signal::Signal;
use tokio::time::sleep;

use crate::children::Children;
use crate::commands::Commands;
use crate::exit::{Exit, Role};
use crate::sockets::Sockets;

/// The router fails a request that has been in three crashes, so one request cannot cause this many.
const MAX_CRASHES: usize = 6;
const CRASH_WINDOW: Duration = Duration::from_secs(5 * 60);

const SOCKET_POLL: Duration = Duration::from_millis(25);
const LOADING_REMINDER: Duration = Duration::from_secs(10);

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
    phase: Phase,
    crashes: Crashes,
}

impl<'a> Shards<'a> {
    pub fn new(commands: &'a Commands, sockets: &'a Sockets) -> Self {
        Self {
            commands,
            sockets,
            phase: Phase::Serving,
            crashes: Crashes::default(),
        }
    }

    /// Starts the shards for the first time, and waits until they listen.
    pub async fn load(&self, children: &mut Children) -> Result<()> {
        self.start(children)?;
        tokio::select! {
            exit = children.next_exit() => Err(exit.into()),
            () = wait_until_loaded(self.sockets, Instant::now()) => Ok(()),
        }
    }

    /// Restarts the shards as needed until the router ends, and returns its exit. An error means
    /// that they are lost for good. Safe to cancel: the next call carries on with a restart.
    pub async fn keep_alive(&mut self, children: &mut Children) -> Result<Exit> {
        loop {
            let exit = match self.phase {
                Phase::Ending if !children.running().any(Role::is_shard) => {
                    self.sockets.remove();
                    self.start(children)?;
                    let since = Instant::now();
                    self.phase = Phase::Reloading { since };
                    continue;
                }
                Phase::Serving | Phase::Ending => children.next_exit().await,
                Phase::Reloading { since } => tokio::select! {
                    exit = children.next_exit() => exit,
                    () = wait_until_loaded(self.sockets, since) => {
                        info!("The shards are back after {:.1} s", since.elapsed().as_secs_f32());
                        self.phase = Phase::Serving;
                        continue;
                    }
                },
            };
            if exit.role == Role::Router {
                return Ok(exit);
            }
            self.handle(exit, children)?;
        }
    }

    fn handle(&mut self, exit: Exit, children: &Children) -> Result<()> {
        match self.phase {
            // A shard that lost a peer may be seen to end before the peer, so each is heard.
            Phase::Ending if exit.signal() != Some(Signal::SIGKILL) => warn!("{exit}"),
            Phase::Ending => {}
            // The router may reach a shard, and crash it, before the launcher finds it listening.
            Phase::Reloading { .. } if !exit.had_loaded => bail!("The restart failed. {exit}"),
            // What crashes in the first warm-up would do so in every other.
            _ if !children.has_router_connected() => return Err(exit.into()),
            Phase::Serving | Phase::Reloading { .. } => {
                let count = self.crashes.record(Instant::now());
                let minutes = CRASH_WINDOW.as_secs() / 60;
                if count >= MAX_CRASHES {
                    bail!("Giving up after {count} crashes in {minutes} minutes. {exit}");
                }
                error!("{exit}");
                warn!(
                    "Restarting the shards: crash {count} in {minutes} minutes, \
                     of {MAX_CRASHES} that end the server"
                );
                children.signal(Role::is_shard, Signal::SIGKILL);
                self.phase = Phase::Ending;
            }
        }
        Ok(())
    }

    fn start(&self, children: &mut Children) -> Result<()> {
        (self.sockets.ranks())
            .try_for_each(|rank| children.start(Role::Shard(rank), self.commands.shard(rank)))
    }
}

/// Has no time limit, because a large model on a slow disk takes as long as it takes.
async fn wait_until_loaded(sockets: &Sockets, since: Instant) {
    let mut reminded = Instant::now();
    while !sockets.all_listening().await {
        if reminded.elapsed() >= LOADING_REMINDER {
            let seconds = since.elapsed().as_secs();
            info!("Still loading the model after {seconds} s");
            reminded = Instant::now();
        }
        sleep(SOCKET_POLL).await;
    }
}

/// The times of the recent crashes, oldest first.
#[derive(Default)]
struct Crashes(VecDeque<Instant>);

impl Crashes {
    /// Returns how many there have been within the window, this one included.
    fn record(&mut self, now: Instant) -> usize {
        self.0.retain(|&crash| now - crash < CRASH_WINDOW);
        self.0.push_back(now);
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_is_forgotten_after_five_minutes() {
        let (mut crashes, start) = (Crashes::default(), Instant::now());
        let counts = [0, 10, 299, 301, 900].map(|s| crashes.record(start + Duration::from_secs(s)));
        assert_eq!(counts, [1, 2, 3, 3, 1]);
    }
}
