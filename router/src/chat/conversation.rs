//! The input of the chat pipeline.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::tools::ToolConfig;
use crate::grammar::Grammar;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<ToolConfig>,
    /// The client's replacement for the default instruction on how to call a tool.
    pub tool_prompt: Option<String>,
    /// More variables for the template. `chat_template` chooses among the model's templates.
    pub variables: Map<String, Value>,
    /// Constrains the answer's text. It applies to neither thoughts nor tool calls.
    pub response_format: Option<Grammar>,
    pub reasoning: ReasoningConfig,
    /// Whether to drop the oldest turns of a conversation that is too long for the context.
    pub truncates: bool,
}

#[derive(Clone, Copy, Default)]
pub struct ReasoningConfig {
    /// `None` leaves it to the template whether the model thinks.
    pub effort: Option<Effort>,
    /// The thought is closed after this many tokens.
    pub budget: Option<u32>,
    /// Whether a thought stays in the text with its marks, as TGI's clients expect. It is reported
    /// apart all the same if the answer has to fit a format or be a call.
    pub is_inline: bool,
}

/// OpenAI's `reasoning_effort`, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ToSchema, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    /// The model does not think.
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

#[derive(Default)]
pub struct Message {
    pub role: String,
    pub content: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub name: Option<String>,
    /// In a tool's result, the call that it answers.
    pub tool_call_id: Option<String>,
    pub reasoning: Option<String>,
}

/// A call that the assistant made in an earlier turn.
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// Templates expect an object here. The arguments of a call that was cut short are a string.
    pub arguments: Value,
}
