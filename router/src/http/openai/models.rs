//! `GET /v1/models` and `GET /v1/models/{id}`.

use axum::Json;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::routes;

use crate::http::error::{ApiError, Detail};
use crate::http::{App, Routes, State};

pub(super) fn routes() -> Routes {
    // An id may contain slashes, and OpenAPI has no way to write such a route.
    #[derive(OpenApi)]
    #[openapi(paths(model))]
    struct Description;

    Routes::with_openapi(Description::openapi())
        .route("/v1/models/{*id}", get(model))
        .routes(routes!(models))
}

#[derive(Serialize, ToSchema)]
struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

/// OpenAI's model object, and from `type` on Anthropic's, since both APIs use these routes.
#[derive(Serialize, ToSchema)]
struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
    /// The context length: the most tokens of a prompt and its answer together.
    max_model_len: usize,
    r#type: &'static str,
    display_name: String,
    created_at: &'static str,
    lifecycle: &'static str,
    max_input_tokens: usize,
}

impl Model {
    fn new(app: &App, id: &str) -> Self {
        Self {
            id: id.to_owned(),
            object: "model",
            created: 0,
            owned_by: app.model_name.clone(),
            max_model_len: app.generator.limits.max_total_tokens,
            r#type: "model",
            display_name: id.to_owned(),
            created_at: "1970-01-01T00:00:00Z",
            lifecycle: "active",
            max_input_tokens: app.generator.limits.max_input_tokens,
        }
    }
}

/// List the model and its adapters
#[utoipa::path(
    get, path = "/v1/models", tag = "OpenAI",
    responses((status = 200, description = "The base model comes first", body = ModelList)),
)]
async fn models(app: State) -> Json<ModelList> {
    let ids = std::iter::once(&app.model_name).chain(&app.generator.adapters.names);
    Json(ModelList {
        object: "list",
        data: ids.map(|id| Model::new(&app, id)).collect(),
    })
}

/// Describe the model or an adapter
#[utoipa::path(
    get, path = "/v1/models/{id}", tag = "OpenAI",
    params(("id" = String, Path, description = "An id from `GET /v1/models`, slashes included")),
    responses(
        (status = 200, description = "The model", body = Model),
        (status = 404, description = "No model has this name"),
    ),
)]
async fn model(app: State, uri: Uri) -> Result<Json<Model>, ApiError> {
    let id = uri.path().strip_prefix("/v1/models/").unwrap_or_default();
    let id = percent_decode_str(id).decode_utf8_lossy();
    match app.generator.adapters.number(Some(&id)) {
        Ok(0) => Ok(Json(Model::new(&app, &app.model_name))),
        Ok(_) => Ok(Json(Model::new(&app, &id))),
        Err(_) => {
            let message =
                format!("The model `{id}` does not exist; GET /v1/models lists those that do");
            let error = ApiError::new(StatusCode::NOT_FOUND, "not_found", message);
            Err(error.about(Some(Detail::UnknownModel)))
        }
    }
}
