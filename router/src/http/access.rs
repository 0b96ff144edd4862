//! Who may call: the API key and CORS.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::error::ApiError;
use super::messages;
use super::request_id::{REQUEST_ID, X_REQUEST_ID};

/// The `GET` routes only describe the server, so they need no key.
pub async fn require_key(State(key): State<Arc<str>>, request: Request, next: Next) -> Response {
    let takes_header = request.uri().path().starts_with(messages::PATH);
    let headers = request.headers();
    let given = [
        headers.get(AUTHORIZATION).and_then(bearer_token),
        (headers.get("x-api-key").filter(|_| takes_header)).map(HeaderValue::as_bytes),
    ];
    let is_open = matches!(*request.method(), Method::GET | Method::HEAD);
    if is_open || (given.iter().flatten()).any(|given| given.ct_eq(key.as_bytes()).into()) {
        return next.run(request).await;
    }
    let form = match takes_header {
        true => "`x-api-key: KEY` or `Authorization: Bearer KEY`",
        false => "`Authorization: Bearer KEY`",
    };
    let message = format!("The API key is missing or wrong; send it as {form}");
    let error = ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message);
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

fn bearer_token(header: &HeaderValue) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"Bearer ";
    let (scheme, token) = header.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(token)
}

pub fn cors(origins: &[HeaderValue]) -> CorsLayer {
    let allowed = if origins.is_empty() || origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(origins.iter().cloned())
    };
    CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST])
        // The SDKs send a dozen headers of their own, which change from release to release.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([X_REQUEST_ID, REQUEST_ID, RETRY_AFTER])
}
