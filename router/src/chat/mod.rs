//! The chat pipeline, which knows no API's wire format:
//!
//! [`Conversation`] → prompt → tokens → [`Event`]s
//!
//! A chat API in `http` is a request type that makes a `Conversation`, and an encoder that turns
//! the events into its own JSON.

mod conversation;
mod event;
mod output;
mod prompt;
mod tools;

use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};

use crate::error::RequestError;
use crate::generation::{Generation, Generator, Parameters, PreparedRequest, Prompt};
use crate::telemetry::request_log::RequestLog;
pub use conversation::{Conversation, Effort, Message, ReasoningConfig, ToolCall};
pub use event::{Event, FinishReason};
use output::OutputParser;
use prompt::ChatPrompt;
pub use tools::{Tool, ToolChoice, ToolConfig};

pub struct ChatPipeline {
    pub generator: Arc<Generator>,
    /// Whether a special token's text becomes that token even in a user's message.
    pub allows_special_tokens: bool,
}

/// A chat that has been rendered, validated and tokenized, but not yet queued.
pub struct PreparedChat {
    pub prompt_characters: usize,
    request: PreparedRequest,
    parser: OutputParser,
}

impl PreparedChat {
    pub fn prompt_tokens(&self) -> usize {
        self.request.prompt_tokens()
    }
}

impl ChatPipeline {
    /// Call this on a worker thread.
    pub fn render(&self, conversation: Conversation) -> Result<ChatPrompt, RequestError> {
        conversation.into_prompt(&self.generator.tokenizer, self.allows_special_tokens)
    }

    /// Call this on a worker thread. The grammar in `parameters` is replaced by the conversation's.
    pub fn prepare(
        &self,
        mut conversation: Conversation,
        mut parameters: Parameters,
        num_choices: usize,
    ) -> Result<PreparedChat, RequestError> {
        parameters.grammar = conversation.response_format.take();
        let ChatPrompt { input, tools } = self.render(conversation)?;
        let (tool_grammar, tool_parser) = tools.unzip();
        parameters.grammar = tool_grammar.or(parameters.grammar);
        let prompt = Prompt::Text(input);
        Ok(PreparedChat {
            prompt_characters: prompt.num_characters(),
            request: self.generator.prepare(&[prompt], num_choices, parameters)?,
            parser: OutputParser { tool_parser },
        })
    }

    /// Queues the chat, and returns a stream for each choice. An item has the events of one token.
    pub async fn start(
        &self,
        chat: PreparedChat,
        log: &Arc<RequestLog>,
    ) -> Result<Vec<impl Stream<Item = Result<Vec<Event>, RequestError>> + use<>>, RequestError>
    {
        let generations = self.generator.start(chat.request, log).await?;
        let events = |generation: Generation| {
            let mut parser = chat.parser.clone();
            generation
                .into_stream()
                .map_ok(move |output| parser.push(output))
        };
        Ok(generations.into_iter().map(events).collect())
    }
}
