//! The `Step` streams of all shards, seen as one.

use std::future::poll_fn;
use std::path::PathBuf;
use std::task::{Context, Poll, ready};

use futures_util::future::{OptionFuture, try_join_all};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::ShardError;
use super::connect::Client;
use super::step_socket::{Responses, StepSocket};
use crate::pb::step_input::Kind as InputKind;
use crate::pb::{StepInput, StepRequest, StepResponse};

pub struct StepStream {
    streams: Vec<ShardStream>,
}

struct ShardStream {
    inputs: mpsc::UnboundedSender<InputKind>,
    call: tonic::Streaming<StepResponse>,
    /// While this is open the responses come through it, and the call gives only its status.
    socket: Option<Responses>,
    /// This shard's response to the oldest step, while others have yet to give theirs.
    response: Option<StepResponse>,
}

impl StepStream {
    pub(super) async fn open(
        clients: &[Client],
        sockets: &[PathBuf],
        first: StepRequest,
    ) -> Result<Self, ShardError> {
        let streams = (clients.iter().enumerate()).map(|(rank, client)| {
            ShardStream::open(client.clone(), sockets.get(rank), first.clone())
        });
        Ok(Self {
            streams: try_join_all(streams).await?,
        })
    }

    /// Queues a step or its masks for every shard. A broken stream shows in [`Self::receive`].
    pub fn send(&self, input: InputKind) {
        let copies = std::iter::repeat_n(input, self.streams.len());
        for (shard, input) in self.streams.iter().zip(copies) {
            shard.inputs.send(input).ok();
        }
    }

    /// Waits until every shard has answered the oldest step, or any has failed. Cancel safe.
    pub async fn receive(&mut self) -> Result<StepResponse, ShardError> {
        poll_fn(|context| self.poll_receive(context)).await
    }

    fn poll_receive(&mut self, context: &mut Context) -> Poll<Result<StepResponse, ShardError>> {
        for shard in self
            .streams
            .iter_mut()
            .filter(|shard| shard.response.is_none())
        {
            if let Poll::Ready(message) = shard.poll_response(context) {
                shard.response = Some(message?);
            }
        }
        if self.streams.iter().any(|shard| shard.response.is_none()) {
            return Poll::Pending;
        }
        let mut responses = self
            .streams
            .iter_mut()
            .filter_map(|shard| shard.response.take());
        let of_rank_0 = responses.next().expect("a model has at least one shard");
        // Each shard continues from its own sample, so a difference would corrupt all that follows.
        let differs = |other: &StepResponse| {
            other.slots != of_rank_0.slots || other.token_ids != of_rank_0.token_ids
        };
        Poll::Ready(match responses.filter(differs).count() {
            0 => Ok(of_rank_0),
            _ => Err(ShardError::Disagree("the tokens that they sampled")),
        })
    }
}

impl ShardStream {
    async fn open(
        mut client: Client,
        grpc_socket: Option<&PathBuf>,
        first: StepRequest,
    ) -> tonic::Result<Self> {
        let (inputs, mut queue) = mpsc::unbounded_channel();
        let messages = stream::iter([InputKind::Step(first)])
            .chain(stream::poll_fn(move |context| queue.poll_recv(context)))
            .map(|kind| StepInput { kind: Some(kind) });
        let connection = OptionFuture::from(grpc_socket.map(|path| StepSocket::connect(path)));
        let (call, socket) = match connection.await.transpose() {
            Ok(Some(socket)) => {
                let (request, responses) = socket.start(messages);
                (client.step(request).await?, Some(responses))
            }
            remote_or_failed => {
                let call = client.step(messages).await?;
                if let Err(error) = remote_or_failed {
                    tracing::info!(
                        "Steps go through gRPC, which is slower: the shard's step socket gave {error}"
                    );
                }
                (call, None)
            }
        };
        Ok(Self {
            inputs,
            call: call.into_inner(),
            socket,
            response: None,
        })
    }

    fn poll_response(&mut self, context: &mut Context) -> Poll<Result<StepResponse, ShardError>> {
        if let Some(socket) = &mut self.socket {
            match ready!(socket.poll_next(context))? {
                Some(response) => return Poll::Ready(Ok(response)),
                None => self.socket = None,
            }
        }
        let message = ready!(self.call.poll_next_unpin(context));
        Poll::Ready(Ok(message.ok_or(ShardError::Disconnected)??))
    }
}
