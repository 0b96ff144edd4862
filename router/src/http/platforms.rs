//! The routes that SageMaker and Vertex AI call. Each passes a body on to the route that it suits.

use axum::response::Response;
use futures_util::future::try_join_all;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;
use utoipa::openapi::{Ref, schema};
use utoipa_axum::routes;

use super::body::{Body, parse};
use super::error::ApiError;
use super::openai::{chat, completions};
use super::reply::Reply;
use super::{App, Routes, State, native};
use crate::error::ValidationError;
use crate::generation::Usage;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(invocations))
        .routes(routes!(vertex))
}

/// The fields that tell the routes' bodies apart.
#[derive(Deserialize)]
struct Marks {
    inputs: Option<IgnoredAny>,
    messages: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
}

/// Answer for SageMaker
///
/// Acts as `POST /` if the body has `inputs`, else as chat if it has `messages`, else as
/// completions.
#[utoipa::path(
    post, path = "/invocations", tag = "Platforms",
    responses((status = 200, description = "What that route returns")),
)]
async fn invocations(app: State, Body(body): Body<Box<RawValue>>) -> Result<Response, ApiError> {
    let marks: Marks = parse(&body)?;
    if marks.inputs.is_some() {
        native::respond(&app, parse(&body)?).await
    } else if marks.messages.is_some() {
        chat::respond(&app, &body).await
    } else if marks.prompt.is_some() {
        completions::respond(&app, &body).await
    } else {
        Err(ValidationError::Missing("`inputs`, `messages` or `prompt`").into())
    }
}

#[derive(Deserialize, ToSchema)]
struct VertexRequest {
    #[schema(schema_with = instances_schema)]
    instances: Vec<Box<RawValue>>,
}

fn instances_schema() -> schema::ArrayBuilder {
    let instance = schema::AnyOfBuilder::new()
        .item(Ref::from_schema_name("GenerateRequest"))
        .item(Ref::from_schema_name("ChatRequest"));
    (schema::ArrayBuilder::new().items(instance)).min_items(Some(1))
}

#[derive(Serialize, ToSchema)]
struct VertexResponse {
    predictions: Vec<String>,
}

/// Answer for Vertex AI
#[utoipa::path(
    post, path = "/vertex", tag = "Platforms", request_body = VertexRequest,
    responses((status = 200, description = "A text for each instance", body = VertexResponse)),
)]
async fn vertex(app: State, Body(request): Body<VertexRequest>) -> Result<Response, ApiError> {
    // More could never be served, so a 429 would invite retries in vain.
    let max = app.generator.limits().max_concurrent_requests;
    let given = request.instances.len();
    if !(1..=max).contains(&given) {
        return Err(ValidationError::Instances { max, given }.into());
    }
    let answers = try_join_all(request.instances.iter().map(|body| predict(&app, body))).await?;
    let (predictions, usages): (_, Vec<_>) = answers.into_iter().unzip();
    let characters = usages.iter().map(|usage| usage.prompt_characters).sum();
    Ok(Reply::new(&app, characters).json(&usages, VertexResponse { predictions }))
}

async fn predict(app: &App, body: &RawValue) -> Result<(String, Usage), ApiError> {
    let marks: Marks = parse(body)?;
    if marks.inputs.is_some() {
        native::predict(app, parse(body)?).await
    } else if marks.messages.is_some() {
        chat::predict(app, body).await
    } else {
        Err(ValidationError::Missing("`inputs` or `messages` in each instance").into())
    }
}
