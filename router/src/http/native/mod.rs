//! TGI's own routes.

mod call;
mod tokenize;
mod wire;

use axum::response::Response;
use utoipa_axum::routes;

use super::body::Body;
use super::error::ApiError;
use super::reply::Reply;
use super::{App, Routes, State};
use crate::generation::Usage;
use call::Call;
pub(super) use tokenize::{InputToken, input_tokens};
use wire::{GenerateRequest, GenerateResponse, StreamItem};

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
async fn generate(app: State, Body(request): Body<GenerateRequest>) -> Result<Response, ApiError> {
    let reply = Reply::new(&app, request.inputs.chars().count());
    let (response, usage) = Call::new(request, false).complete(&app).await?;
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
async fn generate_stream(app: State, Body(request): Body<GenerateRequest>) -> Response {
    let reply = Reply::new(&app, request.inputs.chars().count());
    Call::new(request, false).stream(&app, reply).await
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
async fn generate_either_way(
    app: State,
    Body(request): Body<GenerateRequest>,
) -> Result<Response, ApiError> {
    respond(&app, request).await
}

pub(super) async fn respond(app: &App, request: GenerateRequest) -> Result<Response, ApiError> {
    let reply = Reply::new(app, request.inputs.chars().count());
    let streams = request.stream == Some(true);
    let task = app.model.model_pipeline_tag.as_deref();
    let call = Call::new(request, task.is_none_or(|task| task == "text-generation"));
    if streams {
        return Ok(call.stream(app, reply).await);
    }
    let (response, usage) = call.complete(app).await?;
    Ok(reply.json(&[usage], [response]))
}

/// The answer's text alone.
pub(super) async fn predict(
    app: &App,
    request: GenerateRequest,
) -> Result<(String, Usage), ApiError> {
    let (response, usage) = Call::new(request, false).complete(app).await?;
    Ok((response.generated_text, usage))
}
