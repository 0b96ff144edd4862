//! Encodes one choice's chat events as Chat Completions chunks, and merges chunks into a message.

use std::mem::take;

use serde::Serialize;
use utoipa::ToSchema;

use crate::chat::{self, Event};
use crate::generation::{Token, Usage};
use crate::http::openai::response::{ChunkEncoder, FinishReason};
use crate::http::openai::token_name;

const ROLE: &str = "assistant";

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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub tool_calls: Vec<ToolCall>,
}

#[derive(Serialize, ToSchema)]
pub struct ChunkChoice {
    index: usize,
    delta: Delta,
    #[schema(required)]
    logprobs: Option<ChatLogprobs>,
    #[schema(required)]
    finish_reason: Option<FinishReason>,
}

#[derive(Default, Serialize, ToSchema)]
struct Delta {
    /// In a choice's first chunk only.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<CallDelta>,
}

#[derive(Serialize, ToSchema)]
struct CallDelta {
    index: usize,
    #[serde(flatten)]
    call: ToolCall,
}

/// In a stream, only a call's first piece has its `id` and `name`.
#[derive(Serialize, ToSchema)]
pub struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    r#type: &'static str,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON, or a piece of it.
    arguments: String,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<ChosenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct ChosenLogprob {
    #[serde(flatten)]
    token: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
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
        let (mut content, mut calls) = (String::new(), Vec::<ToolCall>::new());
        for chunk in chunks {
            (whole.index, whole.finish_reason) = (chunk.index, chunk.finish_reason);
            content.extend(chunk.delta.content);
            for CallDelta { index, call } in chunk.delta.tool_calls {
                match calls.get_mut(index) {
                    Some(started) => started.function.arguments += &call.function.arguments,
                    None => calls.push(call),
                }
            }
            if let Some(more) = chunk.logprobs {
                whole
                    .logprobs
                    .get_or_insert_default()
                    .content
                    .extend(more.content);
            }
        }
        whole.message = ChatMessage {
            role: ROLE,
            content: Some(content).filter(|content| !content.is_empty() || calls.is_empty()),
            tool_calls: calls,
        };
        whole
    }
}

pub struct ChatEncoder {
    index: usize,
    has_tools: bool,
    /// The first chunk takes this.
    role: Option<&'static str>,
    /// The log-probabilities of the tokens since the last chunk, if the client wants them.
    logprobs: Option<ChatLogprobs>,
    num_calls: usize,
}

impl ChatEncoder {
    pub fn new(index: usize, has_logprobs: bool, has_tools: bool) -> Self {
        Self {
            index,
            has_tools,
            role: Some(ROLE),
            logprobs: has_logprobs.then(ChatLogprobs::default),
            num_calls: 0,
        }
    }

    /// A first chunk that has only the role.
    pub fn role_chunk(&mut self) -> ChunkChoice {
        self.chunk(Delta::default(), None)
    }

    fn chunk(&mut self, mut delta: Delta, finish_reason: Option<FinishReason>) -> ChunkChoice {
        delta.role = self.role.take();
        // Clients concatenate `content`, so it is a string unless the message may be calls alone.
        if !self.has_tools || (finish_reason.is_some() && self.num_calls == 0) {
            delta.content.get_or_insert_default();
        }
        ChunkChoice {
            index: self.index,
            delta,
            logprobs: self.logprobs.as_mut().map(take),
            finish_reason,
        }
    }

    fn call_delta(&self, id: Option<String>, name: Option<String>, arguments: String) -> CallDelta {
        CallDelta {
            index: self.num_calls - 1,
            call: ToolCall {
                id,
                r#type: "function",
                function: FunctionCall { name, arguments },
            },
        }
    }
}

impl ChunkEncoder for ChatEncoder {
    type Input = Vec<Event>;
    type Choice = ChunkChoice;

    const REPORTS_USAGE: bool = false;

    fn encode(&mut self, events: Vec<Event>) -> Option<(ChunkChoice, Option<Usage>)> {
        let (mut delta, mut end) = (Delta::default(), None);
        for event in events {
            match event {
                Event::Token { token, top_tokens } => {
                    // A special token has no text, but in a chat without tools it gets a chunk.
                    if token.special && !self.has_tools {
                        delta.content.get_or_insert_default();
                    }
                    if let Some(logprobs) = &mut self.logprobs {
                        logprobs.content.push(ChosenLogprob {
                            token: (&token).into(),
                            top_logprobs: top_tokens.iter().map(Into::into).collect(),
                        });
                    }
                }
                Event::Text(text) | Event::Reasoning(text) => {
                    *delta.content.get_or_insert_default() += &text
                }
                Event::ToolCallStart { id, name } => {
                    self.num_calls += 1;
                    let call = self.call_delta(Some(id), Some(name), String::new());
                    delta.tool_calls.push(call);
                }
                Event::ToolCallArguments(json) => match delta.tool_calls.last_mut() {
                    Some(last) => last.call.function.arguments += &json,
                    None => delta.tool_calls.push(self.call_delta(None, None, json)),
                },
                Event::End { reason, usage, .. } => end = Some((reason.into(), usage)),
            }
        }
        if delta.content.is_none() && delta.tool_calls.is_empty() && end.is_none() {
            return None;
        }
        let (finish_reason, usage) = end.unzip();
        Some((self.chunk(delta, finish_reason), usage))
    }
}

impl From<chat::FinishReason> for FinishReason {
    fn from(reason: chat::FinishReason) -> Self {
        match reason {
            chat::FinishReason::EosToken | chat::FinishReason::StopSequence => Self::Stop,
            chat::FinishReason::Length => Self::Length,
            chat::FinishReason::ToolCalls => Self::ToolCalls,
        }
    }
}
