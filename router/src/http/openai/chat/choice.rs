//! The JSON of one choice of a chat: its chunks, and the whole message that they merge into.

use serde::Serialize;
use utoipa::ToSchema;

use crate::generation::Token;
use crate::http::openai::response::FinishReason;
use crate::http::openai::token_name;

pub const ROLE: &str = "assistant";

#[derive(Default, Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    pub message: ChatMessage,
    #[schema(required)]
    logprobs: Option<ChatLogprobs>,
    #[schema(value_type = FinishReason)]
    finish_reason: Option<FinishReason>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct ChatMessage {
    role: &'static str,
    /// `null` if there are only calls.
    #[schema(required)]
    pub content: Option<String>,
    /// The model's thought, if it is reported apart from `content`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ToolCall>,
    /// Takes the place of `tool_calls` if the request had `functions`.
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<FunctionCall>,
}

impl ChatMessage {
    pub fn has_calls(&self) -> bool {
        !self.tool_calls.is_empty() || self.function_call.is_some()
    }

    fn append(&mut self, delta: Delta) {
        if let Some(text) = delta.content.filter(|text| !text.is_empty()) {
            *self.content.get_or_insert_default() += &text;
        }
        if let Some(text) = delta.reasoning_content {
            *self.reasoning_content.get_or_insert_default() += &text;
        }
        for CallDelta { index, call } in delta.tool_calls {
            match self.tool_calls.get_mut(index) {
                Some(started) => started.function.arguments += &call.function.arguments,
                None => self.tool_calls.push(call),
            }
        }
        match (&mut self.function_call, delta.function_call) {
            (Some(started), Some(more)) => started.arguments += &more.arguments,
            (None, first) => self.function_call = first,
            (Some(_), None) => {}
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChunkChoice {
    pub index: usize,
    pub delta: Delta,
    #[schema(required)]
    pub logprobs: Option<ChatLogprobs>,
    #[schema(required)]
    pub finish_reason: Option<FinishReason>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Delta {
    /// In a choice's first chunk only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub tool_calls: Vec<CallDelta>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function_call: Option<FunctionCall>,
}

#[derive(Serialize, ToSchema)]
pub struct CallDelta {
    pub index: usize,
    #[serde(flatten)]
    pub call: ToolCall,
}

/// In a stream, only a call's first piece has its `id` and `name`.
#[derive(Serialize, ToSchema)]
pub struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub r#type: &'static str,
    pub function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
pub struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// JSON, or a piece of it.
    pub arguments: String,
}

#[derive(Default, Serialize, ToSchema)]
pub struct ChatLogprobs {
    pub content: Vec<ChosenLogprob>,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ChosenLogprob {
    #[serde(flatten)]
    token: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

impl ChosenLogprob {
    pub fn new(token: &Token, top_tokens: &[Token]) -> Self {
        Self {
            token: token.into(),
            top_logprobs: top_tokens.iter().map(Into::into).collect(),
        }
    }
}

#[derive(Clone, Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    #[schema(value_type = Option<f32>, required)]
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

impl From<&Token> for TokenLogprob {
    fn from(token: &Token) -> Self {
        Self {
            token: token_name(&token.bytes),
            logprob: token.logprob,
            bytes: token.bytes.clone(),
        }
    }
}

impl FromIterator<ChunkChoice> for ChatChoice {
    fn from_iter<I: IntoIterator<Item = ChunkChoice>>(chunks: I) -> Self {
        let mut whole = Self::default();
        for chunk in chunks {
            (whole.index, whole.finish_reason) = (chunk.index, chunk.finish_reason);
            whole.message.append(chunk.delta);
            if let Some(more) = chunk.logprobs {
                let logprobs = whole.logprobs.get_or_insert_default();
                logprobs.content.extend(more.content);
            }
        }
        whole.message.role = ROLE;
        if !whole.message.has_calls() {
            whole.message.content.get_or_insert_default();
        }
        whole
    }
}
