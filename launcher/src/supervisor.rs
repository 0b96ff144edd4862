//! The life of a launch: check, download, load, serve, stop.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{info, warn};
use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{sleep, timeout};

use crate::args::Args;
use crate::checks::{self, Plan};
use crate::children::Children;
use crate::commands::Commands;
use crate::exit::{Exit, Role};
use crate::sockets::Sockets;
use crate::{gpu, host};

const SOCKET_POLL: Duration = Duration::from_millis(25);
const LOADING_REMINDER: Duration = Duration::from_secs(10);
/// A dying shard can take the router with it, and the router's end may be seen first.
const KNOCK_ON: Duration = Duration::from_millis(250);

/// Serves until a signal or a failure. Either way, no child is left when this returns.
pub async fn run(args: &Args) -> Result<()> {
    let mut signals = Signals::listen().context("Cannot handle signals")?;
    if args.env {
        host::log_facts().await;
    }
    let plan = checks::check(args)?;
    let sockets = Sockets::reserve(args.shards.shard_uds_path.as_deref(), plan.num_shards).await?;

    let mut children = Children::default();
    let outcome = tokio::select! {
        // systemd signals the children too, and their ends are then no failure.
        biased;
        signal = signals.next() => {
            info!("Received {signal}; stopping");
            Ok(())
        }
        Err(error) = serve(args, &plan, &sockets, &mut children) => Err(error),
    };

    // The router goes first: it needs the shards to finish its requests.
    let grace = Duration::from_secs(args.graceful_termination_timeout);
    stop(
        &mut children,
        |role| role == Role::Router,
        grace,
        &mut signals,
    )
    .await;
    stop(&mut children, |_| true, grace, &mut signals).await;
    outcome
}

async fn serve(
    args: &Args,
    plan: &Plan,
    sockets: &Sockets,
    children: &mut Children,
) -> Result<Infallible> {
    let commands = Commands::new(args, plan, sockets)?;
    info!(
        "Shardline {} is starting {}",
        env!("CARGO_PKG_VERSION"),
        args.model.model_id
    );
    gpu::report_unused(&args.shards).await;

    children.start(Role::Download, commands.download())?;
    let download = children.next_exit().await;
    if !download.status.success() {
        return Err(download.into());
    }

    for rank in 0..plan.num_shards {
        children.start(Role::Shard(rank), commands.shard(rank))?;
    }
    tokio::select! {
        exit = children.next_exit() => return Err(exit.into()),
        () = wait_until_loaded(sockets) => {}
    }

    children.start(Role::Router, commands.router())?;
    Err(first_failure(children).await.into())
}

/// Has no time limit, because a large model on a slow disk takes as long as it takes.
async fn wait_until_loaded(sockets: &Sockets) {
    let start = Instant::now();
    let mut next_reminder = LOADING_REMINDER;
    while !sockets.all_listening().await {
        if start.elapsed() >= next_reminder {
            info!(
                "Still loading the model after {} s",
                start.elapsed().as_secs()
            );
            next_reminder = start.elapsed() + LOADING_REMINDER;
        }
        sleep(SOCKET_POLL).await;
    }
}

/// Waits for a child to end, and returns the exit that is the cause rather than an effect.
async fn first_failure(children: &mut Children) -> Exit {
    let exit = children.next_exit().await;
    if exit.role == Role::Router
        && let Ok(shard) = timeout(KNOCK_ON, children.next_exit()).await
    {
        return shard;
    }
    exit
}

/// Ends the chosen children: SIGTERM, then SIGKILL after `grace` or on Ctrl-C.
async fn stop(
    children: &mut Children,
    chosen: impl Fn(Role) -> bool + Copy,
    grace: Duration,
    signals: &mut Signals,
) {
    children.signal(chosen, Signal::SIGTERM);
    let reason = tokio::select! {
        biased;
        () = wait_until_gone(children, chosen, Signal::SIGTERM) => return,
        () = sleep(grace) => format!("it is still running {} s after SIGTERM", grace.as_secs()),
        _ = signals.interrupt.recv() => "interrupted while stopping".to_owned(),
    };
    for role in children.running().filter(|role| chosen(*role)) {
        warn!("Killing {role}: {reason}");
    }
    children.signal(chosen, Signal::SIGKILL);
    wait_until_gone(children, chosen, Signal::SIGKILL).await;
}

async fn wait_until_gone(children: &mut Children, chosen: impl Fn(Role) -> bool, sent: Signal) {
    while children.running().any(&chosen) {
        let exit = children.next_exit().await;
        if !exit.status.success() && exit.signal() != Some(sent) {
            warn!("{exit}");
        }
    }
}

/// The signals that ask the launcher to stop.
struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hangup: unix::Signal,
}

impl Signals {
    fn listen() -> std::io::Result<Self> {
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
            hangup: unix::signal(SignalKind::hangup())?,
        })
    }

    async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::SIGTERM,
            _ = self.interrupt.recv() => Signal::SIGINT,
            _ = self.hangup.recv() => Signal::SIGHUP,
        }
    }
}
