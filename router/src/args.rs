//! The command line. Every flag also reads the environment variable of the same name.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use axum::http::HeaderValue;
use clap::ArgAction;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};

/// Serves the HTTP API in front of running model shards.
// No `Debug`, so that the API key cannot reach a log.
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// The Unix socket of shard 0. The machine's other shards are found beside it.
    #[arg(long, env, default_value = "/tmp/text-generation-server-0")]
    pub master_shard_uds_path: PathBuf,
    /// A shard on another machine, which asks for SHARD_SECRET; repeat for several.
    #[arg(long, env, value_name = "IP:PORT", value_delimiter = ',')]
    pub remote_shard: Vec<SocketAddr>,
    /// The model's name in responses.
    #[arg(long, env)]
    pub model_id: String,
    /// The IP address to listen on, or `localhost`.
    #[arg(long, env, default_value = "0.0.0.0")]
    pub hostname: String,
    /// The port to listen on; 0 picks a free one.
    #[arg(long, short, env, default_value_t = 3000)]
    pub port: u16,

    /// The longest prompt [default: --max-total-tokens minus 1].
    #[arg(long, env)]
    pub max_input_tokens: Option<NonZeroUsize>,
    /// The longest prompt plus output [default: what the model and the cache allow].
    #[arg(long, env)]
    pub max_total_tokens: Option<NonZeroUsize>,
    /// The most tokens computed in one step [default: what suits the backend].
    #[arg(long, env)]
    pub max_batch_prefill_tokens: Option<NonZeroUsize>,
    /// The most tokens in the KV cache [default: what memory allows].
    #[arg(long, env)]
    pub max_batch_total_tokens: Option<NonZeroUsize>,
    /// The most requests running at once [default: --max-concurrent-requests].
    #[arg(long, env)]
    pub max_batch_size: Option<NonZeroUsize>,
    /// The most requests queued or running; more are refused with 429.
    #[arg(long, env, default_value = "128")]
    pub max_concurrent_requests: NonZeroUsize,
    /// The largest `best_of`.
    #[arg(long, env, default_value_t = 2)]
    pub max_best_of: usize,
    /// The most stop strings in a request.
    #[arg(long, env, default_value_t = 4)]
    pub max_stop_sequences: usize,
    /// The largest `top_n_tokens`.
    #[arg(long, env, default_value_t = 5)]
    pub max_top_n_tokens: u32,
    /// The most prompts in a request.
    #[arg(long, env, default_value_t = 4)]
    pub max_client_batch_size: usize,
    /// The largest request body, in bytes.
    #[arg(long, env, default_value_t = 2_000_000)]
    pub payload_limit: usize,
    /// The most bytes of request bodies held at once [default: 32 times --payload-limit].
    #[arg(long, env, value_name = "BYTES")]
    pub total_payload_limit: Option<usize>,
    /// How long an idle connection stays open. Keep it above a load balancer's own timeout.
    #[arg(long, env, value_name = "SECONDS", default_value = "75")]
    pub keep_alive_timeout: NonZeroU32,
    /// How long a client may stall. It is a flag so that tests need not wait.
    #[arg(long, hide = true, default_value_t = 30_000)]
    pub client_timeout_milliseconds: u64,
    /// How many bodies of similar size are parsed and tokenized at once.
    #[arg(long, env, default_value = "2")]
    pub validation_workers: NonZeroUsize,

    /// Reuses the computed blocks of earlier requests that began with the same tokens.
    #[arg(long, env, default_value_t = true, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub prefix_caching: bool,
    /// How many tokens to guess ahead, from what followed the same tokens before.
    #[arg(long, env, default_value_t = 0)]
    pub speculate: usize,
    /// The share of the vocabulary that a watermark favours.
    #[arg(long, env, default_value_t = 0.5, value_parser = up_to(1.0))]
    pub watermark_gamma: f32,
    /// What a watermark adds to the favoured logits.
    #[arg(long, env, default_value_t = 2.0, value_parser = up_to(f32::MAX))]
    pub watermark_delta: f32,
    /// Refuses requests with a grammar.
    #[arg(long, env)]
    pub disable_grammar_support: bool,
    /// Special tokens spelled in user and tool messages become those tokens, and not plain text.
    #[arg(long, env)]
    pub allow_special_tokens_in_chat: bool,

    /// An origin that browsers may call from; repeat for several [default: any].
    #[arg(long, env, value_delimiter = ',')]
    pub cors_allow_origin: Vec<HeaderValue>,
    /// A file to read instead of the model's tokenizer_config.json.
    #[arg(long, env)]
    pub tokenizer_config_path: Option<PathBuf>,
    /// Requires `Authorization: Bearer KEY` on the generation routes.
    #[arg(long, env, hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// The value of the `x-compute-type` response header.
    #[arg(long, env, default_value = "gpu+optimized")]
    pub compute_type: HeaderValue,
    /// Logs one JSON object per line.
    #[arg(long, env)]
    pub json_output: bool,
    /// The OTLP/gRPC collector to send traces to.
    #[arg(long, env, hide_env_values = true)]
    pub otlp_endpoint: Option<String>,
    /// The service's name in traces.
    #[arg(long, env, default_value = "text-generation-inference.router")]
    pub otlp_service_name: String,
}

impl Args {
    pub fn total_payload_limit(&self) -> usize {
        (self.total_payload_limit).unwrap_or(self.payload_limit.saturating_mul(32))
    }
}

fn up_to(most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|x| (0.0..=most).contains(x));
        number.ok_or_else(|| format!("give a number from 0 to {most:?}"))
    }
}
