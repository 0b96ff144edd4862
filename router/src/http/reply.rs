//! Sends a generation's response as JSON or as server-sent events, each with its headers.

use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::Stream;
use serde::Serialize;

use super::App;
use crate::generation::Usage;

pub type EventResult = Result<Event, axum::Error>;

pub fn event(data: impl Serialize) -> EventResult {
    Event::default().json_data(data)
}

pub struct Reply {
    headers: HeaderMap,
}

impl Reply {
    pub(super) fn new(app: &App, prompt_characters: usize) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert("x-compute-type", app.compute_type.clone());
        headers.insert("x-compute-characters", prompt_characters.into());
        Self { headers }
    }

    pub fn stream(mut self, events: impl Stream<Item = EventResult> + Send + 'static) -> Response {
        // Asks a reverse proxy to pass each event on at once.
        self.headers
            .insert("x-accel-buffering", HeaderValue::from_static("no"));
        (self.headers, Sse::new(events).keep_alive(KeepAlive::new())).into_response()
    }

    /// The headers report the sums over `usages`.
    pub fn json(mut self, usages: &[Usage], body: impl Serialize) -> Response {
        let time = |part: fn(&Usage) -> Duration| usages.iter().map(part).sum::<Duration>();
        let count = |part: fn(&Usage) -> usize| usages.iter().map(part).sum::<usize>();
        let total = time(Usage::total);
        for (name, duration) in [
            ("x-total-time", total),
            ("x-validation-time", time(|of| of.validation)),
            ("x-queue-time", time(|of| of.queue)),
            ("x-inference-time", time(|of| of.inference)),
            ("x-time-per-token", time(Usage::time_per_token)),
        ] {
            self.headers
                .insert(name, (duration.as_millis() as u64).into());
        }
        self.headers
            .insert("x-prompt-tokens", count(|of| of.prompt_tokens).into());
        self.headers
            .insert("x-generated-tokens", count(|of| of.generated_tokens).into());
        let seconds = [("x-compute-time", total.as_secs_f64().to_string())];
        (self.headers, seconds, Json(body)).into_response()
    }
}
