//! Receives request bodies, within a limit on each and a total for all that are held.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;

use super::error::ApiError;
use super::eviction::{Eviction, EvictionQueue};

/// An eighth of the total is reserved for bodies up to this size.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// When the total is reached, an upload that has taken this long makes room for a newer one.
const SLOW_UPLOAD: Duration = Duration::from_secs(1);

pub struct Uploads {
    payload_limit: usize,
    total_limit: usize,
    held_bytes: Arc<AtomicUsize>,
    unfinished: EvictionQueue,
}

/// Bytes that count towards the total until this is dropped.
pub struct Reservation {
    bytes: usize,
    held_bytes: Arc<AtomicUsize>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.held_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Uploads {
    /// `total_limit` is at least `payload_limit`.
    pub fn new(payload_limit: usize, total_limit: usize) -> Self {
        Self {
            payload_limit,
            total_limit,
            held_bytes: Arc::default(),
            unfinished: EvictionQueue::default(),
        }
    }

    /// Bytes count as they arrive, so a length that is only declared takes nothing from others.
    pub async fn receive(&self, body: Body) -> Result<(Vec<u8>, Reservation), ApiError> {
        let eviction = Eviction::default();
        (eviction.guard(self.read(body, &eviction)).await).unwrap_or_else(|| Err(self.over_total()))
    }

    /// Checks a body's length, declared or received so far, against `--payload-limit`.
    pub fn check_size(&self, bytes: u64) -> Result<(), ApiError> {
        if bytes <= self.payload_limit as u64 {
            return Ok(());
        }
        let message = format!(
            "The request body is over {} bytes; send less, or raise --payload-limit",
            self.payload_limit
        );
        let error = ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "validation", message);
        Err(error.caused_by("payload_limit"))
    }

    async fn read(
        &self,
        body: Body,
        eviction: &Eviction,
    ) -> Result<(Vec<u8>, Reservation), ApiError> {
        let most = (body.size_hint().upper()).map_or(self.payload_limit, |bytes| bytes as usize);
        let mut reservation = Reservation {
            bytes: 0,
            held_bytes: Arc::clone(&self.held_bytes),
        };
        let (mut bytes, mut chunks) = (Vec::new(), body.into_data_stream());
        let mut evictable = None;
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| {
                let message = format!("The request body broke off ({error}); send it again");
                ApiError::new(StatusCode::BAD_REQUEST, "validation", message)
                    .caused_by("broken_body")
            })?;
            let length = bytes.len() + chunk.len();
            self.check_size(length as u64)?;
            if length > reservation.bytes {
                let capacity = (2 * reservation.bytes).min(most).max(length);
                self.grow(&mut reservation, capacity).await?;
                // Evicting an upload that holds nothing would free nothing.
                evictable.get_or_insert_with(|| self.unfinished.enter(eviction));
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, reservation))
    }

    /// Only the event loop's thread reserves, so the check and the addition cannot race.
    async fn grow(&self, reservation: &mut Reservation, bytes: usize) -> Result<(), ApiError> {
        let limit = match bytes {
            ..=SMALL_BODY_BYTES => self.total_limit,
            _ => (self.total_limit - self.total_limit / 8).max(self.payload_limit),
        };
        let more = bytes - reservation.bytes;
        while self.held_bytes.load(Ordering::Relaxed) + more > limit {
            if !self.unfinished.evict_oldest(SLOW_UPLOAD).await {
                return Err(self.over_total());
            }
        }
        self.held_bytes.fetch_add(more, Ordering::Relaxed);
        reservation.bytes = bytes;
        Ok(())
    }

    fn over_total(&self) -> ApiError {
        let message = format!(
            "The server is holding its limit of {} bytes of request bodies; \
             try again, or raise --total-payload-limit",
            self.total_limit
        );
        let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message);
        error.caused_by("total_payload_limit")
    }
}

/// Whether a request has a body that has not been received whole.
#[derive(Clone)]
pub struct UnreadBody(Arc<AtomicBool>);

impl UnreadBody {
    pub fn clear(&self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

/// hyper closes a connection whose request was refused with its body unread, but does not say so.
/// A client that kept the connection would lose its next request.
pub async fn announce_close(mut request: Request, next: Next) -> Response {
    let unread = UnreadBody(Arc::new((!request.body().is_end_stream()).into()));
    request.extensions_mut().insert(unread.clone());
    let mut response = next.run(request).await;
    if unread.0.load(Ordering::Relaxed) {
        (response.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
