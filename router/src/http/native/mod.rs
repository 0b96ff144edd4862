//! TGI's own routes.

mod generate;
mod tokenize;
mod wire;

use axum::response::Response;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa_axum::routes;

use super::body::{Body, parse};
use super::error::ApiError;
use super::unknown_fields::{fields_of, log_unknown_fields};
use super::{App, Log, Routes, State};
use crate::images::RequestImages;
pub(super) use generate::PendingGenerate;
pub(super) use tokenize::{InputToken, TokenList, TokenListMemory};
pub(super) use wire::GenerateRequest;
use wire::{GenerateParameters, GenerateResponse, StreamItem};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(generate_either_way))
        .routes(routes!(generate))
        .routes(routes!(generate_stream))
        .routes(routes!(tokenize::tokenize))
}

/// Continue a text
#[utoipa::path(
    post, path = "/generate", tag = "Native", request_body = GenerateRequest,
    responses((status = 200, description = "The whole answer", body = GenerateResponse)),
)]
async fn generate(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    let pending = body.process_with_images(&app, |app, json, images| {
        Ok(PendingGenerate::prepare(
            app,
            parse_request(json)?,
            images,
            false,
            false,
        ))
    });
    let (response, usage, reply) = pending.await?.complete(&app, &log).await?;
    Ok(reply.json(&[usage], response))
}

/// Continue a text, token by token
#[utoipa::path(
    post, path = "/generate_stream", tag = "Native", request_body = GenerateRequest,
    responses((
        status = 200, description = "An event for each token. Any error is the last event",
        content_type = "text/event-stream", body = StreamItem,
    )),
)]
async fn generate_stream(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    let pending = body.process_with_images(&app, |app, json, images| {
        Ok(PendingGenerate::prepare(
            app,
            parse_request(json)?,
            images,
            false,
            true,
        ))
    });
    Ok(pending.await?.stream(&app, &log).await)
}

/// Continue a text, streamed or not
///
/// The route of the Hugging Face clients, which follows the Inference API's conventions.
#[utoipa::path(
    post, path = "/", tag = "Native", request_body = GenerateRequest,
    responses((
        status = 200, description = "An array of one answer, or the events of `/generate_stream`",
        content((Vec<GenerateResponse> = "application/json"), (StreamItem = "text/event-stream")),
    )),
)]
async fn generate_either_way(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    respond(&app, &log, body.process_with_images(&app, prepare).await?).await
}

/// Call this on a worker thread.
pub(super) fn parse_request(json: &RawValue) -> Result<GenerateRequest, ApiError> {
    #[derive(Deserialize)]
    struct Unparsed<'a> {
        #[serde(borrow)]
        parameters: &'a RawValue,
    }
    let request = parse(json)?;
    // The Inference API's clients send these two for its proxy.
    let known = [fields_of::<GenerateRequest>(), &["model", "options"]];
    log_unknown_fields("/generate", json, &known);
    if let Ok(Unparsed { parameters }) = serde_json::from_str(json.get()) {
        log_unknown_fields(
            "/generate",
            parameters,
            &[fields_of::<GenerateParameters>()],
        );
    }
    Ok(request)
}

/// Reads the body of `POST /`. Call this on a worker thread.
pub(super) fn prepare(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
) -> Result<PendingGenerate, ApiError> {
    let request = parse_request(json)?;
    let streams = request.stream == Some(true);
    let task = app.model.model_pipeline_tag.as_deref();
    let full_text = task.is_none_or(|task| task == "text-generation");
    Ok(PendingGenerate::prepare(
        app, request, images, full_text, streams,
    ))
}

pub(super) async fn respond(
    app: &App,
    log: &Log,
    pending: PendingGenerate,
) -> Result<Response, ApiError> {
    if pending.streams {
        return Ok(pending.stream(app, log).await);
    }
    let (response, usage, reply) = pending.complete(app, log).await?;
    Ok(reply.json(&[usage], [response]))
}
