//! The JSON of `grammar` and `response_format`, which take the same forms.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::text::Grammar;

/// Constrains the output to a regular expression or a JSON Schema.
#[derive(Deserialize, ToSchema)]
pub struct Format {
    #[serde(rename = "type")]
    #[schema(inline)]
    kind: Kind,
    /// The regular expression, or the schema as an object or a string of JSON. With the type
    /// `json_schema` it is `{"schema": …}`.
    value: Option<Value>,
    /// OpenAI's name for `value`.
    json_schema: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Text,
    Regex,
    Json,
    JsonObject,
    JsonSchema,
}

impl Format {
    /// `None` for plain text. The error says why the grammar is not valid.
    pub fn into_grammar(self) -> Result<Option<Grammar>, String> {
        let schema = match (self.kind, self.json_schema.or(self.value)) {
            (Kind::Text, _) => return Ok(None),
            (Kind::Regex, Some(Value::String(regex))) => return Ok(Some(Grammar::Regex(regex))),
            (Kind::Regex, _) => return Err("`value` must be a regular expression".to_owned()),
            (Kind::Json | Kind::JsonObject, Some(schema)) => schema,
            (Kind::Json | Kind::JsonObject, None) => json!({"type": "object"}),
            (Kind::JsonSchema, wrapper) => wrapper
                .and_then(|mut wrapper| wrapper.get_mut("schema").map(Value::take))
                .ok_or("`json_schema` or `value` must have a `schema`")?,
        };
        Ok(Some(Grammar::of_schema(match schema {
            Value::String(text) => serde_json::from_str(&text)
                .map_err(|error| format!("the schema is not JSON: {error}"))?,
            schema => schema,
        })))
    }
}
