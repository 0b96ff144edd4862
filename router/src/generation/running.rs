//! Follows a running request: gives its tokens their text, and ends it at a stop string.

use std::iter::once;
use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{Stream, stream};
use tokio::sync::OwnedSemaphorePermit;

use super::Generator;
use super::metrics::RequestMetrics;
use super::output::{Output, PromptToken, Summary, Token};
use super::prepare::PreparedChoice;
use crate::engine::{Constraint, Event, RequestHandle};
use crate::error::RequestError;
use crate::scheduler::{FinishReason, Sample};
use crate::telemetry::request_log::RequestLog;
use crate::text::{IncrementalDetokenizer, Tokenizer};
use crate::usage::Usage;

/// A request in the engine. Dropping it cancels the request and frees its permit.
pub struct Generation {
    handle: RequestHandle,
    tokenizer: Arc<Tokenizer>,
    detokenizer: IncrementalDetokenizer,
    stop_token_ids: Arc<[u32]>,
    /// Stop strings are looked for only after this many tokens, and not while they are paused.
    min_tokens: usize,
    are_stops_paused: bool,
    seed: Option<u64>,
    /// The prompt, while it is still to be reported.
    echo: Vec<u32>,
    prompt_only: bool,
    usage: Usage,
    queued: Instant,
    scheduled: Option<Instant>,
    metrics: RequestMetrics,
    log: Arc<RequestLog>,
    _permit: OwnedSemaphorePermit,
}

impl Generation {
    pub(super) fn start(
        choice: PreparedChoice,
        constraint: Option<Box<dyn Constraint>>,
        generator: &Generator,
        log: Arc<RequestLog>,
    ) -> Self {
        let tokenizer = Arc::clone(&generator.tokenizer);
        let (request, queued) = (choice.request, Instant::now());
        Self {
            detokenizer: IncrementalDetokenizer::after(&request.prompt, &choice.stop, &tokenizer),
            tokenizer,
            stop_token_ids: choice.stop_token_ids,
            min_tokens: choice.min_tokens,
            are_stops_paused: false,
            seed: request.sampling.seed,
            echo: if choice.echo {
                request.prompt.clone()
            } else {
                Vec::new()
            },
            prompt_only: choice.prompt_only,
            usage: Usage {
                prompt_characters: choice.prompt_characters,
                prompt_tokens: request.prompt.len(),
                validation: queued - log.arrived,
                ..Usage::default()
            },
            queued,
            scheduled: None,
            metrics: RequestMetrics::start(&request),
            handle: generator.engine.submit(request, constraint),
            log,
            _permit: choice.permit,
        }
    }

    /// Ends after the output that has the summary, or after an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Output, RequestError>> {
        stream::unfold(Some(self), |generation| async {
            let mut generation = generation?;
            let output = generation.next().await;
            let goes_on = matches!(output, Ok(Output { summary: None, .. }));
            Some((output, goes_on.then_some(generation)))
        })
    }

    /// While paused, stop strings are not looked for, and no text is held back for them. This
    /// applies from the next output on.
    pub fn pause_stops(&mut self, is_paused: bool) {
        self.are_stops_paused = is_paused;
    }

    /// Do not call this again after the output that has the summary, or after an error.
    pub async fn next(&mut self) -> Result<Output, RequestError> {
        let error = loop {
            match self.handle.next().await {
                Some(Event::Scheduled(at)) => self.scheduled = Some(at),
                Some(Event::Sampled(sample)) => return Ok(self.output(sample)),
                Some(Event::Failed(reason)) => break RequestError::Generation(reason),
                None => break RequestError::Incomplete,
            }
        };
        self.metrics.fail(&error);
        Err(error)
    }

    fn output(&mut self, sample: Sample) -> Output {
        self.usage.cached_tokens += sample.cached_tokens;
        let prompt = self.prompt_tokens(&sample);
        if self.prompt_only {
            return Output {
                prompt,
                token: None,
                top_tokens: Vec::new(),
                text: String::new(),
                summary: Some(self.finish(FinishReason::Length, String::new())),
            };
        }
        self.usage.generated_tokens += 1;

        self.detokenizer.ignores_stops =
            self.are_stops_paused || self.usage.generated_tokens <= self.min_tokens;
        // A stop token is known by its id, because at the length limit the reason is `Length`.
        let (text, scanned) = match self.stop_token_ids.contains(&sample.id) {
            true => self.detokenizer.push_stop_token(sample.id, &self.tokenizer),
            false => (self.detokenizer).push(sample.id, sample.finish.is_some(), &self.tokenizer),
        };
        let stopped = scanned.stop.is_some().then_some(FinishReason::StopSequence);
        Output {
            prompt,
            token: Some(self.token(sample.id, text, sample.logprob)),
            top_tokens: self.top_tokens(&sample.top),
            text: scanned.text,
            summary: (sample.finish.or(stopped))
                .map(|reason| self.finish(reason, scanned.stop.unwrap_or_default())),
        }
    }

    fn token(&self, id: u32, text: String, logprob: f32) -> Token {
        Token {
            id,
            text,
            bytes: self.tokenizer.bytes(id),
            logprob,
            special: self.tokenizer.is_special(id),
        }
    }

    fn top_tokens(&self, top: &[(u32, f32)]) -> Vec<Token> {
        (top.iter())
            .map(|&(id, logprob)| self.token(id, self.tokenizer.decode_alone(id), logprob))
            .collect()
    }

    fn prompt_tokens(&mut self, sample: &Sample) -> Vec<PromptToken> {
        // The first prompt token has no log-probability.
        let scores = once(None).chain((0..).map(Some));
        (take(&mut self.echo).into_iter().zip(scores))
            .map(|(id, score): (u32, Option<usize>)| PromptToken {
                id,
                text: self.tokenizer.decode_alone(id),
                bytes: self.tokenizer.bytes(id),
                logprob: score.and_then(|at| sample.prompt_logprobs.get(at).copied()),
                top_tokens: (score.and_then(|at| sample.prompt_top.get(at)))
                    .map_or_else(Vec::new, |top| self.top_tokens(top)),
            })
            .collect()
    }

    fn finish(&mut self, reason: FinishReason, stop_text: String) -> Summary {
        let scheduled = self.scheduled.unwrap_or(self.queued);
        let summary = Summary {
            reason,
            stop_text,
            seed: self.seed,
            usage: Usage {
                queue: scheduled - self.queued,
                inference: scheduled.elapsed(),
                ..self.usage
            },
        };
        self.metrics.succeed(&summary);
        summary
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if let Some(cause) = self.metrics.failure() {
            self.log.fail(cause);
        }
        self.usage.queue = self.scheduled.unwrap_or_else(Instant::now) - self.queued;
        self.log.add(&self.usage);
    }
}
