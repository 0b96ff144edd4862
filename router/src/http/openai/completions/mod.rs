//! `POST /v1/completions`.

mod scribe;

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::answer::{Answer, Envelope, Identity};
use super::controls::Controls;
use crate::error::ValidationError;
use crate::generation::{Parameters, Prompt};
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::reply::Reply;
use crate::http::{App, State};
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
    prompt: Prompts,
    /// Puts the prompt before the text, and its tokens into `logprobs`. `max_tokens` may then be 0.
    echo: Option<bool>,
    /// Reports each token's log-probability, and this many of the likeliest tokens.
    logprobs: Option<u32>,
    /// Refused unless it is 1 or `n`.
    best_of: Option<usize>,
    /// Refused.
    suffix: Option<serde_json::Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, a list of token ids, or a list of either"
)]
enum Prompts {
    Text(String),
    TokenIds(Vec<u32>),
    Texts(Vec<String>),
    TokenIdLists(Vec<Vec<u32>>),
}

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
pub async fn completions(
    app: State,
    Body(body): Body<Box<RawValue>>,
) -> Result<Response, ApiError> {
    respond(&app, &body).await
}

pub async fn respond(app: &App, body: &RawValue) -> Result<Response, ApiError> {
    let (fields, controls): (Fields, Controls) = (parse(body)?, parse(body)?);
    let generator = &app.generator;
    let per_prompt = controls.choices_per_prompt();
    fields.refuse_unsupported(per_prompt)?;
    let (echo, has_logprobs) = (fields.echo == Some(true), fields.logprobs.is_some());
    let top_n_tokens = fields.logprobs.unwrap_or(0);
    let parameters = Parameters {
        top_n_tokens,
        echo,
        prompt_logprobs: echo && has_logprobs,
        prompt_top_n_tokens: if echo { top_n_tokens } else { 0 },
        ..controls.parameters(generator)
    };
    let prompts = fields
        .prompt
        .into_list(generator.limits().max_client_batch_size)?;
    let reply = Reply::new(app, prompts.iter().map(Prompt::num_characters).sum());
    let accepted = controls.accept(generator, &prompts, &parameters).await?;

    let mut scribes = Vec::new();
    for prompt in prompts {
        let text = if echo || has_logprobs {
            generator
                .off_loop(|tokenizer| PromptText::of(prompt, tokenizer))
                .await??
        } else {
            PromptText::default()
        };
        for _ in 0..per_prompt {
            scribes.push(CompletionScribe::new(
                scribes.len(),
                text.clone(),
                echo,
                has_logprobs,
            ));
        }
    }
    let generations = accepted
        .into_iter()
        .map(|accepted| generator.start(accepted));
    let answer = Answer {
        choices: generations.zip(scribes).collect(),
        controls,
    };
    let model = answer.controls.adapter(generator).unwrap_or(&app.model_id);
    let identity = Identity::new("text_completion", "cmpl", model);
    if answer.controls.streams() {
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

impl Prompts {
    fn into_list(self, max: usize) -> Result<Vec<Prompt>, ApiError> {
        let prompts = match self {
            Self::Text(text) => vec![Prompt::Text(text)],
            Self::TokenIds(ids) => vec![Prompt::TokenIds(ids)],
            Self::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
            Self::TokenIdLists(lists) => lists.into_iter().map(Prompt::TokenIds).collect(),
        };
        if prompts.len() > max {
            let message =
                format!("Number of prompts exceeds the maximum allowed batch size of {max}");
            return Err(refusal("batch size exceeded", message));
        }
        Ok(prompts)
    }
}

fn refusal(error_type: &'static str, message: String) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, error_type, message)
}
