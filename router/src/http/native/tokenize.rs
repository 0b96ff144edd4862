//! `POST /tokenize`, and the list of tokens that it shares with `POST /chat_tokenize`.
//!
//! The list can be fifty times the size of its text, so it is made as the client reads it.

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use utoipa::ToSchema;

use super::generate::raw_input;
use super::wire::GenerateRequest;
use crate::error::{RequestError, ValidationError};
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::guarded_body::keep_until_sent;
use crate::http::{App, State};
use crate::images::RequestImages;
use crate::text::{Input, TokenSpan, WINDOW_BYTES, Windows};

/// The memory limit of all lists that clients are still reading. It is separate from the limit on
/// request bodies, so that slow readers of these routes cannot block a generation.
const MAX_HELD_BYTES: usize = 128 << 20;
/// A token's span and its JSON take about this much, and a token may be one byte of text.
const BYTES_PER_TOKEN: usize = 96;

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
pub(super) async fn tokenize(app: State, body: Body) -> Result<Response, ApiError> {
    let list = |_: &App, json: &RawValue, images: &RequestImages| {
        let (input, _) = raw_input(parse::<GenerateRequest>(json)?.inputs, images)?;
        Ok(TokenList::new("", input, String::new()))
    };
    TokenList::respond(&app, body, list).await
}

pub struct TokenListMemory(Arc<Semaphore>);

impl TokenListMemory {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_HELD_BYTES)))
    }

    /// A list holds its text, and the tokens of one window.
    fn reserve(&self, list: &TokenList) -> Result<OwnedSemaphorePermit, RequestError> {
        let text = list.input.text.len();
        let bytes = text + list.after.len() + text.min(WINDOW_BYTES) * BYTES_PER_TOKEN;
        (Arc::clone(&self.0).try_acquire_many_owned(bytes.min(MAX_HELD_BYTES) as u32))
            .map_err(|_| RequestError::Overloaded)
    }
}

/// A JSON array of [`InputToken`], with some JSON before and after it.
pub struct TokenList {
    input: Input,
    windows: Windows,
    before: &'static str,
    after: String,
    has_tokens: bool,
}

impl TokenList {
    pub fn new(before: &'static str, input: Input, after: String) -> Self {
        Self {
            input,
            windows: Windows::default(),
            before,
            after,
            has_tokens: false,
        }
    }

    /// Answers with the list that `of_body` gives.
    pub async fn respond(
        app: &Arc<App>,
        body: Body,
        of_body: fn(&App, &RawValue, &RequestImages) -> Result<Self, ApiError>,
    ) -> Result<Response, ApiError> {
        let begun = body.process_with_images(app, move |app, json, images| {
            let list = of_body(app, json, images)?;
            let held = app.token_list_memory.reserve(&list)?;
            Ok((list.next_chunk(app)?, held))
        });
        let (begun, held) = begun.await?;
        let response = match begun {
            (whole, None) => whole.into_response(),
            (first, rest) => {
                let app = Arc::clone(app);
                let rest = stream::try_unfold(rest, move |rest| {
                    Self::next_chunk_on_worker(rest, Arc::clone(&app))
                });
                axum::body::Body::from_stream(stream::iter([Ok(first)]).chain(rest)).into_response()
            }
        };
        let response = ([(CONTENT_TYPE, "application/json")], response).into_response();
        Ok(keep_until_sent(response, held))
    }

    async fn next_chunk_on_worker(
        rest: Option<Self>,
        app: Arc<App>,
    ) -> Result<Option<(Vec<u8>, Option<Self>)>, RequestError> {
        let Some(list) = rest else {
            return Ok(None);
        };
        let pool = app.workers.for_size(list.input.text.len()).clone();
        Ok(Some(pool.run(move || list.next_chunk(&app)).await??))
    }

    /// Returns the JSON of the text's next window, and the list if more remain. Call this on a
    /// worker thread.
    fn next_chunk(mut self, app: &App) -> Result<(Vec<u8>, Option<Self>), ValidationError> {
        let mut json = Vec::new();
        if !self.windows.has_started() {
            json.extend(self.before.bytes().chain(*b"["));
        }
        let spans = app
            .generator
            .tokenizer
            .next_spans(&self.input, &mut self.windows)?;
        for TokenSpan { id, start, stop } in spans {
            if std::mem::replace(&mut self.has_tokens, true) {
                json.push(b',');
            }
            let bytes = self.input.text.as_bytes().get(start..stop);
            let text = String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned();
            let token = InputToken {
                id,
                text,
                start,
                stop,
            };
            serde_json::to_writer(&mut json, &token).expect("a vector takes any JSON");
        }
        if !self.windows.is_done() {
            return Ok((json, Some(self)));
        }
        json.extend(b"]".iter().chain(self.after.as_bytes()));
        Ok((json, None))
    }
}
