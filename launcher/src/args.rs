//! The flags. Each also reads the variable that has its name in capitals; the flag wins.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, Parser};

use crate::gpu::Gpu;
use crate::layout::Nodes;
use crate::logging::LogLevel;

/// The values of `--quantize` that can be served.
pub const SUPPORTED_FORMATS: [&str; 4] = ["exl2", "gptq", "awq", "compressed-tensors"];

/// TGI's other values. They parse, so that the refusal can say more than "invalid value".
const OTHER_FORMATS: [&str; 6] = [
    "bitsandbytes",
    "bitsandbytes-fp4",
    "bitsandbytes-nf4",
    "eetq",
    "fp8",
    "marlin",
];

/// Serves a language model over HTTP, with the flags and the API of Text Generation Inference.
#[derive(Parser)]
#[command(version)]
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

    #[command(flatten, next_help_heading = "Model")]
    pub model: Model,
    #[command(flatten, next_help_heading = "Shards")]
    pub shards: Shards,
    #[command(flatten, next_help_heading = "Several machines")]
    pub nodes: Nodes,
    #[command(flatten, next_help_heading = "GPU")]
    pub gpu: Gpu,
    #[command(flatten, next_help_heading = "HTTP")]
    pub http: Http,
    #[command(flatten, next_help_heading = "Limits")]
    pub limits: Limits,
    #[command(flatten, next_help_heading = "Generation")]
    pub generation: Generation,
    #[command(flatten, next_help_heading = "Traces")]
    pub traces: Traces,
    #[command(flatten, next_help_heading = "Accepted, with no effect")]
    pub inert: Inert,
    #[command(flatten, next_help_heading = "Refused")]
    pub refused: Refused,
}

#[derive(clap::Args)]
pub struct Model {
    /// A Hub id or a local directory
    #[arg(long, env, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub model_id: String,
    /// A commit, branch, tag or refs/pr/N on the Hub [default: main]
    #[arg(long, env)]
    pub revision: Option<String>,
    /// exl2, gptq, awq or compressed-tensors: fail unless the checkpoint has this format
    /// [default: detected]
    #[arg(long, env, hide_possible_values = true)]
    #[arg(value_parser = [&SUPPORTED_FORMATS[..], &OTHER_FORMATS].concat())]
    pub quantize: Option<String>,
    /// The precision of the computation; float32 never quantizes activations
    #[arg(long, env, value_parser = ["float16", "bfloat16", "float32"])]
    pub dtype: Option<String>,
    /// LoRA adapters that requests may choose, separated by commas: ID, ID@REVISION or NAME=PATH
    #[arg(long, env, value_name = "ADAPTERS")]
    pub lora_adapters: Option<String>,
    /// Stretch the context in this way, in place of the model's own RoPE scaling [default: linear
    /// with --rope-factor, else the model's]
    #[arg(long, env, value_parser = ["linear", "dynamic"])]
    pub rope_scaling: Option<String>,
    /// How many times longer the context becomes [default: 1 with --rope-scaling, else the model's]
    #[arg(long, env, value_name = "FACTOR", value_parser = parse_stretch)]
    pub rope_factor: Option<f64>,
    /// Take the chat template and special tokens from this file, not tokenizer_config.json
    #[arg(long, env, value_name = "FILE")]
    pub tokenizer_config_path: Option<PathBuf>,
    /// Where downloads are kept, in the Hub's standard layout
    #[arg(long, env, value_name = "DIR")]
    pub huggingface_hub_cache: Option<PathBuf>,
    /// Take the weight files from this flat directory
    #[arg(long, env, value_name = "DIR")]
    pub weights_cache_override: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Shards {
    /// What computes the model; reference is plain torch, and slow [default: cuda if there is
    /// a GPU, else cpu]
    #[arg(long, env, value_parser = ["cuda", "cpu", "reference"])]
    pub backend: Option<String>,
    /// CPU threads of each shard [default: its share of the cores]
    #[arg(long, env, value_name = "N")]
    pub threads: Option<NonZeroU32>,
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

impl Shards {
    pub fn timeout(&self) -> Option<Duration> {
        (self.shard_timeout > 0).then(|| Duration::from_secs(self.shard_timeout.into()))
    }
}

#[derive(clap::Args)]
pub struct Http {
    /// The IP address to listen on, or localhost
    #[arg(long, env, default_value = "0.0.0.0")]
    pub hostname: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, short, env, default_value_t = 3000)]
    pub port: u16,
    /// Require `Authorization: Bearer KEY`; prefer the variable, which other users cannot see
    #[arg(long, env, value_name = "KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// An origin that browsers may call from; repeat it, or separate with commas [default: any]
    #[arg(long, env, value_name = "ORIGIN", value_delimiter = ',')]
    pub cors_allow_origin: Vec<String>,
    /// How long an idle connection stays open; keep it above a load balancer's [default: 75]
    #[arg(long, env, value_name = "SECONDS")]
    pub keep_alive_timeout: Option<NonZeroU32>,
}

