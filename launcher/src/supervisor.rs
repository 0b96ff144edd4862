//! The life of a launch: check, download, load, serve, stop.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use log::{info, warn};
use nix::sys::signal::Signal;
use tokio::time::timeout;

use crate::args::Args;
use crate::checks::Plan;
use crate::children::Children;
use crate::commands::Commands;
use crate::commits::Commits;
use crate::exit::{Exit, KNOCK_ON, Role};
use crate::layout::Layout;
use crate::nodes::Follower;
use crate::shards::Shards;
use crate::signals::Signals;
use crate::sockets::Sockets;
use crate::{checks, gpu, host};

/// Tells the router that the shards will not come back: it fails its requests and exits.
const SHARDS_ARE_LOST: Signal = Signal::SIGUSR1;

/// Serves until a signal or a failure. Either way, no child is left when this returns.
pub async fn run(args: &Args) -> Result<()> {
    let mut signals = Signals::listen().context("Cannot handle signals")?;
    host::raise_open_file_limit();
    if args.env {
        host::log_facts().await;
    }
    let (plan, sockets) = tokio::select! {
        () = signals.next() => return Ok(()),
        prepared = prepare(args) => prepared?,
    };
    let layout = &plan.layout;
    let commands = Commands::new(args, &plan, &sockets)?;
    let mut launch = Launch {
        args,
        layout,
        commands: &commands,
        sockets: &sockets,
        children: Children::new(args.shards.timeout()),
        grace: Duration::from_secs(args.graceful_termination_timeout),
        signals,
    };

    info!(
        "Shardline {} is starting {}",
        env!("CARGO_PKG_VERSION"),
        args.model.model_id
    );
    let outcome = match layout.node {
        0 => launch.lead().await,
        _ => launch.follow().await,
    };
    launch.stop(|_| true, Signal::SIGTERM).await;
    outcome
}

/// Checks the flags and claims the sockets' paths. Either may wait for an address that is in use.
async fn prepare(args: &Args) -> Result<(Plan, Sockets)> {
    let plan = checks::check(args).await?;
    let prefix = args.shards.shard_uds_path.as_deref();
    let sockets = Sockets::reserve(prefix, plan.layout.ranks_of(plan.layout.node)).await?;
    Ok((plan, sockets))
}

/// Takes node 0 from gathering the others to the end of its router.
async fn serve(
    args: &Args,
    layout: &Layout,
    commands: &Commands<'_>,
    shards: &mut Shards<'_>,
    children: &mut Children,
) -> Result<Infallible> {
    shards
        .followers
        .gather(layout, args.shards.timeout())
        .await?;
    let gpu_name = gpu::name(&args.shards).await;

    children.start(Role::Download, commands.download(&Commits::default()))?;
    let download = loop {
        tokio::select! {
            exit = children.next_exit() => break exit,
            news = shards.followers.next_news() => drop(news?),
        }
    };
    if !download.status.success() {
        return Err(download.into());
    }
    shards.load(download.commits, children).await?;

    let remote_shards = shards.followers.shard_addresses(layout);
    children.start(
        Role::Router,
        commands.router(gpu_name.as_deref(), &remote_shards),
    )?;
    let router = shards.keep_alive(children).await?;
    if !children.has_router_connected()
        && let Ok(shard) = timeout(KNOCK_ON, children.next_exit()).await
    {
        return Err(shard.into());
    }
    Err(router.into())
}

/// The children, how they are started, and what decides how long they get to stop.
struct Launch<'a> {
    args: &'a Args,
    layout: &'a Layout,
    commands: &'a Commands<'a>,
    sockets: &'a Sockets,
    children: Children,
    grace: Duration,
    signals: Signals,
}

