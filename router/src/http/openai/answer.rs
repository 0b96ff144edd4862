//! Carries the choices of a request to the client. A whole response is made of the same parts as
//! a stream, so the two cannot differ.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::sse::Event;
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::controls::Delivery;
use crate::error::RequestError;
use crate::generation::{Generation, Output, Prepared, Usage};
use crate::http::error::ApiError;
use crate::http::reply::{EventResult, Reply, event};
use crate::http::{App, Log};
use crate::scheduler::FinishReason;

/// Writes one choice in the shape of its route.
pub trait Scribe: Send + 'static {
    type Part: Serialize + Send;

    /// Whether a choice's last chunk has its usage. If not, `usage` is `null` in every chunk.
    const REPORTS_USAGE: bool;

    /// `None` while text is held back. The last output always gives a part.
    fn write(&mut self, output: Output) -> Option<Self::Part>;
}

/// A whole response, or one chunk of a stream.
#[derive(Serialize, ToSchema)]
pub struct Envelope<C> {
    #[serde(flatten)]
    identity: Identity,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<TokenCounts>)]
    usage: Option<Option<TokenCounts>>,
}

/// The fields that are the same in every chunk of a response.
#[derive(Clone, Serialize, ToSchema)]
pub struct Identity {
    object: &'static str,
    id: String,
    created: u64,
    model: String,
    system_fingerprint: String,
}

#[derive(Serialize, ToSchema)]
struct TokenCounts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokenCounts,
}

#[derive(Serialize, ToSchema)]
struct PromptTokenCounts {
    /// How many came from the prefix cache.
    cached_tokens: usize,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Stop,
    Length,
    ToolCalls,
}

impl From<FinishReason> for Ending {
    fn from(reason: FinishReason) -> Self {
        match reason {
            FinishReason::Length => Self::Length,
            FinishReason::EosToken | FinishReason::StopSequence => Self::Stop,
        }
    }
}

impl Identity {
    pub fn new(object: &'static str, id_prefix: &str, model: &str) -> Self {
        let build = option_env!("DOCKER_LABEL").unwrap_or("native");
        Self {
            object,
            id: format!("{id_prefix}-{:032x}", fastrand::u128(..)),
            created: (SystemTime::now().duration_since(UNIX_EPOCH)).map_or(0, |age| age.as_secs()),
            model: model.to_owned(),
            system_fingerprint: format!("{}-{build}", env!("CARGO_PKG_VERSION")),
        }
    }

    pub fn wrap<C>(&self, choices: Vec<C>, usages: Option<&[Usage]>) -> Envelope<C> {
        Envelope {
            identity: self.clone(),
            choices,
            usage: Some(usages.map(TokenCounts::of)),
        }
    }
}

impl TokenCounts {
    fn of(usages: &[Usage]) -> Self {
        let sum = |part: fn(&Usage) -> usize| usages.iter().map(part).sum();
        Self {
            prompt_tokens: sum(|usage| usage.prompt_tokens),
            completion_tokens: sum(|usage| usage.generated_tokens),
            total_tokens: sum(|usage| usage.prompt_tokens + usage.generated_tokens),
            prompt_tokens_details: PromptTokenCounts {
                cached_tokens: sum(|usage| usage.cached_tokens),
            },
        }
    }
}

/// A request that is ready to start, with a scribe for each of its choices.
pub struct Call<S> {
    pub prepared: Prepared,
    pub scribes: Vec<S>,
    pub delivery: Delivery,
    pub reply: Reply,
}

impl<S> Call<S> {
    pub async fn start(self, app: &App, log: &Log) -> Result<(Answer<S>, Reply), RequestError> {
        let generations = app.generator.start(self.prepared, log).await?;
        let answer = Answer {
            choices: generations.into_iter().zip(self.scribes).collect(),
            delivery: self.delivery,
        };
        Ok((answer, self.reply))
    }
}

/// The running choices of a request, in the order of their indices.
pub struct Answer<S> {
    pub choices: Vec<(Generation, S)>,
    pub delivery: Delivery,
}

/// What one output adds to a choice.
struct Step<P> {
    part: Option<P>,
    /// Comes with the last step.
    usage: Option<Usage>,
    /// A prompt counts once in the total, however many choices it has.
    repeats_prompt: bool,
}

impl<P> Step<P> {
    fn share_of_total(&self) -> Option<Usage> {
        let mut usage = self.usage?;
        if self.repeats_prompt {
            (usage.prompt_tokens, usage.cached_tokens) = (0, 0);
        }
        Some(usage)
    }
}

impl<S: Scribe> Answer<S> {
    fn steps(self) -> Vec<impl Stream<Item = Result<Step<S::Part>, RequestError>>> {
        let per_prompt = self.delivery.choices_per_prompt;
        let of_choice = |(index, (generation, mut scribe)): (usize, (Generation, S))| {
            generation.into_stream().map_ok(move |output| Step {
                usage: output.summary.as_ref().map(|summary| summary.usage),
                part: scribe.write(output),
                repeats_prompt: index % per_prompt != 0,
            })
        };
        self.choices
            .into_iter()
            .enumerate()
            .map(of_choice)
            .collect()
    }

    /// Waits for every choice, and joins the parts of each.
    pub async fn whole<C: FromIterator<S::Part>>(
        self,
    ) -> Result<(Vec<C>, Vec<Usage>), RequestError> {
        let choices: Vec<Vec<_>> =
            try_join_all(self.steps().into_iter().map(TryStreamExt::try_collect)).await?;
        let usages = choices
            .iter()
            .flatten()
            .filter_map(Step::share_of_total)
            .collect();
        let join = |steps: Vec<Step<_>>| steps.into_iter().filter_map(|step| step.part).collect();
        Ok((choices.into_iter().map(join).collect(), usages))
    }

    /// Interleaves the choices' parts as they come. An error in one ends them all.
    pub fn events(self, identity: Identity) -> impl Stream<Item = EventResult> {
        let includes_usage = self.delivery.includes_usage;
        let steps = stream::select_all(self.steps().into_iter().map(StreamExt::boxed));
        let start = Some((steps, identity, Vec::new()));
        let chunks = stream::unfold(start, move |state| async move {
            let (mut steps, identity, mut usages) = state?;
            while let Some(step) = steps.next().await {
                let step = match step {
                    Ok(step) => step,
                    Err(error) => return Some((error_event(error), None)),
                };
                usages.extend(step.share_of_total());
                if let Some(part) = step.part {
                    let mut chunk = identity.wrap(vec![part], None);
                    if S::REPORTS_USAGE {
                        chunk.usage = step.usage.map(|usage| Some(TokenCounts::of(&[usage])));
                    }
                    return Some((event(chunk), Some((steps, identity, usages))));
                }
            }
            includes_usage.then(|| (event(identity.wrap::<()>(Vec::new(), Some(&usages))), None))
        });
        chunks.chain(stream::iter([Ok(Event::default().data("[DONE]"))]))
    }
}

/// Every token has a chunk unless its text may begin a stop string or a character.
pub fn is_held_back(output: &Output) -> bool {
    let is_special = output.token.as_ref().is_some_and(|token| token.special);
    output.text.is_empty() && !is_special && output.summary.is_none()
}

fn error_event(error: RequestError) -> EventResult {
    let error = ApiError::in_stream(error);
    event(json!({"error": {"message": error.message, "http_status_code": error.status.as_u16()}}))
}
