//! The input of the chat pipeline.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::tools::ToolConfig;
use crate::grammar::Grammar;
use crate::images::LoadedImages;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The images whose marks are in the messages' contents.
    pub images: Option<LoadedImages>,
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

impl ReasoningConfig {
    /// A budget of nothing turns thinking off, and any other turns it on.
    pub fn effort(self) -> Option<Effort> {
        match self.budget {
            Some(0) => Some(Effort::None),
            Some(_) => self.effort.or(Some(Effort::High)),
            None => self.effort,
        }
    }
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

#[derive(Clone, Default, PartialEq)]
pub struct Message {
    pub role: String,
    pub content: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub name: Option<String>,
    /// In a tool's result, the call that it answers.
    pub tool_call_id: Option<String>,
    pub reasoning: Option<String>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self {
            role: role.to_owned(),
            content: Some(content.to_owned()),
            ..Self::default()
        }
    }

    pub fn text(&self) -> &str {
        self.content.as_deref().unwrap_or_default()
    }

    pub fn is_system(&self) -> bool {
        self.role == "system" || self.role == "developer"
    }

    /// Adds a paragraph to the content.
    pub fn append(&mut self, text: &str) {
        let content = self.content.get_or_insert_default();
        if !content.is_empty() && !text.is_empty() {
            content.push_str("\n\n");
        }
        content.push_str(text);
    }
}

/// A call that the assistant made in an earlier turn.
#[derive(Clone, PartialEq)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// Templates expect an object here. The arguments of a call that was cut short are a string.
    pub arguments: Value,
}
