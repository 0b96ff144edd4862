//! The command line.

use std::num::NonZeroUsize;

use clap::Parser;

use crate::workload::Workload;

/// Measures the latency and throughput of an OpenAI-style server, over streamed /v1/completions.
///
/// Every combination of the listed lengths and concurrencies is run.
#[derive(Parser)]
#[command(version)]
pub struct Args {
    /// The server, such as http://localhost:3000, with or without /v1
    #[arg(long)]
    pub url: String,

    /// The model to ask for, if the server needs a name
    #[arg(long)]
    pub model: Option<String>,

    /// Sent as a bearer token
    #[arg(long, env, hide_env_values = true)]
    pub api_key: Option<String>,

    /// Clients at once
    #[arg(long, value_delimiter = ',', default_value = "1,4,16")]
    concurrency: Vec<NonZeroUsize>,

    /// Tokens in each prompt
    #[arg(long, value_delimiter = ',', default_value = "128")]
    input_tokens: Vec<NonZeroUsize>,

    /// How many tokens all the prompts of a row begin with, to measure a prefix cache
    #[arg(long, default_value_t = 0)]
    shared_tokens: usize,

    /// Tokens in each reply
    #[arg(long, value_delimiter = ',', default_value = "64")]
    output_tokens: Vec<NonZeroUsize>,

    /// Requests that each client sends, one after another
    #[arg(long, default_value = "3")]
    requests: NonZeroUsize,

    /// Unmeasured requests, of the first lengths, to send beforehand
    #[arg(long, default_value_t = 1)]
    warmup: usize,

    /// Prompts are drawn from the token ids below this
    #[arg(long, default_value_t = 32_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub vocab_size: u32,

    /// Seconds that one request may take
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout: u32,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
}

impl Args {
    pub fn warmup(&self) -> Workload {
        Workload {
            concurrency: 1,
            requests_per_client: self.warmup,
            ..self.sweep()[0]
        }
    }

    pub fn sweep(&self) -> Vec<Workload> {
        let mut sweep = Vec::new();
        for input_tokens in &self.input_tokens {
            for output_tokens in &self.output_tokens {
                sweep.extend(self.concurrency.iter().map(|concurrency| Workload {
                    concurrency: concurrency.get(),
                    input_tokens: input_tokens.get(),
                    shared_tokens: self.shared_tokens,
                    output_tokens: output_tokens.get(),
                    requests_per_client: self.requests.get(),
                }));
            }
        }
        sweep
    }
}
