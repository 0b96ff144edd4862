//! One native request, from its body to its answer or its events.

use std::future::ready;
use std::mem::take;
use std::pin::pin;

use axum::Extension;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::wire::{
    Details, GenerateParameters, GenerateRequest, GenerateResponse, OtherSequence, Sequence,
    StreamDetails, StreamEvent, StreamItem,
};
use crate::error::{RequestError, ValidationError};
use crate::generation::{
    Decoding, Generation, Generator, Output, Parameters, PreparedRequest, Prompt, SamplingParams,
    Usage,
};
use crate::http::error::ApiError;
use crate::http::grammar::Format;
use crate::http::reply::{Reply, event};
use crate::http::{App, Log};
use crate::images::{LoadedImages, RequestImages};
use crate::text::Input;

pub struct PendingGenerate {
    /// A validation error is kept, because a stream reports it as an event and not as a status.
    prepared: Result<PreparedRequest, RequestError>,
    encoder: ResponseEncoder,
    pub streams: bool,
    reply: Reply,
}

/// Encodes generations as a response, or as the events of a stream.
struct ResponseEncoder {
    /// `generated_text` so far. It starts with the prompt if that is to be returned.
    text: String,
    details: bool,
}

impl PendingGenerate {
    /// Call this on a worker thread.
    pub fn prepare(
        app: &App,
        request: GenerateRequest,
        images: &RequestImages,
        full_text_by_default: bool,
        streams: bool,
    ) -> Self {
        let parameters = request.parameters.unwrap_or_else(|| GenerateParameters {
            do_sample: Some(true),
            ..GenerateParameters::default()
        });
        let full_text = parameters.return_full_text.unwrap_or(full_text_by_default);
        let encoder = ResponseEncoder {
            text: if full_text {
                request.inputs.clone()
            } else {
                String::new()
            },
            details: parameters.details == Some(true)
                || parameters.decoder_input_details == Some(true),
        };
        let reply = Reply::new(app, request.inputs.chars().count());
        let prepared = raw_input(request.inputs, images).and_then(|(input, images)| {
            prepare(
                &app.generator,
                Prompt::new(input, images),
                parameters,
                streams,
            )
        });
        Self {
            reply,
            prepared,
            encoder,
            streams,
        }
    }

    /// The usage is that of the best sequence.
    pub async fn complete(
        self,
        app: &App,
        log: &Log,
    ) -> Result<(GenerateResponse, Usage, Reply), RequestError> {
        let generations = app.generator.start(self.prepared?, log).await?.into_iter();
        let answers = generations.map(|generation| self.encoder.answer(generation));
        let mut answers = try_join_all(answers).await?;
        answers.sort_by(|(a, _), (b, _)| mean_logprob(b).total_cmp(&mean_logprob(a)));
        let (best, usage) = answers.remove(0);
        let response = GenerateResponse {
            generated_text: best.generated_text,
            details: self.encoder.details.then(|| Details {
                sequence: best.sequence,
                best_of_sequences: answers.into_iter().map(|(other, _)| other).collect(),
            }),
        };
        Ok((response, usage, self.reply))
    }

    /// Any error, even a refusal, is the last event of a stream with status 200.
    pub async fn stream(self, app: &App, log: &Log) -> Response {
        let (mut encoder, reply) = (self.encoder, self.reply);
        let started = async { app.generator.start(self.prepared?, log).await };
        let generation = match started.await {
            Ok(mut generations) => generations.remove(0),
            Err(error) => {
                let error = ApiError::in_stream(error);
                let cause = Extension(error.cause);
                let events = stream::iter([event(StreamItem::Error(error))]);
                return (cause, reply.stream(events)).into_response();
            }
        };
        let outputs = generation.into_stream().enumerate();
        let items = outputs.filter_map(move |(count, output)| {
            ready(match output {
                Ok(output) => encoder
                    .stream_event(count + 1, output)
                    .map(StreamItem::Token),
                Err(error) => Some(StreamItem::Error(ApiError::in_stream(error))),
            })
        });
        reply.stream(items.map(event))
    }
}

/// `inputs`, with the tokens of each image in place of its Markdown.
pub(super) fn raw_input(
    inputs: String,
    images: &RequestImages,
) -> Result<(Input, Option<LoadedImages>), RequestError> {
    let mut input = Input::raw(images.mark_markdown(inputs)?);
    let placed = (images.loaded()?).map(|images| images.place_in_text(&mut input.text));
    (placed.iter()).try_for_each(|images| images.expand(&mut input))?;
    Ok((input, placed))
}

