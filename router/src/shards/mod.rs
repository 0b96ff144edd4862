//! The gRPC client. Every call goes to all shards, and rank 0 answers for them.

mod connect;
mod step_socket;
mod steps;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use futures_util::future::try_join_all;

use crate::pb;
use crate::scheduler::UnexpectedResponse;
use connect::Client;
pub use steps::StepStream;

#[derive(Debug, thiserror::Error)]
pub enum ShardError {
    /// A whole message for the operator, which is usually the shard's own.
    #[error("{0}")]
    Failed(String),
    #[error("the connection to the shard was lost; its log has the cause")]
    Disconnected,
    #[error("the shard {0}; use a router and a shard from the same release")]
    Contract(String),
    #[error("the shards differ in {0}; give them the same kind of device, release and flags")]
    Disagree(&'static str),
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

/// Connections to the shards, in rank order. A broken one reconnects on the next call.
#[derive(Clone)]
pub struct Shards {
    clients: Vec<Client>,
    /// The sockets of the first shards, which are those on this machine.
    sockets: Vec<PathBuf>,
}

impl Shards {
    /// Shard 0 says how many there are. Those that are not `remote` have sockets beside its own.
    pub async fn connect(master: &Path, remote: &[SocketAddr]) -> Result<Self, ShardError> {
        let mut first = connect::local(master).await?;
        let info = first.info(pb::InfoRequest {}).await?.into_inner();
        let count = info.num_shards.unwrap_or(1) as usize;
        if remote.len() >= count {
            let problem = format!("there are {count} shards, so fewer can be a --remote-shard");
            return Err(ShardError::Failed(problem));
        }
        let (mut clients, mut sockets) = (vec![first], vec![master.to_owned()]);
        for rank in 1..count - remote.len() {
            sockets.push(connect::socket_of(rank, master)?);
            clients.push(connect::local(&sockets[rank]).await?);
        }
        clients.extend(try_join_all(remote.iter().copied().map(connect::remote)).await?);
        Ok(Self { clients, sockets })
    }

    /// Each shard's description, in rank order.
    pub async fn infos(&self) -> Result<Vec<pb::InfoResponse>, ShardError> {
        let infos =
            self.call_all(|mut client| async move { client.info(pb::InfoRequest {}).await });
        let infos = infos.await?;
        let info = &infos[0];
        if infos
            .iter()
            .any(|other| other.block_size != info.block_size)
        {
            return Err(ShardError::Disagree("the size of their cache blocks"));
        }
        let sizes = [
            info.block_size,
            info.preferred_step_tokens,
            info.max_steps_in_flight,
        ];
        if sizes.contains(&0) {
            return Err(ShardError::Contract(format!("left out a size in {info:?}")));
        }
        Ok(infos)
    }

    /// Returns the smallest of the caches that the shards allocated.
    pub async fn warm_up(
        &self,
        request: &pb::WarmupRequest,
    ) -> Result<pb::WarmupResponse, ShardError> {
        self.require_all().await?;
        let caches =
            self.call_all(|mut client| async move { client.warmup(request.clone()).await });
        let caches = caches.await?;
        let pools = |of: &pb::WarmupResponse| (of.window, of.states.is_some());
        if caches.iter().any(|of| pools(of) != pools(&caches[0])) {
            return Err(ShardError::Disagree("the kinds of cache that they keep"));
        }
        Ok(pb::WarmupResponse {
            window: caches[0].window,
            all_layers_slide: caches[0].all_layers_slide,
            window_blocks: caches
                .iter()
                .filter_map(|of| of.window_blocks)
                .reduce(smaller),
            states: caches.iter().filter_map(|of| of.states).reduce(smaller),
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
        self.require_all().await?;
        StepStream::open(&self.clients, &self.sockets, first).await
    }

    /// Returns what all the shards have in common, and the bytes that they moved together.
    pub async fn transfer(
        &self,
        request: &pb::TransferRequest,
    ) -> Result<pb::TransferResponse, ShardError> {
        let responses =
            self.call_all(|mut client| async move { client.transfer(request.clone()).await });
        let common = responses.await?.into_iter().reduce(|mut common, other| {
            common.num_blocks = common.num_blocks.min(other.num_blocks);
            (common.resume_points).retain(|point| other.resume_points.contains(point));
            common.bytes += other.bytes;
            common
        });
        Ok(common.expect("a model has at least one shard"))
    }

    /// A model that embeds or reranks has one shard.
    pub async fn encode(&self, batch: pb::EncodeRequest) -> Result<pb::EncodeResponse, ShardError> {
        Ok(self.clients[0].clone().encode(batch).await?.into_inner())
    }

    pub async fn describe_image(
        &self,
        image: pb::ImageRequest,
    ) -> Result<pb::ImageLayout, ShardError> {
        Ok(self.clients[0]
            .clone()
            .describe_image(image)
            .await?
            .into_inner())
    }

    pub async fn encode_image(
        &self,
        image: pb::ImageRequest,
    ) -> Result<pb::ImageEmbeddings, ShardError> {
        Ok(self.clients[0]
            .clone()
            .encode_image(image)
            .await?
            .into_inner())
    }

    /// Work that reached only some of the shards would leave those waiting for the rest.
    async fn require_all(&self) -> Result<(), ShardError> {
        if self.clients.len() > 1 {
            self.ping().await?;
        }
        Ok(())
    }

    async fn call_all<T, F>(&self, call: impl Fn(Client) -> F) -> Result<Vec<T>, ShardError>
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

fn smaller(first: pb::Pool, other: pb::Pool) -> pb::Pool {
    pb::Pool {
        size: first.size.min(other.size),
        max_idle: first.max_idle.into_iter().chain(other.max_idle).min(),
        ..first
    }
}
