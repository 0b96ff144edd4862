//! The input of the chat pipeline.

use serde_json::{Map, Value};

use super::tools::ToolConfig;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<ToolConfig>,
    /// The client's replacement for the default instruction on how to call a tool.
    pub tool_prompt: Option<String>,
    /// More variables for the template. `chat_template` chooses among the model's templates.
    pub variables: Map<String, Value>,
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
