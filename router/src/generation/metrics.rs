//! The `tgi_request_*` metrics, and the span of a generation or of a request for vectors.
//!
//! A generation counts once, when it starts, and then as one success or one failure. A refused
//! request, which starts none, counts once too.

use metrics::{counter, histogram};
use tracing::Span;
use tracing::field::Empty;

use super::output::Summary;
use crate::error::RequestError;
use crate::scheduler::Request;
use crate::usage::Usage;

pub fn count_refusal(cause: &'static str) {
    counter!("tgi_request_count").increment(1);
    count_failure(cause);
}

fn count_failure(cause: &'static str) {
    counter!("tgi_request_failure", "err" => cause).increment(1);
}

pub struct RequestMetrics {
    /// A child of the request's span, which it keeps open for as long as a stream lasts.
    span: Span,
    /// The failure to count if the generation ends now, or `None` once it has succeeded.
    failure: Option<&'static str>,
}

impl RequestMetrics {
    pub fn start(request: &Request) -> Self {
        counter!("tgi_request_count").increment(1);
        histogram!("tgi_request_input_length").record(request.prompt.len() as f64);
        histogram!("tgi_request_max_new_tokens").record(request.max_new_tokens as f64);
        let span = tracing::info_span!(
            "generate",
            prompt_tokens = request.prompt.len() as i64,
            cached_tokens = Empty,
            generated_tokens = Empty,
            queue_seconds = Empty,
            inference_seconds = Empty,
            finish_reason = Empty,
            failure = Empty,
            otel.status_code = Empty,
        );
        Self {
            span,
            failure: Some("dropped"),
        }
    }

    /// A request to embed or rerank counts once. `lengths` has the tokens of each of its inputs.
    pub fn start_pooling(lengths: &[usize]) -> Self {
        counter!("tgi_request_count").increment(1);
        let histogram = histogram!("tgi_request_input_length");
        lengths.iter().for_each(|&of| histogram.record(of as f64));
        let span = tracing::info_span!(
            "encode",
            inputs = lengths.len() as i64,
            prompt_tokens = lengths.iter().sum::<usize>() as i64,
            queue_seconds = Empty,
            inference_seconds = Empty,
            failure = Empty,
            otel.status_code = Empty,
        );
        Self {
            span,
            failure: Some("dropped"),
        }
    }

    /// Records what both kinds of request have.
    pub fn succeed_with(&mut self, usage: &Usage) {
        self.failure = None;
        counter!("tgi_request_success").increment(1);
        histogram!("tgi_request_duration").record(usage.total());
        histogram!("tgi_request_validation_duration").record(usage.validation);
        histogram!("tgi_request_queue_duration").record(usage.queue);
        histogram!("tgi_request_inference_duration").record(usage.inference);
        (self.span)
            .record("queue_seconds", usage.queue.as_secs_f64())
            .record("inference_seconds", usage.inference.as_secs_f64());
    }

    pub(super) fn succeed(&mut self, Summary { reason, usage, .. }: &Summary) {
        self.succeed_with(usage);
        histogram!("tgi_request_mean_time_per_token_duration").record(usage.time_per_token());
        histogram!("tgi_request_generated_tokens").record(usage.generated_tokens as f64);

        // OpenTelemetry has no unsigned integers, and would export them as text.
        (self.span)
            .record("cached_tokens", usage.cached_tokens as i64)
            .record("generated_tokens", usage.generated_tokens as i64)
            .record("finish_reason", tracing::field::debug(reason));
        tracing::debug!(parent: &self.span, "Generated {} tokens", usage.generated_tokens);
    }

    pub fn failure(&self) -> Option<&'static str> {
        self.failure
    }

    pub fn fail(&mut self, error: &RequestError) {
        self.failure = Some(match error {
            RequestError::Incomplete => "incomplete",
            _ => "generation",
        });
    }
}

impl Drop for RequestMetrics {
    fn drop(&mut self) {
        if let Some(cause) = self.failure {
            count_failure(cause);
            self.span.record("failure", cause);
            if cause != "dropped" {
                self.span.record("otel.status_code", "error");
            }
        }
    }
}
