//! The flags that the launcher accepts on the router's behalf.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::ArgAction;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser, RangedU64ValueParser};
use http::HeaderValue;
use http::uri::Authority;

const HTTP: &str = "HTTP";
const LIMITS: &str = "Limits";
const GENERATION: &str = "Generation";
const IMAGES: &str = "Images and prompt embeddings";
const POOLING: &str = "Embeddings and reranking";
const TRACES: &str = "Traces";

const TEXT_PAYLOAD_BYTES: usize = 2_000_000;
const MEDIA_PAYLOAD_BYTES: usize = 20_000_000;

/// Both programs flatten this struct, and the launcher forwards each flag that was given. It passes
/// one with `hide_env_values` in the environment, since every user can read a command line.
// There is no `Debug`, so that the API key cannot reach a log.
#[derive(clap::Args)]
pub struct RouterArgs {
    /// Take the chat template and special tokens from this file, not tokenizer_config.json
    #[arg(long, env, help_heading = "Model", value_name = "FILE")]
    pub tokenizer_config_path: Option<PathBuf>,

    /// The IP address to listen on, or localhost
    #[arg(long, env, help_heading = HTTP, default_value = "0.0.0.0")]
    hostname: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, short, env, help_heading = HTTP, default_value_t = 3000)]
    port: u16,
    /// Require `Authorization: Bearer KEY`; prefer the variable, which other users cannot see
    #[arg(long, env, help_heading = HTTP, value_name = "KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// Whose conventions /v1/chat/completions and /v1/completions follow where the two differ
    #[arg(long, env, help_heading = HTTP, value_name = "DIALECT", default_value = "tgi")]
    pub api_dialect: ApiDialect,
    /// The model's name in responses and in /v1/models; its id works too [default: --model-id]
    #[arg(long, env, help_heading = HTTP, value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub served_model_name: Option<String>,
    /// An origin that browsers may call from; repeat it, or separate with commas [default: any]
    #[arg(long, env, help_heading = HTTP, value_name = "ORIGIN", value_delimiter = ',')]
    pub cors_allow_origin: Vec<HeaderValue>,
    /// How long an idle connection stays open; keep it above a load balancer's
    #[arg(long, env, help_heading = HTTP, value_name = "SECONDS", default_value = "75")]
    pub keep_alive_timeout: NonZeroU32,

    /// The longest prompt [default: --max-total-tokens minus 1]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_input_tokens: Option<NonZeroUsize>,
    /// Prompt plus output of one request [default: what the model and the cache allow]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_total_tokens: Option<NonZeroUsize>,
    /// Tokens computed in one step; longer prompts are split [default: suits the backend]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_batch_prefill_tokens: Option<NonZeroUsize>,
    /// The most tokens that the KV cache holds [default: what memory allows]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_batch_total_tokens: Option<NonZeroUsize>,
    /// The most requests running at once [default: --max-concurrent-requests]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_batch_size: Option<NonZeroUsize>,
    /// Queued plus running requests; more are answered with 429
    #[arg(long, env, help_heading = LIMITS, value_name = "N", default_value = "128")]
    pub max_concurrent_requests: NonZeroUsize,
    /// The largest best_of of a request
    #[arg(long, env, help_heading = LIMITS, value_name = "N", default_value_t = 2)]
    pub max_best_of: usize,
    /// The most stop strings in a request [default: 4, or 256 in the openai dialect]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_stop_sequences: Option<usize>,
    /// The largest top_n_tokens or top_logprobs of a request [default: 5, or 20 under /v1]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_top_n_tokens: Option<u32>,
    /// The most prompts in a request, and the largest n [default: 4, or --max-concurrent-requests
    /// in the openai dialect, or 2048 inputs to embed or rerank]
    #[arg(long, env, help_heading = LIMITS, value_name = "N")]
    pub max_client_batch_size: Option<usize>,
    /// The largest request body [default: 2000000, or 20000000 if it may hold images or prompt
    /// embeddings]
    #[arg(long, env, help_heading = LIMITS, value_name = "BYTES")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..))]
    payload_limit: Option<usize>,
    /// The most bytes of request bodies held at once; at least --payload-limit [default: 32 times
    /// --payload-limit]
    #[arg(long, env, help_heading = LIMITS, value_name = "BYTES")]
    total_payload_limit: Option<NonZeroUsize>,
    /// Tokenizer threads for each of three sizes of request
    #[arg(long, env, help_heading = LIMITS, value_name = "N", default_value = "2")]
    pub validation_workers: NonZeroUsize,

    /// Reuse the KV cache of earlier requests with the same prefix; 0 or false turns it off
    #[arg(long, env, help_heading = GENERATION, value_name = "BOOL", default_value_t = true)]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    pub prefix_caching: bool,
    /// Propose up to N draft tokens where that pays; it changes only the speed [default: 7 with a draft model or an MTP head, else 0]
    #[arg(long, env, help_heading = GENERATION, value_name = "N")]
    pub speculate: Option<usize>,
    /// Draft whenever a token has a fair chance, whatever the load and the measured step times
    #[arg(long, env, help_heading = GENERATION)]
    pub always_draft: bool,
    /// The share of the vocabulary that a watermark favours
    #[arg(long, env, help_heading = GENERATION, value_name = "GAMMA", default_value = "0.5")]
    #[arg(value_parser = parse_gamma)]
    pub watermark_gamma: f32,
    /// What a watermark adds to the favoured logits
    #[arg(long, env, help_heading = GENERATION, value_name = "DELTA", default_value = "2.0")]
    #[arg(value_parser = parse_delta)]
    pub watermark_delta: f32,
    /// Refuse requests that need a grammar
    #[arg(long, env, help_heading = GENERATION)]
    pub disable_grammar_support: bool,
    /// Special tokens spelled in user and tool messages become those tokens, rather than plain
    /// text. A user can then forge a system turn
    #[arg(long, env, help_heading = GENERATION)]
    pub allow_special_tokens_in_chat: bool,

    /// The hosts from which images may be downloaded, separated by commas. Write HOST:PORT for a
    /// port other than the scheme's own [default: none]
    #[arg(long, env, help_heading = IMAGES, value_name = "HOSTS", value_delimiter = ',')]
    #[arg(value_parser = host)]
    pub allowed_media_domains: Vec<String>,
    /// The most images in a request
    #[arg(long, env, help_heading = IMAGES, value_name = "N", default_value = "32")]
    pub max_images: NonZeroUsize,
    /// The largest image file
    #[arg(long, env, help_heading = IMAGES, value_name = "BYTES", default_value = "10000000")]
    pub max_image_bytes: NonZeroUsize,
    /// The most pixels in an image, before it is scaled for the model
    #[arg(long, env, help_heading = IMAGES, value_name = "N", default_value = "64000000")]
    pub max_image_pixels: NonZeroU64,
    /// Accept prompt_embeds on /v1/completions
    #[arg(long, env, help_heading = IMAGES)]
    pub enable_prompt_embeds: bool,

    /// Cut an over-long input to embed or rerank, unless its request sets truncate to false
    #[arg(long, env, help_heading = POOLING)]
    pub auto_truncate: bool,

    /// Send traces to this OTLP/gRPC collector, such as http://localhost:4317
    #[arg(long, env, help_heading = TRACES, value_name = "URL", hide_env_values = true)]
    pub otlp_endpoint: Option<String>,
    /// The service's name in traces
    #[arg(long, env, help_heading = TRACES, value_name = "NAME")]
    #[arg(default_value = "text-generation-inference.router")]
    pub otlp_service_name: String,
}

