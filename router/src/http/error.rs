//! Every error, on every route, is JSON of one shape.

use axum::Json;
use axum::extract::rejection::JsonRejection;
use axum::extract::{FromRequest, Request};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{RequestError, ValidationError};

#[derive(Serialize)]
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
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        let (status, error_type) = match error {
            RequestError::Validation(_) => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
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

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        let message = match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                "The request body is too large; send less, or raise --payload-limit".to_owned()
            }
            _ => rejection.body_text(),
        };
        Self::new(rejection.status(), "validation", message)
    }
}

/// Extracts a JSON body, or refuses it with an [`ApiError`].
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync + Send> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        Ok(Self(Json::from_request(request, state).await?.0))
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
