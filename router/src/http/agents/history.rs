//! Builds a conversation's messages from an API's items or blocks, and keeps their order.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use utoipa::ToSchema;

use crate::chat::{Message, ToolCall};
use crate::error::ValidationError;
use crate::images::MARK_EDGE;
use crate::telemetry::warn_once;

const ASSISTANT: &str = "assistant";
/// This goes between the texts of one message.
const SEPARATOR: &str = "\n\n";
pub const ASSISTANTS_IMAGE: &str = "an image in an assistant's message";
const SEAL: &str = "shardline:";

/// Consecutive thoughts, texts and calls of the assistant become one message.
#[derive(Default)]
pub struct History(Vec<Message>);

impl History {
    pub fn push_text(&mut self, role: &str, text: String) {
        if role == ASSISTANT {
            return append(&mut self.assistant().content, text);
        }
        self.0.push(Message {
            role: role.to_owned(),
            content: Some(text),
            ..Message::default()
        });
    }

    pub fn push_thought(&mut self, text: String) {
        if !text.is_empty() {
            append(&mut self.assistant().reasoning, text);
        }
    }

    pub fn push_call(&mut self, id: String, name: String, arguments: Value) {
        self.assistant().tool_calls.push(ToolCall {
            id: Some(id),
            name,
            arguments,
        });
    }

    pub fn push_result(&mut self, call_id: String, text: String) {
        self.0.push(Message {
            role: "tool".to_owned(),
            content: Some(text),
            tool_call_id: Some(call_id),
            ..Message::default()
        });
    }

    pub fn into_messages(mut self) -> Vec<Message> {
        // A turn that ended inside its thought has neither text nor calls.
        for message in self.0.iter_mut().filter(|of| of.tool_calls.is_empty()) {
            message.content.get_or_insert_default();
        }
        self.0
    }

    fn assistant(&mut self) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != ASSISTANT) {
            self.0.push(Message {
                role: ASSISTANT.to_owned(),
                ..Message::default()
            });
        }
        self.0.last_mut().expect("there is a message")
    }
}

fn append(whole: &mut Option<String>, text: String) {
    match whole {
        Some(_) if text.is_empty() => {}
        // An image needs no separator, and has none in Chat Completions.
        Some(whole) if whole.ends_with(MARK_EDGE) || text.starts_with(MARK_EDGE) => *whole += &text,
        Some(whole) if !whole.is_empty() => whole.extend([SEPARATOR, &text]),
        _ => *whole = Some(text),
    }
}

/// The text that stands for an image or the like in a tool's result. An agent cannot take a result
/// out of its history, so refusing one would end the session.
pub fn omitted(route: &str, kind: &str) -> String {
    warn_once(format!(
        "{route} replaces each {kind} in a tool's result with a note, \
         because the model reads only text"
    ));
    format!("[The {kind} was omitted, because the model reads only text.]")
}

/// For an image in a tool's result, its mark or else a note, for the same reason.
pub fn or_note(route: &str, mark: Result<String, ValidationError>) -> String {
    mark.unwrap_or_else(|error| {
        if matches!(error, ValidationError::NoVision(_)) {
            return omitted(route, "image");
        }
        warn_once(format!(
            "{route} replaces an image in a tool's result with a note if it cannot be used; \
             the note has the cause"
        ));
        format!("[The image was omitted, because {error}.]")
    })
}

/// The model's image processor alone decides how much of a picture the model sees.
pub fn note_detail(route: &str, detail: Option<&str>) {
    if detail.is_some_and(|detail| detail != "auto") {
        warn_once(format!(
            "{route} ignores an image's `detail`; --mm-processor-kwargs sets the resolution"
        ));
    }
}

/// Wraps a thought for a field that clients send back unread. The server keeps no state and the
/// thought is no secret, so it is not encrypted.
pub fn seal(thought: &str) -> String {
    format!("{SEAL}{thought}")
}

/// Returns `None` for what another server sealed.
pub fn unseal(sealed: &str) -> Option<&str> {
    sealed.strip_prefix(SEAL)
}

/// A string, or a list of parts.
#[derive(ToSchema)]
#[serde(untagged)]
pub enum TextOr<T> {
    Text(String),
    List(Vec<T>),
}

impl<T> TextOr<T> {
    pub fn join<E>(self, text_of: impl FnMut(T) -> Result<String, E>) -> Result<String, E> {
        match self {
            Self::Text(text) => Ok(text),
            Self::List(parts) => {
                let mut whole = None;
                for text in parts.into_iter().map(text_of) {
                    append(&mut whole, text?);
                }
                Ok(whole.unwrap_or_default())
            }
        }
    }
}

/// The error of a derived untagged enum would not say which part is wrong, or why.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrVisitor(PhantomData))
    }
}

struct TextOrVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrVisitor<T> {
    type Value = TextOr<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string or a list")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOr::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, parts: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(parts)).map(TextOr::List)
    }
}
