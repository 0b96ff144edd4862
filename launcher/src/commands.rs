//! The command line and the environment of each child.

use std::env;
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use log::LevelFilter;

use crate::args::Args;
use crate::checks::{INERT_VARIABLES, Plan};
use crate::commits::{self, Commits};
use crate::heartbeat;
use crate::layout::SECRET_VARIABLE;
use crate::nodes::Route;
use crate::sockets::Sockets;

const COMPUTE_TYPE: &str = "COMPUTE_TYPE";

pub struct Commands<'a> {
    args: &'a Args,
    plan: &'a Plan,
    sockets: &'a Sockets,
    server: PathBuf,
    router: PathBuf,
}

impl<'a> Commands<'a> {
    /// Finds both programs at once, so that a broken install is reported before the download.
    pub fn new(args: &'a Args, plan: &'a Plan, sockets: &'a Sockets) -> Result<Self> {
        Ok(Self {
            args,
            plan,
            sockets,
            server: locate("text-generation-server")?,
            router: locate("text-generation-router")?,
        })
    }

    pub fn download(&self, commits: &Commits) -> Command {
        let several = Some(self.plan.layout.shards).filter(|&count| count > 1);
        let mut command = self.server("download-weights", commits);
        command.option("--num-shard", text(several));
        command
    }

    pub fn shard(&self, rank: u32, route: Option<Route>, commits: &Commits) -> Command {
        let layout = &self.plan.layout;
        let beat = self.args.shards.timeout().map(heartbeat::interval);
        let beat = beat.map(|interval| interval.as_secs_f64().to_string());
        let mut command = self.server("serve", commits);
        for (flag, value) in self.args.gpu.shard_flags() {
            command.option(flag, value);
        }
        command
            .option("--dtype", self.args.model.dtype.as_ref())
            .option("--rope-scaling", self.args.model.rope_scaling.as_ref())
            .option("--rope-factor", text(self.args.model.rope_factor))
            .option("--backend", self.args.shards.backend.as_ref())
            .option("--threads", text(self.args.shards.threads))
            .option("--uds-path", [self.sockets.prefix()])
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", layout.shards.to_string())
            .env("LOCAL_WORLD_SIZE", layout.shards_per_node().to_string())
            .variable(heartbeat::VARIABLE, beat);
        if let (Some(master), Some(route)) = (&layout.master, route) {
            command
                .env("MASTER_ADDR", route.master.to_string())
                .env("MASTER_PORT", master.rendezvous_port().to_string());
            if layout.node > 0 {
                let address = SocketAddr::new(route.own, master.shard_port(rank));
                command
                    .option("--listen", [address.to_string()])
                    .env(SECRET_VARIABLE, &master.secret);
            }
        }
        command
    }

