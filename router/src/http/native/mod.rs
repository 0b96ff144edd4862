//! TGI's own routes: `/generate`, `/generate_stream` and `/`.

mod wire;

use std::mem::take;

use axum::response::Response;
use futures_util::{StreamExt, stream};

use super::error::{ApiError, Body};
use super::reply::{Reply, event};
use super::{App, State};
use crate::error::{RequestError, ValidationError};
use crate::generation::{Choice, Generation, Output, Parameters, Prompt, Sampling, Usage};
use wire::{
    Details, GenerateParameters, GenerateRequest, GenerateResponse, StreamDetails, StreamEvent,
};

pub(super) async fn generate(
    app: State,
    Body(request): Body<GenerateRequest>,
) -> Result<Response, ApiError> {
    let reply = Reply::new(&app, request.inputs.chars().count());
    let (response, usage) = Call::new(request, false).complete(&app).await?;
    Ok(reply.json(&[usage], response))
}

pub(super) async fn generate_stream(app: State, Body(request): Body<GenerateRequest>) -> Response {
    let reply = Reply::new(&app, request.inputs.chars().count());
    Call::new(request, false).stream(&app, reply).await
}

/// The route of the Hugging Face clients, which follows the Inference API's conventions.
pub(super) async fn generate_either_way(
    app: State,
    Body(request): Body<GenerateRequest>,
) -> Result<Response, ApiError> {
    let reply = Reply::new(&app, request.inputs.chars().count());
    let streams = request.stream == Some(true);
    let task = app.model.model_pipeline_tag.as_deref();
    let call = Call::new(request, task.is_none_or(|task| task == "text-generation"));
    if streams {
        return Ok(call.stream(&app, reply).await);
    }
    let (response, usage) = call.complete(&app).await?;
    Ok(reply.json(&[usage], [response]))
}

struct Call {
    inputs: String,
    parameters: GenerateParameters,
    /// `generated_text` so far. It starts with the prompt if that is to be returned.
    text: String,
    details: bool,
    input_details: bool,
}

impl Call {
    fn new(request: GenerateRequest, full_text_by_default: bool) -> Self {
        let parameters = request.parameters.unwrap_or_else(|| GenerateParameters {
            do_sample: Some(true),
            ..GenerateParameters::default()
        });
        let full_text = parameters.return_full_text.unwrap_or(full_text_by_default);
        let input_details = parameters.decoder_input_details == Some(true);
        Self {
            text: if full_text {
                request.inputs.clone()
            } else {
                String::new()
            },
            inputs: request.inputs,
            details: input_details || parameters.details == Some(true),
            input_details,
            parameters,
        }
    }

    async fn complete(mut self, app: &App) -> Result<(GenerateResponse, Usage), RequestError> {
        let transcript = self.start(app).await?.into_transcript().await?;
        let summary = transcript.summary;
        let response = GenerateResponse {
            generated_text: self.text + &transcript.text + &summary.stop_text,
            details: self.details.then_some(Details {
                finish_reason: summary.reason,
                generated_tokens: summary.usage.generated_tokens,
                seed: summary.seed,
                prefill: summary.prompt,
                tokens: transcript.tokens,
                top_tokens: transcript.top_tokens,
            }),
        };
        Ok((response, summary.usage))
    }

    /// Any error, even a refusal, is the last event of a stream with status 200.
    async fn stream(mut self, app: &App, reply: Reply) -> Response {
        let started = if self.input_details {
            Err(ValidationError::StreamedInputDetails.into())
        } else {
            self.start(app).await
        };
        let outputs = match started {
            Ok(generation) => generation.into_stream().left_stream(),
            Err(refusal) => stream::iter([Err(refusal)]).right_stream(),
        };
        reply.stream(
            outputs
                .enumerate()
                .map(move |(count, output)| match output {
                    Ok(output) => event(self.stream_event(count + 1, output)),
                    Err(error) => event(ApiError::in_stream(error)),
                }),
        )
    }

    fn stream_event(&mut self, index: usize, output: Output) -> StreamEvent {
        self.text.push_str(&output.text);
        let summary = output.summary;
        StreamEvent {
            index,
            token: output.token,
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
        }
    }

    async fn start(&mut self, app: &App) -> Result<Generation, RequestError> {
        let parameters = translate(
            take(&mut self.parameters),
            app.generator.limits().max_best_of,
        )?;
        let prompt = Prompt::Text(take(&mut self.inputs));
        Ok(app
            .generator
            .start(app.generator.accept(prompt, &parameters).await?))
    }
}

fn translate(wire: GenerateParameters, max_best_of: usize) -> Result<Parameters, ValidationError> {
    if let Some(given) = wire
        .best_of
        .filter(|&given| given == 0 || given > max_best_of)
    {
        return Err(ValidationError::BestOf {
            max: max_best_of,
            given,
        });
    }
    ValidationError::refuse_unsupported(&[
        ("`best_of` > 1", wire.best_of > Some(1)),
        ("`watermark`", wire.watermark == Some(true)),
        ("`grammar`", wire.grammar.is_some()),
        ("`adapter_id`", wire.adapter_id.is_some()),
    ])?;
    Ok(Parameters {
        max_new_tokens: wire.max_new_tokens,
        truncate: wire.truncate,
        stop: wire.stop.unwrap_or_default(),
        ignore_eos: false,
        top_n_tokens: wire.top_n_tokens.unwrap_or(0),
        prompt_logprobs: wire.decoder_input_details == Some(true),
        sampling: Sampling {
            choice: if wire.do_sample == Some(true) {
                Choice::Sample
            } else {
                Choice::Implied
            },
            temperature: wire.temperature,
            top_k: wire.top_k,
            top_p: wire.top_p,
            typical_p: wire.typical_p,
            repetition_penalty: wire.repetition_penalty,
            frequency_penalty: wire.frequency_penalty,
            presence_penalty: None,
            seed: wire.seed,
        },
    })
}
