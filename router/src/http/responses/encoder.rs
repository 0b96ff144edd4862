//! Encodes chat events as the Responses API's events, and builds the response that they describe.

use std::mem::take;
use std::time::{SystemTime, UNIX_EPOCH};

use super::custom_input::InputDecoder;
use super::events::{ItemEvent, NumberedEvent, ResponseEvent, Stage};
use super::item::{ItemKind, OpenItem};
use super::tools::Origins;
use super::wire::{
    CallHeader, IncompleteDetails, InputTokenCounts, OutputTokenCounts, ResponseObject,
    ResponseSettings, ResponseUsage, Status,
};
use crate::chat::{Event, FinishReason};
use crate::generation::{Token, Usage};
use crate::http::agents::{Encoder, new_id};
use crate::http::error::{ApiError, OpenAiError};
use crate::http::openai::chat::ChosenLogprob;

pub struct OutputOptions {
    pub origins: Origins,
    pub has_logprobs: bool,
}

pub struct ResponseEncoder {
    /// Its output has the items that are closed.
    response: ResponseObject,
    options: OutputOptions,
    open: Option<OpenItem>,
    /// The tokens since the last delta and their alternatives, if the client wants logprobs.
    tokens: Vec<(Token, Vec<Token>)>,
    /// The events that have not been returned yet.
    events: Vec<NumberedEvent>,
    num_events: usize,
}

impl ResponseEncoder {
    pub fn new(model: String, settings: ResponseSettings, options: OutputOptions) -> Self {
        let age = SystemTime::now().duration_since(UNIX_EPOCH);
        Self {
            response: ResponseObject {
                id: new_id("resp"),
                object: "response",
                created_at: age.unwrap_or_default().as_secs(),
                model,
                status: Status::InProgress,
                error: None,
                incomplete_details: None,
                output: Vec::new(),
                usage: None,
                settings,
            },
            options,
            open: None,
            tokens: Vec::new(),
            events: Vec::new(),
            num_events: 0,
        }
    }

    fn send(&mut self, event: ResponseEvent) {
        self.events.push(NumberedEvent {
            event,
            sequence_number: self.num_events,
        });
        self.num_events += 1;
    }

