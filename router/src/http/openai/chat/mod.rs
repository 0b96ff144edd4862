//! `POST /v1/chat/completions` and `POST /chat_tokenize`.

mod request;
mod scribe;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::answer::{Answer, Envelope, Identity};
use super::controls::Controls;
use crate::error::RequestError;
use crate::generation::{Parameters, Prompt, Usage};
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::native::{InputToken, input_tokens};
use crate::http::reply::{Reply, event};
use crate::http::{App, State};
pub use request::ChatRequest;
use request::Fields;
use scribe::{ChatChoice, ChatScribe, ChunkChoice};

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
pub async fn chat_completions(
    app: State,
    Body(body): Body<Box<RawValue>>,
) -> Result<Response, ApiError> {
    respond(&app, &body).await
}

pub async fn respond(app: &App, body: &RawValue) -> Result<Response, ApiError> {
    let (mut answer, reply) = start(app, body).await?;
    let model = answer.controls.model().unwrap_or(&app.model_id);
    let identity = |object| Identity::new(object, "chatcmpl", model);
    if !answer.controls.streams() {
        let identity = identity("chat.completion");
        let (choices, usages) = answer.whole::<ChatChoice>().await?;
        return Ok(reply.json(&usages, identity.wrap(choices, Some(&usages))));
    }
    let identity = identity("chat.completion.chunk");
    // OpenAI's stream helper needs to meet the choices in the order of their indices.
    let mut openings = Vec::new();
    if answer.choices.len() > 1 {
        for (_, scribe) in &mut answer.choices {
            openings.push(event(identity.wrap(vec![scribe.open()], None)));
        }
    }
    Ok(reply.stream(stream::iter(openings).chain(answer.events(identity))))
}

/// The first choice as one string, for routes that return no more: its content, or else its calls.
pub async fn predict(app: &App, body: &RawValue) -> Result<(String, Usage), ApiError> {
    let (mut answer, _) = start(app, body).await?;
    answer.choices.truncate(1);
    let (mut choices, usages) = answer.whole::<ChatChoice>().await?;
    let message = choices.remove(0).message;
    let text = match message.content {
        Some(content) if message.tool_calls.is_empty() => content,
        _ => serde_json::json!(message).to_string(),
    };
    Ok((text, usages[0]))
}

async fn start(app: &App, body: &RawValue) -> Result<(Answer<ChatScribe>, Reply), ApiError> {
    let (fields, controls): (Fields, Controls) = (parse(body)?, parse(body)?);
    let generator = &app.generator;
    let top_logprobs = fields.top_logprobs();
    let (conversation, format) = fields.into_conversation()?;
    let chat = generator
        .off_loop(|tokenizer| conversation.into_prompt(tokenizer))
        .await??;
    let (call_grammar, parser) = chat.calls.unzip();
    let parameters = Parameters {
        top_n_tokens: top_logprobs.unwrap_or(0),
        grammar: call_grammar.or(format),
        ..controls.parameters(generator)
    };
    let prompt = Prompt::Templated(chat.text);
    let reply = Reply::new(app, prompt.num_characters());
    let accepted = controls.accept(generator, &[prompt], &parameters).await?;
    let choices = accepted.into_iter().enumerate().map(|(index, accepted)| {
        let scribe = ChatScribe::new(index, top_logprobs.is_some(), parser.clone());
        (generator.start(accepted), scribe)
    });
    let choices = choices.collect();
    Ok((Answer { choices, controls }, reply))
}

#[derive(Serialize, ToSchema)]
pub struct ChatTokens {
    tokenize_response: Vec<InputToken>,
    templated_text: String,
}

/// Show the prompt of a conversation
#[utoipa::path(
    post, path = "/chat_tokenize", tag = "Native", request_body = ChatRequest,
    responses((status = 200, description = "The prompt and its tokens", body = ChatTokens)),
)]
pub async fn chat_tokenize(app: State, Body(fields): Body<Fields>) -> Result<Response, ApiError> {
    let (conversation, _) = fields.into_conversation()?;
    let response = app
        .generator
        .off_loop(|tokenizer| -> Result<_, RequestError> {
            let text = conversation.into_prompt(tokenizer)?.text;
            let tokens = ChatTokens {
                tokenize_response: input_tokens(tokenizer, &text, false)?,
                templated_text: text,
            };
            Ok(Json(tokens).into_response())
        });
    Ok(response.await??)
}
