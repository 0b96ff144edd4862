//! Encodes chat events as the Messages API's events, and builds the message that they describe.

use std::mem::take;

use serde_json::value::RawValue;

use super::wire::{
    Answer, BlockDelta, MessageEvent, MessageStop, MessageUsage, OutputBlock, OutputTokenCounts,
    StopReason,
};
use crate::chat::{Event, FinishReason};
use crate::http::agents::{Encoder, new_id, seal};
use crate::http::error::ApiError;

pub struct MessageEncoder {
    /// Its content has the blocks that are closed.
    answer: Answer,
    hides_thoughts: bool,
    /// The open block as it started, and the text or JSON that it has got since.
    open: Option<OutputBlock>,
    text: String,
    num_closed: usize,
    /// The events that have not been returned yet.
    events: Vec<MessageEvent>,
}

impl MessageEncoder {
    pub fn new(model: String, prompt_tokens: usize, hides_thoughts: bool) -> Self {
        Self {
            answer: Answer {
                id: new_id("msg"),
                r#type: "message",
                role: "assistant",
                model,
                content: Vec::new(),
                stop: MessageStop::default(),
                usage: MessageUsage {
                    input_tokens: prompt_tokens,
                    ..MessageUsage::default()
                },
            },
            hides_thoughts,
            open: None,
            text: String::new(),
            num_closed: 0,
            events: Vec::new(),
        }
    }

    fn open(&mut self, block: OutputBlock) {
        self.close();
        self.events.push(MessageEvent::ContentBlockStart {
            index: self.num_closed,
            content_block: block.clone(),
        });
        self.open = Some(block);
    }

    fn send(&mut self, delta: BlockDelta) {
        let index = self.num_closed;
        (self.events).push(MessageEvent::ContentBlockDelta { index, delta });
    }

    fn close(&mut self) {
        let Some(open) = self.open.take() else {
            return;
        };
        let text = take(&mut self.text);
        let block = match open {
            OutputBlock::Text { .. } => Some(OutputBlock::Text { text }),
            OutputBlock::Thinking { .. } => {
                let (signature, thinking) = match self.hides_thoughts {
                    true => (seal(&text), String::new()),
                    false => (seal(""), text),
                };
                self.send(BlockDelta::Signature {
                    signature: signature.clone(),
                });
                Some(OutputBlock::Thinking {
                    thinking,
                    signature,
                })
            }
            // A call that was cut short is left out, since any `input` would pass as complete.
            OutputBlock::ToolUse { id, name, .. } => (RawValue::from_string(text).ok())
                .map(|input| OutputBlock::ToolUse { id, name, input }),
        };
        self.answer.content.extend(block);
        let index = self.num_closed;
        self.events.push(MessageEvent::ContentBlockStop { index });
        self.num_closed += 1;
    }
}

impl Encoder for MessageEncoder {
    type Event = MessageEvent;
    type Answer = Answer;

    fn start(&mut self) -> Vec<MessageEvent> {
        let message = self.answer.clone();
        vec![MessageEvent::MessageStart { message }]
    }

    fn push(&mut self, event: Event) -> Vec<MessageEvent> {
        match event {
            Event::Token { .. } => {}
            Event::Reasoning(thinking) => {
                if !matches!(self.open, Some(OutputBlock::Thinking { .. })) {
                    self.open(OutputBlock::Thinking {
                        thinking: String::new(),
                        signature: String::new(),
                    });
                }
                self.text += &thinking;
                if !self.hides_thoughts {
                    self.send(BlockDelta::Thinking { thinking });
                }
            }
            Event::Text(text) => {
                if !matches!(self.open, Some(OutputBlock::Text { .. })) {
                    self.open(OutputBlock::Text {
                        text: String::new(),
                    });
                }
                self.text += &text;
                self.send(BlockDelta::Text { text });
            }
            Event::ToolCallStart { id, name } => {
                let input = RawValue::from_string("{}".to_owned()).expect("it is JSON");
                self.open(OutputBlock::ToolUse { id, name, input });
            }
            Event::ToolCallArguments(partial_json) => {
                self.text += &partial_json;
                self.send(BlockDelta::InputJson { partial_json });
            }
            Event::End {
                reason,
                usage,
                reasoning_tokens,
                stop_sequence,
            } => {
                self.close();
                let delta = MessageStop {
                    stop_reason: Some(reason.into()),
                    stop_sequence: stop_sequence.filter(|_| reason == FinishReason::StopSequence),
                };
                let usage = MessageUsage {
                    input_tokens: usage.prompt_tokens.saturating_sub(usage.cached_tokens),
                    cache_read_input_tokens: usage.cached_tokens,
                    cache_creation_input_tokens: 0,
                    output_tokens: usage.generated_tokens,
                    output_tokens_details: OutputTokenCounts {
                        thinking_tokens: reasoning_tokens,
                    },
                };
                (self.answer.stop, self.answer.usage) = (delta.clone(), usage);
                self.events.extend([
                    MessageEvent::MessageDelta { delta, usage },
                    MessageEvent::MessageStop,
                ]);
            }
        }
        take(&mut self.events)
    }

    fn fail(&mut self, error: ApiError) -> Vec<MessageEvent> {
        let error = error.into();
        vec![MessageEvent::Error { error }]
    }

    fn into_answer(self) -> Answer {
        self.answer
    }
}

impl From<FinishReason> for StopReason {
    fn from(reason: FinishReason) -> Self {
        match reason {
            FinishReason::EosToken => Self::EndTurn,
            FinishReason::StopSequence => Self::StopSequence,
            FinishReason::Length => Self::MaxTokens,
            FinishReason::ToolCalls => Self::ToolUse,
        }
    }
}
