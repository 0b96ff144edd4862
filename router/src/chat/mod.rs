//! The chat pipeline, which knows no API's wire format:
//!
//! [`Conversation`] → prompt → tokens → [`Event`]s
//!
//! A chat API in `http` is a request type that makes a `Conversation`, and an encoder that turns
//! the events into its own JSON.

mod budget;
mod conversation;
mod event;
mod expectation;
mod grammar;
mod output;
mod parser;
mod prompt;
mod syntax;
mod template;
#[cfg(test)]
pub mod tests;
mod tools;

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::Stream;

use crate::error::{RequestError, ValidationError};
use crate::generation::{Generator, Parameters, PreparedRequest, Prompt};
use crate::telemetry::request_log::RequestLog;
use crate::text::Overflow;
use budget::ThinkingBudget;
pub use conversation::{Conversation, Effort, Message, ReasoningConfig, ToolCall};
pub use event::{Event, FinishReason};
use expectation::Expectation;
use output::EventSource;
use parser::Parser;
use prompt::{ChatPrompt, Renderer};
use template::Capabilities;
pub use tools::{Tool, ToolChoice, ToolConfig, ToolError};

/// Truncation leaves room for this many new tokens at most, and for a quarter of the context.
const MAX_RESERVED_TOKENS: usize = 4096;

pub struct ChatPipeline {
    generator: Arc<Generator>,
    /// By the templates' names.
    capabilities: HashMap<String, Capabilities>,
    /// Whether a special token's text becomes that token even in a user's message.
    allows_special_tokens: bool,
}

/// A chat that has been rendered, validated and tokenized, but not yet queued.
pub struct PreparedChat {
    pub prompt_characters: usize,
    request: PreparedRequest,
    source: EventSource,
    budget: Option<ThinkingBudget>,
}

impl PreparedChat {
    pub fn prompt_tokens(&self) -> usize {
        self.request.prompt_tokens()
    }
}

impl ChatPipeline {
    pub fn new(generator: Arc<Generator>, allows_special_tokens: bool) -> Self {
        let tokenizer = &generator.tokenizer;
        let analyze = |template| {
            let capabilities = Capabilities::of(&template, tokenizer);
            tracing::debug!(
                "The template {} has {:?}",
                template.name(),
                capabilities.syntax
            );
            (template.name().to_owned(), capabilities)
        };
        let capabilities: HashMap<_, _> = tokenizer.chat_templates.all().map(analyze).collect();
        if let Ok(template) = tokenizer.chat_templates.select(None, true) {
            tracing::info!("Chat      {}", capabilities[template.name()].summary());
        }
        Self {
            generator,
            capabilities,
            allows_special_tokens,
        }
    }

    /// Call this on a worker thread.
    pub fn render(&self, conversation: Conversation) -> Result<ChatPrompt, RequestError> {
        self.render_to_fit(&self.renderer(&conversation)?, None)
    }

