//! The command line. Each flag also reads the variable with its name in capitals; the flag wins.
//!
//! Only the launcher's own flags are declared here. [`RouterArgs`] and [`ShardFlags`] add the rest.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, Parser};
use text_generation_common::RouterArgs;

use crate::logging::LogLevel;
use crate::shard_flags::ShardFlags;

/// Serves a language model over HTTP, with the flags and the API of Text Generation Inference.
#[derive(Parser)]
#[command(version, mut_args = refuse_zero_limits)]
pub struct Args {
    /// Write the log as one JSON object per line
    #[arg(long, env)]
    pub json_output: bool,
    /// error, warn, info, debug or trace, then any TARGET=LEVEL filters for the router
    #[arg(long, env, default_value = "info")]
    pub log_level: LogLevel,
    /// Log facts about the build and the machine, then carry on
    #[arg(long, short)]
    pub env: bool,
    /// Seconds that each process gets between SIGTERM and SIGKILL
    #[arg(long, short, env, default_value_t = 90, value_name = "SECONDS")]
    pub graceful_termination_timeout: u64,

    /// A Hub id or a local directory
    #[arg(long, env, help_heading = "Model")]
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub model_id: String,
    #[command(flatten)]
    pub shard_flags: ShardFlags,
    #[command(flatten, next_help_heading = "Model")]
    pub cache: CacheArgs,
    #[command(flatten, next_help_heading = "Shards")]
    pub shards: ShardingArgs,
    #[command(flatten, next_help_heading = "Several machines")]
    pub nodes: NodeArgs,
    #[command(flatten)]
    pub router: RouterArgs,
    /// The older name of --max-input-tokens
    #[arg(long, env, help_heading = "Limits", value_name = "N")]
    pub max_input_length: Option<NonZeroUsize>,
    #[command(flatten, next_help_heading = "Accepted, with no effect")]
    ignored: IgnoredArgs,
    #[command(flatten, next_help_heading = "Refused")]
    refused: RefusedArgs,

    #[arg(skip)]
    pub given: GivenFlags,
}

