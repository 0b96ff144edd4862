//! `POST /tokenize`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::wire::GenerateRequest;
use crate::error::ValidationError;
use crate::http::State;
use crate::http::body::Body;
use crate::http::error::ApiError;
use crate::text::Tokenizer;

#[derive(Serialize, ToSchema)]
pub struct InputToken {
    id: u32,
    /// The input from `start` to `stop`, which count UTF-8 bytes.
    text: String,
    start: usize,
    stop: usize,
}

/// Split a text into tokens
#[utoipa::path(
    post, path = "/tokenize", tag = "Native", request_body = GenerateRequest,
    responses((status = 200, description = "The tokens of `inputs`", body = Vec<InputToken>)),
)]
pub(super) async fn tokenize(
    app: State,
    Body(request): Body<GenerateRequest>,
) -> Result<Response, ApiError> {
    // The JSON can be forty times the size of the text, so it is written off the loop too.
    let answer = app.generator.off_loop(move |tokenizer| {
        input_tokens(tokenizer, &request.inputs, true).map(|tokens| Json(tokens).into_response())
    });
    Ok(answer.await??)
}

pub fn input_tokens(
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
) -> Result<Vec<InputToken>, ValidationError> {
    let spans = (tokenizer.spans(text, add_special_tokens))
        .map_err(|error| ValidationError::Tokenizer(error.to_string()))?;
    let tokens = spans.into_iter().map(|span| {
        let bytes = text.as_bytes().get(span.start..span.stop);
        InputToken {
            id: span.id,
            text: String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned(),
            start: span.start,
            stop: span.stop,
        }
    });
    Ok(tokens.collect())
}