    fn send_response(&mut self, r#type: Stage) {
        let response = Box::new(self.response.clone());
        self.send(ResponseEvent::Response { r#type, response });
    }

    fn send_changes(&mut self, item_id: &str, changes: impl IntoIterator<Item = ItemEvent>) {
        for change in changes {
            self.send(ResponseEvent::Item {
                change,
                item_id: item_id.to_owned(),
                output_index: self.response.output.len(),
            });
        }
    }

    fn open_kind(&self) -> Option<&ItemKind> {
        self.open.as_ref().map(|item| &item.kind)
    }

    fn open(&mut self, kind: ItemKind) {
        self.close(Status::Completed);
        let (item, changes) = OpenItem::open(kind);
        self.send_changes(&item.id, changes);
        self.open = Some(item);
    }

    fn open_call(&mut self, call_id: String, name: String) {
        let origin = self.options.origins.get(&name);
        let call = CallHeader {
            call_id,
            name: origin.map_or(name, |origin| origin.name.clone()),
            namespace: origin.and_then(|origin| origin.namespace.clone()),
        };
        self.open(match origin.is_some_and(|origin| origin.is_custom) {
            true => ItemKind::CustomToolCall(call, InputDecoder::default()),
            false => ItemKind::FunctionCall(call),
        });
    }

    fn extend(&mut self, delta: String) {
        if let Some(mut item) = self.open.take() {
            let logprobs =
                (self.tokens.drain(..)).map(|(token, top)| ChosenLogprob::new(&token, &top));
            let change = item.extend(delta, logprobs.collect());
            self.send_changes(&item.id, change);
            self.open = Some(item);
        }
    }

    /// The tokens of a thought's closing mark give no delta, and are no part of the text after it.
    fn drop_tokens_before(&mut self, text: &str) {
        let said: String = self
            .tokens
            .iter()
            .map(|(token, _)| token.text.as_str())
            .collect();
        // `start` and `end` are byte offsets in `said`. A token stays if it ends past the start of
        // the text. So does one at the start that has no text, since it begins the first character.
        let (start, mut end) = (said.rfind(text).unwrap_or(0), 0);
        self.tokens.retain(|(token, _)| {
            end += token.text.len();
            end > start || (end == start && token.text.is_empty())
        });
    }

    fn close(&mut self, status: Status) {
        if let Some(open) = self.open.take() {
            let (item, changes) = open.close(status);
            self.send_changes(&open.id, changes);
            self.response.output.push(item);
        }
    }

    fn end(&mut self, reason: FinishReason) {
        let (status, stage) = match reason {
            FinishReason::Length => (Status::Incomplete, Stage::Incomplete),
            _ => (Status::Completed, Stage::Completed),
        };
        if status == Status::Incomplete {
            let reason = "max_output_tokens";
            self.response.incomplete_details = Some(IncompleteDetails { reason });
        } else if matches!(self.open_kind(), None | Some(ItemKind::Reasoning)) {
            // Clients look for a message or a call, so an empty answer is an empty message.
            self.open(ItemKind::Message);
        }
        self.close(status);
        self.response.status = status;
        self.send_response(stage);
    }
}

impl Encoder for ResponseEncoder {
    type Event = NumberedEvent;
    type Answer = ResponseObject;

    fn start(&mut self) -> Vec<NumberedEvent> {
        self.send_response(Stage::Created);
        self.send_response(Stage::InProgress);
        take(&mut self.events)
    }

    fn push(&mut self, event: Event) -> Vec<NumberedEvent> {
        match event {
            Event::Token { token, top_tokens } => {
                if self.options.has_logprobs && !token.special {
                    self.tokens.push((token, top_tokens));
                }
            }
            Event::Reasoning(text) => {
                if !matches!(self.open_kind(), Some(ItemKind::Reasoning)) {
                    self.open(ItemKind::Reasoning);
                }
                self.extend(text);
            }
            Event::Text(text) => {
                if matches!(self.open_kind(), Some(ItemKind::Reasoning)) {
                    self.drop_tokens_before(&text);
                }
                if !matches!(self.open_kind(), Some(ItemKind::Message)) {
                    self.open(ItemKind::Message);
                }
                self.extend(text);
            }
            Event::ToolCallStart { id, name } => self.open_call(id, name),
            Event::ToolCallArguments(json) => self.extend(json),
            Event::End {
                reason,
                usage,
                reasoning_tokens,
                ..
            } => {
                self.response.usage = Some(token_counts(usage, reasoning_tokens));
                self.end(reason);
            }
        }
        take(&mut self.events)
    }

    fn fail(&mut self, error: ApiError) -> Vec<NumberedEvent> {
        let OpenAiError { error } = OpenAiError::in_stream(error);
        self.send(ResponseEvent::Error {
            r#type: "error",
            code: error.code,
            message: error.message.clone(),
            error: error.clone(),
        });
        // The open item gets no `done` event, on which Codex would run a call.
        let unfinished = self.open.take().map(|open| open.item(Status::Incomplete));
        self.response.output.extend(unfinished);
        (self.response.status, self.response.error) = (Status::Failed, Some(error));
        self.send_response(Stage::Failed);
        take(&mut self.events)
    }

    fn into_answer(self) -> ResponseObject {
        self.response
    }
}

fn token_counts(usage: Usage, reasoning_tokens: usize) -> ResponseUsage {
    ResponseUsage {
        input_tokens: usage.prompt_tokens,
        input_tokens_details: InputTokenCounts {
            cached_tokens: usage.cached_tokens,
            cache_write_tokens: 0,
        },
        output_tokens: usage.generated_tokens,
        output_tokens_details: OutputTokenCounts { reasoning_tokens },
        total_tokens: usage.prompt_tokens + usage.generated_tokens,
    }
}
