//! The output item that is being written, and the events that open, extend and close it.

use super::custom_input::InputDecoder;
use super::events::ItemEvent;
use super::wire::{CallHeader, ItemBody, OutputItem, OutputPart, Status};
use crate::http::agents::{new_id, seal};
use crate::http::openai::chat::ChosenLogprob;

pub enum ItemKind {
    Reasoning,
    Message,
    FunctionCall(CallHeader),
    CustomToolCall(CallHeader, InputDecoder),
}

pub struct OpenItem {
    pub id: String,
    pub kind: ItemKind,
    /// The thought, the text, the arguments or the input.
    text: String,
    logprobs: Vec<ChosenLogprob>,
}

impl OpenItem {
    pub fn open(kind: ItemKind) -> (Self, Vec<ItemEvent>) {
        let id = new_id(match kind {
            ItemKind::Reasoning => "rs",
            ItemKind::Message => "msg",
            ItemKind::FunctionCall(_) => "fc",
            ItemKind::CustomToolCall(..) => "ctc",
        });
        let open = Self {
            id,
            kind,
            text: String::new(),
            logprobs: Vec::new(),
        };
        let item = open.item(Status::InProgress);
        let mut events = vec![ItemEvent::Added { item }];
        events.extend(open.part().map(|part| ItemEvent::PartAdded {
            content_index: 0,
            part,
        }));
        (open, events)
    }

    /// Only a message keeps the log-probabilities.
    pub fn extend(&mut self, mut delta: String, logprobs: Vec<ChosenLogprob>) -> Option<ItemEvent> {
        if let ItemKind::CustomToolCall(_, decoder) = &mut self.kind {
            delta = decoder.push(&delta);
        }
        if delta.is_empty() {
            return None;
        }
        self.text += &delta;
        let content_index = 0;
        Some(match self.kind {
            ItemKind::Reasoning => ItemEvent::ReasoningDelta {
                content_index,
                delta,
            },
            ItemKind::Message => {
                self.logprobs.extend_from_slice(&logprobs);
                ItemEvent::TextDelta {
                    content_index,
                    delta,
                    logprobs,
                }
            }
            ItemKind::FunctionCall(_) => ItemEvent::ArgumentsDelta { delta },
            ItemKind::CustomToolCall(..) => ItemEvent::InputDelta { delta },
        })
    }

    pub fn close(&self, status: Status) -> (OutputItem, Vec<ItemEvent>) {
        let (content_index, text) = (0, self.text.clone());
        let mut events = vec![match &self.kind {
            ItemKind::Reasoning => ItemEvent::ReasoningDone {
                content_index,
                text,
            },
            ItemKind::Message => ItemEvent::TextDone {
                content_index,
                text,
                logprobs: self.logprobs.clone(),
            },
            ItemKind::FunctionCall(call) => ItemEvent::ArgumentsDone {
                name: call.name.clone(),
                arguments: text,
            },
            ItemKind::CustomToolCall(..) => ItemEvent::InputDone { input: text },
        }];
        events.extend(self.part().map(|part| ItemEvent::PartDone {
            content_index,
            part,
        }));
        let item = self.item(status);
        events.push(ItemEvent::Done { item: item.clone() });
        (item, events)
    }

    /// An item in progress has no part yet, because an event of its own adds that.
    pub fn item(&self, status: Status) -> OutputItem {
        let has_ended = status != Status::InProgress;
        let content = Vec::from_iter(self.part().filter(|_| has_ended));
        let body = match &self.kind {
            ItemKind::Reasoning => ItemBody::Reasoning {
                summary: Vec::new(),
                content,
                encrypted_content: has_ended.then(|| seal(&self.text)),
            },
            ItemKind::Message => ItemBody::Message {
                role: "assistant",
                content,
            },
            ItemKind::FunctionCall(call) => ItemBody::FunctionCall {
                call: call.clone(),
                arguments: self.text.clone(),
            },
            ItemKind::CustomToolCall(call, _) => ItemBody::CustomToolCall {
                call: call.clone(),
                input: self.text.clone(),
            },
        };
        let id = self.id.clone();
        OutputItem { id, status, body }
    }

    fn part(&self) -> Option<OutputPart> {
        match self.kind {
            ItemKind::Reasoning => Some(OutputPart::ReasoningText {
                text: self.text.clone(),
            }),
            ItemKind::Message => Some(OutputPart::OutputText {
                text: self.text.clone(),
                annotations: Vec::new(),
                logprobs: self.logprobs.clone(),
            }),
            ItemKind::FunctionCall(_) | ItemKind::CustomToolCall(..) => None,
        }
    }
}