#[derive(clap::Args)]
pub struct CacheArgs {
    /// Where downloads are kept, in the Hub's standard layout
    #[arg(long, env, value_name = "DIR")]
    pub huggingface_hub_cache: Option<PathBuf>,
    /// Take the weight files from this flat directory
    #[arg(long, env, value_name = "DIR")]
    pub weights_cache_override: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ShardingArgs {
    /// Processes to split the model over, on all nodes together [default: one for each GPU, or
    /// else for each node]
    #[arg(long, env, value_name = "N")]
    pub num_shard: Option<NonZeroU32>,
    /// false keeps to one shard, and true insists on several
    #[arg(long, env)]
    pub sharded: Option<bool>,
    /// Shard R listens on the Unix socket PATH-R [default: in a private directory]
    #[arg(long, env, value_name = "PATH")]
    pub shard_uds_path: Option<PathBuf>,
    /// Restart the shards when one gives no sign of life for this long; 0 never does. Also how
    /// long another node may be silent
    #[arg(long, env, default_value_t = 15, value_name = "SECONDS")]
    shard_timeout: u32,
}

impl ShardingArgs {
    pub fn timeout(&self) -> Option<Duration> {
        (self.shard_timeout > 0).then(|| Duration::from_secs(self.shard_timeout.into()))
    }
}

#[derive(clap::Args)]
pub struct NodeArgs {
    /// Machines that share the shards equally. Each runs a launcher, with the same SHARD_SECRET
    #[arg(long, env, default_value = "1", value_name = "N")]
    pub nnodes: NonZeroU32,
    /// This machine's number; node 0 serves HTTP
    #[arg(long, env, default_value_t = 0, value_name = "N")]
    pub node_rank: u32,
    /// The address of node 0 on a private network
    #[arg(long, env, value_name = "HOST")]
    pub master_addr: Option<String>,
    /// The first of the ports between nodes, of which there is one more than shards [default: 29500]
    #[arg(long, env, value_name = "PORT")]
    pub master_port: Option<u16>,
}

/// TGI's flags that cannot change an answer here. The log quotes the help of each one that is set.
#[derive(clap::Args)]
struct IgnoredArgs {
    /// Code from a model's repository is never run
    #[arg(long, env)]
    trust_remote_code: bool,
    /// Decoding never pauses for a prompt
    #[arg(long, env, value_name = "RATIO")]
    waiting_served_ratio: Option<f32>,
    /// Waiting requests can join at any step
    #[arg(long, env, value_name = "N")]
    max_waiting_tokens: Option<u32>,
    /// To run plain torch, use --matrix-kernel torch and --attention-kernel torch
    #[arg(long, env)]
    disable_custom_kernels: bool,
    /// No usage statistics are ever sent
    #[arg(long, env, value_parser = ["on", "off", "no-stack"])]
    usage_stats: Option<String>,
    /// Only the HTTP port is opened
    #[arg(long, env, value_name = "PORT")]
    prometheus_port: Option<u16>,
    /// Prompt log-probabilities are always available
    #[arg(long, env)]
    enable_prefill_logprobs: bool,
    /// No tunnel is opened
    #[arg(long, env, value_name = "TOKEN", hide_env_values = true)]
    ngrok_authtoken: Option<String>,
    /// No tunnel is opened
    #[arg(long, env, value_name = "EDGE")]
    ngrok_edge: Option<String>,
}

/// TGI's flags that cannot be honoured. The refusal quotes the help as its remedy.
#[derive(clap::Args)]
struct RefusedArgs {
    /// Run the ngrok agent beside the server
    #[arg(long, env)]
    ngrok: bool,
}

/// The flags of each group that were set on the command line or in the environment.
#[derive(Default)]
pub struct GivenFlags {
    pub router: Vec<GivenFlag>,
    pub ignored: Vec<GivenFlag>,
    pub refused: Vec<GivenFlag>,
}

pub struct GivenFlag {
    /// The name with its dashes, such as `--port`.
    pub name: String,
    pub help: String,
    /// The values as they were typed. A switch has none.
    pub values: Vec<OsString>,
    /// The flag's environment variable, if the value is a secret.
    pub secret_variable: Option<OsString>,
}

impl Args {
    /// Reads the command line and the environment; exits with status 2 if they do not parse.
    pub fn read() -> Self {
        let command = Self::command().mut_args(ignore_empty_variable);
        let matches = command.get_matches();
        let mut args = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        args.given = GivenFlags {
            router: given::<RouterArgs>(&matches),
            ignored: given::<IgnoredArgs>(&matches),
            refused: given::<RefusedArgs>(&matches),
        };
        args
    }

    /// The environment variables that stand for flags.
    pub fn variables() -> Vec<OsString> {
        let command = Self::command();
        let variables = command.get_arguments().filter_map(Arg::get_env);
        variables.map(OsString::from).collect()
    }
}

/// With a limit of 0, whole routes would refuse every request. Only a router run by hand allows it.
fn refuse_zero_limits(flag: Arg) -> Arg {
    match flag.get_id().as_str() {
        "max_best_of" | "max_client_batch_size" => {
            flag.value_parser(RangedU64ValueParser::<usize>::from(1..))
        }
        _ => flag,
    }
}

/// Compose files and Helm charts write "unset" as `NAME=`. An empty API key stays an error:
/// a secret that failed to expand must not open the server to everyone.
fn ignore_empty_variable(flag: Arg) -> Arg {
    let value = flag.get_env().and_then(std::env::var_os);
    if value.is_some_and(|value| value.is_empty()) && flag.get_id() != "api_key" {
        flag.env(None)
    } else {
        flag
    }
}

/// The flags of `Group` that were given a value or switched on.
fn given<Group: clap::Args>(matches: &ArgMatches) -> Vec<GivenFlag> {
    let group = Group::augment_args(clap::Command::new("group"));
    let describe = |flag: &Arg| {
        let id = flag.get_id().as_str();
        let values = match matches.value_source(id)? {
            ValueSource::DefaultValue => return None,
            _ if flag.get_action().takes_values() => matches.get_raw(id)?.map(Into::into).collect(),
            _ => matches.get_flag(id).then(Vec::new)?,
        };
        let secret_variable = flag.get_env().filter(|_| flag.is_hide_env_values_set());
        Some(GivenFlag {
            name: format!("--{}", flag.get_long()?),
            help: flag.get_help().map(ToString::to_string).unwrap_or_default(),
            values,
            secret_variable: secret_variable.map(Into::into),
        })
    };
    group.get_arguments().filter_map(describe).collect()
}
