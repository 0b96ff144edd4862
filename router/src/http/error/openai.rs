//! OpenAI's error objects.

use serde::Serialize;
use utoipa::ToSchema;

use super::ApiError;
use super::detail::{ContextOverflow, Detail};
use super::style::{CHAT, FieldNames};

#[derive(Serialize, ToSchema)]
pub struct OpenAiError {
    pub error: OpenAiErrorObject,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct OpenAiErrorObject {
    pub message: String,
    r#type: &'static str,
    /// The field at fault.
    #[schema(required)]
    param: Option<String>,
    #[schema(required)]
    pub code: Option<&'static str>,
}

impl OpenAiError {
    /// An error after a stream has begun, which is never about a field.
    pub fn in_stream(error: ApiError) -> Self {
        Self::naming(error, CHAT)
    }

    pub(super) fn naming(error: ApiError, names: FieldNames) -> Self {
        const INVALID: &str = "invalid_request_error";
        let (mut message, mut param) = names.translate(&error);
        let (r#type, code) = match (error.detail.as_deref(), error.status.as_u16()) {
            (Some(Detail::Context(overflow)), _) => {
                message = describe(*overflow, names.inputs);
                param = Some(names.inputs.to_owned());
                (INVALID, Some("context_length_exceeded"))
            }
            (Some(Detail::UnknownModel), _) => {
                param = Some("model".to_owned());
                (INVALID, Some("model_not_found"))
            }
            (_, 401) => (INVALID, Some("invalid_api_key")),
            (_, 429) => ("rate_limit_error", Some("rate_limit_exceeded")),
            (_, 424 | 500..) => ("server_error", Some("server_error")),
            _ => (INVALID, None),
        };
        let error = OpenAiErrorObject {
            message,
            r#type,
            param,
            code,
        };
        Self { error }
    }
}

/// LiteLLM recognizes this error by the message's first words, and LangChain by
/// "prompt is too long".
fn describe(overflow: ContextOverflow, field: &str) -> String {
    let (max, prompt) = (overflow.max, overflow.prompt);
    let at_least = if overflow.is_partial { "at least " } else { "" };
    let answer = match overflow.output {
        0 => String::new(),
        output => format!(", and the answer needs at least {output}"),
    };
    format!(
        "This model's maximum context length is {max} tokens. \
         However, the prompt is too long: \
         `{field}` has {at_least}{prompt} tokens{answer}; shorten it"
    )
}