impl Launch<'_> {
    /// As node 0, or the only one. Returns once the router is gone.
    async fn lead(&mut self) -> Result<()> {
        let mut shards = Shards::new(self.commands, self.sockets);
        let (departure, mut departed) = (shards.followers.departure(), None);
        let serving = serve(
            self.args,
            self.layout,
            self.commands,
            &mut shards,
            &mut self.children,
        );
        let mut outcome = tokio::select! {
            // systemd signals the children too, and their ends are then no failure.
            biased;
            () = self.signals.next() => Ok(()),
            node = departure => {
                warn!("Node {node} is stopping, and so must the others");
                departed = Some(node);
                Ok(())
            }
            Err(error) = serving => Err(error),
        };
        // The router goes first: it needs the shards to finish its requests.
        if outcome.is_ok() && self.children.has_router_connected() {
            outcome = self.drain(&mut shards).await;
        }
        if outcome.is_err() && self.layout.nodes > 1 {
            // Over a dead link they would wait within their step, and the router for them.
            self.stop(Role::is_shard, Signal::SIGTERM).await;
        }
        let signal = match outcome {
            Ok(()) => Signal::SIGTERM,
            Err(_) => SHARDS_ARE_LOST,
        };
        self.stop(Role::is_router, signal).await;
        shards.followers.dismiss(cause(&outcome)).await;
        // When all nodes are told to stop, it does not matter which hears it first.
        match departed {
            Some(node)
                if outcome.is_ok() && timeout(KNOCK_ON, self.signals.next()).await.is_err() =>
            {
                Err(anyhow!("Node {node} was stopped"))
            }
            _ => outcome,
        }
    }

    /// As any other node. After a signal its shards still serve the requests in flight.
    async fn follow(&mut self) -> Result<()> {
        let silence = self.args.shards.timeout();
        let mut follower = tokio::select! {
            () = self.signals.next() => return Ok(()),
            joined = Follower::join(self.layout, silence, self.commands, self.sockets) => joined?,
        };
        self.children
            .start(Role::Download, self.commands.download(&Commits::default()))?;
        let outcome = tokio::select! {
            biased;
            () = self.signals.next() => {
                follower.give_notice();
                tokio::select! {
                    outcome = follower.follow(&mut self.children) => outcome,
                    _ = self.signals.out_of_patience(self.grace) => Ok(()),
                }
            }
            outcome = follower.follow(&mut self.children) => outcome,
        };
        follower.leave(cause(&outcome)).await;
        outcome
    }

    /// Lets the router finish its requests, for which shards that crash are still restarted.
    async fn drain(&mut self, shards: &mut Shards<'_>) -> Result<()> {
        self.ask(Role::is_router, Signal::SIGTERM);
        tokio::select! {
            biased;
            exit = shards.keep_alive(&mut self.children) => report(&exit?, Signal::SIGTERM),
            reason = self.signals.out_of_patience(self.grace) => {
                self.kill(Role::is_router, &reason).await;
            }
        }
        Ok(())
    }

    /// Ends the chosen children: `signal`, then SIGKILL after the grace period or on Ctrl-C.
    async fn stop(&mut self, chosen: fn(Role) -> bool, signal: Signal) {
        self.ask(chosen, signal);
        tokio::select! {
            biased;
            () = wait_until_gone(&mut self.children, chosen, signal) => {}
            reason = self.signals.out_of_patience(self.grace) => self.kill(chosen, &reason).await,
        }
    }

    fn ask(&self, chosen: fn(Role) -> bool, signal: Signal) {
        self.children.signal(chosen, signal);
        // A suspended process would not act on it.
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

fn cause(outcome: &Result<()>) -> Option<String> {
    outcome.as_ref().err().map(|error| format!("{error:#}"))
}

async fn wait_until_gone(children: &mut Children, chosen: fn(Role) -> bool, sent: Signal) {
    while children.running().any(chosen) {
        report(&children.next_exit().await, sent);
    }
}

/// Logs an exit, unless it is what the signal that was sent should bring about.
fn report(exit: &Exit, sent: Signal) {
    if !exit.status.success() && exit.signal() != Some(sent) {
        warn!("{exit}");
    }
}
