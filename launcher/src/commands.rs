//! The command line and the environment of each child.

use std::env;
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use log::LevelFilter;
use text_generation_common::SECRET_VARIABLE;

use crate::args::{Args, GivenFlag};
use crate::checks::{IGNORED_VARIABLES, LaunchConfig};
use crate::commits::{self, Commits};
use crate::heartbeat;
use crate::shard_flags::Flag;
use crate::sockets::Sockets;
use crate::topology::NodeAddresses;

const COMPUTE_TYPE: &str = "COMPUTE_TYPE";

pub struct Commands<'a> {
    args: &'a Args,
    config: &'a LaunchConfig,
    pub sockets: Sockets,
    server: PathBuf,
    router: PathBuf,
}

impl<'a> Commands<'a> {
    /// Finds both programs at once, so that a broken install is reported before the download.
    pub fn new(args: &'a Args, config: &'a LaunchConfig, sockets: Sockets) -> Result<Self> {
        Ok(Self {
            args,
            config,
            sockets,
            server: locate("text-generation-server")?,
            router: locate("text-generation-router")?,
        })
    }

    pub fn download(&self, commits: &Commits) -> Command {
        let shards = self.config.topology.shards;
        let mut command = self.server("download-weights", |flag| flag.download, commits);
        command.option("--num-shard", (shards > 1).then(|| shards.to_string()));
        command
    }

    pub fn shard(&self, rank: u32, addresses: Option<NodeAddresses>, commits: &Commits) -> Command {
        let topology = &self.config.topology;
        let interval = self.args.shards.timeout().map(heartbeat::interval);
        let seconds = interval.map(|interval| interval.as_secs_f64().to_string());
        let mut command = self.server("serve", |_| true, commits);
        command
            .option("--uds-path", [self.sockets.prefix()])
            // How far to draft is the router's business, but a shard need not load an idle proposer.
            .option(
                "--speculate",
                (self.args.router.speculate == Some(0)).then_some("0"),
            )
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", topology.shards.to_string())
            .env("LOCAL_WORLD_SIZE", topology.shards_per_node().to_string())
            .variable(heartbeat::VARIABLE, seconds);
        if let (Some(master), Some(addresses)) = (&topology.master, addresses) {
            command
                .env("MASTER_ADDR", addresses.master.to_string())
                .env("MASTER_PORT", master.rendezvous_port().to_string());
            if topology.node > 0 {
                let address = SocketAddr::new(addresses.own, master.shard_port(rank));
                command
                    .option("--listen", [address.to_string()])
                    .env(SECRET_VARIABLE, &master.secret);
            }
        }
        command
    }

    pub fn router(&self, gpu_name: Option<&str>, remote_shards: &[SocketAddr]) -> Command {
        let (args, topology) = (self.args, &self.config.topology);
        let address = self.config.address.expect("only node 0 has a router");
        let max_input_tokens = self.config.max_input_tokens.map(|limit| limit.to_string());
        let remote_shards = remote_shards.iter().map(SocketAddr::to_string);
        let secret = topology.master.as_ref().map(|master| &master.secret);
        // The `x-compute-type` header is spelled as in `1-nvidia-a10g`.
        let gpu = gpu_name.map(|name| name.to_lowercase().replace(' ', "-"));
        let compute_type = (env::var(COMPUTE_TYPE).ok())
            .filter(|given| !given.is_empty())
            .or_else(|| Some(format!("{}-{}", topology.shards, gpu?)));
        let mut command = child_command(&self.router);
        command
            .option("--master-shard-uds-path", [self.sockets.path(0)])
            .option("--remote-shard", remote_shards)
            .option("--model-id", [&args.model_id])
            .option("--hostname", [address.ip().to_string()])
            .option("--max-input-tokens", max_input_tokens)
            .arg("--json-output")
            .env_remove(COMPUTE_TYPE)
            .variable(COMPUTE_TYPE, compute_type)
            .env("LOG_LEVEL", args.log_level.to_string())
            .variable(SECRET_VARIABLE, secret);
        for flag in &args.given.router {
            // The launcher has resolved these two, and passed them above.
            if !["--hostname", "--max-input-tokens"].contains(&flag.name.as_str()) {
                forward(flag, &mut command);
            }
        }
        command
    }

    /// A `text-generation-server` command, with those of the shard's flags that it `accepts`.
    fn server(&self, subcommand: &str, accepts: fn(&Flag) -> bool, commits: &Commits) -> Command {
        let cache = &self.args.cache;
        let level = match self.args.log_level.level {
            LevelFilter::Off | LevelFilter::Error => "ERROR",
            LevelFilter::Warn => "WARNING",
            LevelFilter::Info => "INFO",
            LevelFilter::Debug | LevelFilter::Trace => "DEBUG",
        };
        let mut command = child_command(&self.server);
        command.args([subcommand, &self.args.model_id]);
        for (flag, value) in (self.args.shard_flags.0.iter()).filter(|(flag, _)| accepts(flag)) {
            command.option(&format!("--{}", flag.name), [value]);
        }
        command
            .option("--logger-level", [level])
            .arg("--json-output")
            .env(commits::VARIABLE, commits.to_json())
            .variable("HF_HUB_CACHE", cache.huggingface_hub_cache.as_ref())
            .variable(
                "WEIGHTS_CACHE_OVERRIDE",
                cache.weights_cache_override.as_ref(),
            )
            // Python buffers what it prints to a pipe, and a crash would lose it.
            .env("PYTHONUNBUFFERED", "1");
        command
    }
}

/// A secret goes in the environment, because every user of the machine can read a command line.
fn forward(flag: &GivenFlag, command: &mut Command) {
    match (&flag.secret_variable, flag.values.as_slice()) {
        (_, []) => command.arg(&flag.name),
        (Some(variable), [value]) => command.env(variable, value),
        (Some(_), _) => unreachable!("no secret flag can be repeated"),
        (None, values) => command.option(&flag.name, values),
    };
}

/// A child would read the launcher's variables as its own flags, unchecked, so it inherits none.
fn child_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_remove(SECRET_VARIABLE)
        .env_remove("REMOTE_SHARD");
    for name in Args::variables() {
        command.env_remove(name);
    }
    for (name, _) in IGNORED_VARIABLES {
        command.env_remove(name);
    }
    command
}

/// Looks beside the launcher first, so that a virtual environment works without being activated.
fn locate(program: &str) -> Result<PathBuf> {
    let launcher = env::current_exe().context("Cannot find the launcher's own file")?;
    let search_path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&search_path).map(|directory| directory.join(program));
    std::iter::once(launcher.with_file_name(program))
        .chain(on_path)
        .find(|path| is_executable(path))
        .with_context(|| {
            format!(
                "Cannot find {program} beside {} or on PATH. Install Shardline again",
                launcher.display()
            )
        })
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

trait CommandExt {
    /// Adds `flag value` for each of `values`, and so nothing for `None`.
    fn option(&mut self, flag: &str, values: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self;
    /// Sets the variable if there is a value.
    fn variable(&mut self, name: &str, value: Option<impl AsRef<OsStr>>) -> &mut Self;
}

impl CommandExt for Command {
    fn option(&mut self, flag: &str, values: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self {
        for value in values {
            self.arg(flag).arg(value);
        }
        self
    }

    fn variable(&mut self, name: &str, value: Option<impl AsRef<OsStr>>) -> &mut Self {
        self.envs(value.map(|value| (name, value)))
    }
}
