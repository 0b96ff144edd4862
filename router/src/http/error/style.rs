//! Restates an [`ApiError`], which has TGI's shape, in the shape of its route's API.
//!
//! Handlers and extractors know nothing of this: a layer rewrites their responses.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use text_generation_common::ApiDialect;

use super::{AnthropicError, ApiError, Detail, OpenAiError};

/// What an API calls the fields that validation knows by their native names.
#[derive(Clone, Copy, PartialEq)]
pub struct FieldNames {
    pub(super) inputs: &'static str,
    top_n_tokens: &'static str,
    stop: &'static str,
}

pub(super) const CHAT: FieldNames = FieldNames {
    inputs: "messages",
    top_n_tokens: "top_logprobs",
    stop: "stop",
};
const COMPLETIONS: FieldNames = FieldNames {
    inputs: "prompt",
    top_n_tokens: "logprobs",
    ..CHAT
};
const RESPONSES: FieldNames = FieldNames {
    inputs: "input",
    ..CHAT
};
pub(super) const MESSAGES: FieldNames = FieldNames {
    stop: "stop_sequences",
    ..CHAT
};

/// Anthropic's own status for an overloaded server.
const OVERLOADED: StatusCode = match StatusCode::from_u16(529) {
    Ok(status) => status,
    Err(_) => unreachable!(),
};

#[derive(Clone, Copy, PartialEq)]
pub enum ErrorStyle {
    Tgi,
    OpenAi(FieldNames),
    Anthropic,
}

impl ErrorStyle {
    /// The path need not be that of a route.
    pub fn of(path: &str, dialect: ApiDialect) -> Self {
        let path = if path == "/v2/rerank" {
            "/v1/rerank"
        } else {
            path
        };
        let api = (path.strip_prefix("/v1/")).and_then(|rest| rest.split('/').next());
        match (api, dialect) {
            (Some("messages"), _) => Self::Anthropic,
            (Some("responses" | "embeddings" | "rerank"), _) => Self::OpenAi(RESPONSES),
            (None, _) | (_, ApiDialect::Tgi) => Self::Tgi,
            (Some("completions"), _) => Self::OpenAi(COMPLETIONS),
            (Some(_), _) => Self::OpenAi(CHAT),
        }
    }

    /// The status of an error that has `native` in TGI's API.
    pub fn status(self, native: StatusCode) -> StatusCode {
        match (self, native) {
            (Self::Tgi, _) => native,
            (_, StatusCode::UNPROCESSABLE_ENTITY) => StatusCode::BAD_REQUEST,
            (_, StatusCode::FAILED_DEPENDENCY) => StatusCode::INTERNAL_SERVER_ERROR,
            (Self::Anthropic, StatusCode::TOO_MANY_REQUESTS) => OVERLOADED,
            _ => native,
        }
    }
}

/// The response keeps its headers, and the cause that the log and the metrics read.
pub async fn restate(State(dialect): State<ApiDialect>, request: Request, next: Next) -> Response {
    let style = ErrorStyle::of(request.uri().path(), dialect);
    let mut response = next.run(request).await;
    let error = response.extensions_mut().remove::<ApiError>();
    let Some(mut error) = error.filter(|_| style != ErrorStyle::Tgi) else {
        return response;
    };
    if matches!(error.detail.as_deref(), Some(Detail::UnknownModel)) {
        error.status = StatusCode::NOT_FOUND;
    }
    *response.status_mut() = style.status(error.status);
    response.headers_mut().remove(CONTENT_LENGTH);
    let restated = match style {
        ErrorStyle::OpenAi(names) => Json(OpenAiError::naming(error, names)).into_response(),
        _ => Json(AnthropicError::from(error)).into_response(),
    };
    response.map(|_| restated.into_body())
}

impl FieldNames {
    /// Returns the error's message and the field at fault, in these names.
    pub(super) fn translate(self, error: &ApiError) -> (String, Option<String>) {
        let Some(Detail::Field { name, complaint }) = error.detail.as_deref() else {
            return (error.message.clone(), None);
        };
        let name = match name.as_str() {
            "inputs" => self.inputs,
            "top_n_tokens" => self.top_n_tokens,
            "stop" => self.stop,
            other => other,
        };
        (format!("`{name}` {complaint}"), Some(name.to_owned()))
    }
}
