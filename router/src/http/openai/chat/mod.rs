//! `POST /v1/chat/completions` and `POST /chat_tokenize`.

mod choice;
mod encoder;
mod message;
mod request;
mod tools;

use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::leniency::leniently;
use super::parameters::{ResponseOptions, parse_halves};
use super::response::{Choices, Envelope, ResponseMetadata};
use crate::chat::PreparedChat;
use crate::generation::Usage;
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::grammar::GrammarFields;
use crate::http::native::{InputToken, TokenList};
use crate::http::reply::{Reply, event};
use crate::http::{App, Log, State};
use crate::images::RequestImages;
pub use choice::ChosenLogprob;
use choice::{ChatChoice, ChunkChoice};
use encoder::{CallForm, ChatEncoder};
pub use request::ChatRequest;
use request::{Fields, NESTED_FIELDS};

const PATH: &str = "/v1/chat/completions";

pub struct PendingChat {
    prepared: Box<PreparedChat>,
    grammar_fields: GrammarFields,
    encoders: Vec<ChatEncoder>,
    options: ResponseOptions,
}

/// Answer a conversation
#[utoipa::path(
    post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest,
    responses((
        status = 200, description = "The answer, or its chunks and then `[DONE]`",
        content(
            (Envelope<ChatChoice> = "application/json"),
            (Envelope<ChunkChoice> = "text/event-stream"),
        ),
    )),
)]
pub async fn chat_completions(app: State, log: Log, body: Body) -> Result<Response, ApiError> {
    respond(&app, &log, body.process_with_images(&app, prepare).await?).await
}

pub async fn respond(app: &App, log: &Log, pending: PendingChat) -> Result<Response, ApiError> {
    let (options, mut encoders) = (pending.options, pending.encoders);
    let reply = Reply::new(app, pending.prepared.prompt_characters);
    let events = app.chat.start(*pending.prepared, log).await;
    let events = events.map_err(|error| pending.grammar_fields.blame(error))?;
    let metadata = |object| ResponseMetadata::new(object, "chatcmpl", &options.model);
    if !options.streams {
        let metadata = metadata("chat.completion");
        let choices = Choices::new(events, encoders, &options);
        let (choices, usages) = choices.merge::<ChatChoice>().await?;
        return Ok(reply.json(&usages, metadata.wrap(choices, Some(&usages))));
    }
    let metadata = metadata("chat.completion.chunk");
    // OpenAI's stream helper needs the first chunks of the choices in the order of their indices.
    let mut openings = Vec::new();
    if encoders.len() > 1 {
        for encoder in &mut encoders {
            openings.push(event(metadata.wrap(vec![encoder.role_chunk()], None)));
        }
    }
    let chunks = Choices::new(events, encoders, &options).into_sse(metadata);
    Ok(reply.stream(stream::iter(openings).chain(chunks)))
}

/// Returns the first choice as one string, for Vertex AI: its content, or its JSON if it has calls.
pub async fn predict(
    app: &App,
    log: &Log,
    pending: PendingChat,
) -> Result<(String, Usage), ApiError> {
    let events = app.chat.start(*pending.prepared, log).await?;
    let choices = Choices::new(events, pending.encoders, &pending.options);
    let (mut choices, usages) = choices.merge::<ChatChoice>().await?;
    let message = choices.remove(0).message;
    let text = match message.content {
        Some(content) if !message.has_calls() => content,
        _ => serde_json::json!(message).to_string(),
    };
    Ok((text, usages[0]))
}

/// Call this on a worker thread.
pub fn prepare(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
) -> Result<PendingChat, ApiError> {
    prepare_choices(app, json, images, usize::MAX)
}

/// Like [`prepare`], but with no more than `max_choices`, whatever `n` says.
pub fn prepare_choices(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
    max_choices: usize,
) -> Result<PendingChat, ApiError> {
    leniently(PATH, app.dialect, json, |json| {
        prepare_strictly(app, json, images, max_choices)
    })
}

fn prepare_strictly(
    app: &App,
    json: &RawValue,
    images: &RequestImages,
    max_choices: usize,
) -> Result<PendingChat, ApiError> {
    let (fields, common) = parse_halves::<Fields>(PATH, json, NESTED_FIELDS)?;
    let model = common.model().map(str::to_owned);
    let (mut parameters, options) = common.split(app, model, usize::MAX)?;
    let (top_logprobs, has_functions) = (fields.top_logprobs(), fields.has_functions());
    let conversation = fields.into_conversation(app.dialect, images)?;
    parameters.top_n_tokens = top_logprobs.unwrap_or(0);

    let count = options.choices_per_prompt.min(max_choices);
    let (call_form, tools_field) = match has_functions {
        true => (CallForm::FunctionCall, "functions"),
        false => (CallForm::ToolCalls, "tools"),
    };
    let call_form = conversation.tools.is_some().then_some(call_form);
    let encoder = |index| ChatEncoder::new(index, top_logprobs.is_some(), call_form);
    let grammar_fields = GrammarFields::new(&conversation, tools_field, "response_format");
    let prepared = app.chat.prepare(conversation, parameters, count);
    Ok(PendingChat {
        prepared: Box::new(prepared.map_err(|error| grammar_fields.blame(error))?),
        grammar_fields,
        encoders: (0..count).map(encoder).collect(),
        options,
    })
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what `TokenList` writes")]
pub struct ChatTokens {
    tokenize_response: Vec<InputToken>,
    templated_text: String,
}

/// Show the prompt of a conversation
#[utoipa::path(
    post, path = "/chat_tokenize", tag = "Native", request_body = ChatRequest,
    responses((status = 200, description = "The prompt and its tokens", body = ChatTokens)),
)]
pub async fn chat_tokenize(app: State, body: Body) -> Result<Response, ApiError> {
    let list = |app: &App, json: &RawValue, images: &RequestImages| {
        let read = |json: &RawValue| parse::<Fields>(json)?.into_conversation(app.dialect, images);
        let conversation = leniently("/chat_tokenize", app.dialect, json, read)?;
        let input = app.chat.render(conversation)?.input;
        let after = format!(
            r#","templated_text":{}}}"#,
            Value::from(input.text.as_str())
        );
        Ok(TokenList::new(r#"{"tokenize_response":"#, input, after))
    };
    TokenList::respond(&app, body, list).await
}