    /// Call this on a worker thread. The grammar in `parameters` is replaced by the conversation's.
    pub fn prepare(
        &self,
        mut conversation: Conversation,
        mut parameters: Parameters,
        num_choices: usize,
    ) -> Result<PreparedChat, RequestError> {
        let tokenizer = &self.generator.tokenizer;
        let format = conversation.response_format.take();
        let is_free =
            format.is_none() && (conversation.tools.as_ref()).is_none_or(|of| of.allows_text);
        let reasoning = &mut conversation.reasoning;
        // TGI's clients set the limit for a call or a formatted answer, with no room for a thought.
        if reasoning.is_inline && !is_free && parameters.max_new_tokens.is_some() {
            reasoning.effort = reasoning.effort().or(Some(Effort::None));
        }
        let (tools, reasoning) = (conversation.tools.as_ref(), conversation.reasoning);
        let renderer = self.renderer(&conversation)?;
        let prompt = self.render_to_fit(&renderer, parameters.max_new_tokens)?;
        let capabilities = renderer.capabilities;

        let expectation = Expectation::new(&capabilities.syntax, &prompt, tools, format.as_ref());

        let is_inline = reasoning.is_inline && is_free;
        let (grammar, signatures) = grammar::constrain(&expectation, tools, format, tokenizer)?;
        parameters.grammar = grammar;
        if !parameters.ignore_eos {
            let is_new = |id: &&u32| tokenizer.has_id(**id) && !tokenizer.eos_ids.contains(id);
            (parameters.stop_token_ids)
                .extend(capabilities.syntax.end_of_turn.iter().filter(is_new));
        }
        let budget = (reasoning.budget)
            .or_else(|| capabilities.reasoning.budget(reasoning.effort?))
            .and_then(|budget| ThinkingBudget::new(budget, &expectation, tokenizer));
        let parser = (!is_inline || tools.is_some())
            .then(|| Parser::new(expectation, signatures, is_inline));

        let prompt = Prompt::new(prompt.input, prompt.images);
        Ok(PreparedChat {
            budget: budget.transpose().map_err(ValidationError::from)?,
            prompt_characters: prompt.num_characters(),
            request: self.generator.prepare(&[prompt], num_choices, parameters)?,
            source: EventSource::new(parser, !is_inline),
        })
    }

    /// Queues the chat, and returns a stream for each choice. An item has the events of one token.
    pub async fn start(
        &self,
        chat: PreparedChat,
        log: &Arc<RequestLog>,
    ) -> Result<Vec<impl Stream<Item = Result<Vec<Event>, RequestError>> + use<>>, RequestError>
    {
        let with_budget = |grammar| match &chat.budget {
            Some(budget) => Some(budget.around(grammar)),
            None => grammar,
        };
        let generations = self
            .generator
            .start_with(chat.request, log, with_budget)
            .await?;
        Ok(generations
            .into_iter()
            .map(|of| chat.source.clone().follow(of))
            .collect())
    }

    fn renderer<'a>(
        &'a self,
        conversation: &'a Conversation,
    ) -> Result<Renderer<'a>, RequestError> {
        let tokenizer = &self.generator.tokenizer;
        let name = conversation.variables.get("chat_template");
        let name = name.map(|name| name.as_str().unwrap_or_default());
        let template = (tokenizer
            .chat_templates
            .select(name, conversation.tools.is_some()))
        .map_err(RequestError::Template)?;
        Ok(Renderer {
            conversation,
            tokenizer,
            capabilities: &self.capabilities[template.name()],
            template,
            allows_special_tokens: self.allows_special_tokens,
        })
    }

    fn render_to_fit(
        &self,
        renderer: &Renderer,
        max_new_tokens: Option<u32>,
    ) -> Result<ChatPrompt, RequestError> {
        let render = |messages: &[Message]| {
            let mut prompt = renderer.render(messages).map_err(RequestError::Template)?;
            (prompt.images.iter()).try_for_each(|images| images.expand(&mut prompt.input))?;
            Ok::<_, RequestError>(prompt)
        };
        let Conversation {
            messages,
            truncates,
            ..
        } = renderer.conversation;
        if !truncates {
            return render(messages);
        }
        let limits = &self.generator.limits;
        let most = MAX_RESERVED_TOKENS.min(limits.max_total_tokens / 4);
        let reserved = max_new_tokens.map_or(most, |wanted| most.min(wanted as usize));
        let limit = (limits.max_total_tokens.saturating_sub(reserved)).min(limits.max_input_tokens);
        let fits = |messages: &[Message]| {
            let (input, overflow) = (render(messages)?.input, Overflow::StopAfter(limit));
            let encoded = renderer.tokenizer.encode_prompt(&input, overflow);
            Ok::<_, RequestError>(encoded.map_err(ValidationError::from)?.ids.len() <= limit)
        };
        render(&prompt::truncate(messages, fits)?)
    }
}
