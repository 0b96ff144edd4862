//! OpenAI's routes.
//!
//! A refusal is a plain HTTP error even when a stream was asked for, so that clients retry a 429.

pub(super) mod chat;
pub(super) mod completions;
mod leniency;
mod models;
mod parameters;
mod response;

use utoipa_axum::routes;

use super::Routes;
pub(super) use parameters::{CommonParameters, ResponseOptions, parse_halves};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(chat::chat_completions))
        .routes(routes!(chat::chat_tokenize))
        .routes(routes!(completions::completions))
        .merge(models::routes())
}

/// Names a token in `logprobs`. Part of a character is written as OpenAI writes it, so that
/// different tokens keep different names.
fn token_name(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", bytes.escape_ascii()),
    }
}
