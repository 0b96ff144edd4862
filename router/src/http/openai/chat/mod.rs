//! `POST /v1/chat/completions` and `POST /chat_tokenize`.

mod request;
mod scribe;

use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::answer::{Call, Envelope, Identity};
use super::controls::Controls;
use crate::error::RequestError;
use crate::generation::{Prompt, Usage};
use crate::http::body::{Body, parse};
use crate::http::error::ApiError;
use crate::http::native::{InputToken, TokenList};
use crate::http::reply::{Reply, event};
use crate::http::{App, Log, State};
use crate::text::{ChatPrompt, Grammar};
pub use request::ChatRequest;
use request::Fields;
use scribe::{ChatChoice, ChatScribe, ChunkChoice};

pub type ChatCall = Call<ChatScribe>;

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
    respond(&app, &log, body.process(&app, prepare).await?).await
}

pub async fn respond(app: &App, log: &Log, call: ChatCall) -> Result<Response, ApiError> {
    let (mut answer, reply) = call.start(app, log).await?;
    let model = &answer.delivery.model;
    let identity = |object| Identity::new(object, "chatcmpl", model);
    if !answer.delivery.streams {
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
pub async fn predict(app: &App, log: &Log, call: ChatCall) -> Result<(String, Usage), ApiError> {
    let (answer, _) = call.start(app, log).await?;
    let (mut choices, usages) = answer.whole::<ChatChoice>().await?;
    let message = choices.remove(0).message;
    let text = match message.content {
        Some(content) if message.tool_calls.is_empty() => content,
        _ => serde_json::json!(message).to_string(),
    };
    Ok((text, usages[0]))
}

/// Blocks.
pub fn prepare(app: &App, json: &RawValue) -> Result<ChatCall, ApiError> {
    prepare_choices(app, json, usize::MAX)
}

/// Prepares no more than `max_choices`, whatever `n` says. Blocks.
pub fn prepare_choices(
    app: &App,
    json: &RawValue,
    max_choices: usize,
) -> Result<ChatCall, ApiError> {
    let (fields, controls): (Fields, Controls) = (parse(json)?, parse(json)?);
    let model = controls.model().map(str::to_owned);
    let (mut parameters, delivery) = controls.split(app, model)?;
    let top_logprobs = fields.top_logprobs();
    let (chat, format) = render(app, fields)?;
    let (call_grammar, parser) = chat.calls.unzip();
    parameters.top_n_tokens = top_logprobs.unwrap_or(0);
    parameters.grammar = call_grammar.or(format);

    let prompt = Prompt::Text(chat.input);
    let count = delivery.choices_per_prompt.min(max_choices);
    let scribe = |index| ChatScribe::new(index, top_logprobs.is_some(), parser.clone());
    Ok(Call {
        reply: Reply::new(app, prompt.num_characters()),
        prepared: app.generator.prepare(&[prompt], count, parameters)?,
        scribes: (0..count).map(scribe).collect(),
        delivery,
    })
}

/// Also returns the grammar of `response_format`.
fn render(app: &App, fields: Fields) -> Result<(ChatPrompt, Option<Grammar>), RequestError> {
    let (conversation, format) = fields.into_conversation()?;
    let tokenizer = app.generator.tokenizer();
    let chat = conversation.into_prompt(tokenizer, app.allows_special_tokens_in_chat)?;
    Ok((chat, format))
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
    let list = |app: &App, json: &RawValue| {
        let input = render(app, parse(json)?)?.0.input;
        let after = format!(
            r#","templated_text":{}}}"#,
            Value::from(input.text.as_str())
        );
        Ok(TokenList::new(r#"{"tokenize_response":"#, input, after))
    };
    TokenList::respond(&app, body, list).await
}
