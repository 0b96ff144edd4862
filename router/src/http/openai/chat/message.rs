//! The JSON of a chat's messages, in every form that clients send them back.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::chat;
use crate::error::ValidationError;
use crate::http::agents::{ASSISTANTS_IMAGE, note_detail, omitted, or_note};
use crate::images::RequestImages;
use crate::json::EmbeddedJson;

#[derive(Deserialize, ToSchema)]
pub struct Message {
    #[schema(example = "user")]
    role: String,
    /// The assistant's message and a tool's result may have none.
    content: Option<Content>,
    /// Stands for `content` if there is none.
    refusal: Option<String>,
    name: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    /// The older form of one call. Its result has the role `function`. One without a name is no call.
    #[schema(inline)]
    function_call: Option<OlderCall>,
    reasoning_content: Option<String>,
    /// Another name for `reasoning_content`. Some clients send both.
    reasoning: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or a list of parts of type `text`"
)]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentPart {
    Text {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    /// The assistant's thought: a string, or `text` parts.
    Thinking {
        #[schema(value_type = Value)]
        thinking: Content,
    },
    /// A text model refuses it, except in a tool's result.
    ImageUrl {
        /// An object with `url`, or the URL itself.
        #[serde(default)]
        image_url: Value,
    },
    /// Refused, except in a tool's result.
    File {},
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    id: Option<String>,
    #[schema(inline)]
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// An object, or a string of JSON.
    arguments: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct OlderCall {
    name: Option<String>,
    arguments: Option<Value>,
}

pub fn convert(
    messages: Vec<Message>,
    images: &RequestImages,
) -> Result<Vec<chat::Message>, ValidationError> {
    let mut embedded = EmbeddedJson::default();
    // The older form has no ids. One made from the position is the same in every later turn.
    let mut function_call_id = None;
    let convert = |(index, mut message): (usize, Message)| {
        if let Some(OlderCall {
            name: Some(name),
            arguments,
        }) = message.function_call.take()
            && !name.is_empty()
        {
            let function = PastFunction { name, arguments };
            function_call_id = Some(format!("call{index:05}"));
            let id = function_call_id.clone();
            (message.tool_calls.get_or_insert_default()).push(PastCall { id, function });
        }
        if message.role == "function" {
            message.role = "tool".to_owned();
            message.tool_call_id = message.tool_call_id.or(function_call_id.take());
        }
        message.convert(&mut embedded, images)
    };
    messages.into_iter().enumerate().map(convert).collect()
}

impl Message {
    fn convert(
        self,
        embedded: &mut EmbeddedJson,
        images: &RequestImages,
    ) -> Result<chat::Message, ValidationError> {
        let calls = self.tool_calls.unwrap_or_default();
        let mut thought = String::new();
        let content = match self.content.or(self.refusal.map(Content::Text)) {
            Some(content) => Some(content.into_text(&self.role, &mut thought, images)?),
            None if !calls.is_empty() => None,
            None if matches!(self.role.as_str(), "assistant" | "tool") => Some(String::new()),
            None => return Err(ValidationError::NoContent),
        };
        let calls = calls.into_iter().map(|call| call.convert(embedded));
        Ok(chat::Message {
            role: self.role,
            content,
            tool_calls: calls.collect::<Result<_, _>>()?,
            name: self.name,
            tool_call_id: self.tool_call_id,
            reasoning: self
                .reasoning_content
                .or(self.reasoning)
                .or((!thought.is_empty()).then_some(thought)),
        })
    }
}

impl Content {
    /// Adds the parts that are thoughts to `thought`, and joins the others.
    fn into_text(
        self,
        role: &str,
        thought: &mut String,
        images: &RequestImages,
    ) -> Result<String, ValidationError> {
        let text_of = |part| {
            let unsupported = match (part, role) {
                (ContentPart::Text { text } | ContentPart::Refusal { refusal: text }, _) => {
                    return Ok(text);
                }
                (ContentPart::Thinking { thinking }, "assistant") => {
                    *thought += &thinking.into_text("", &mut String::new(), images)?;
                    return Ok(String::new());
                }
                (ContentPart::File {}, "tool") => return Ok(omitted(super::PATH, "file")),
                (ContentPart::Thinking { .. }, _) => {
                    "a `thinking` part outside an assistant's message"
                }
                (ContentPart::ImageUrl { .. }, "assistant" | "") => ASSISTANTS_IMAGE,
                (ContentPart::ImageUrl { image_url }, _) => {
                    note_detail(super::PATH, image_url["detail"].as_str());
                    let mark = images.mark(image_url.as_str().or(image_url["url"].as_str()));
                    return if role == "tool" {
                        Ok(or_note(super::PATH, mark))
                    } else {
                        mark
                    };
                }
                (ContentPart::File {}, _) => "a file for a text model",
            };
            Err(ValidationError::Unsupported(unsupported))
        };
        match self {
            Self::Text(text) => Ok(text),
            Self::Parts(parts) => parts.into_iter().map(text_of).collect(),
        }
    }
}

impl PastCall {
    fn convert(self, embedded: &mut EmbeddedJson) -> Result<chat::ToolCall, ValidationError> {
        Ok(chat::ToolCall {
            id: self.id,
            name: self.function.name,
            arguments: match self.function.arguments {
                Some(Value::String(text)) if text.trim().is_empty() => json!({}),
                Some(Value::String(text)) => embedded.parse(&text)?.unwrap_or(text.into()),
                arguments => arguments.unwrap_or(json!({})),
            },
        })
    }
}
