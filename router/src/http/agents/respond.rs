//! Runs a chat through an API's encoder. The same encoder gets the same events whether or not the
//! answer is streamed, so the two forms cannot differ.

use std::pin::pin;

use axum::response::{Response, sse};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::chat::{self, PreparedChat};
use crate::http::error::ApiError;
use crate::http::grammar::GrammarFields;
use crate::http::reply::{EventResult, Reply};
use crate::http::{App, Log};

/// Each method returns the events to send.
pub trait Encoder: Send + 'static {
    /// Its JSON has a `type`, which also names the server-sent event.
    type Event: Serialize + Send;
    type Answer: Serialize;

    fn start(&mut self) -> Vec<Self::Event>;

    fn push(&mut self, event: chat::Event) -> Vec<Self::Event>;

    /// Ends a stream whose generation has failed.
    fn fail(&mut self, error: ApiError) -> Vec<Self::Event>;

    /// What the events add up to, once the end has been pushed.
    fn into_answer(self) -> Self::Answer;
}

/// A request that has been validated and tokenized, but not yet queued.
pub struct Pending<E> {
    pub chat: PreparedChat,
    pub grammar_fields: GrammarFields,
    pub encoder: E,
    pub streams: bool,
}

impl<E: Encoder> Pending<E> {
    pub async fn respond(self, app: &App, log: &Log) -> Result<Response, ApiError> {
        let mut encoder = self.encoder;
        let reply = Reply::new(app, self.chat.prompt_characters);
        let choices = app.chat.start(self.chat, log).await;
        let steps = choices
            .map_err(|error| self.grammar_fields.blame(error))?
            .remove(0);
        if self.streams {
            let opening = stream::iter([encoder.start()]);
            let rest = steps.map(move |step| match step {
                Ok(events) => (events.into_iter().flat_map(|of| encoder.push(of))).collect(),
                Err(error) => encoder.fail(ApiError::in_stream(error)),
            });
            return Ok(reply.stream(opening.chain(rest).flat_map(stream::iter).map(named)));
        }
        let (mut steps, mut usages) = (pin!(steps), Vec::new());
        while let Some(events) = steps.try_next().await? {
            for event in events {
                if let chat::Event::End { usage, .. } = event {
                    usages.push(usage);
                }
                encoder.push(event);
            }
        }
        Ok(reply.json(&usages, encoder.into_answer()))
    }
}

fn named(event: impl Serialize) -> EventResult {
    #[derive(Deserialize)]
    struct Name<'a> {
        r#type: &'a str,
    }
    let data = serde_json::to_string(&event).map_err(axum::Error::new)?;
    let name: Name = serde_json::from_str(&data).map_err(axum::Error::new)?;
    Ok(sse::Event::default().event(name.r#type).data(&data))
}
