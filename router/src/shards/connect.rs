//! Connections to single shards: over a Unix socket on this machine, or over TCP with a secret.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use text_generation_common::SECRET_VARIABLE;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

use super::ShardError;
use crate::pb::shard_client::ShardClient;

// A network failure does not close the connection, so only an unanswered ping reveals it.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const NETWORK_TIMEOUT: Duration = Duration::from_secs(20);

pub type Client = ShardClient<InterceptedService<Channel, Authorization>>;

#[derive(Clone)]
pub struct Authorization(Option<MetadataValue<Ascii>>);

impl Interceptor for Authorization {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        if let Some(value) = &self.0 {
            request
                .metadata_mut()
                .insert("authorization", value.clone());
        }
        Ok(request)
    }
}

pub async fn local(socket: &Path) -> Result<Client, ShardError> {
    let endpoint = Endpoint::from_shared(format!("unix:{}", socket.display()));
    let failed = |error| cannot_connect(socket.display(), "--master-shard-uds-path", &error);
    let channel = endpoint.map_err(failed)?.connect().await.map_err(failed)?;
    Ok(client(channel, None))
}

pub async fn remote(address: SocketAddr) -> Result<Client, ShardError> {
    let secret = std::env::var(SECRET_VARIABLE)
        .ok()
        .filter(|secret| !secret.is_empty());
    let header = secret.and_then(|secret| MetadataValue::try_from(format!("Bearer {secret}")).ok());
    let mut header = header.ok_or_else(|| {
        ShardError::Failed(format!(
            "--remote-shard needs the shards' secret in {SECRET_VARIABLE}"
        ))
    })?;
    header.set_sensitive(true);

    let failed = |error| cannot_connect(address, "--remote-shard", &error);
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(failed)?
        .connect_timeout(NETWORK_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(NETWORK_TIMEOUT);
    Ok(client(
        endpoint.connect().await.map_err(failed)?,
        Some(header),
    ))
}

/// Shard `rank` listens at `PREFIX-rank`.
pub fn socket_of(rank: usize, of_rank_0: &Path) -> Result<PathBuf, ShardError> {
    let prefix = of_rank_0.to_str().and_then(|path| path.strip_suffix("-0"));
    prefix
        .map(|prefix| format!("{prefix}-{rank}").into())
        .ok_or_else(|| {
            ShardError::Failed("with several shards, --master-shard-uds-path must end in -0".into())
        })
}

fn client(channel: Channel, header: Option<MetadataValue<Ascii>>) -> Client {
    ShardClient::with_interceptor(channel, Authorization(header))
        .max_decoding_message_size(usize::MAX)
}

fn cannot_connect(place: impl Display, flag: &str, error: &tonic::transport::Error) -> ShardError {
    ShardError::Failed(format!(
        "no shard answers at {place} ({}); \
         start `text-generation-server serve` first, or correct {flag}",
        root_cause(error)
    ))
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
