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
use super::openai::parse_halves;
use super::{App, Log, Routes, State};
use encoder::ResponseEncoder;
use events::NumberedEvent;
use request::{ResponsesFields, ResponsesRequest};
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
    body.process(&app, prepare).await?.respond(&app, &log).await
}

fn prepare(app: &App, json: &RawValue) -> Result<Pending<ResponseEncoder>, ApiError> {
    let (fields, common) = parse_halves::<ResponsesFields>(PATH, json)?;
    let (mut parameters, options) = split_common(app, common)?;
    parameters.max_new_tokens = fields.max_output_tokens.or(parameters.max_new_tokens);
    parameters.top_n_tokens = fields.top_logprobs.unwrap_or(0);
    let (conversation, settings, output) = fields.split(&parameters.sampling)?;
    Ok(Pending {
        chat: app.chat.prepare(conversation, parameters, 1)?,
        encoder: ResponseEncoder::new(options.model, settings, output),
        streams: options.streams,
    })
}
