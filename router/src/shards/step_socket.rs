//! Carries the messages of a `Step` call over a plain Unix socket, as `proto/shard.proto` describes.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use futures_util::{SinkExt, Stream, StreamExt, stream};
use prost::Message;
use prost::bytes::Bytes;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use super::ShardError;
use crate::pb::{StepInput, StepResponse};

const METADATA_KEY: &str = "step-socket";

/// A connection whose call has not been made yet.
pub struct StepSocket {
    name: String,
    responses: FramedRead<OwnedReadHalf, LengthDelimitedCodec>,
    inputs: FramedWrite<OwnedWriteHalf, LengthDelimitedCodec>,
}

impl StepSocket {
    /// Connects beside the shard's gRPC socket, and names the connection.
    pub async fn connect(grpc_socket: &Path) -> io::Result<Self> {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        let number = CONNECTIONS.fetch_add(1, Ordering::Relaxed);
        let name = format!("{}-{number}", std::process::id());

        let mut path = grpc_socket.as_os_str().to_owned();
        path.push(".steps");
        let (reader, writer) = UnixStream::connect(path).await?.into_split();
        let mut codec = LengthDelimitedCodec::builder();
        codec.max_frame_length(u32::MAX as usize);
        let mut inputs = codec.new_write(writer);
        inputs.send(Bytes::from(name.clone())).await?;
        Ok(Self {
            name,
            responses: codec.new_read(reader),
            inputs,
        })
    }

    /// Starts to send `messages`. Returns the request that hands the connection to a `Step` call.
    pub fn start(
        mut self,
        mut messages: impl Stream<Item = StepInput> + Send + Unpin + 'static,
    ) -> (tonic::Request<impl Stream<Item = StepInput>>, Responses) {
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                let frame = Bytes::from(message.encode_to_vec());
                if self.inputs.send(frame).await.is_err() {
                    break;
                }
            }
        });
        let mut request = tonic::Request::new(stream::empty());
        let name = self.name.parse().expect("the name is ASCII");
        request.metadata_mut().insert(METADATA_KEY, name);
        (request, Responses(self.responses))
    }
}

pub struct Responses(FramedRead<OwnedReadHalf, LengthDelimitedCodec>);

impl Responses {
    /// Gives `None` once the socket has closed or broken. The call's status then says why.
    pub fn poll_next(
        &mut self,
        context: &mut Context,
    ) -> Poll<Result<Option<StepResponse>, ShardError>> {
        let frame = ready!(self.0.poll_next_unpin(context)).and_then(Result::ok);
        let response = frame.map(StepResponse::decode).transpose();
        Poll::Ready(
            response
                .map_err(|error| ShardError::Contract(format!("sent a bad response ({error})"))),
        )
    }
}
