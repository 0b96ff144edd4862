//! The routes that embed and rerank, and the refusal of any route that the model cannot serve.

mod embeddings;
mod rerank;

use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use utoipa_axum::routes;

use super::error::ApiError;
use super::{App, Routes};
use crate::error::ValidationError;
use crate::pb::pooling::Task;
use crate::pooling::Pooler;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(embeddings::embeddings))
        .routes(routes!(rerank::rerank))
        .routes(routes!(rerank::rerank_v2))
}

impl App {
    fn pooler(&self) -> &Pooler {
        (self.pooler.as_ref()).expect("`require_task` refuses these routes without one")
    }
}

/// `served` is the model's task, or `None` if it generates.
pub(super) async fn require_task(
    State(served): State<Option<Task>>,
    request: Request,
    next: Next,
) -> Response {
    let needed = match (request.method(), request.uri().path()) {
        (&Method::POST, embeddings::PATH) => Some(Task::Embed),
        (&Method::POST, rerank::PATH | rerank::PATH_V2) => Some(Task::Rerank),
        (&Method::POST, path) if path != "/tokenize" => None,
        _ => served,
    };
    if needed == served {
        return next.run(request).await;
    }
    let (does, route, _) = describe(served);
    let (needs, _, kind) = describe(needed);
    let error = ValidationError::WrongTask {
        needs,
        does,
        route,
        kind,
    };
    ApiError::from(error).into_response()
}

/// What a model does, a route on which it does that, and a kind of model that can.
fn describe(task: Option<Task>) -> (&'static str, &'static str, &'static str) {
    match task {
        None => (
            "generates text",
            "/v1/chat/completions",
            "a causal language model, such as HuggingFaceTB/SmolLM2-1.7B-Instruct",
        ),
        Some(Task::Embed) => (
            "embeds",
            embeddings::PATH,
            "an embedding model, such as sentence-transformers/all-MiniLM-L6-v2, \
             or a decoder with --model-task embed",
        ),
        Some(Task::Rerank) => (
            "reranks",
            rerank::PATH,
            "a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2",
        ),
    }
}
