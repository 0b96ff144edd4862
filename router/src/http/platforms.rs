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
use super::native::GenerateRequest;
use super::openai::{chat, completions};
use super::reply::Reply;
use super::{App, Log, Routes, State, native};
use crate::error::ValidationError;
use crate::generation::Usage;
use crate::images::RequestImages;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(invocations))
        .routes(routes!(vertex))
}

/// The fields that tell the routes' bodies apart.
#[derive(Deserialize)]
struct RouteKeys {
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
async fn invocations(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    match body.process_with_images(&app, prepare_invocation).await? {
        Invocation::Native(pending) => native::respond(&app, &log, pending).await,
        Invocation::Chat(pending) => chat::respond(&app, &log, pending).await,
        Invocation::Completion(pending) => completions::respond(&app, &log, pending).await,
    }
}

enum Invocation {
    Native(native::PendingGenerate),
    Chat(chat::PendingChat),
    Completion(completions::PendingCompletion),
}

fn prepare_invocation(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
) -> Result<Invocation, ApiError> {
    let keys: RouteKeys = parse(json)?;
    if keys.inputs.is_some() {
        native::prepare(app, json, images).map(Invocation::Native)
    } else if keys.messages.is_some() {
        chat::prepare(app, json, images).map(Invocation::Chat)
    } else if keys.prompt.is_some() {
        completions::prepare(app, json).map(Invocation::Completion)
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
async fn vertex(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    let instances = body
        .process_with_images(&app, prepare_instances)
        .await?
        .into_iter();
    let answers = try_join_all(instances.map(|instance| predict(&app, &log, instance))).await?;
    let (predictions, usages): (_, Vec<_>) = answers.into_iter().unzip();
    let characters = usages.iter().map(|usage| usage.prompt_characters).sum();
    Ok(Reply::new(&app, characters).json(&usages, VertexResponse { predictions }))
}

enum Instance {
    Native(native::PendingGenerate),
    Chat(chat::PendingChat),
}

fn prepare_instances(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
) -> Result<Vec<Instance>, ApiError> {
    let VertexRequest { instances } = parse(json)?;
    let (max, given) = (
        app.generator.limits.max_concurrent_requests,
        instances.len(),
    );
    if !(1..=max).contains(&given) {
        return Err(ValidationError::Instances { max, given }.into());
    }
    let natives: Vec<_> = instances
        .iter()
        .map(|json| parse_native(json))
        .collect::<Result<_, _>>()?;
    let counts =
        (natives.iter()).map(|native| native.as_ref().map_or(1, GenerateRequest::num_generations));
    app.generator
        .check_could_run(counts.fold(0, usize::saturating_add))?;

    let prepare = |(native, json): (_, Box<RawValue>)| match native {
        Some(request) => Ok(Instance::Native(native::PendingGenerate::prepare(
            app, request, images, false, false,
        ))),
        // Only the first choice is returned.
        None => chat::prepare_choices(app, &json, images, 1).map(Instance::Chat),
    };
    natives.into_iter().zip(instances).map(prepare).collect()
}

/// Returns `None` if the instance is a chat.
fn parse_native(json: &RawValue) -> Result<Option<GenerateRequest>, ApiError> {
    let keys: RouteKeys = parse(json)?;
    match (keys.inputs, keys.messages) {
        (Some(_), _) => native::parse_request(json).map(Some),
        (None, Some(_)) => Ok(None),
        (None, None) => {
            Err(ValidationError::Missing("`inputs` or `messages` in each instance").into())
        }
    }
}

async fn predict(app: &App, log: &Log, instance: Instance) -> Result<(String, Usage), ApiError> {
    match instance {
        Instance::Native(pending) => {
            let (response, usage, _) = pending.complete(app, log).await?;
            Ok((response.generated_text, usage))
        }
        Instance::Chat(pending) => chat::predict(app, log, pending).await,
    }
}