/// TGI's clients and OpenAI's need different errors and defaults from the same routes.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ApiDialect {
    Tgi,
    #[value(name = "openai")]
    OpenAi,
}

fn host(entry: &str) -> Result<String, &'static str> {
    let entry = entry.trim();
    let is_host = entry.parse::<Authority>().is_ok() && !entry.contains(['@', '*']);
    (is_host.then(|| entry.to_owned()))
        .ok_or("write a host such as images.example.com, without a scheme, a path or a wildcard")
}

impl RouterArgs {
    /// The limits on one request body and on all of them. `has_media` raises their defaults.
    pub fn payload_limits(&self, has_media: bool) -> (usize, usize) {
        let total = self.total_payload_limit.map(NonZeroUsize::get);
        let default = match has_media {
            true => (total.unwrap_or(usize::MAX)).clamp(TEXT_PAYLOAD_BYTES, MEDIA_PAYLOAD_BYTES),
            false => TEXT_PAYLOAD_BYTES,
        };
        let one = self.payload_limit.unwrap_or(default);
        (one, total.unwrap_or(one.saturating_mul(32)))
    }

    /// The address to listen on. Docker and Kubernetes set HOSTNAME to the container's name, so a
    /// name other than localhost means every interface, and `warn` is called.
    pub fn address(&self, warn: impl FnOnce(String)) -> SocketAddr {
        let name = &self.hostname;
        let ip: IpAddr = match name.trim_matches(['[', ']']).parse() {
            Ok(ip) => ip,
            Err(_) if name.eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST.into(),
            Err(_) => {
                warn(format!(
                    "The hostname `{name}` is not an IP address; listening on 0.0.0.0"
                ));
                Ipv4Addr::UNSPECIFIED.into()
            }
        };
        SocketAddr::new(ip, self.port)
    }
}

fn parse_gamma(text: &str) -> Result<f32, &'static str> {
    let gamma = text.parse().ok().filter(|x| (0.0..=1.0).contains(x));
    gamma.ok_or("give a number from 0 to 1")
}

fn parse_delta(text: &str) -> Result<f32, &'static str> {
    let delta = text.parse().ok().filter(|x| (0.0..=f32::MAX).contains(x));
    delta.ok_or("give a finite number that is not negative")
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn a_hostname_is_an_address_or_localhost_or_else_every_interface() {
        for (hostname, expected, is_warned) in [
            ("10.1.2.3", "10.1.2.3:80", false),
            ("LocalHost", "127.0.0.1:80", false),
            ("::1", "[::1]:80", false),
            ("[::1]", "[::1]:80", false),
            ("llm-5d9c7b-x2x4p", "0.0.0.0:80", true),
        ] {
            let command = RouterArgs::augment_args(Command::new("test"));
            let matches = command.get_matches_from(["test", "--hostname", hostname, "-p", "80"]);
            let args = RouterArgs::from_arg_matches(&matches).unwrap();
            let mut warning = None;
            let address = args.address(|text| warning = Some(text));
            assert_eq!(address.to_string(), expected);
            assert_eq!(warning.is_some(), is_warned, "{hostname}");
        }
    }
}
