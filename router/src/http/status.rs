//! The routes that describe the server.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::State;
use super::error::ApiError;
use crate::limits::Limits;

pub(super) async fn health(app: State) -> Result<(), ApiError> {
    if app.generator.is_healthy().await {
        Ok(())
    } else {
        Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "healthcheck",
            "unhealthy",
        ))
    }
}

#[derive(Serialize)]
struct Info<'a> {
    model_id: &'a str,
    model_sha: Option<&'a str>,
    model_pipeline_tag: Option<&'a str>,
    model_dtype: &'a str,
    model_device_type: &'a str,
    #[serde(flatten)]
    limits: &'a Limits,
    router: &'a str,
    version: &'a str,
    sha: Option<&'a str>,
    docker_label: Option<&'a str>,
}

pub(super) async fn info(app: State) -> Response {
    let info = Info {
        model_id: &app.model_id,
        model_sha: app.model.model_sha.as_deref(),
        model_pipeline_tag: app.model.model_pipeline_tag.as_deref(),
        model_dtype: &app.model.dtype,
        model_device_type: &app.model.device_type,
        limits: app.generator.limits(),
        router: env!("CARGO_PKG_NAME"),
        version: env!("CARGO_PKG_VERSION"),
        sha: option_env!("GIT_SHA"),
        docker_label: option_env!("DOCKER_LABEL"),
    };
    Json(info).into_response()
}
