//! The JSON of the Responses API's answers.

use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::request::{ReasoningOptions, TextConfig, Truncation};
use super::tool_choice::ResponsesToolChoice;
use super::tools::ResponsesTool;
use crate::http::error::OpenAiErrorObject;
use crate::http::openai::chat::ChosenLogprob;

#[derive(Clone, Serialize, ToSchema)]
pub struct ResponseObject {
    pub id: String,
    pub object: &'static str,
    pub created_at: u64,
    pub model: String,
    pub status: Status,
    #[schema(required)]
    pub error: Option<OpenAiErrorObject>,
    #[schema(required)]
    pub incomplete_details: Option<IncompleteDetails>,
    pub output: Vec<OutputItem>,
    #[schema(required)]
    pub usage: Option<ResponseUsage>,
    #[serde(flatten)]
    pub settings: ResponseSettings,
}

/// What a response repeats of its request.
#[derive(Clone, Serialize, ToSchema)]
pub struct ResponseSettings {
    pub instructions: Option<String>,
    pub max_output_tokens: Option<u32>,
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Box<RawValue>,
    pub parallel_tool_calls: bool,
    pub reasoning: ReasoningOptions,
    /// Always false.
    pub store: bool,
    pub temperature: f32,
    #[schema(value_type = TextConfig)]
    pub text: Box<RawValue>,
    #[schema(value_type = ResponsesToolChoice)]
    pub tool_choice: Box<RawValue>,
    /// Hosted tools are not among them.
    #[schema(value_type = Vec<ResponsesTool>)]
    pub tools: Box<RawValue>,
    pub top_p: f32,
    pub truncation: Truncation,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseStatus)]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    /// Only a response has this status, and only in a stream.
    Failed,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct OutputItem {
    pub id: String,
    pub status: Status,
    #[serde(flatten)]
    #[schema(inline)]
    pub body: ItemBody,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemBody {
    Reasoning {
        /// Always empty: `content` has the whole thought.
        summary: Vec<String>,
        content: Vec<OutputPart>,
        /// The thought again, for clients that send only this back. It is not encrypted.
        #[serde(skip_serializing_if = "Option::is_none")]
        encrypted_content: Option<String>,
    },
    Message {
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: CallHeader,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: CallHeader,
        input: String,
    },
}

#[derive(Clone, Serialize, ToSchema)]
pub struct CallHeader {
    pub call_id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart {
    ReasoningText {
        text: String,
    },
    OutputText {
        text: String,
        /// Always empty.
        annotations: Vec<String>,
        logprobs: Vec<ChosenLogprob>,
    },
}

#[derive(Clone, Serialize, ToSchema)]
pub struct IncompleteDetails {
    pub reason: &'static str,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ResponseUsage {
    pub input_tokens: usize,
    #[schema(inline)]
    pub input_tokens_details: InputTokenCounts,
    pub output_tokens: usize,
    #[schema(inline)]
    pub output_tokens_details: OutputTokenCounts,
    pub total_tokens: usize,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct InputTokenCounts {
    /// How many came from the prefix cache.
    pub cached_tokens: usize,
    /// Always 0: filling the cache costs nothing more.
    pub cache_write_tokens: usize,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct OutputTokenCounts {
    pub reasoning_tokens: usize,
}