/// The router owns the defaults, since several depend on the loaded model.
#[derive(clap::Args)]
pub struct Limits {
    /// The longest prompt [default: --max-total-tokens minus 1]
    #[arg(long, env, value_name = "N")]
    pub max_input_tokens: Option<NonZeroU32>,
    /// The older name of --max-input-tokens
    #[arg(long, env, value_name = "N")]
    pub max_input_length: Option<NonZeroU32>,
    /// Prompt plus output of one request [default: what the model and the cache allow]
    #[arg(long, env, value_name = "N")]
    pub max_total_tokens: Option<NonZeroU32>,
    /// Tokens computed in one step; longer prompts are split [default: suits the backend]
    #[arg(long, env, value_name = "N")]
    pub max_batch_prefill_tokens: Option<NonZeroU32>,
    /// The most tokens that the KV cache holds [default: what memory allows]
    #[arg(long, env, value_name = "N")]
    pub max_batch_total_tokens: Option<NonZeroU32>,
    /// The most requests running at once [default: no limit]
    #[arg(long, env, value_name = "N")]
    pub max_batch_size: Option<NonZeroU32>,
    /// Queued plus running requests; more are answered with 429 [default: 128]
    #[arg(long, env, value_name = "N")]
    pub max_concurrent_requests: Option<NonZeroU32>,
    /// The largest best_of of a request [default: 2]
    #[arg(long, env, value_name = "N")]
    pub max_best_of: Option<NonZeroU32>,
    /// The most stop strings in a request [default: 4]
    #[arg(long, env, value_name = "N")]
    pub max_stop_sequences: Option<u32>,
    /// The largest top_n_tokens of a request [default: 5]
    #[arg(long, env, value_name = "N")]
    pub max_top_n_tokens: Option<u32>,
    /// The most prompts in a request [default: 4]
    #[arg(long, env, value_name = "N")]
    pub max_client_batch_size: Option<NonZeroU32>,
    /// The largest request body [default: 2000000]
    #[arg(long, env, value_name = "BYTES")]
    pub payload_limit: Option<NonZeroU64>,
    /// The most bytes of request bodies held at once; at least --payload-limit [default: 32 times
    /// --payload-limit]
    #[arg(long, env, value_name = "BYTES")]
    pub total_payload_limit: Option<NonZeroU64>,
    /// Tokenizer threads for each of three sizes of request [default: 2]
    #[arg(long, env, value_name = "N")]
    pub validation_workers: Option<NonZeroU32>,
}

