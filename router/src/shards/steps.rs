//! The `Step` streams of all shards, seen as one.

use std::future::poll_fn;
use std::task::{Context, Poll};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::ShardError;
use super::connect::Client;
use crate::pb::step_input::Kind;
use crate::pb::{Masks, StepInput, StepRequest, StepResponse};

pub struct StepStream {
    links: Vec<Link>,
}

struct Link {
    inputs: mpsc::UnboundedSender<Kind>,
    responses: tonic::Streaming<StepResponse>,
    /// This shard's response to the oldest step, while others have yet to give theirs.
    response: Option<StepResponse>,
}

impl StepStream {
    pub(super) async fn open(clients: &[Client], first: StepRequest) -> Result<Self, ShardError> {
        let links = clients
            .iter()
            .map(|client| Link::open(client.clone(), first.clone()));
        Ok(Self {
            links: try_join_all(links).await?,
        })
    }

    /// Queues a step for every shard. A broken stream shows in [`Self::receive`].
    pub fn send(&self, step: StepRequest) {
        self.send_to_all(Kind::Step(step));
    }

    /// Queues the masks that the last step awaits.
    pub fn send_masks(&self, masks: Masks) {
        self.send_to_all(Kind::Masks(masks));
    }

    fn send_to_all(&self, input: Kind) {
        let copies = std::iter::repeat_n(input, self.links.len());
        for (link, input) in self.links.iter().zip(copies) {
            link.inputs.send(input).ok();
        }
    }

    /// Waits until every shard has answered the oldest step, or any has failed. Cancel safe.
    pub async fn receive(&mut self) -> Result<StepResponse, ShardError> {
        poll_fn(|context| self.poll_receive(context)).await
    }

    fn poll_receive(&mut self, context: &mut Context) -> Poll<Result<StepResponse, ShardError>> {
        for link in self.links.iter_mut().filter(|link| link.response.is_none()) {
            if let Poll::Ready(message) = link.responses.poll_next_unpin(context) {
                link.response = Some(message.ok_or(ShardError::Disconnected)??);
            }
        }
        if self.links.iter().any(|link| link.response.is_none()) {
            return Poll::Pending;
        }
        let mut responses = self
            .links
            .iter_mut()
            .filter_map(|link| link.response.take());
        let of_rank_0 = responses.next().expect("a model has at least one shard");
        // Each goes on from its own token, so one that differs would spoil all that follow.
        let differs = |other: &StepResponse| {
            other.slots != of_rank_0.slots || other.token_ids != of_rank_0.token_ids
        };
        Poll::Ready(match responses.filter(differs).count() {
            0 => Ok(of_rank_0),
            _ => Err(ShardError::Disagree("the tokens that they sampled")),
        })
    }
}

impl Link {
    async fn open(mut client: Client, first: StepRequest) -> tonic::Result<Self> {
        let (inputs, mut queue) = mpsc::unbounded_channel();
        let messages = stream::iter([Kind::Step(first)])
            .chain(stream::poll_fn(move |context| queue.poll_recv(context)))
            .map(|kind| StepInput { kind: Some(kind) });
        let responses = client.step(messages).await?.into_inner();
        Ok(Self {
            inputs,
            responses,
            response: None,
        })
    }
}
