//! The output of the chat pipeline.

use crate::generation::{Token, Usage};

/// One choice's events come in this order: any reasoning, any text, any tool calls, the end.
pub enum Event {
    /// A token was sampled. The events that it completes follow it; there are none while its text
    /// is held back.
    Token {
        token: Token,
        top_tokens: Vec<Token>,
    },
    /// The model's thought grows by this text, which is never empty.
    Reasoning(String),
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
        /// How many of the generated tokens were spent on thoughts.
        reasoning_tokens: usize,
        /// The stop string that was found, with [`FinishReason::StopSequence`].
        stop_sequence: Option<String>,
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
