//! One native request, from its body to its answer or its events.

use std::future::ready;
use std::mem::take;

use axum::response::Response;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};

use super::wire::{
    Details, GenerateParameters, GenerateRequest, GenerateResponse, OtherSequence, Sequence,
    StreamDetails, StreamEvent, StreamItem,
};
use crate::error::{RequestError, ValidationError};
use crate::generation::{
    Choice, Generation, Output, Parameters, Prompt, Sampling, Transcript, Usage,
};
use crate::http::App;
use crate::http::error::ApiError;
use crate::http::grammar::Format;
use crate::http::reply::{Reply, event};

pub struct Call {
    inputs: String,
    parameters: GenerateParameters,
    /// `generated_text` so far. It starts with the prompt if that is to be returned.
    text: String,
    details: bool,
}

impl Call {
    pub fn new(request: GenerateRequest, full_text_by_default: bool) -> Self {
        let parameters = request.parameters.unwrap_or_else(|| GenerateParameters {
            do_sample: Some(true),
            ..GenerateParameters::default()
        });
        let full_text = parameters.return_full_text.unwrap_or(full_text_by_default);
        Self {
            text: if full_text {
                request.inputs.clone()
            } else {
                String::new()
            },
            inputs: request.inputs,
            details: parameters.details == Some(true)
                || parameters.decoder_input_details == Some(true),
            parameters,
        }
    }

    /// The usage is that of the best sequence.
    pub async fn complete(mut self, app: &App) -> Result<(GenerateResponse, Usage), RequestError> {
        let generations = self.start(app).await?.into_iter();
        let mut transcripts = try_join_all(generations.map(Generation::into_transcript)).await?;
        transcripts.sort_by(|a, b| mean_logprob(b).total_cmp(&mean_logprob(a)));
        let best = transcripts.remove(0);
        let usage = best.summary.usage;

        let others = transcripts.into_iter().map(|other| OtherSequence {
            generated_text: self.generated_text(&other),
            sequence: sequence(other),
        });
        let response = GenerateResponse {
            generated_text: self.generated_text(&best),
            details: self.details.then(|| Details {
                sequence: sequence(best),
                best_of_sequences: others.collect(),
            }),
        };
        Ok((response, usage))
    }

    fn generated_text(&self, transcript: &Transcript) -> String {
        self.text.clone() + &transcript.text + &transcript.summary.stop_text
    }

    /// Any error, even a refusal, is the last event of a stream with status 200.
    pub async fn stream(mut self, app: &App, reply: Reply) -> Response {
        let generation = match self.start_streamed(app).await {
            Ok(generation) => generation,
            Err(error) => {
                let error = ApiError::in_stream(error);
                let refusal = error.refusal();
                let mut response = reply.stream(stream::iter([event(StreamItem::Error(error))]));
                if let Some(refusal) = refusal {
                    response.extensions_mut().insert(refusal);
                }
                return response;
            }
        };
        let outputs = generation.into_stream().enumerate();
        let items = outputs.filter_map(move |(count, output)| {
            ready(match output {
                Ok(output) => self.stream_event(count + 1, output).map(StreamItem::Token),
                Err(error) => Some(StreamItem::Error(ApiError::in_stream(error))),
            })
        });
        reply.stream(items.map(event))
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

    async fn start_streamed(&mut self, app: &App) -> Result<Generation, RequestError> {
        if self.parameters.best_of.is_some_and(|count| count != 1) {
            return Err(ValidationError::StreamedBestOf.into());
        }
        if self.parameters.decoder_input_details == Some(true) {
            return Err(ValidationError::StreamedInputDetails.into());
        }
        Ok(self.start(app).await?.remove(0))
    }

    /// Starts `best_of` generations, or none.
    async fn start(&mut self, app: &App) -> Result<Vec<Generation>, RequestError> {
        let generator = &app.generator;
        let count = best_of(&self.parameters, generator.limits().max_best_of)?;
        let parameters = translate(take(&mut self.parameters))?;
        let prompts = std::iter::repeat_n(Prompt::Text(take(&mut self.inputs)), count);
        let accepted = try_join_all(prompts.map(|prompt| generator.accept(prompt, &parameters)));
        Ok((accepted.await?.into_iter())
            .map(|accepted| generator.start(accepted))
            .collect())
    }
}

fn mean_logprob(transcript: &Transcript) -> f32 {
    let logprobs = transcript.tokens.iter().map(|token| token.logprob);
    logprobs.sum::<f32>() / transcript.tokens.len() as f32
}

fn sequence(transcript: Transcript) -> Sequence {
    Sequence {
        finish_reason: transcript.summary.reason,
        generated_tokens: transcript.summary.usage.generated_tokens,
        seed: transcript.summary.seed,
        prefill: transcript.prompt,
        tokens: transcript.tokens,
        top_tokens: transcript.top_tokens,
    }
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
        grammar: grammar.map_err(ValidationError::Grammar)?,
        adapter: wire.adapter_id,
        sampling: Sampling {
            choice: if wire.do_sample == Some(true) {
                Choice::Sample
            } else {
                Choice::Implied
            },
            watermark: wire.watermark == Some(true),
            repetition_penalty: wire.repetition_penalty,
            frequency_penalty: wire.frequency_penalty,
            temperature: wire.temperature,
            top_k: wire.top_k,
            top_p: wire.top_p,
            typical_p: wire.typical_p,
            seed: wire.seed,
            ..Sampling::default()
        },
        ..Parameters::default()
    })
}
