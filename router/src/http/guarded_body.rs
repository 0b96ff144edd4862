//! Ties a value, such as a permit, to a response until the client has nearly all of it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use hyper::body::{Frame, SizeHint};

/// hyper copies a frame of any size into its buffer, and drops the body once it has the last one.
/// With frames of this size, it asks for the next only as the client reads.
const MAX_FRAME_BYTES: usize = 32 << 10;

/// Drops `guard` with the response's body. A stream goes on after its handler has returned.
pub fn keep_until_sent(response: Response, guard: impl Send + Unpin + 'static) -> Response {
    response.map(|inner| {
        Body::new(GuardedBody {
            inner,
            unsent: Bytes::new(),
            _guard: guard,
        })
    })
}

struct GuardedBody<G> {
    inner: Body,
    /// The rest of the inner body's latest frame.
    unsent: Bytes,
    _guard: G,
}

impl<G: Unpin> HttpBody for GuardedBody<G> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.inner).poll_frame(context)?).map(Frame::into_data) {
                Some(Ok(data)) => self.unsent = data,
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            }
        }
        let length = self.unsent.len().min(MAX_FRAME_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.unsent.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.inner.size_hint().exact();
        length.map_or_else(SizeHint::new, |length| {
            SizeHint::with_exact(length + self.unsent.len() as u64)
        })
    }
}