/// The router owns these defaults too.
#[derive(clap::Args)]
pub struct Generation {
    /// Reuse what was computed for earlier requests that began alike; 0 or false turns it off
    /// [default: true]
    #[arg(long, env, value_name = "BOOL", hide_possible_values = true)]
    #[arg(value_parser = BoolishValueParser::new())]
    pub prefix_caching: Option<bool>,
    /// Guess up to N tokens ahead from repeats in the text; it changes only the speed [default: 0]
    #[arg(long, env, value_name = "N")]
    pub speculate: Option<u32>,
    /// The share of the vocabulary that a watermark favours [default: 0.5]
    #[arg(long, env, value_name = "GAMMA", value_parser = parse_share)]
    pub watermark_gamma: Option<f32>,
    /// What a watermark adds to the favoured logits [default: 2.0]
    #[arg(long, env, value_name = "DELTA", value_parser = parse_bonus)]
    pub watermark_delta: Option<f32>,
    /// Refuse requests that need a grammar
    #[arg(long, env)]
    pub disable_grammar_support: bool,
    /// Special tokens spelled in user and tool messages become those tokens, rather than plain
    /// text. A user can then forge a system turn
    #[arg(long, env)]
    pub allow_special_tokens_in_chat: bool,
}

#[derive(clap::Args)]
pub struct Traces {
    /// Send traces to this OTLP/gRPC collector, such as http://localhost:4317
    #[arg(long, env, value_name = "URL", hide_env_values = true)]
    pub otlp_endpoint: Option<String>,
    /// The service's name in traces [default: text-generation-inference.router]
    #[arg(long, env, value_name = "NAME")]
    pub otlp_service_name: Option<String>,
}

/// TGI's flags that cannot change an answer here. The log quotes the help of each one that is set.
#[derive(clap::Args)]
pub struct Inert {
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

    /// Those of the above that were given.
    #[arg(skip)]
    pub given: Vec<GivenFlag>,
}

/// TGI's flags that cannot be honoured. The refusal quotes the help as its remedy.
#[derive(clap::Args)]
pub struct Refused {
    /// Run the ngrok agent beside the server
    #[arg(long, env)]
    ngrok: bool,

    /// Those of the above that were given.
    #[arg(skip)]
    pub given: Vec<GivenFlag>,
}

pub struct GivenFlag {
    pub name: String,
    pub help: String,
}

impl Args {
    /// Reads the command line and the environment; exits with status 2 if they do not parse.
    pub fn read() -> Self {
        let command = Self::command().mut_args(disregard_empty_variable);
        let matches = command.get_matches();
        let mut args = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        args.inert.given = given::<Inert>(&matches);
        args.refused.given = given::<Refused>(&matches);
        args
    }

    /// The environment variables that stand for flags.
    pub fn variables() -> Vec<OsString> {
        let command = Self::command();
        let variables = command.get_arguments().filter_map(Arg::get_env);
        variables.map(OsString::from).collect()
    }
}

fn parse_share(text: &str) -> Result<f32, &'static str> {
    let share = text.parse().ok().filter(|x| (0.0..=1.0).contains(x));
    share.ok_or("give a number from 0 to 1")
}

fn parse_stretch(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|x| (1.0..=f64::MAX).contains(x));
    factor.ok_or("give a finite number that is at least 1")
}

fn parse_bonus(text: &str) -> Result<f32, &'static str> {
    let bonus = text.parse().ok().filter(|x| (0.0..=f32::MAX).contains(x));
    bonus.ok_or("give a finite number that is not negative")
}

/// Compose files and Helm charts write "unset" as `NAME=`. An empty API key stays an error:
/// a secret that failed to expand must not open the server to everyone.
fn disregard_empty_variable(flag: Arg) -> Arg {
    let value = flag.get_env().and_then(std::env::var_os);
    if value.is_some_and(|value| value.is_empty()) && flag.get_id() != "api_key" {
        flag.env(None)
    } else {
        flag
    }
}

/// The flags of `Group` that have a value or are switched on.
fn given<Group: clap::Args>(matches: &ArgMatches) -> Vec<GivenFlag> {
    let group = Group::augment_args(clap::Command::new("group"));
    let describe = |flag: &Arg| {
        let id = flag.get_id().as_str();
        let is_given = if flag.get_action().takes_values() {
            matches.contains_id(id)
        } else {
            matches.get_flag(id)
        };
        is_given.then_some(GivenFlag {
            name: format!("--{}", flag.get_long()?),
            help: flag.get_help().map(ToString::to_string).unwrap_or_default(),
        })
    };
    group.get_arguments().filter_map(describe).collect()
}
