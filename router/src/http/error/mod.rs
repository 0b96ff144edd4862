//! The error of every handler, which has TGI's shape until [`restate`] gives it its route's.

mod anthropic;
mod detail;
mod openai;
mod style;

use axum::http::header::RETRY_AFTER;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::{RequestError, ValidationError};
pub use anthropic::{AnthropicError, AnthropicErrorObject};
pub use detail::Detail;
pub use openai::{OpenAiError, OpenAiErrorObject};
pub use style::{ErrorStyle, restate};

/// Messages quote the request, so the middle of a longer one is left out. The remedy is at the end.
const MAX_MESSAGE_CHARACTERS: usize = 2000;
const RETRY_AFTER_SECONDS: &str = "1";

/// A response extension that tells the log and the metrics why the request failed.
#[derive(Clone, Copy)]
pub struct Cause {
    /// The `cause` field of the request's log line.
    pub name: &'static str,
    /// The label of `tgi_request_failure`, if the request was refused as invalid or for overload.
    pub refusal: Option<&'static str>,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    #[serde(rename = "error")]
    pub message: String,
    error_type: &'static str,
    #[serde(skip)]
    pub cause: Cause,
    #[serde(skip)]
    pub detail: Option<Box<Detail>>,
}

impl ApiError {
    pub fn new(status: StatusCode, error_type: &'static str, message: impl Into<String>) -> Self {
        let refusal = match (status, error_type) {
            (StatusCode::TOO_MANY_REQUESTS, _) => Some("overloaded"),
            (_, "template_error") => Some("template"),
            (StatusCode::UNPROCESSABLE_ENTITY, _) => Some("validation"),
            _ => None,
        };
        Self {
            status,
            message: shorten(message.into()),
            error_type,
            cause: Cause {
                name: error_type,
                refusal,
            },
            detail: None,
        }
    }

    /// Gives the log a more exact cause than the `error_type`.
    pub fn caused_by(mut self, name: &'static str) -> Self {
        self.cause.name = name;
        self
    }

    pub fn about(mut self, detail: Option<Detail>) -> Self {
        self.detail = detail.map(Box::new);
        self
    }

    /// The error as a stream reports it.
    pub fn in_stream(error: RequestError) -> Self {
        match error {
            RequestError::Incomplete => Self::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "incomplete_generation_stream",
                "Incomplete generation stream",
            ),
            _ => error.into(),
        }
    }
}

fn shorten(message: String) -> String {
    let mut starts = message.char_indices().map(|(start, _)| start);
    let half = MAX_MESSAGE_CHARACTERS / 2;
    match (starts.nth(half), starts.nth_back(half - 1)) {
        (Some(head), Some(tail)) => format!("{}…{}", &message[..head], &message[tail..]),
        _ => message,
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS)
            .then_some([(RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        let extensions = (Extension(self.cause), Extension(self.clone()));
        (self.status, retry, extensions, Json(self)).into_response()
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        let (status, error_type) = match error {
            RequestError::Validation(_) => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
            RequestError::Template(_) => (StatusCode::UNPROCESSABLE_ENTITY, "template_error"),
            RequestError::Tool(_) => (StatusCode::UNPROCESSABLE_ENTITY, "tool_error"),
            RequestError::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            RequestError::Generation(_) => (StatusCode::FAILED_DEPENDENCY, "generation"),
            RequestError::Incomplete => {
                (StatusCode::INTERNAL_SERVER_ERROR, "incomplete_generation")
            }
        };
        let (cause, detail) = match &error {
            RequestError::Validation(reason) => (reason.into(), Detail::of(reason)),
            _ => (error_type, None),
        };
        (Self::new(status, error_type, error.to_string()).caused_by(cause)).about(detail)
    }
}

impl From<ValidationError> for ApiError {
    fn from(error: ValidationError) -> Self {
        RequestError::from(error).into()
    }
}

pub async fn no_such_route(uri: Uri) -> ApiError {
    let mut message = format!("There is no route {}", uri.path());
    if uri.path().starts_with("/v1/responses/") {
        message += "; this server stores no responses, so send the whole history in `input`";
    }
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

pub async fn no_such_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method} requests", uri.path());
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        message,
    )
}
