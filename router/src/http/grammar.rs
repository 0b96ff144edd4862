//! The JSON of `grammar` and `response_format`, which take the same forms.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::ValidationError;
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
