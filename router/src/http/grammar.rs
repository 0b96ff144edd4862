//! The JSON of `grammar` and `response_format`, which take the same forms.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::error::{ApiError, Detail};
use crate::chat::Conversation;
use crate::error::{RequestError, ValidationError};
use crate::grammar::Grammar;
use crate::json::EmbeddedJson;

/// Constrains the output to a regular expression or a JSON Schema.
#[derive(Deserialize, ToSchema)]
pub struct Format {
    #[serde(rename = "type")]
    #[schema(inline)]
    kind: FormatType,
    /// The regular expression, or the schema as an object or a string of JSON. With the type
    /// `json_schema` it is `{"schema": …}`.
    value: Option<Value>,
    /// OpenAI's name for `value`.
    json_schema: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    Regex,
    Json,
    JsonObject,
    JsonSchema,
}

impl Format {
    /// `None` for plain text.
    pub fn into_grammar(self) -> Result<Option<Grammar>, ValidationError> {
        let invalid = |cause: &str| ValidationError::Grammar(cause.to_owned());
        let schema = match (self.kind, self.json_schema.or(self.value)) {
            (FormatType::Text, _) => return Ok(None),
            (FormatType::Regex, Some(Value::String(regex))) => {
                return Ok(Some(Grammar::Regex(regex)));
            }
            (FormatType::Regex, _) => return Err(invalid("`value` must be a regular expression")),
            (FormatType::Json | FormatType::JsonObject, Some(schema)) => schema,
            (FormatType::Json | FormatType::JsonObject, None) => json!({"type": "object"}),
            (FormatType::JsonSchema, wrapper) => wrapper
                .and_then(|mut wrapper| wrapper.get_mut("schema").map(Value::take))
                .ok_or_else(|| invalid("`json_schema` or `value` must have a `schema`"))?,
        };
        Ok(Some(Grammar::of_schema(match schema {
            Value::String(text) => (EmbeddedJson::default().parse(&text)?)
                .map_err(|error| invalid(&format!("the schema is not JSON: {error}")))?,
            schema => schema,
        })))
    }
}

/// The client's names for the fields from which a chat's one grammar is made.
#[derive(Clone, Copy)]
pub struct GrammarFields {
    tools: &'static str,
    /// This is `None` if the chat has no format.
    format: Option<&'static str>,
}

impl GrammarFields {
    /// For an error that can only be about a chat's `response_format`.
    pub const RESPONSE_FORMAT: Self = Self {
        tools: "tools",
        format: Some("response_format"),
    };

    pub fn new(conversation: &Conversation, tools: &'static str, format: &'static str) -> Self {
        let format = conversation.response_format.is_some().then_some(format);
        Self { tools, format }
    }

    /// Names the field at fault, if the error is about the grammar.
    pub fn blame(self, error: RequestError) -> ApiError {
        let (is_in_tool, complaint) = match &error {
            RequestError::Validation(ValidationError::Grammar(cause)) => {
                (false, format!("is not valid: {cause}"))
            }
            RequestError::Validation(ValidationError::ToolSchema { tool, cause }) => (
                true,
                format!("is not valid: in the parameters of {tool:?}, {cause}"),
            ),
            RequestError::Validation(ValidationError::GrammarsDisabled) => (
                false,
                "is not supported, because the server has --disable-grammar-support".to_owned(),
            ),
            _ => return error.into(),
        };
        let name = self.format.filter(|_| !is_in_tool).unwrap_or(self.tools);
        ApiError::from(error).about(Detail::field(name, &complaint))
    }
}
