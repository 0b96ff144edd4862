//! `POST /v1/completions`.

mod scribe;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::answer::{Call, Envelope, Identity};
use super::controls::Controls;
use crate::error::ValidationError;
use crate::generation::{Parameters, Prompt};
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::reply::Reply;
use crate::http::{App, Log, State};
use crate::text::Input;
use scribe::{CompletionChoice, CompletionScribe, PromptText};

#[derive(ToSchema)]
#[expect(
    dead_code,
    reason = "it only describes the body, whose halves are parsed apart"
)]
#[schema(examples(
    json!({"prompt": "The capital of France is", "max_tokens": 20}),
    json!({"prompt": ["One", "Two"], "max_tokens": 2, "echo": true, "logprobs": 2, "stream": true}),
))]
pub struct CompletionRequest {
    #[serde(flatten)]
    #[schema(inline)]
    fields: Fields,
    #[serde(flatten)]
    controls: Controls,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = CompletionFields)]
struct Fields {
    #[schema(value_type = Prompts)]
    prompt: Box<RawValue>,
    /// Puts the prompt before the text, and its tokens into `logprobs`. `max_tokens` may then be 0.
    echo: Option<bool>,
    /// Reports each token's log-probability, and this many of the likeliest tokens.
    logprobs: Option<u32>,
    /// Refused unless it is 1 or `n`.
    best_of: Option<usize>,
    /// Refused.
    #[schema(value_type = Option<serde_json::Value>)]
    suffix: Option<IgnoredAny>,
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes what `parse_prompts` reads")]
enum Prompts {
    Text(String),
    TokenIds(Vec<u32>),
    Texts(Vec<String>),
    TokenIdLists(Vec<Vec<u32>>),
}

pub type CompletionCall = Call<CompletionScribe>;

/// Continue texts
#[utoipa::path(
    post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest,
    responses((
        status = 200, description = "The completion, or its chunks and then `[DONE]`",
        content(
            (Envelope<CompletionChoice> = "application/json"),
            (Envelope<CompletionChoice> = "text/event-stream"),
        ),
    )),
)]
pub async fn completions(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    respond(&app, &log, body.process(&app, prepare).await?).await
}

/// Blocks.
pub fn prepare(app: &App, json: &RawValue) -> Result<CompletionCall, ApiError> {
    let (fields, controls): (Fields, Controls) = (parse(json)?, parse(json)?);
    let generator = &app.generator;
    let model = controls.adapter(generator).map(str::to_owned);
    let (parameters, delivery) = controls.split(app, model)?;
    let per_prompt = delivery.choices_per_prompt;
    fields.refuse_unsupported(per_prompt)?;
    let (echo, has_logprobs) = (fields.echo == Some(true), fields.logprobs.is_some());
    let top_n_tokens = fields.logprobs.unwrap_or(0);
    let parameters = Parameters {
        top_n_tokens,
        echo,
        prompt_logprobs: echo && has_logprobs,
        prompt_top_n_tokens: if echo { top_n_tokens } else { 0 },
        ..parameters
    };
    let prompts = parse_prompts(&fields.prompt, generator.limits().max_client_batch_size)?;
    let reply = Reply::new(app, prompts.iter().map(Prompt::num_characters).sum());
    let prepared = generator.prepare(&prompts, per_prompt, parameters)?;

    let mut scribes = Vec::new();
    for prompt in prompts {
        let text = Arc::new(if echo || has_logprobs {
            PromptText::of(prompt, generator.tokenizer())?
        } else {
            PromptText::default()
        });
        for _ in 0..per_prompt {
            scribes.push(CompletionScribe::new(
                scribes.len(),
                &text,
                echo,
                has_logprobs,
            ));
        }
    }
    Ok(Call {
        prepared,
        scribes,
        delivery,
        reply,
    })
}

pub async fn respond(app: &App, log: &Log, call: CompletionCall) -> Result<Response, ApiError> {
    let (answer, reply) = call.start(app, log).await?;
    let model = &answer.delivery.model;
    let identity = Identity::new("text_completion", "cmpl", model);
    if answer.delivery.streams {
        return Ok(reply.stream(answer.events(identity)));
    }
    let (choices, usages) = answer.whole::<CompletionChoice>().await?;
    Ok(reply.json(&usages, identity.wrap(choices, Some(&usages))))
}

impl Fields {
    fn refuse_unsupported(&self, choices_per_prompt: usize) -> Result<(), ApiError> {
        if self.suffix.is_some() {
            let message = ValidationError::Unsupported("`suffix`").to_string();
            return Err(refusal("suffix not supported", message));
        }
        if self
            .best_of
            .is_some_and(|count| count != 1 && count != choices_per_prompt)
        {
            return Err(ValidationError::Unsupported("`best_of` other than `n`").into());
        }
        Ok(())
    }
}

/// Reads a [`Prompts`] by its first characters. As an untagged enum it would first be copied into
/// a tree, and a list would be built before its length is known.
fn parse_prompts(json: &RawValue, max: usize) -> Result<Vec<Prompt>, ApiError> {
    fn read<T: DeserializeOwned>(json: &str) -> Result<T, ValidationError> {
        serde_json::from_str(json).map_err(|_| ValidationError::PromptType)
    }
    let json = json.get();
    let text = |text| Prompt::Text(Input::raw(text));
    let Some(items) = json.strip_prefix('[').map(str::trim_start) else {
        return Ok(vec![text(read(json)?)]);
    };
    if !items.starts_with(['"', '[']) {
        return Ok(vec![Prompt::TokenIds(read(json)?)]);
    }
    if read::<Vec<IgnoredAny>>(json)?.len() > max {
        let message = format!("Number of prompts exceeds the maximum allowed batch size of {max}");
        return Err(refusal("batch size exceeded", message));
    }
    Ok(if items.starts_with('"') {
        read::<Vec<_>>(json)?.into_iter().map(text).collect()
    } else {
        read::<Vec<_>>(json)?
            .into_iter()
            .map(Prompt::TokenIds)
            .collect()
    })
}

fn refusal(error_type: &'static str, message: String) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, error_type, message)
}
