//! Gives every request an id, which its response and its log line carry.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

use super::error::Cause;
use super::guarded_body::keep_until_sent;
use crate::telemetry::request_log::RequestLog;

pub const X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Anthropic's SDKs read the id under this name.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
const MAX_ID_BYTES: usize = 128;
const METHODS: [&str; 4] = ["GET", "HEAD", "OPTIONS", "POST"];

pub async fn identify(mut request: Request, next: Next) -> Response {
    let given = (request.headers().get(X_REQUEST_ID)).and_then(|id| id.to_str().ok());
    let id = (given.filter(|id| is_plain(id)))
        .map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned);
    let header = HeaderValue::from_str(&id).expect("an id is visible ASCII");
    // An unknown method or path is the client's text, which stays out of the log.
    let method = METHODS.into_iter().find(|name| request.method() == name);
    let route = (request.extensions().get()).map_or("unknown", MatchedPath::as_str);
    let log = Arc::new(RequestLog::new(
        id,
        method.unwrap_or("other"),
        route.to_owned(),
    ));
    request.extensions_mut().insert(Arc::clone(&log));

    let mut response = next.run(request).await;
    let cause = response.extensions().get().map(|of: &Cause| of.name);
    log.respond(response.status().as_u16(), cause);
    response.headers_mut().insert(REQUEST_ID, header.clone());
    response.headers_mut().insert(X_REQUEST_ID, header);
    keep_until_sent(response, log)
}

/// Whether the id is short and has no spaces or control characters, so that it is safe to log.
fn is_plain(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
}
