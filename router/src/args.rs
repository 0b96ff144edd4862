//! The command line. Every flag also reads the environment variable of the same name.

use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;

use axum::http::HeaderValue;
use text_generation_common::RouterArgs;

/// Serves the HTTP API in front of running model shards.
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// The Unix socket of shard 0; the machine's other shards are found beside it
    #[arg(long, env, default_value = "/tmp/text-generation-server-0")]
    pub master_shard_uds_path: PathBuf,
    /// A shard on another machine, which asks for SHARD_SECRET; repeat it for several
    #[arg(long, env, value_name = "IP:PORT", value_delimiter = ',')]
    pub remote_shard: Vec<SocketAddr>,
    /// The model's id, which is also its name in responses unless --served-model-name is set
    #[arg(long, env)]
    pub model_id: String,
    /// The value of the `x-compute-type` response header
    #[arg(long, env, default_value = "gpu+optimized")]
    pub compute_type: HeaderValue,
    /// Write the log as one JSON object per line
    #[arg(long, env)]
    pub json_output: bool,
    /// How long a client may stall. It is a flag so that tests need not wait
    #[arg(long, hide = true, default_value_t = 30_000)]
    pub client_timeout_milliseconds: u64,

    #[command(flatten)]
    shared: RouterArgs,
}

impl Args {
    /// The name that the routes under `/v1` give the model.
    pub fn model_name(&self) -> &str {
        self.served_model_name.as_ref().unwrap_or(&self.model_id)
    }
}

/// The rest of the router need not know which flags the launcher accepts too.
impl Deref for Args {
    type Target = RouterArgs;

    fn deref(&self) -> &RouterArgs {
        &self.shared
    }
}
