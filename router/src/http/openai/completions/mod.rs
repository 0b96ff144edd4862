//! `POST /v1/completions`.

mod encoder;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::leniency::leniently;
use super::parameters::{CommonParameters, ResponseOptions, parse_halves};
use super::response::{Choices, Envelope, ResponseMetadata};
use crate::error::ValidationError;
use crate::generation::parse_embeddings;
use crate::generation::{Generation, Parameters, PreparedRequest, Prompt};
use crate::http::agents::TextOr;
use crate::http::body::Body;
use crate::http::error::ApiError;
use crate::http::reply::Reply;
use crate::http::{App, Log, State};
use crate::text::Input;
use encoder::{CompletionChoice, CompletionEncoder, PromptText};

const PATH: &str = "/v1/completions";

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
    common: CommonParameters,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = CompletionFields)]
struct Fields {
    /// It is required unless there are `prompt_embeds`.
    #[schema(value_type = Option<Prompts>)]
    prompt: Option<Box<RawValue>>,
    /// The base64 of a safetensors file with one tensor, [tokens, hidden size], or a list of those.
    #[schema(value_type = Option<serde_json::Value>)]
    prompt_embeds: Option<TextOr<String>>,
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

pub struct PendingCompletion {
    prepared: PreparedRequest,
    encoders: Vec<CompletionEncoder>,
    options: ResponseOptions,
    reply: Reply,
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
pub async fn completions(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    respond(&app, &log, body.process(&app, prepare).await?).await
}

/// Call this on a worker thread.
pub fn prepare(app: &App, json: &RawValue) -> Result<PendingCompletion, ApiError> {
    leniently(PATH, app.dialect, json, |json| prepare_strictly(app, json))
}

fn prepare_strictly(app: &App, json: &RawValue) -> Result<PendingCompletion, ApiError> {
    let (fields, common) = parse_halves::<Fields>(PATH, json, &[])?;
    let generator = &app.generator;
    let model = generator
        .adapters
        .answering(common.model())
        .map(str::to_owned);
    let (parameters, options) = common.split(app, model, usize::MAX)?;
    let per_prompt = options.choices_per_prompt;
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
    let limits = generator.limits.under(parameters.dialect);
    let prompts = fields.into_prompts(app, limits.max_client_batch_size)?;
    let reply = Reply::new(app, prompts.iter().map(Prompt::num_characters).sum());
    let prepared = generator.prepare(&prompts, per_prompt, parameters)?;

    let mut encoders = Vec::new();
    for prompt in prompts {
        let text = Arc::new(if echo || has_logprobs {
            PromptText::of(prompt, &generator.tokenizer)?
        } else {
            PromptText::default()
        });
        for _ in 0..per_prompt {
            encoders.push(CompletionEncoder::new(
                encoders.len(),
                &text,
                echo,
                has_logprobs,
            ));
        }
    }
    Ok(PendingCompletion {
        prepared,
        encoders,
        options,
        reply,
    })
}

pub async fn respond(
    app: &App,
    log: &Log,
    pending: PendingCompletion,
) -> Result<Response, ApiError> {
    let (options, reply) = (pending.options, pending.reply);
    let generations = app.generator.start(pending.prepared, log).await?;
    let outputs = generations.into_iter().map(Generation::into_stream);
    let choices = Choices::new(outputs, pending.encoders, &options);
    let metadata = ResponseMetadata::new("text_completion", "cmpl", &options.model);
    if options.streams {
        return Ok(reply.stream(choices.into_sse(metadata)));
    }
    let (choices, usages) = choices.merge::<CompletionChoice>().await?;
    Ok(reply.json(&usages, metadata.wrap(choices, Some(&usages))))
}

impl Fields {
    fn into_prompts(self, app: &App, max: usize) -> Result<Vec<Prompt>, ApiError> {
        let files = match (self.prompt_embeds, &self.prompt) {
            (None, Some(prompt)) => return parse_prompts(prompt, max),
            (None, None) => return Err(ValidationError::NoPrompt.into()),
            (Some(TextOr::Text(file)), _) => vec![file],
            (Some(TextOr::List(files)), _) => files,
        };
        // OpenAI's SDK requires a `prompt`, so its users send an empty one.
        let refusal = match self.prompt.filter(|prompt| prompt.get() != r#""""#) {
            _ if !app.takes_prompt_embeddings => ValidationError::PromptEmbeddingsDisabled,
            Some(_) => ValidationError::Unsupported("`prompt` beside `prompt_embeds`"),
            _ if self.echo == Some(true) => ValidationError::Unsupported("`echo` of embeddings"),
            _ if !(1..=max).contains(&files.len()) => ValidationError::Inputs {
                field: "prompt_embeds",
                max,
                given: files.len(),
            },
            _ => {
                let width = app.model.prompt_embedding_size as usize;
                let parse = |file: &String| parse_embeddings(file, width).map(Prompt::Embeddings);
                return Ok(files.iter().map(parse).collect::<Result<_, _>>()?);
            }
        };
        Err(refusal.into())
    }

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

/// Tells the forms of [`Prompts`] apart by their first characters. serde would copy an untagged
/// enum into a tree of values first, and would build a list before its length could be checked.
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
