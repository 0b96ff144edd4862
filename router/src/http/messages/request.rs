//! The JSON of a Messages request, and the conversation that it stands for.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::content::{InputBlock, Turn, push_system};
use crate::chat::{self, Conversation, Effort, ReasoningConfig, ToolConfig};
use crate::error::{RequestError, ValidationError};
use crate::grammar::Grammar;
use crate::http::agents::{History, TextOr};
use crate::http::openai::CommonParameters;
use crate::http::unknown_fields::log_once;
use crate::images::RequestImages;
use crate::json::whole;

pub const NESTED_FIELDS: &[&str] = &[
    "output_config.effort",
    "output_config.format",
    "thinking.budget_tokens",
    "thinking.display",
    "thinking.type",
    "tools.description",
    "tools.input_schema",
    "tools.name",
    "tools.strict",
    "tools.type",
];

#[derive(ToSchema)]
#[expect(
    dead_code,
    reason = "it only describes the body, whose parts are parsed apart"
)]
#[schema(examples(
    json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}),
    json!({
        "messages": [{"role": "user", "content": "What time is it?"}], "max_tokens": 40,
        "tools": [{"name": "now", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"}, "stream": true,
    }),
))]
pub struct MessagesRequest {
    #[serde(flatten)]
    prompt: MessagesPrompt,
    #[serde(flatten)]
    #[schema(inline)]
    limits: OutputLimits,
    #[serde(flatten)]
    common: CommonParameters,
}

#[derive(Deserialize, ToSchema)]
pub struct OutputLimits {
    /// Lowered to what the prompt leaves of the context.
    #[schema(minimum = 1)]
    pub max_tokens: u32,
    pub stop_sequences: Option<Vec<String>>,
}

/// The fields that make the prompt.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"messages": [{"role": "user", "content": "Hello"}]})))]
pub struct MessagesPrompt {
    /// If the last one is the assistant's, it is continued.
    #[schema(min_items = 1)]
    messages: Vec<Turn>,
    system: Option<TextOr<InputBlock>>,
    tools: Option<Vec<MessagesTool>>,
    tool_choice: Option<MessagesToolChoice>,
    /// Without this the model does not think.
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The earlier name of `output_config.format`.
    output_format: Option<OutputFormat>,
    /// Refused: nothing is stored.
    #[schema(value_type = Option<Object>)]
    thread: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct MessagesTool {
    /// A tool of any type but `custom` is one of Anthropic's own, and is left out.
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    #[schema(value_type = Option<Object>)]
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
struct MessagesToolChoice {
    #[serde(flatten)]
    #[schema(inline)]
    mode: ToolMode,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolMode {
    #[default]
    Auto,
    Any,
    None,
    Tool {
        name: String,
    },
}

#[derive(Deserialize, ToSchema)]
struct Thinking {
    #[schema(inline)]
    r#type: ThinkingMode,
    /// The thought is closed after this many tokens.
    #[serde(default, deserialize_with = "whole")]
    budget_tokens: Option<u32>,
    /// With `omitted`, a thought is only in its block's `signature`.
    display: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Enabled,
    Adaptive,
    Disabled,
    /// The same as `disabled`: a model's notes between its calls are text.
    BetweenTools,
}

#[derive(Default, Deserialize, ToSchema)]
struct OutputConfig {
    /// How much the model thinks, if `thinking` lets it.
    effort: Option<Effort>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputFormat {
    JsonSchema { schema: Value },
}

impl MessagesPrompt {
    pub fn hides_thoughts(&self) -> bool {
        (self.thinking.as_ref()).is_some_and(|of| of.display.as_deref() == Some("omitted"))
    }

    /// The name under which the client gave the format.
    pub fn format_field(&self) -> &'static str {
        match self.output_config {
            Some(OutputConfig {
                format: Some(_), ..
            }) => "output_config.format",
            _ => "output_format",
        }
    }

    pub fn into_conversation(self, images: &RequestImages) -> Result<Conversation, RequestError> {
        if self.thread.is_some() {
            return Err(ValidationError::StoredThread.into());
        }
        if self.messages.is_empty() {
            return Err(ValidationError::NoMessages.into());
        }
        let mut history = History::default();
        if let Some(system) = self.system {
            push_system(system, &mut history, images)?;
        }
        for turn in self.messages {
            turn.push_to(&mut history, images)?;
        }
        let tools = (self.tools.into_iter().flatten()).filter_map(|of| of.convert().transpose());
        let choice = self.tool_choice.unwrap_or_default();
        let parallel = choice.disable_parallel_tool_use != Some(true);
        let tools: Vec<_> = tools.collect::<Result<_, _>>()?;
        if matches!(choice.mode, ToolMode::Any) && tools.is_empty() {
            let cause = "`tool_choice` is `any`, but there are no `tools`";
            return Err(RequestError::Tool(cause.to_owned()));
        }
        let output = self.output_config.unwrap_or_default();
        Ok(Conversation {
            messages: history.into_messages(),
            images: images.loaded()?,
            tools: ToolConfig::new(tools, choice.mode.into(), parallel)
                .map_err(|cause| RequestError::Tool(cause.to_string()))?,
            response_format: (output.format.or(self.output_format))
                .map(|OutputFormat::JsonSchema { schema }| Grammar::of_schema(schema)),
            reasoning: reasoning(self.thinking, output.effort),
            ..Conversation::default()
        })
    }
}

fn reasoning(thinking: Option<Thinking>, effort: Option<Effort>) -> ReasoningConfig {
    let (effort, budget) = match thinking.map(|of| (of.r#type, of.budget_tokens)) {
        Some((ThinkingMode::Enabled | ThinkingMode::Adaptive, budget)) => {
            (effort.unwrap_or(Effort::Medium), budget)
        }
        _ => (Effort::None, None),
    };
    ReasoningConfig {
        effort: Some(effort),
        budget,
        ..ReasoningConfig::default()
    }
}

impl MessagesTool {
    /// Returns `None` for one of Anthropic's own tools, whose schema only its models know.
    fn convert(self) -> Result<Option<chat::Tool>, RequestError> {
        if let Some(kind) = self.r#type.filter(|kind| kind != "custom") {
            log_once(super::PATH, "the tool type", &kind);
            return Ok(None);
        }
        let (Some(name), Some(schema)) = (self.name, self.input_schema) else {
            let cause = "A tool needs a `name` and an `input_schema`";
            return Err(RequestError::Tool(cause.to_owned()));
        };
        let is_strict = self.strict == Some(true);
        let tool = chat::Tool::new(name, self.description, Some(schema), is_strict);
        Ok(Some(tool))
    }
}

impl From<ToolMode> for chat::ToolChoice {
    fn from(mode: ToolMode) -> Self {
        match mode {
            ToolMode::Auto => Self::Auto,
            ToolMode::Any => Self::Required,
            ToolMode::None => Self::None,
            ToolMode::Tool { name } => Self::Named(name),
        }
    }
}