    pub fn router(&self, gpu_name: Option<&str>, remote_shards: &[SocketAddr]) -> Command {
        let address = self.plan.address.expect("only node 0 has a router");
        let secret = self
            .plan
            .layout
            .master
            .as_ref()
            .map(|master| &master.secret);
        let Args {
            model,
            http,
            limits,
            generation,
            traces,
            ..
        } = self.args;
        let compute_type = (env::var(COMPUTE_TYPE).ok())
            .filter(|given| !given.is_empty())
            .or_else(|| Some(format!("{}-{}", self.plan.layout.shards, gpu_name?)));
        let mut command = child_command(&self.router);
        command
            .option("--master-shard-uds-path", [self.sockets.path(0)])
            .option(
                "--remote-shard",
                remote_shards.iter().map(SocketAddr::to_string),
            )
            .option("--model-id", [&model.model_id])
            .option("--hostname", [address.ip().to_string()])
            .option("--port", [address.port().to_string()])
            .option("--cors-allow-origin", &http.cors_allow_origin)
            .option(
                "--tokenizer-config-path",
                model.tokenizer_config_path.as_ref(),
            )
            .option("--payload-limit", text(limits.payload_limit))
            .option("--total-payload-limit", text(limits.total_payload_limit))
            .option("--keep-alive-timeout", text(http.keep_alive_timeout))
            .option("--prefix-caching", text(generation.prefix_caching))
            .option("--speculate", text(generation.speculate))
            .option("--watermark-gamma", text(generation.watermark_gamma))
            .option("--watermark-delta", text(generation.watermark_delta))
            .args((generation.disable_grammar_support).then_some("--disable-grammar-support"))
            .args(
                (generation.allow_special_tokens_in_chat)
                    .then_some("--allow-special-tokens-in-chat"),
            )
            .option("--otlp-service-name", traces.otlp_service_name.as_ref())
            .arg("--json-output")
            .env_remove(COMPUTE_TYPE)
            .variable(COMPUTE_TYPE, compute_type)
            .env("LOG_LEVEL", self.args.log_level.to_string())
            // Never arguments: every user of the machine can read a command line.
            .variable(SECRET_VARIABLE, secret)
            .variable("API_KEY", http.api_key.as_ref())
            .variable("OTLP_ENDPOINT", traces.otlp_endpoint.as_ref());
        for (flag, limit) in [
            (
                "--max-input-tokens",
                self.plan.max_input_tokens.map(u32::from),
            ),
            ("--max-total-tokens", limits.max_total_tokens.map(u32::from)),
            (
                "--max-batch-prefill-tokens",
                limits.max_batch_prefill_tokens.map(u32::from),
            ),
            (
                "--max-batch-total-tokens",
                limits.max_batch_total_tokens.map(u32::from),
            ),
            ("--max-batch-size", limits.max_batch_size.map(u32::from)),
            (
                "--max-concurrent-requests",
                limits.max_concurrent_requests.map(u32::from),
            ),
            ("--max-best-of", limits.max_best_of.map(u32::from)),
            ("--max-stop-sequences", limits.max_stop_sequences),
            ("--max-top-n-tokens", limits.max_top_n_tokens),
            (
                "--max-client-batch-size",
                limits.max_client_batch_size.map(u32::from),
            ),
            (
                "--validation-workers",
                limits.validation_workers.map(u32::from),
            ),
        ] {
            command.option(flag, text(limit));
        }
        command
    }

    /// What the download and the shards have in common: which files, and where they are kept.
    fn server(&self, subcommand: &str, commits: &Commits) -> Command {
        let model = &self.args.model;
        let level = match self.args.log_level.level {
            LevelFilter::Off | LevelFilter::Error => "ERROR",
            LevelFilter::Warn => "WARNING",
            LevelFilter::Info => "INFO",
            LevelFilter::Debug | LevelFilter::Trace => "DEBUG",
        };
        let mut command = child_command(&self.server);
        command
            .args([subcommand, &model.model_id])
            .option("--revision", model.revision.as_ref())
            .option("--quantize", model.quantize.as_ref())
            .option("--lora-adapters", model.lora_adapters.as_ref())
            .option("--logger-level", [level])
            .arg("--json-output")
            .env(commits::VARIABLE, commits.to_json())
            .variable("HF_HUB_CACHE", model.huggingface_hub_cache.as_ref())
            .variable(
                "WEIGHTS_CACHE_OVERRIDE",
                model.weights_cache_override.as_ref(),
            )
            // Python buffers what it prints to a pipe, and a crash would lose it.
            .env("PYTHONUNBUFFERED", "1");
        command
    }
}

fn text(value: Option<impl ToString>) -> Option<String> {
    value.map(|value| value.to_string())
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
    for (name, _) in INERT_VARIABLES {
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

trait Settings {
    /// Adds `flag value` for each of `values`, and so nothing for `None`.
    fn option(&mut self, flag: &str, values: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self;
    /// Sets the variable if there is a value.
    fn variable(&mut self, name: &str, value: Option<impl AsRef<OsStr>>) -> &mut Self;
}

impl Settings for Command {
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
