//! Follows a running request: gives its tokens their text, and ends it at a stop string.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};
use serde::Serialize;
use tokio::sync::OwnedSemaphorePermit;

use super::Accepted;
use crate::engine::{Engine, Event, Ticket};
use crate::error::RequestError;
use crate::scheduler::{FinishReason, Sample};
use crate::text::{Detokenizer, StopScanner, Tokenizer};

#[derive(Serialize)]
pub struct Token {
    pub id: u32,
    pub text: String,
    pub logprob: f32,
    pub special: bool,
}

#[derive(Serialize)]
pub struct PromptToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

/// One generated token.
pub struct Output {
    pub token: Token,
    pub top_tokens: Vec<Token>,
    /// What the answer grows by. It has no special tokens, and no part of a stop string.
    pub text: String,
    /// Comes with the last token.
    pub summary: Option<Summary>,
}

pub struct Summary {
    pub reason: FinishReason,
    /// The stop string that follows the answer, or nothing.
    pub stop_text: String,
    pub seed: Option<u64>,
    /// Empty unless the prompt's log-probabilities were asked for.
    pub prompt: Vec<PromptToken>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub validation: Duration,
    pub queue: Duration,
    pub inference: Duration,
}

/// A whole generation.
pub struct Transcript {
    pub tokens: Vec<Token>,
    pub top_tokens: Vec<Vec<Token>>,
    pub text: String,
    pub summary: Summary,
}

/// A request in the engine. Dropping it cancels the request and frees its place.
pub struct Generation {
    ticket: Ticket,
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    stops: StopScanner,
    seed: Option<u64>,
    /// Empty unless its log-probabilities were asked for.
    scored_prompt: Vec<u32>,
    prompt_logprobs: Vec<f32>,
    usage: Usage,
    queued: Instant,
    scheduled: Option<Instant>,
    _place: OwnedSemaphorePermit,
}

impl Generation {
    pub(super) fn start(accepted: Accepted, engine: &Engine, tokenizer: Arc<Tokenizer>) -> Self {
        let Accepted {
            request,
            stop,
            place,
            received,
        } = accepted;
        let queued = Instant::now();
        Self {
            detokenizer: Detokenizer::after(&request.prompt, &tokenizer),
            tokenizer,
            stops: StopScanner::new(&stop),
            seed: request.sampling.seed,
            scored_prompt: if request.prompt_logprobs {
                request.prompt.clone()
            } else {
                Vec::new()
            },
            prompt_logprobs: Vec::new(),
            usage: Usage {
                prompt_tokens: request.prompt.len(),
                validation: queued - received,
                ..Usage::default()
            },
            queued,
            scheduled: None,
            ticket: engine.submit(request),
            _place: place,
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

    pub async fn into_transcript(mut self) -> Result<Transcript, RequestError> {
        let (mut tokens, mut top_tokens, mut text) = (Vec::new(), Vec::new(), String::new());
        loop {
            let output = self.next().await?;
            tokens.push(output.token);
            top_tokens.push(output.top_tokens);
            text.push_str(&output.text);
            if let Some(summary) = output.summary {
                return Ok(Transcript {
                    tokens,
                    top_tokens,
                    text,
                    summary,
                });
            }
        }
    }

    async fn next(&mut self) -> Result<Output, RequestError> {
        loop {
            match self.ticket.next().await.ok_or(RequestError::Incomplete)? {
                Event::Scheduled(at) => self.scheduled = self.scheduled.or(Some(at)),
                Event::Sampled(sample) => return Ok(self.output(sample)),
                Event::Failed(reason) => return Err(RequestError::Generation(reason)),
            }
        }
    }

    fn output(&mut self, sample: Sample) -> Output {
        self.usage.generated_tokens += 1;
        self.prompt_logprobs.extend(sample.prompt_logprobs);

        let is_last = sample.finish.is_some();
        let text = self.detokenizer.push(sample.id, is_last, &self.tokenizer);
        let token = self.token(sample.id, text, sample.logprob);
        let scanned = self.stops.push(&token.text, token.special, is_last);
        let stopped = scanned.stop.is_some().then_some(FinishReason::StopSequence);
        Output {
            token,
            top_tokens: (sample.top.into_iter())
                .map(|(id, logprob)| self.token(id, self.tokenizer.decode_alone(id), logprob))
                .collect(),
            text: scanned.text,
            summary: (sample.finish.or(stopped))
                .map(|reason| self.summary(reason, scanned.stop.unwrap_or_default())),
        }
    }

    fn token(&self, id: u32, text: String, logprob: f32) -> Token {
        Token {
            id,
            text,
            logprob,
            special: self.tokenizer.is_special(id),
        }
    }

    fn summary(&self, reason: FinishReason, stop_text: String) -> Summary {
        let scheduled = self.scheduled.unwrap_or(self.queued);
        let usage = Usage {
            queue: scheduled - self.queued,
            inference: scheduled.elapsed(),
            ..self.usage
        };
        tracing::debug!(
            "Generated {} tokens after a prompt of {} in {:.1?} ({reason:?})",
            usage.generated_tokens,
            usage.prompt_tokens,
            usage.inference,
        );
        // Nothing predicts the first token.
        let logprobs = std::iter::once(None).chain(self.prompt_logprobs.iter().copied().map(Some));
        let prompt = (self.scored_prompt.iter().zip(logprobs))
            .map(|(&id, logprob)| PromptToken {
                id,
                text: self.tokenizer.decode_alone(id),
                logprob,
            })
            .collect();
        Summary {
            reason,
            stop_text,
            seed: self.seed,
            prompt,
            usage,
        }
    }
}
