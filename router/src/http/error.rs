//! Every error, on every route, is JSON of one shape.

use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::observe::Refusal;
use crate::error::{RequestError, ValidationError};

#[derive(Serialize, ToSchema)]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    #[serde(rename = "error")]
    pub message: String,
    error_type: &'static str,
}

impl ApiError {
    pub fn new(status: StatusCode, error_type: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            error_type,
        }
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

    /// Says whether a request was turned away for what it asks, or for want of room.
    pub fn refusal(&self) -> Option<Refusal> {
        let cause = match (self.status, self.error_type) {
            (StatusCode::TOO_MANY_REQUESTS, _) => "overloaded",
            (_, "template_error") => "template",
            (StatusCode::UNPROCESSABLE_ENTITY, _) => "validation",
            _ => return None,
        };
        Some(Refusal(cause))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, self.refusal().map(Extension), Json(self)).into_response()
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
        Self::new(status, error_type, error.to_string())
    }
}

impl From<ValidationError> for ApiError {
    fn from(error: ValidationError) -> Self {
        RequestError::from(error).into()
    }
}

pub async fn no_such_route(uri: Uri) -> ApiError {
    let message = format!("There is no route {}", uri.path());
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
