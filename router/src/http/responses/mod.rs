//! OpenAI's Responses API, without stored state: `POST /v1/responses`.

mod custom_input;
mod encoder;
mod events;
mod input;
mod item;
mod request;
#[cfg(test)]
mod tests;
mod tool_choice;
mod tools;
mod wire;

use axum::response::Response;
use serde_json::value::RawValue;
use utoipa_axum::routes;

use super::agents::{Pending, split_common};
use super::body::Body;
use super::error::ApiError;
use super::grammar::GrammarFields;
use super::openai::parse_halves;
use super::{App, Log, Routes, State};
use crate::images::RequestImages;
use encoder::ResponseEncoder;
use events::NumberedEvent;
use request::{NESTED_FIELDS, ResponsesFields, ResponsesRequest};
use wire::ResponseObject;

pub const PATH: &str = "/v1/responses";

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_response))
}

/// Answer a conversation, in the Responses API
///
/// Nothing is stored, so `input` must have the whole history.
#[utoipa::path(
    post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest,
    responses((
        status = 200, description = "The response, or its events",
        content((ResponseObject = "application/json"), (NumberedEvent = "text/event-stream")),
    )),
)]
async fn create_response(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    body.process_with_images(&app, prepare)
        .await?
        .respond(&app, &log)
        .await
}

fn prepare(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
) -> Result<Pending<ResponseEncoder>, ApiError> {
    let (fields, common) = parse_halves::<ResponsesFields>(PATH, json, NESTED_FIELDS)?;
    let (mut parameters, options) = split_common(app, common)?;
    if let Some(max) = fields.max_output_tokens {
        (parameters.max_new_tokens, parameters.max_tokens_field) = (Some(max), "max_output_tokens");
    }
    parameters.top_n_tokens = fields.top_logprobs.unwrap_or(0);
    // The response repeats the values that are used.
    (parameters.sampling).apply_defaults(&app.generator.tokenizer.sampling_defaults);
    let (conversation, settings, output) = fields.split(&parameters.sampling, images)?;
    let grammar_fields = GrammarFields::new(&conversation, "tools", "text.format");
    let chat = app.chat.prepare(conversation, parameters, 1);
    Ok(Pending {
        chat: chat.map_err(|error| grammar_fields.blame(error))?,
        grammar_fields,
        encoder: ResponseEncoder::new(options.model, settings, output),
        streams: options.streams,
    })
}
