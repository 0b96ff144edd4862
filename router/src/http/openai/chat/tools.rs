//! The JSON of a chat's tools, and of the choice among them.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::chat;

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes `chat::Tool`")]
pub struct Tool {
    #[schema(pattern = "^function$")]
    r#type: String,
    #[schema(inline)]
    function: Function,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes a part of `chat::Tool`")]
pub struct Function {
    name: String,
    description: Option<String>,
    /// The JSON Schema of the arguments.
    parameters: Option<Value>,
    /// Refuses the request if `parameters` cannot be enforced in full.
    strict: Option<bool>,
}

/// An entry of `functions`, which is a tool without its wrapper.
#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct BareFunction(pub chat::Tool);

impl TryFrom<Map<String, Value>> for BareFunction {
    type Error = <chat::Tool as TryFrom<Map<String, Value>>>::Error;

    fn try_from(function: Map<String, Value>) -> Result<Self, Self::Error> {
        let tool = [("type", "function".into()), ("function", function.into())];
        let tool = Map::from_iter(tool.map(|(key, value)| (key.to_owned(), value)));
        tool.try_into().map(Self)
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string or {\"function\": {\"name\": …}}, or \
                 {\"allowed_tools\": {\"mode\": \"auto\" or \"required\", \"tools\": […]}}"
)]
pub enum ToolChoice {
    /// `auto`, `none`, `required`, or a function's name.
    Word(String),
    Function(FunctionReference),
    /// The form that `function_call` has.
    Name(FunctionName),
    Allowed {
        allowed_tools: AllowedTools,
    },
}

/// The model is shown every tool, but may call only these.
#[derive(Deserialize, ToSchema)]
pub struct AllowedTools {
    #[schema(inline)]
    mode: Mode,
    tools: Vec<FunctionReference>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Auto,
    Required,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionReference {
    function: FunctionName,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionName {
    name: String,
}

impl From<ToolChoice> for chat::ToolChoice {
    fn from(choice: ToolChoice) -> Self {
        match choice {
            ToolChoice::Word(word) => match word.as_str() {
                "none" => Self::None,
                "auto" => Self::Auto,
                "required" => Self::Required,
                _ => Self::Named(word),
            },
            ToolChoice::Function(FunctionReference { function }) | ToolChoice::Name(function) => {
                Self::Named(function.name)
            }
            ToolChoice::Allowed { allowed_tools } => Self::Allowed {
                names: (allowed_tools.tools.into_iter())
                    .map(|tool| tool.function.name)
                    .collect(),
                is_required: allowed_tools.mode == Mode::Required,
            },
        }
    }
}
