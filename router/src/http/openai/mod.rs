//! OpenAI's routes, and what they have in common.

mod completions;
mod wire;

use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::response::sse::Event;
use axum::routing::{get, post};
use serde_json::{Value, json};

use super::error::ApiError;
use super::reply::{EventResult, event};
use super::{App, Routes, State};
use crate::error::RequestError;
use crate::generation::Usage;
use crate::scheduler::FinishReason;
use wire::{Identity, TokenCounts};

pub(super) fn routes() -> Routes {
    Routes::default()
        .route("/v1/completions", post(completions::completions))
        .route("/v1/models", get(models))
}

async fn models(app: State) -> Json<Value> {
    let id = &app.model_id;
    let model = json!({"id": id, "object": "model", "created": 0, "owned_by": id});
    Json(json!({"object": "list", "data": [model]}))
}

fn identity(app: &App, object: &'static str, id_prefix: &str) -> Identity {
    let build = option_env!("DOCKER_LABEL").unwrap_or("native");
    Identity {
        object,
        id: format!("{id_prefix}-{:032x}", fastrand::u128(..)),
        created: SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |age| age.as_secs()),
        model: app.model_id.clone(),
        system_fingerprint: format!("{}-{build}", env!("CARGO_PKG_VERSION")),
    }
}

fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Length => "length",
        FinishReason::EosToken | FinishReason::StopSequence => "stop",
    }
}

fn token_counts(usages: &[Usage]) -> TokenCounts {
    let prompt_tokens = usages.iter().map(|usage| usage.prompt_tokens).sum();
    let completion_tokens = usages.iter().map(|usage| usage.generated_tokens).sum();
    TokenCounts {
        prompt_tokens,
        completion_tokens,
        total_tokens: prompt_tokens + completion_tokens,
    }
}

fn error_event(error: RequestError) -> EventResult {
    let ApiError {
        status, message, ..
    } = ApiError::in_stream(error);
    event(json!({"error": {"message": message, "http_status_code": status.as_u16()}}))
}

fn done_event() -> EventResult {
    Ok(Event::default().data("[DONE]"))
}
