//! Anthropic's Messages API: `POST /v1/messages` and `POST /v1/messages/count_tokens`.

mod content;
mod document;
mod encoder;
mod request;
#[cfg(test)]
mod tests;
mod wire;

use axum::Json;
use axum::response::Response;
use serde_json::value::RawValue;
use utoipa_axum::routes;

use super::agents::{Pending, split_common};
use super::body::{Body, parse};
use super::error::ApiError;
use super::grammar::GrammarFields;
use super::openai::parse_halves;
use super::unknown_fields::fields_of;
use super::{App, Log, Routes, State};
use crate::error::ValidationError;
use crate::images::RequestImages;
use crate::text::Windows;
use encoder::MessageEncoder;
use request::{MessagesPrompt, MessagesRequest, NESTED_FIELDS, OutputLimits};
use wire::{Answer, MessageEvent, TokenCount};

pub const PATH: &str = "/v1/messages";

/// Anthropic's fields for billing, caching and speed, which cannot change an answer.
const HARMLESS_FIELDS: &[&str] = &[
    "cache_control",
    "inference_geo",
    "speed",
    "tools.cache_control",
    "tools.eager_input_streaming",
];

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(create_message))
        .routes(routes!(count_tokens))
}

/// Answer a conversation, in Anthropic's Messages API
#[utoipa::path(
    post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesRequest,
    responses((
        status = 200, description = "The message, or its events",
        content((Answer = "application/json"), (MessageEvent = "text/event-stream")),
    )),
)]
async fn create_message(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    body.process_with_images(&app, prepare)
        .await?
        .respond(&app, &log)
        .await
}

fn prepare(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
) -> Result<Pending<MessageEncoder>, ApiError> {
    let known = [fields_of::<OutputLimits>(), NESTED_FIELDS, HARMLESS_FIELDS].concat();
    let (prompt, common) = parse_halves::<MessagesPrompt>(PATH, json, &known)?;
    let limits: OutputLimits = parse(json)?;
    let (mut parameters, options) = split_common(app, common)?;
    parameters.max_new_tokens = Some(limits.max_tokens);
    parameters
        .stop
        .extend(limits.stop_sequences.into_iter().flatten());
    let (hides_thoughts, format_field) = (prompt.hides_thoughts(), prompt.format_field());
    let conversation = prompt.into_conversation(images)?;
    let grammar_fields = GrammarFields::new(&conversation, "tools", format_field);
    let chat = app.chat.prepare(conversation, parameters, 1);
    let chat = chat.map_err(|error| grammar_fields.blame(error))?;
    Ok(Pending {
        encoder: MessageEncoder::new(options.model, chat.prompt_tokens(), hides_thoughts),
        chat,
        grammar_fields,
        streams: options.streams,
    })
}

/// Count the tokens of a conversation's prompt
#[utoipa::path(
    post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = MessagesPrompt,
    responses((status = 200, description = "The count, even past the context", body = TokenCount)),
)]
async fn count_tokens(app: State, body: Body) -> Result<Json<TokenCount>, ApiError> {
    let count = |app: &App, json: &RawValue, images: &RequestImages| {
        let conversation = parse::<MessagesPrompt>(json)?.into_conversation(images)?;
        let input = app.chat.render(conversation)?.input;
        // Only one window's tokens are held at a time.
        let (mut windows, mut input_tokens) = (Windows::default(), 0);
        while !windows.is_done() {
            let spans = app.generator.tokenizer.next_spans(&input, &mut windows);
            input_tokens += spans.map_err(ValidationError::from)?.len();
        }
        Ok(Json(TokenCount { input_tokens }))
    };
    body.process_with_images(&app, count).await
}
