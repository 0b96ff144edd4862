//! The JSON of the Messages API's answers and events.

use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::http::error::AnthropicErrorObject;

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = MessagesAnswer)]
pub struct Answer {
    pub id: String,
    pub r#type: &'static str,
    pub role: &'static str,
    pub model: String,
    pub content: Vec<OutputBlock>,
    #[serde(flatten)]
    pub stop: MessageStop,
    pub usage: MessageUsage,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputBlock {
    Thinking {
        thinking: String,
        /// It proves nothing, but clients send a thought back only if it has one.
        signature: String,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        #[schema(value_type = Object)]
        input: Box<RawValue>,
    },
}

#[derive(Clone, Default, Serialize, ToSchema)]
pub struct MessageStop {
    #[schema(required)]
    pub stop_reason: Option<StopReason>,
    #[schema(required)]
    pub stop_sequence: Option<String>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    EndTurn,
    MaxTokens,
    StopSequence,
    ToolUse,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct MessageUsage {
    /// The prompt's tokens that did not come from the prefix cache.
    pub input_tokens: usize,
    pub cache_read_input_tokens: usize,
    /// Always 0: filling the cache costs nothing more.
    pub cache_creation_input_tokens: usize,
    pub output_tokens: usize,
    #[schema(inline)]
    pub output_tokens_details: OutputTokenCounts,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct OutputTokenCounts {
    pub thinking_tokens: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MessageEvent {
    /// Its usage has the whole prompt in `input_tokens`, because the cache is yet to be searched.
    MessageStart {
        message: Answer,
    },
    ContentBlockStart {
        index: usize,
        content_block: OutputBlock,
    },
    ContentBlockDelta {
        index: usize,
        delta: BlockDelta,
    },
    ContentBlockStop {
        index: usize,
    },
    MessageDelta {
        delta: MessageStop,
        usage: MessageUsage,
    },
    MessageStop,
    Error {
        error: AnthropicErrorObject,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum BlockDelta {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "signature_delta")]
    Signature { signature: String },
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: String },
}

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    pub input_tokens: usize,
}