impl ResponseEncoder {
    /// Waits for the whole generation.
    async fn answer(&self, generation: Generation) -> Result<(OtherSequence, Usage), RequestError> {
        let (mut prefill, mut tokens, mut top_tokens) = (Vec::new(), Vec::new(), Vec::new());
        let (mut text, mut outputs) = (self.text.clone(), pin!(generation.into_stream()));
        let summary = loop {
            let output = outputs.try_next().await?.ok_or(RequestError::Incomplete)?;
            prefill.extend(output.prompt);
            tokens.extend(output.token);
            top_tokens.push(output.top_tokens);
            text += &output.text;
            if let Some(summary) = output.summary {
                break summary;
            }
        };
        let answer = OtherSequence {
            generated_text: text + &summary.stop_text,
            sequence: Sequence {
                finish_reason: summary.reason,
                generated_tokens: summary.usage.generated_tokens,
                seed: summary.seed,
                prefill,
                tokens,
                top_tokens,
            },
        };
        Ok((answer, summary.usage))
    }

    fn stream_event(&mut self, index: usize, output: Output) -> Option<StreamEvent> {
        self.text.push_str(&output.text);
        let summary = output.summary;
        Some(StreamEvent {
            index,
            token: output.token?,
            top_tokens: output.top_tokens,
            generated_text: (summary.as_ref()).map(|end| take(&mut self.text) + &end.stop_text),
            details: summary
                .filter(|_| self.details)
                .map(|summary| StreamDetails {
                    finish_reason: summary.reason,
                    generated_tokens: summary.usage.generated_tokens,
                    seed: summary.seed,
                    input_length: summary.usage.prompt_tokens,
                }),
        })
    }
}

fn prepare(
    generator: &Generator,
    prompt: Prompt,
    wire: GenerateParameters,
    streams: bool,
) -> Result<PreparedRequest, RequestError> {
    if streams && wire.best_of.is_some_and(|count| count != 1) {
        return Err(ValidationError::StreamedBestOf.into());
    }
    if streams && wire.decoder_input_details == Some(true) {
        return Err(ValidationError::StreamedInputDetails.into());
    }
    let count = best_of(&wire, generator.limits.max_best_of)?;
    generator.prepare(&[prompt], count, translate(wire)?)
}

fn mean_logprob(answer: &OtherSequence) -> f32 {
    let tokens = &answer.sequence.tokens;
    tokens.iter().map(|token| token.logprob).sum::<f32>() / tokens.len() as f32
}

fn best_of(wire: &GenerateParameters, max: usize) -> Result<usize, ValidationError> {
    let warpers = [wire.temperature, wire.top_p, wire.typical_p];
    let samples =
        wire.do_sample == Some(true) || wire.top_k.is_some() || warpers.iter().any(Option::is_some);
    match wire.best_of {
        None => Ok(1),
        Some(given) if given == 0 || given > max => Err(ValidationError::BestOf { max, given }),
        Some(2..) if !samples => Err(ValidationError::GreedyBestOf),
        Some(2..) if wire.seed.is_some() => Err(ValidationError::SeededBestOf),
        Some(given) => Ok(given),
    }
}

fn translate(wire: GenerateParameters) -> Result<Parameters, ValidationError> {
    // Only OpenAI's `echo` has a use for a generation of no tokens.
    if wire.max_new_tokens == Some(0) {
        return Err(ValidationError::NotPositive("max_new_tokens"));
    }
    let grammar = wire.grammar.map_or(Ok(None), Format::into_grammar);
    let input_details = wire.decoder_input_details == Some(true);
    Ok(Parameters {
        max_new_tokens: wire.max_new_tokens,
        truncate: wire.truncate,
        stop: wire.stop.unwrap_or_default(),
        top_n_tokens: wire.top_n_tokens.unwrap_or(0),
        echo: input_details,
        prompt_logprobs: input_details,
        grammar: grammar?,
        adapter: wire.adapter_id,
        sampling: SamplingParams {
            decoding: if wire.do_sample == Some(true) {
                Decoding::Sample
            } else {
                Decoding::Implied
            },
            watermark: wire.watermark == Some(true),
            repetition_penalty: wire.repetition_penalty,
            frequency_penalty: wire.frequency_penalty,
            temperature: wire.temperature,
            top_k: wire.top_k,
            top_p: wire.top_p,
            typical_p: wire.typical_p,
            seed: wire.seed,
            ..SamplingParams::default()
        },
        ..Parameters::default()
    })
}
