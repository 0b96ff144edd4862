//! The items of a Responses request's `input`, and the messages that they stand for.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::custom_input::ARGUMENT;
use super::tools::flat_name;
use crate::chat::Message;
use crate::error::ValidationError;
use crate::http::agents::{
    ASSISTANTS_IMAGE, History, TextOr, note_detail, omitted, or_note, unseal,
};
use crate::images::RequestImages;
use crate::json::EmbeddedJson;
use crate::telemetry::warn_once;

/// An item whose `type` may be left out, if it is a message.
#[derive(Deserialize, ToSchema)]
#[serde(try_from = "Map<String, Value>")]
pub struct AnyItem(InputItem);

impl TryFrom<Map<String, Value>> for AnyItem {
    type Error = serde_json::Error;

    fn try_from(mut item: Map<String, Value>) -> serde_json::Result<Self> {
        if item.get("type").is_none_or(Value::is_null) {
            let is_reference = item.contains_key("id") && !item.contains_key("role");
            let kind = if is_reference {
                "item_reference"
            } else {
                "message"
            };
            item.insert("type".to_owned(), kind.into());
        }
        serde_json::from_value(item.into()).map(Self)
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputItem {
    Message(InputMessage),
    /// The thought is the first of these fields that has one.
    Reasoning {
        content: Option<Vec<InputPart>>,
        encrypted_content: Option<String>,
        summary: Option<Vec<InputPart>>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    FunctionCallOutput(CallOutput),
    CustomToolCallOutput(CallOutput),
    /// Left out, like the hosted tools themselves, and so are the other hosted tools' items.
    #[serde(
        alias = "code_interpreter_call",
        alias = "file_search_call",
        alias = "image_generation_call",
        alias = "mcp_approval_request",
        alias = "mcp_approval_response",
        alias = "mcp_call",
        alias = "mcp_list_tools",
        alias = "tool_search_call",
        alias = "tool_search_output"
    )]
    WebSearchCall {},
    /// Refused: nothing is stored.
    ItemReference {},
}

#[derive(Deserialize, ToSchema)]
struct InputMessage {
    #[schema(inline)]
    role: Role,
    /// Only the assistant's message may have none.
    content: Option<TextOr<InputPart>>,
    /// If the last item is the assistant's, and `incomplete` or `in_progress`, it is continued.
    status: Option<String>,
}

#[derive(Deserialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
enum Role {
    User,
    Assistant,
    System,
    Developer,
}

#[derive(Deserialize, ToSchema)]
struct CallOutput {
    call_id: String,
    output: TextOr<InputPart>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputPart {
    InputText {
        text: String,
    },
    #[serde(alias = "text")]
    OutputText {
        text: String,
    },
    ReasoningText {
        text: String,
    },
    SummaryText {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    /// A text model refuses it, except in a tool's result.
    InputImage {
        image_url: Option<String>,
        detail: Option<String>,
    },
    /// Refused, like the next, except in a tool's result.
    InputFile {},
    InputAudio {},
}

/// Whether the last item is a message that the model is to go on with.
pub fn is_unfinished(input: &TextOr<AnyItem>) -> bool {
    let TextOr::List(items) = input else {
        return false;
    };
    matches!(
        items.last(),
        Some(AnyItem(InputItem::Message(InputMessage { status: Some(status), .. })))
            if status == "incomplete" || status == "in_progress"
    )
}

pub fn into_messages(
    instructions: Option<String>,
    input: TextOr<AnyItem>,
    images: &RequestImages,
) -> Result<Vec<Message>, ValidationError> {
    let (mut history, mut embedded) = (History::default(), EmbeddedJson::default());
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        history.push_text("system", text);
    }
    match input {
        TextOr::Text(text) => history.push_text("user", text),
        TextOr::List(items) => {
            for AnyItem(item) in items {
                item.push_to(&mut history, &mut embedded, images)?;
            }
        }
    }
    Some(history.into_messages())
        .filter(|messages| !messages.is_empty())
        .ok_or(ValidationError::EmptyInput)
}

impl InputItem {
    fn push_to(
        self,
        history: &mut History,
        embedded: &mut EmbeddedJson,
        images: &RequestImages,
    ) -> Result<(), ValidationError> {
        match self {
            Self::Message(InputMessage { role, content, .. }) => {
                let content = match (content, &role) {
                    (Some(content), _) => content,
                    (None, Role::Assistant) => TextOr::Text(String::new()),
                    (None, _) => return Err(ValidationError::Missing("`content` in each message")),
                };
                let text = match role {
                    Role::Assistant => content.join(InputPart::into_text)?,
                    _ => content.join(|part| part.into_input(images))?,
                };
                history.push_text(role.into(), text);
            }
            Self::Reasoning {
                content,
                encrypted_content,
                summary,
            } => {
                let join = |parts: Option<_>| {
                    TextOr::List(parts.unwrap_or_default()).join(InputPart::into_text)
                };
                let sealed = encrypted_content.as_deref().and_then(unseal);
                let sealed = sealed.unwrap_or_default().to_owned();
                let mut texts = [join(content)?, sealed, join(summary)?].into_iter();
                history.push_thought(texts.find(|text| !text.is_empty()).unwrap_or_default());
            }
            Self::FunctionCall {
                call_id,
                name,
                namespace,
                arguments,
            } => {
                let arguments = match arguments.as_str() {
                    "" => json!({}),
                    json => embedded.parse(json)?.unwrap_or(arguments.into()),
                };
                history.push_call(call_id, flat_name(namespace.as_deref(), &name), arguments);
            }
            Self::CustomToolCall {
                call_id,
                name,
                namespace,
                input,
            } => {
                let name = flat_name(namespace.as_deref(), &name);
                history.push_call(call_id, name, json!({ARGUMENT: input}));
            }
            Self::FunctionCallOutput(result) | Self::CustomToolCallOutput(result) => {
                let text = result.output.join(|part| part.into_result(images))?;
                history.push_result(result.call_id, text);
            }
            Self::WebSearchCall {} => warn_once(format!(
                "{} leaves the items of hosted tools, such as web_search_call, out of the prompt",
                super::PATH
            )),
            Self::ItemReference {} => return Err(ValidationError::ItemReference),
        }
        Ok(())
    }
}

impl InputPart {
    fn into_result(self, images: &RequestImages) -> Result<String, ValidationError> {
        match self {
            Self::InputImage { .. } => Ok(or_note(super::PATH, self.into_input(images))),
            Self::InputFile {} => Ok(omitted(super::PATH, "file")),
            Self::InputAudio {} => Ok(omitted(super::PATH, "recording")),
            part => part.into_text(),
        }
    }

    fn into_input(self, images: &RequestImages) -> Result<String, ValidationError> {
        let Self::InputImage { image_url, detail } = self else {
            return self.into_text();
        };
        note_detail(super::PATH, detail.as_deref());
        images.mark(image_url.as_deref())
    }

    fn into_text(self) -> Result<String, ValidationError> {
        match self {
            Self::InputText { text }
            | Self::OutputText { text }
            | Self::ReasoningText { text }
            | Self::SummaryText { text }
            | Self::Refusal { refusal: text } => Ok(text),
            Self::InputImage { .. } => Err(ValidationError::Unsupported(ASSISTANTS_IMAGE)),
            Self::InputFile {} | Self::InputAudio {} => Err(ValidationError::Unsupported(
                "a file or audio for a text model",
            )),
        }
    }
}
