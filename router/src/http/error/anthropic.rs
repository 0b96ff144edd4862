//! Anthropic's error objects.

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::ApiError;
use super::detail::{ContextOverflow, Detail};
use super::style::MESSAGES;

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum AnthropicError {
    Error { error: AnthropicErrorObject },
}

#[derive(Serialize, ToSchema)]
pub struct AnthropicErrorObject {
    r#type: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    details: Option<Value>,
}

impl From<ApiError> for AnthropicError {
    fn from(error: ApiError) -> Self {
        let error = error.into();
        Self::Error { error }
    }
}

impl From<ApiError> for AnthropicErrorObject {
    fn from(error: ApiError) -> Self {
        let r#type = match error.status.as_u16() {
            401 => "authentication_error",
            404 => "not_found_error",
            408 => "timeout_error",
            413 => "request_too_large",
            429 => "overloaded_error",
            424 | 500.. => "api_error",
            _ => "invalid_request_error",
        };
        let message = match error.detail.as_deref() {
            Some(Detail::Context(overflow)) => describe(*overflow),
            _ => MESSAGES.translate(&error).0,
        };
        // On this code, the SDKs' tool runner goes on without a thread.
        let details =
            matches!(error.detail.as_deref(), Some(Detail::Field { name, .. }) if name == "thread")
                .then(|| json!({"error_code": "thread_unsupported_request"}));
        Self {
            r#type,
            message,
            details,
        }
    }
}

/// Claude Code recognizes this error by its words, and reads the two numbers.
fn describe(overflow: ContextOverflow) -> String {
    let (given, max) = (
        overflow.prompt,
        overflow.max.saturating_sub(overflow.output),
    );
    let note = match overflow.is_partial {
        true => " (it has more, but tokenizing stopped at the limit)",
        false => "",
    };
    format!("prompt is too long: {given} tokens > {max} maximum{note}")
}
