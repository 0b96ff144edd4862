//! `POST /v1/completions`.

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, stream};

use super::wire::{Completion, CompletionChoice, CompletionRequest, Identity, Prompts, Stops};
use super::{done_event, error_event, finish_reason, identity, token_counts};
use crate::error::{RequestError, ValidationError};
use crate::generation::{Choice, Generation, Output, Parameters, Prompt, Sampling, Usage};
use crate::http::State;
use crate::http::body::Body;
use crate::http::error::ApiError;
use crate::http::reply::{EventResult, Reply, event};

/// A refusal is a plain HTTP error even when a stream was asked for, so that clients retry a 429.
pub async fn completions(
    app: State,
    Body(mut request): Body<CompletionRequest>,
) -> Result<Response, ApiError> {
    let parameters = translate(&mut request)?;
    let prompts = prompts(request.prompt, app.generator.limits().max_client_batch_size)?;
    let reply = Reply::new(&app, prompts.iter().map(Prompt::num_characters).sum());

    let accepted = prompts
        .into_iter()
        .map(|prompt| app.generator.accept(prompt, &parameters));
    let accepted = try_join_all(accepted).await?;
    let generations = accepted
        .into_iter()
        .map(|accepted| app.generator.start(accepted))
        .collect();

    let identity = identity(&app, "text_completion", "cmpl");
    if request.stream == Some(true) {
        let include_usage = request
            .stream_options
            .and_then(|options| options.include_usage);
        Ok(reply.stream(chunks(generations, identity, include_usage == Some(true))))
    } else {
        Ok(complete(generations, identity, reply).await?)
    }
}

async fn complete(
    generations: Vec<Generation>,
    identity: Identity,
    reply: Reply,
) -> Result<Response, RequestError> {
    let transcripts =
        try_join_all(generations.into_iter().map(Generation::into_transcript)).await?;
    let usages: Vec<_> = transcripts
        .iter()
        .map(|transcript| transcript.summary.usage)
        .collect();
    let choices: Vec<_> = (transcripts.into_iter().enumerate())
        .map(|(index, transcript)| CompletionChoice {
            index,
            text: transcript.text,
            logprobs: (),
            finish_reason: Some(finish_reason(transcript.summary.reason)),
        })
        .collect();
    let usage = Some(token_counts(&usages));
    Ok(reply.json(
        &usages,
        Completion {
            identity: &identity,
            choices: &choices,
            usage,
        },
    ))
}

/// Interleaves the prompts' tokens as they come. An error in one ends them all.
fn chunks(
    generations: Vec<Generation>,
    identity: Identity,
    include_usage: bool,
) -> impl Stream<Item = EventResult> {
    let outputs = stream::select_all(generations.into_iter().enumerate().map(
        |(index, of_prompt)| {
            of_prompt
                .into_stream()
                .map(move |output| (index, output))
                .boxed()
        },
    ));
    let chunker = Chunker {
        identity,
        usages: Vec::new(),
    };
    let events = stream::unfold(Some((outputs, chunker)), move |state| async move {
        let (mut outputs, mut chunker) = state?;
        loop {
            match outputs.next().await {
                Some((_, Ok(output))) if is_held_back(&output) => {}
                Some((index, Ok(output))) => {
                    return Some((chunker.token(index, output), Some((outputs, chunker))));
                }
                Some((_, Err(error))) => return Some((error_event(error), None)),
                None => return include_usage.then(|| (chunker.total(), None)),
            }
        }
    });
    events.chain(stream::iter([done_event()]))
}

fn is_held_back(output: &Output) -> bool {
    let is_special = output.token.as_ref().is_some_and(|token| token.special);
    output.text.is_empty() && !is_special && output.summary.is_none()
}

struct Chunker {
    identity: Identity,
    /// Of the prompts that have finished.
    usages: Vec<Usage>,
}

impl Chunker {
    fn token(&mut self, index: usize, output: Output) -> EventResult {
        let (reason, usage) = output.summary.map(|end| (end.reason, end.usage)).unzip();
        self.usages.extend(usage);
        let finish_reason = reason.map(finish_reason);
        event(Completion {
            identity: &self.identity,
            choices: &[CompletionChoice {
                index,
                text: output.text,
                logprobs: (),
                finish_reason,
            }],
            usage: usage.map(|usage| token_counts(&[usage])),
        })
    }

    fn total(&self) -> EventResult {
        let usage = Some(token_counts(&self.usages));
        event(Completion {
            identity: &self.identity,
            choices: &[],
            usage,
        })
    }
}

fn prompts(wire: Prompts, max: usize) -> Result<Vec<Prompt>, ApiError> {
    let prompts = match wire {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::TokenIds(ids) => vec![Prompt::TokenIds(ids)],
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::TokenIdLists(lists) => lists.into_iter().map(Prompt::TokenIds).collect(),
    };
    if prompts.len() > max {
        let message = format!("Number of prompts exceeds the maximum allowed batch size of {max}");
        return Err(ApiError::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "batch size exceeded",
            message,
        ));
    }
    Ok(prompts)
}

fn translate(wire: &mut CompletionRequest) -> Result<Parameters, ApiError> {
    if wire.suffix.is_some() {
        let message = ValidationError::Unsupported("`suffix`").to_string();
        return Err(ApiError::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "suffix not supported",
            message,
        ));
    }
    ValidationError::refuse_unsupported(&[
        ("`n` other than 1", wire.n.is_some_and(|n| n != 1)),
        (
            "`best_of` other than 1",
            wire.best_of.is_some_and(|n| n != 1),
        ),
        ("`echo`", wire.echo == Some(true)),
        ("`logprobs`", wire.logprobs.is_some()),
        (
            "`logit_bias`",
            wire.logit_bias
                .as_ref()
                .is_some_and(|biases| !biases.is_empty()),
        ),
    ])?;
    let greedy = wire.temperature == Some(0.0);
    Ok(Parameters {
        max_new_tokens: wire.max_completion_tokens.or(wire.max_tokens),
        stop: match wire.stop.take() {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Many(stops)) => stops,
            None => Vec::new(),
        },
        ignore_eos: wire.ignore_eos == Some(true),
        sampling: Sampling {
            choice: if greedy {
                Choice::Greedy
            } else {
                Choice::Sample
            },
            temperature: wire.temperature.filter(|_| !greedy),
            top_p: wire.top_p,
            repetition_penalty: wire.repetition_penalty,
            frequency_penalty: wire.frequency_penalty,
            presence_penalty: wire.presence_penalty,
            seed: wire.seed,
            ..Sampling::default()
        },
        ..Parameters::default()
    })
}
