//! The gRPC client. Every call goes to all shards, and rank 0 answers for them.

mod steps;

use std::path::{Path, PathBuf};

use futures_util::future::try_join_all;
use tonic::transport::{Channel, Endpoint};

use crate::pb;
use crate::pb::shard_client::ShardClient;
use crate::scheduler::UnexpectedResponse;
pub use steps::StepStream;

#[derive(Debug, thiserror::Error)]
pub enum ShardError {
    #[error(
        "no shard answers at {path} ({cause}); \
         start `text-generation-server serve` first, or correct --master-shard-uds-path"
    )]
    Connect { path: PathBuf, cause: String },
    /// The shard's own account of a failure, which is written for the operator.
    #[error("{0}")]
    Failed(String),
    #[error("the connection to the shard was lost; its log has the cause")]
    Disconnected,
    #[error("the shard {0}; use a router and a shard from the same release")]
    Contract(String),
}

impl From<tonic::Status> for ShardError {
    fn from(status: tonic::Status) -> Self {
        // Only a status made on this side, from a transport error, has a source.
        if std::error::Error::source(&status).is_some() {
            tracing::trace!("Transport error: {status:?}");
            Self::Disconnected
        } else {
            Self::Failed(status.message().to_owned())
        }
    }
}

impl From<UnexpectedResponse> for ShardError {
    fn from(error: UnexpectedResponse) -> Self {
        Self::Contract(error.to_string())
    }
}

/// Connections to the shards, in rank order. A broken one is made again on the next call.
#[derive(Clone)]
pub struct Shards {
    clients: Vec<ShardClient<Channel>>,
}

impl Shards {
    pub async fn connect(sockets: &[&Path]) -> Result<Self, ShardError> {
        assert!(!sockets.is_empty(), "a model has at least one shard");
        let clients = try_join_all(sockets.iter().map(|&path| async move {
            connect(path).await.map_err(|error| ShardError::Connect {
                path: path.to_owned(),
                cause: root_cause(&error),
            })
        }));
        Ok(Self {
            clients: clients.await?,
        })
    }

    pub async fn info(&self) -> Result<pb::InfoResponse, ShardError> {
        let info = self.call_all(|mut client| async move { client.info(pb::InfoRequest {}).await });
        let info = info.await?.swap_remove(0);
        let sizes = [
            info.block_size,
            info.preferred_step_tokens,
            info.max_steps_in_flight,
        ];
        if sizes.contains(&0) {
            return Err(ShardError::Contract(format!("left out a size in {info:?}")));
        }
        Ok(info)
    }

    /// Returns as much of a cache as every shard has.
    pub async fn warm_up(
        &self,
        request: &pb::WarmupRequest,
    ) -> Result<pb::WarmupResponse, ShardError> {
        let caches =
            self.call_all(|mut client| async move { client.warmup(request.clone()).await });
        let caches = caches.await?;
        Ok(pb::WarmupResponse {
            num_blocks: caches.iter().map(|of| of.num_blocks).min().unwrap_or(0),
            max_idle_blocks: caches.iter().filter_map(|of| of.max_idle_blocks).min(),
        })
    }

    pub async fn ping(&self) -> Result<(), ShardError> {
        self.call_all(|mut client| async move { client.health(pb::HealthRequest {}).await })
            .await?;
        Ok(())
    }

    /// Opens a stream of steps. It takes the first one because a shard sends nothing, not even
    /// headers, before its first response.
    pub async fn open_steps(&self, first: pb::StepRequest) -> Result<StepStream, ShardError> {
        StepStream::open(&self.clients, first).await
    }

    async fn call_all<T, F>(
        &self,
        call: impl Fn(ShardClient<Channel>) -> F,
    ) -> Result<Vec<T>, ShardError>
    where
        F: Future<Output = tonic::Result<tonic::Response<T>>>,
    {
        let responses = try_join_all(self.clients.iter().cloned().map(call)).await?;
        Ok(responses
            .into_iter()
            .map(tonic::Response::into_inner)
            .collect())
    }
}

async fn connect(socket: &Path) -> Result<ShardClient<Channel>, tonic::transport::Error> {
    let endpoint = Endpoint::from_shared(format!("unix:{}", socket.display()))?;
    Ok(ShardClient::new(endpoint.connect().await?).max_decoding_message_size(usize::MAX))
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
