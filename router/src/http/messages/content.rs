//! The messages of a Messages request, and their content blocks.

use std::mem::take;

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::document::{Document, SearchResult};
use crate::error::ValidationError;
use crate::http::agents::{ASSISTANTS_IMAGE, History, TextOr, omitted, or_note, unseal};
use crate::http::unknown_fields::log_once;
use crate::images::RequestImages;
use crate::telemetry::warn_once;

/// Claude Code opens its system text with such a line. It differs from request to request, so no
/// prompt that had it would hit the prefix cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, ToSchema)]
pub struct Turn {
    #[schema(inline)]
    role: Role,
    content: TextOr<InputBlock>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Role {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum InputBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        signature: Option<String>,
    },
    /// Left out: only Anthropic can read it.
    RedactedThinking {},
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<TextOr<ResultBlock>>,
        /// Puts `Error: ` before the content.
        is_error: Option<bool>,
    },
    /// Left out, like Anthropic's own tools themselves, and so are their results.
    #[serde(
        alias = "bash_code_execution_tool_result",
        alias = "code_execution_tool_result",
        alias = "mcp_tool_result",
        alias = "mcp_tool_use",
        alias = "text_editor_code_execution_tool_result",
        alias = "tool_search_tool_result",
        alias = "web_fetch_tool_result",
        alias = "web_search_tool_result"
    )]
    ServerToolUse {},
    /// A text model refuses it.
    Image(ImageBlock),
    /// Refused unless it is plain text.
    Document(Document),
    SearchResult(SearchResult),
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResultBlock {
    Text {
        text: String,
    },
    /// What a search for tools has found. The model reads the name.
    ToolReference {
        tool_name: String,
    },
    /// A text model reads a note that it was omitted, as any does for a document that is not text.
    Image(ImageBlock),
    Document(Document),
    SearchResult(SearchResult),
}

#[derive(Deserialize, ToSchema)]
pub struct ImageBlock {
    /// An object of type `base64` with `data`, or of type `url` with `url`.
    #[serde(default)]
    source: Value,
}

impl ImageBlock {
    fn mark(&self, images: &RequestImages) -> Result<String, ValidationError> {
        let data = (self.source["data"].as_str()).map(|data| format!("data:;base64,{data}"));
        images.mark(data.as_deref().or(self.source["url"].as_str()))
    }
}

const NO_PDF: ValidationError = ValidationError::Unsupported("a PDF for a text model");

impl Turn {
    pub fn push_to(
        self,
        history: &mut History,
        images: &RequestImages,
    ) -> Result<(), ValidationError> {
        match (self.role, self.content) {
            (Role::System, content) => push_system(content, history, images)?,
            (Role::User, TextOr::Text(text)) => history.push_text("user", text),
            (Role::User, TextOr::List(blocks)) => push_user(blocks, history, images)?,
            (Role::Assistant, TextOr::Text(text)) => history.push_text("assistant", text),
            (Role::Assistant, TextOr::List(blocks)) => push_assistant(blocks, history, images)?,
        }
        Ok(())
    }
}

pub fn push_system(
    content: TextOr<InputBlock>,
    history: &mut History,
    images: &RequestImages,
) -> Result<(), ValidationError> {
    let text = match content {
        TextOr::Text(text) => without_billing_line(text),
        blocks => blocks.join(|block| block.into_text(images).map(without_billing_line))?,
    };
    if !text.is_empty() {
        history.push_text("system", text);
    }
    Ok(())
}

fn without_billing_line(text: String) -> String {
    if !text.starts_with(BILLING_LINE) {
        return text;
    }
    let rest = text.split_once('\n').map_or("", |(_, rest)| rest);
    rest.trim_start_matches('\n').to_owned()
}

/// Each result is a message, and so is each run of the other blocks.
fn push_user(
    blocks: Vec<InputBlock>,
    history: &mut History,
    images: &RequestImages,
) -> Result<(), ValidationError> {
    let push_run = |run, history: &mut History| {
        let text = TextOr::List(run).join(|block: InputBlock| block.into_text(images));
        text.map(|text| history.push_text("user", text))
    };
    let (mut run, is_empty) = (Vec::new(), blocks.is_empty());
    for block in blocks {
        let InputBlock::ToolResult {
            tool_use_id,
            content,
            is_error,
        } = block
        else {
            run.push(block);
            continue;
        };
        if !run.is_empty() {
            push_run(take(&mut run), history)?;
        }
        let mut text = content.map_or(Ok(String::new()), |of| result_text(of, images))?;
        // Templates have no field for this, so the model has to read it in the text.
        if is_error == Some(true) {
            text.insert_str(0, "Error: ");
        }
        history.push_result(tool_use_id, text);
    }
    if is_empty || !run.is_empty() {
        push_run(run, history)?;
    }
    Ok(())
}

fn push_assistant(
    blocks: Vec<InputBlock>,
    history: &mut History,
    images: &RequestImages,
) -> Result<(), ValidationError> {
    if blocks.is_empty() {
        history.push_text("assistant", String::new());
    }
    for block in blocks {
        match block {
            InputBlock::Thinking {
                thinking,
                signature: Some(signature),
            } if thinking.is_empty() => {
                history.push_thought(unseal(&signature).unwrap_or_default().to_owned());
            }
            InputBlock::Thinking { thinking, .. } => history.push_thought(thinking),
            InputBlock::RedactedThinking {} => {
                log_once(super::PATH, "the block type", "redacted_thinking")
            }
            InputBlock::ServerToolUse {} => warn_once(format!(
                "{} leaves the blocks of Anthropic's own tools, such as server_tool_use, \
                 out of the prompt",
                super::PATH
            )),
            InputBlock::ToolUse { id, name, input } => history.push_call(id, name, input),
            InputBlock::Image(_) => return Err(ValidationError::Unsupported(ASSISTANTS_IMAGE)),
            block => history.push_text("assistant", block.into_text(images)?),
        }
    }
    Ok(())
}

impl InputBlock {
    fn into_text(self, images: &RequestImages) -> Result<String, ValidationError> {
        let misplaced = match self {
            Self::Text { text } => return Ok(text),
            Self::Document(document) => return document.into_text(images)?.ok_or(NO_PDF),
            Self::SearchResult(result) => return result.into_text(images),
            Self::Image(image) => return image.mark(images),
            Self::ServerToolUse {} => "a server tool's block outside an assistant's message",
            Self::ToolResult { .. } => "a `tool_result` block outside a user's message",
            Self::ToolUse { .. } => "a `tool_use` block outside an assistant's message",
            Self::Thinking { .. } | Self::RedactedThinking {} => {
                "a `thinking` block outside an assistant's message"
            }
        };
        Err(ValidationError::Unsupported(misplaced))
    }
}

pub fn result_text(
    content: TextOr<ResultBlock>,
    images: &RequestImages,
) -> Result<String, ValidationError> {
    content.join(|block| match block {
        ResultBlock::Text { text } | ResultBlock::ToolReference { tool_name: text } => Ok(text),
        ResultBlock::Image(image) => Ok(or_note(super::PATH, image.mark(images))),
        ResultBlock::Document(document) => {
            Ok((document.into_text(images)?).unwrap_or_else(|| omitted(super::PATH, "document")))
        }
        ResultBlock::SearchResult(result) => result.into_text(images),
    })
}
