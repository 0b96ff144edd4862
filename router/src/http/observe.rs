//! Opens a tracing span for each `POST` request, and counts those that are refused.
//!
//! Neither holds anything of a request's body or its key.

use std::collections::HashMap;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, Method};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::Status;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::field::Empty;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::error::Cause;
use crate::generation::count_refusal;

pub async fn observe(request: Request, next: Next) -> Response {
    if request.method() != Method::POST {
        return next.run(request).await;
    }
    let route = request.uri().path().to_owned();
    let span = tracing::info_span!(
        "request",
        otel.name = format!("POST {route}"),
        otel.kind = "server",
        http.route = route,
        http.response.status_code = Empty,
    );
    // This fails, harmlessly, when trace export is off.
    span.set_parent(caller(request.headers())).ok();

    let response = next.run(request).instrument(span.clone()).await;
    let status = response.status().as_u16();
    span.record("http.response.status_code", i64::from(status));
    if let Some(label) = (response.extensions().get::<Cause>()).and_then(|cause| cause.refusal)
        && !route.ends_with("tokenize")
        && !route.ends_with("count_tokens")
    {
        count_refusal(label);
    }
    // A stream goes on after its handler has returned.
    let open = OpenSpan(span);
    response.map(|body| Body::new(body.map_err(move |error| open.fail(error))))
}

/// Makes a span last until this is dropped. OpenTelemetry ends a span at its last exit.
struct OpenSpan(Span);

impl OpenSpan {
    fn fail(&self, error: axum::Error) -> axum::Error {
        self.0.set_status(Status::error("the response broke off"));
        error
    }
}

impl Drop for OpenSpan {
    fn drop(&mut self) {
        self.0.in_scope(|| ());
    }
}

/// The trace that the W3C `traceparent` and `tracestate` headers name, if any.
fn caller(headers: &HeaderMap) -> Context {
    let propagator = TraceContextPropagator::new();
    let carrier: HashMap<_, _> = (propagator.fields())
        .filter_map(|name| {
            Some((
                name.to_owned(),
                headers.get(name)?.to_str().ok()?.to_owned(),
            ))
        })
        .collect();
    propagator.extract(&carrier)
}
