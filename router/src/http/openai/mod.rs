//! OpenAI's routes.
//!
//! A refusal is a plain HTTP error even when a stream was asked for, so that clients retry a 429.

pub(super) mod chat;
pub(super) mod completions;
mod parameters;
mod response;

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Routes, State};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(chat::chat_completions))
        .routes(routes!(chat::chat_tokenize))
        .routes(routes!(completions::completions))
        .routes(routes!(models))
}

#[derive(Serialize, ToSchema)]
struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
}

/// List the model and its adapters
#[utoipa::path(
    get, path = "/v1/models", tag = "OpenAI",
    responses((status = 200, description = "The base model comes first", body = ModelList)),
)]
async fn models(app: State) -> Json<ModelList> {
    let ids = std::iter::once(&app.model_id).chain(&app.generator.adapters.names);
    let model = |id: &String| Model {
        id: id.clone(),
        object: "model",
        created: 0,
        owned_by: app.model_id.clone(),
    };
    Json(ModelList {
        object: "list",
        data: ids.map(model).collect(),
    })
}

/// Names a token in `logprobs`. Part of a character is written as OpenAI writes it, so that
/// different tokens keep different names.
fn token_name(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", bytes.escape_ascii()),
    }
}
