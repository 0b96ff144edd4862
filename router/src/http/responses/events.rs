//! The JSON of the Responses API's events.

use serde::Serialize;
use utoipa::ToSchema;

use super::wire::{OutputItem, OutputPart, ResponseObject};
use crate::http::error::OpenAiErrorObject;
use crate::http::openai::chat::ChosenLogprob;

#[derive(Serialize, ToSchema)]
pub struct NumberedEvent {
    #[serde(flatten)]
    pub event: ResponseEvent,
    pub sequence_number: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum ResponseEvent {
    Response {
        #[schema(inline)]
        r#type: Stage,
        response: Box<ResponseObject>,
    },
    Item {
        #[serde(flatten)]
        change: ItemEvent,
        item_id: String,
        output_index: usize,
    },
    /// It comes before `response.failed`. The SDKs' types have the flat fields, but they raise an
    /// exception only for `error`.
    Error {
        #[schema(pattern = "^error$")]
        r#type: &'static str,
        code: Option<&'static str>,
        message: String,
        error: OpenAiErrorObject,
    },
}

#[derive(Serialize, ToSchema)]
pub enum Stage {
    #[serde(rename = "response.created")]
    Created,
    #[serde(rename = "response.in_progress")]
    InProgress,
    #[serde(rename = "response.completed")]
    Completed,
    #[serde(rename = "response.incomplete")]
    Incomplete,
    #[serde(rename = "response.failed")]
    Failed,
}

/// An item has at most one part, so `content_index` is 0.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum ItemEvent {
    #[serde(rename = "response.output_item.added")]
    Added { item: OutputItem },
    #[serde(rename = "response.output_item.done")]
    Done { item: OutputItem },
    #[serde(rename = "response.content_part.added")]
    PartAdded {
        content_index: usize,
        part: OutputPart,
    },
    #[serde(rename = "response.content_part.done")]
    PartDone {
        content_index: usize,
        part: OutputPart,
    },
    #[serde(rename = "response.reasoning_text.delta")]
    ReasoningDelta { content_index: usize, delta: String },
    #[serde(rename = "response.reasoning_text.done")]
    ReasoningDone { content_index: usize, text: String },
    #[serde(rename = "response.output_text.delta")]
    TextDelta {
        content_index: usize,
        delta: String,
        logprobs: Vec<ChosenLogprob>,
    },
    #[serde(rename = "response.output_text.done")]
    TextDone {
        content_index: usize,
        text: String,
        logprobs: Vec<ChosenLogprob>,
    },
    #[serde(rename = "response.function_call_arguments.delta")]
    ArgumentsDelta { delta: String },
    #[serde(rename = "response.function_call_arguments.done")]
    ArgumentsDone { name: String, arguments: String },
    #[serde(rename = "response.custom_tool_call_input.delta")]
    InputDelta { delta: String },
    #[serde(rename = "response.custom_tool_call_input.done")]
    InputDone { input: String },
}
