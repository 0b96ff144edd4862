//! Reads a JSON body, within limits on its size, its depth and the time that it takes to arrive.

use std::sync::Arc;

use axum::Json;
use axum::body::HttpBody;
use axum::extract::rejection::JsonRejection;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::App;
use super::error::ApiError;
use crate::error::ValidationError;

const MAX_DEPTH: usize = 100;

/// Extracts a JSON body, or refuses it with an [`ApiError`].
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let too_large = || {
            let message = format!(
                "The request body is over {} bytes; send less, or raise --payload-limit",
                app.payload_limit
            );
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "validation", message)
        };
        // A declared length is judged before any of the body is read.
        if request.body().size_hint().lower() > app.payload_limit as u64 {
            return Err(too_large());
        }
        let received = tokio::select! {
            biased;
            received = Json::<Box<RawValue>>::from_request(request, app) => received,
            () = app.patience.clone().runs_out() => {
                let message = "The request body did not arrive in time; send it again";
                return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
            }
        };
        let Json(json) = received.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => too_large(),
            status => refusal(status, rejection),
        })?;
        if depth(&json) > MAX_DEPTH {
            return Err(ValidationError::Depth(MAX_DEPTH).into());
        }
        parse(&json).map(Self)
    }
}

/// Gives a body, or a body within one, its type. An error names the field at fault.
pub fn parse<T: DeserializeOwned>(json: &RawValue) -> Result<T, ApiError> {
    // The parser would take an array for the fields in their order.
    if !json.get().starts_with('{') {
        return Err(ValidationError::NotAnObject.into());
    }
    // The syntax is known to be right, though the parser blames it for a number out of range.
    let Json(value) = Json::from_bytes(json.get().as_bytes())
        .map_err(|rejection| refusal(StatusCode::UNPROCESSABLE_ENTITY, rejection))?;
    Ok(value)
}

fn refusal(status: StatusCode, rejection: JsonRejection) -> ApiError {
    ApiError::new(status, "validation", rejection.body_text())
}

/// How deeply arrays and objects are nested. The parser's own limit misses the fields it skips.
fn depth(json: &RawValue) -> usize {
    let (mut depth, mut deepest, mut in_string) = (0, 0, false);
    let mut bytes = json.get().bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => {
                depth += 1;
                deepest = deepest.max(depth);
            }
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    deepest
}
