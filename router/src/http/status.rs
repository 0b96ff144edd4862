//! The routes that describe the server.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::{IntoResponses, ToSchema};
use utoipa_axum::routes;

use super::error::ApiError;
use super::{Routes, State};
use crate::limits::Limits;
use crate::telemetry;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(health))
        .routes(routes!(ping))
        .routes(routes!(root))
        .routes(routes!(info))
        .routes(routes!(metrics))
}

/// Check that the model can answer
#[utoipa::path(get, path = "/health", tag = "Status", responses(Health))]
async fn health(app: State) -> Result<(), ApiError> {
    if app.generator.engine.is_healthy().await {
        Ok(())
    } else {
        Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "healthcheck",
            "unhealthy",
        ))
    }
}

/// The same as `/health`, for SageMaker
#[utoipa::path(get, path = "/ping", tag = "Status", responses(Health))]
async fn ping(app: State) -> Result<(), ApiError> {
    health(app).await
}

/// The same as `/health`
#[utoipa::path(get, path = "/", tag = "Status", responses(Health))]
async fn root(app: State) -> Result<(), ApiError> {
    health(app).await
}

#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes the responses")]
enum Health {
    /// It can, however busy it is
    #[response(status = 200)]
    Healthy,
    /// A shard does not answer, or is being restarted
    #[response(status = 503)]
    Unhealthy(ApiError),
}

#[derive(Serialize, ToSchema)]
struct Info<'a> {
    model_id: &'a str,
    model_sha: Option<&'a str>,
    model_pipeline_tag: Option<&'a str>,
    model_dtype: &'a str,
    model_device_type: &'a str,
    #[serde(flatten)]
    limits: &'a Limits,
    /// It is 0 if the model takes no images, and so is the next.
    max_images: usize,
    max_image_bytes: usize,
    router: &'a str,
    version: &'a str,
    sha: Option<&'a str>,
    docker_label: Option<&'a str>,
}

/// Describe the model, the version and the limits of a request
#[utoipa::path(
    get, path = "/info", tag = "Status",
    responses((status = 200, description = "The description", body = Info)),
)]
async fn info(app: State) -> Response {
    let info = Info {
        model_id: &app.generator.adapters.model_id,
        model_sha: app.model.model_sha.as_deref(),
        model_pipeline_tag: app.model.model_pipeline_tag.as_deref(),
        model_dtype: &app.model.dtype,
        model_device_type: &app.model.device_type,
        limits: &app.generator.limits,
        max_images: app.vision.as_ref().map_or(0, |of| of.max_images),
        max_image_bytes: app.vision.as_ref().map_or(0, |of| of.max_bytes),
        router: env!("CARGO_PKG_NAME"),
        version: env!("CARGO_PKG_VERSION"),
        sha: option_env!("GIT_SHA"),
        docker_label: option_env!("DOCKER_LABEL"),
    };
    Json(info).into_response()
}

/// Read the Prometheus metrics
#[utoipa::path(
    get, path = "/metrics", tag = "Status",
    responses((status = 200, description = "The metrics", content_type = "text/plain", body = str)),
)]
async fn metrics() -> impl IntoResponse {
    let format = [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (format, telemetry::metrics::render())
}
