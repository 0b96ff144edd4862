//! The life of a launch: check, download, load, serve, stop.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use log::{info, warn};
use nix::sys::signal::{SigSet, Signal};
use text_generation_common::signals::StopSignals;
use tokio::time::{sleep, timeout};

use crate::args::Args;
use crate::checks::LaunchConfig;
use crate::children::Children;
use crate::commands::Commands;
use crate::commits::Commits;
use crate::exit::{Exit, ROOT_CAUSE_WAIT, Role};
use crate::nodes::Follower;
use crate::shards::ShardGroup;
use crate::sockets::Sockets;
use crate::topology::Topology;
use crate::{checks, host};

/// Tells the router that the shards will not come back: it fails its requests and exits.
const SHARDS_ARE_LOST: Signal = Signal::SIGUSR1;

/// Serves until a signal or a failure. Either way, no child is left when this returns.
pub async fn run(args: &Args) -> Result<()> {
    let mut signals = StopSignals::listen().context("Cannot handle signals")?;
    if signals.hangup.is_none() {
        // The children inherit the mask, which protects even one that installs a handler.
        SigSet::from(Signal::SIGHUP).thread_block()?;
    }
    host::raise_open_file_limit();
    if args.env {
        host::log_facts().await;
    }
    let (config, sockets) = tokio::select! {
        () = next_signal(&mut signals) => return Ok(()),
        prepared = prepare(args) => prepared?,
    };
    let topology = &config.topology;
    let commands = Commands::new(args, &config, sockets)?;
    let mut launch = Launch {
        args,
        topology,
        children: Children::new(commands, args.shards.timeout()),
        grace: Duration::from_secs(args.graceful_termination_timeout),
        signals,
    };

    info!(
        "Shardline {} is starting {}",
        env!("CARGO_PKG_VERSION"),
        args.model_id
    );
    let outcome = match topology.node {
        0 => launch.lead().await,
        _ => launch.follow().await,
    };
    launch.stop(|_| true, Signal::SIGTERM).await;
    outcome
}

/// Checks the flags and claims the sockets' paths. Either may wait for an address that is in use.
async fn prepare(args: &Args) -> Result<(LaunchConfig, Sockets)> {
    let config = checks::check(args).await?;
    let prefix = args.shards.shard_uds_path.as_deref();
    let sockets = Sockets::reserve(prefix, config.topology.ranks_of(config.topology.node)).await?;
    Ok((config, sockets))
}

/// Runs node 0: waits for the other nodes, downloads, loads, and serves until the router exits.
async fn serve(
    args: &Args,
    topology: &Topology,
    shards: &mut ShardGroup,
    children: &mut Children<'_>,
) -> Result<Infallible> {
    shards
        .followers
        .wait_for_all(topology, args.shards.timeout())
        .await?;
    let gpu_name = match args.shard_flags.non_cuda_backend() {
        Some(_) => None,
        None => host::first_gpu_name().await,
    };

    children.start_download(&Commits::default())?;
    if topology.nodes == 1 {
        children.start_shards_early()?;
    }
    let download = loop {
        tokio::select! {
            exit = children.next_exit() => break exit,
            message = shards.followers.next_message() => drop(message?),
        }
    };
    // A shard that was started early may be the first to end.
    if download.role.is_shard() || !download.status.success() {
        return Err(download.into());
    }
    shards.load(download.commits, children).await?;

    let remote_shards = shards.followers.shard_addresses(topology);
    children.start_router(gpu_name.as_deref(), &remote_shards)?;
    let router = shards.keep_alive(children).await?;
    if !children.was_router_ready()
        && let Ok(shard) = timeout(ROOT_CAUSE_WAIT, children.next_exit()).await
    {
        return Err(shard.into());
    }
    Err(router.into())
}

/// The children, and the signals and the grace period with which they are stopped.
struct Launch<'a> {
    args: &'a Args,
    topology: &'a Topology,
    children: Children<'a>,
    grace: Duration,
    signals: StopSignals,
}

