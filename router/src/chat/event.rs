//! The output of the chat pipeline.

use crate::generation::{Token, Usage};

/// One choice's events come in this order: any text, then any tool calls, then the end.
pub enum Event {
    /// A token was sampled. The events that it completes follow it; there are none while its text
    /// is held back.
    Token {
        token: Token,
        top_tokens: Vec<Token>,
    },
    /// The message's content grows by this text, which is never empty.
    Text(String),
    ToolCallStart {
        id: String,
        name: String,
    },
    /// The latest call's arguments grow by this fragment of JSON.
    ToolCallArguments(String),
    End {
        reason: FinishReason,
        usage: Usage,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    EosToken,
    StopSequence,
    /// The output reached its limit, or was stopped inside a tool call.
    Length,
    /// The output ends with complete tool calls.
    ToolCalls,
}
