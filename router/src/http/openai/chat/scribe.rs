//! Writes one choice of a chat: its content, tool calls and log-probabilities.

use std::mem::take;

use serde::Serialize;
use utoipa::ToSchema;

use crate::generation::{Output, Token};
use crate::http::openai::answer::{Ending, Scribe, is_held_back};
use crate::http::openai::token_name;
use crate::scheduler::FinishReason;
use crate::text::{CallParser, Piece};

/// Mistral's templates accept no other id than nine letters or digits.
const CALL_ID_LENGTH: usize = 9;
const ROLE: &str = "assistant";

#[derive(Default, Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    pub message: ChatMessage,
    #[schema(required)]
    logprobs: Option<ChatLogprobs>,
    #[schema(value_type = Ending)]
    finish_reason: Option<Ending>,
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
    finish_reason: Option<Ending>,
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
    fn from_iter<I: IntoIterator<Item = ChunkChoice>>(parts: I) -> Self {
        let mut whole = Self::default();
        let (mut content, mut calls) = (String::new(), Vec::<ToolCall>::new());
        for part in parts {
            (whole.index, whole.finish_reason) = (part.index, part.finish_reason);
            content.extend(part.delta.content);
            for CallDelta { index, call } in part.delta.tool_calls {
                match calls.get_mut(index) {
                    Some(begun) => begun.function.arguments += &call.function.arguments,
                    None => calls.push(call),
                }
            }
            if let Some(more) = part.logprobs {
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

pub struct ChatScribe {
    index: usize,
    /// Until it has been written.
    role: Option<&'static str>,
    /// Of the tokens since the last part.
    logprobs: Option<ChatLogprobs>,
    parser: Option<CallParser>,
    num_calls: usize,
}

impl ChatScribe {
    pub fn new(index: usize, has_logprobs: bool, parser: Option<CallParser>) -> Self {
        Self {
            index,
            role: Some(ROLE),
            logprobs: has_logprobs.then(ChatLogprobs::default),
            parser,
            num_calls: 0,
        }
    }

    /// A first chunk that has only the role.
    pub fn open(&mut self) -> ChunkChoice {
        self.part(Delta::default(), None)
    }

    fn part(&mut self, mut delta: Delta, finish_reason: Option<Ending>) -> ChunkChoice {
        delta.role = self.role.take();
        // Clients join contents, but a message of calls alone should have none.
        if self.parser.is_none() || (finish_reason.is_some() && self.num_calls == 0) {
            delta.content.get_or_insert_default();
        }
        ChunkChoice {
            index: self.index,
            delta,
            logprobs: self.logprobs.as_mut().map(take),
            finish_reason,
        }
    }

    fn delta(&mut self, pieces: Vec<Piece>) -> Delta {
        let mut delta = Delta::default();
        for piece in pieces {
            match (piece, delta.tool_calls.last_mut()) {
                (Piece::Prose(text), _) => delta.content = Some(text),
                (Piece::Call(name), _) => {
                    self.num_calls += 1;
                    delta
                        .tool_calls
                        .push(self.call_delta(Some(name), String::new()));
                }
                (Piece::Arguments(text), Some(last)) => last.call.function.arguments += &text,
                (Piece::Arguments(text), None) => {
                    delta.tool_calls.push(self.call_delta(None, text))
                }
            }
        }
        delta
    }

    fn call_delta(&self, name: Option<String>, arguments: String) -> CallDelta {
        let new_id = || {
            (0..CALL_ID_LENGTH)
                .map(|_| fastrand::alphanumeric())
                .collect()
        };
        CallDelta {
            index: self.num_calls - 1,
            call: ToolCall {
                id: name.is_some().then(new_id),
                r#type: "function",
                function: FunctionCall { name, arguments },
            },
        }
    }

    fn ending(&self, reason: FinishReason) -> Ending {
        match self.parser.as_ref().map(CallParser::has_whole_calls) {
            // Whatever cut the call short, the client must not take it for whole.
            Some(None) => Ending::Length,
            Some(Some(true)) if reason != FinishReason::Length => Ending::ToolCalls,
            _ => reason.into(),
        }
    }
}

impl Scribe for ChatScribe {
    type Part = ChunkChoice;

    const REPORTS_USAGE: bool = false;

    fn write(&mut self, output: Output) -> Option<ChunkChoice> {
        let token = output.token.as_ref()?;
        if let Some(logprobs) = &mut self.logprobs {
            logprobs.content.push(ChosenLogprob {
                token: token.into(),
                top_logprobs: output.top_tokens.iter().map(Into::into).collect(),
            });
        }
        let is_last = output.summary.is_some();
        let pieces = match &mut self.parser {
            Some(parser) if token.special && parser.is_marker(&token.text) => {
                parser.push(&(output.text + &token.text), is_last)
            }
            Some(parser) => parser.push(&output.text, is_last),
            None if is_held_back(&output) => Vec::new(),
            None => vec![Piece::Prose(output.text)],
        };
        if pieces.is_empty() && !is_last {
            return None;
        }
        let delta = self.delta(pieces);
        let ending = output.summary.map(|summary| self.ending(summary.reason));
        Some(self.part(delta, ending))
    }
}