impl Launch<'_> {
    /// Runs node 0, which may be the only node. Returns once the router has exited.
    async fn lead(&mut self) -> Result<()> {
        let mut shards = ShardGroup::default();
        let (shutdown_request, mut stopping_node) = (shards.followers.shutdown_request(), None);
        let serving = serve(self.args, self.topology, &mut shards, &mut self.children);
        let mut outcome = tokio::select! {
            // systemd signals the children too, and their exits are then no failure.
            biased;
            () = next_signal(&mut self.signals) => Ok(()),
            node = shutdown_request => {
                warn!("Node {node} is stopping, and so must the others");
                stopping_node = Some(node);
                Ok(())
            }
            Err(error) = serving => Err(error),
        };
        // The router goes first: it needs the shards to finish its requests.
        if outcome.is_ok() && self.children.was_router_ready() {
            outcome = self.drain(&mut shards).await;
        }
        if outcome.is_err() && self.topology.nodes > 1 {
            // Over a dead link the shards would hang in a collective, and block the router.
            self.stop(Role::is_shard, Signal::SIGTERM).await;
        }
        let signal = match outcome {
            Ok(()) => Signal::SIGTERM,
            Err(_) => SHARDS_ARE_LOST,
        };
        self.stop(Role::is_router, signal).await;
        shards.followers.close(cause(&outcome)).await;
        // When all nodes are told to stop, it does not matter which gets its signal first.
        match stopping_node {
            Some(node)
                if outcome.is_ok()
                    && timeout(ROOT_CAUSE_WAIT, next_signal(&mut self.signals))
                        .await
                        .is_err() =>
            {
                Err(anyhow!("Node {node} was stopped"))
            }
            _ => outcome,
        }
    }

    /// Runs a node other than 0. After a signal its shards still serve the requests in flight.
    async fn follow(&mut self) -> Result<()> {
        let mut follower = tokio::select! {
            () = next_signal(&mut self.signals) => return Ok(()),
            joined = Follower::join(self.topology, self.args.shards.timeout()) => joined?,
        };
        self.children.start_download(&Commits::default())?;
        let outcome = tokio::select! {
            biased;
            () = next_signal(&mut self.signals) => {
                follower.request_shutdown();
                tokio::select! {
                    outcome = follower.follow(&mut self.children) => outcome,
                    _ = grace_period_end(&mut self.signals, self.grace) => Ok(()),
                }
            }
            outcome = follower.follow(&mut self.children) => outcome,
        };
        follower.close(cause(&outcome)).await;
        outcome
    }

    /// Lets the router finish its requests, for which shards that crash are still restarted.
    async fn drain(&mut self, shards: &mut ShardGroup) -> Result<()> {
        self.send(Role::is_router, Signal::SIGTERM);
        tokio::select! {
            biased;
            exit = shards.keep_alive(&mut self.children) => log_exit(&exit?, Signal::SIGTERM),
            reason = grace_period_end(&mut self.signals, self.grace) => {
                self.kill(Role::is_router, &reason).await;
            }
        }
        Ok(())
    }

    /// Ends the chosen children: `signal`, then SIGKILL after the grace period or on Ctrl-C.
    async fn stop(&mut self, chosen: fn(Role) -> bool, signal: Signal) {
        self.send(chosen, signal);
        tokio::select! {
            biased;
            () = wait_until_gone(&mut self.children, chosen, signal) => {}
            reason = grace_period_end(&mut self.signals, self.grace) => self.kill(chosen, &reason).await,
        }
    }

    fn send(&self, chosen: fn(Role) -> bool, signal: Signal) {
        self.children.signal(chosen, signal);
        // A suspended process would not act on the signal.
        self.children.signal(chosen, Signal::SIGCONT);
    }

    async fn kill(&mut self, chosen: fn(Role) -> bool, reason: &str) {
        for role in self.children.running().filter(|role| chosen(*role)) {
            warn!("Killing {role}: {reason}");
        }
        self.children.signal(chosen, Signal::SIGKILL);
        wait_until_gone(&mut self.children, chosen, Signal::SIGKILL).await;
    }
}

async fn next_signal(signals: &mut StopSignals) {
    let name = signals.next().await;
    info!("Received {name}; stopping");
}

/// Waits until `grace` has passed or Ctrl-C is pressed, and returns the reason for the log.
async fn grace_period_end(signals: &mut StopSignals, grace: Duration) -> String {
    tokio::select! {
        () = sleep(grace) => format!("it is still running {} s after SIGTERM", grace.as_secs()),
        _ = signals.interrupt.recv() => "interrupted while stopping".to_owned(),
    }
}

fn cause(outcome: &Result<()>) -> Option<String> {
    outcome.as_ref().err().map(|error| format!("{error:#}"))
}

async fn wait_until_gone(children: &mut Children<'_>, chosen: fn(Role) -> bool, sent: Signal) {
    while children.running().any(chosen) {
        log_exit(&children.next_exit().await, sent);
    }
}

/// Logs an exit, unless it is the expected result of the signal that was `sent`.
fn log_exit(exit: &Exit, sent: Signal) {
    if !exit.status.success() && exit.signal() != Some(sent) {
        warn!("{exit}");
    }
}
