//! Sends a request's choices as a stream of chunks, or as one response. That response is made by
//! merging the same chunks, so the two forms cannot differ.

use std::future::ready;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::sse::Event;
use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Serialize;
use serde_json::json;
use text_generation_common::ApiDialect;
use utoipa::ToSchema;

use super::parameters::ResponseOptions;
use crate::error::RequestError;
use crate::generation::Usage;
use crate::http::error::{ApiError, OpenAiError};
use crate::http::reply::{EventResult, event};

/// Encodes one choice in the JSON of its route.
pub trait ChunkEncoder: Send + 'static {
    /// What one generated token gives the encoder.
    type Input: Send;
    /// An entry of a chunk's `choices`.
    type Choice: Serialize + Send;

    /// Whether a choice's last chunk has its usage. If not, `usage` is `null` in every chunk.
    const REPORTS_USAGE: bool;

    /// Returns `None` while text is held back. The last input always gives a chunk, and the usage.
    fn encode(&mut self, input: Self::Input) -> Option<(Self::Choice, Option<Usage>)>;
}

/// A whole response, or one chunk of a stream.
#[derive(Serialize, ToSchema)]
pub struct Envelope<C> {
    #[serde(flatten)]
    metadata: ResponseMetadata,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<TokenCounts>)]
    usage: Option<Option<TokenCounts>>,
}

/// The fields that are the same in every chunk of a response.
#[derive(Clone, Serialize, ToSchema)]
#[schema(as = Identity)]
pub struct ResponseMetadata {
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
    /// Absent if the model did not think.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionTokenCounts>,
}

#[derive(Serialize, ToSchema)]
struct CompletionTokenCounts {
    reasoning_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct PromptTokenCounts {
    /// How many came from the prefix cache.
    cached_tokens: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Ending)]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
    FunctionCall,
}

impl ResponseMetadata {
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
            metadata: self.clone(),
            choices,
            usage: Some(usages.map(TokenCounts::of)),
        }
    }
}

impl TokenCounts {
    fn of(usages: &[Usage]) -> Self {
        let sum = |part: fn(&Usage) -> usize| usages.iter().map(part).sum();
        let reasoning_tokens = sum(|usage| usage.reasoning_tokens);
        Self {
            prompt_tokens: sum(|usage| usage.prompt_tokens),
            completion_tokens: sum(|usage| usage.generated_tokens),
            total_tokens: sum(|usage| usage.prompt_tokens + usage.generated_tokens),
            prompt_tokens_details: PromptTokenCounts {
                cached_tokens: sum(|usage| usage.cached_tokens),
            },
            completion_tokens_details: (reasoning_tokens > 0)
                .then_some(CompletionTokenCounts { reasoning_tokens }),
        }
    }
}

struct Chunk<C> {
    choice: C,
    /// Only a choice's last chunk has this.
    usage: Option<Usage>,
    /// Whether an earlier choice has the same prompt, which counts only once in the total.
    repeats_prompt: bool,
}

impl<C> Chunk<C> {
    fn share_of_total(&self) -> Option<Usage> {
        let mut usage = self.usage?;
        if self.repeats_prompt {
            (usage.prompt_tokens, usage.cached_tokens) = (0, 0);
        }
        Some(usage)
    }
}

type ChunkStream<C> = BoxStream<'static, Result<Chunk<C>, RequestError>>;

/// The running choices of a request, in the order of their indices.
pub struct Choices<E: ChunkEncoder> {
    streams: Vec<ChunkStream<E::Choice>>,
    includes_usage: bool,
    dialect: ApiDialect,
}

impl<E: ChunkEncoder> Choices<E> {
    pub fn new<S>(
        inputs: impl IntoIterator<Item = S>,
        encoders: Vec<E>,
        options: &ResponseOptions,
    ) -> Self
    where
        S: Stream<Item = Result<E::Input, RequestError>> + Send + 'static,
    {
        let encode = |(index, (inputs, mut encoder)): (usize, (S, E))| {
            let repeats_prompt = index % options.choices_per_prompt != 0;
            let chunk = move |(choice, usage)| Chunk {
                choice,
                usage,
                repeats_prompt,
            };
            (inputs.try_filter_map(move |input| ready(Ok(encoder.encode(input).map(chunk)))))
                .boxed()
        };
        Self {
            streams: inputs
                .into_iter()
                .zip(encoders)
                .enumerate()
                .map(encode)
                .collect(),
            includes_usage: options.includes_usage,
            dialect: options.dialect,
        }
    }

    /// Waits for every choice, and merges the chunks of each.
    pub async fn merge<C: FromIterator<E::Choice>>(
        self,
    ) -> Result<(Vec<C>, Vec<Usage>), RequestError> {
        let choices: Vec<Vec<_>> =
            try_join_all(self.streams.into_iter().map(TryStreamExt::try_collect)).await?;
        let usages = choices
            .iter()
            .flatten()
            .filter_map(Chunk::share_of_total)
            .collect();
        let merge = |chunks: Vec<Chunk<_>>| chunks.into_iter().map(|chunk| chunk.choice).collect();
        Ok((choices.into_iter().map(merge).collect(), usages))
    }

    /// Interleaves the choices' chunks as they come. An error in one choice ends them all.
    pub fn into_sse(self, metadata: ResponseMetadata) -> impl Stream<Item = EventResult> {
        let (includes_usage, dialect) = (self.includes_usage, self.dialect);
        let start = Some((stream::select_all(self.streams), metadata, Vec::new()));
        let events = stream::unfold(start, move |state| async move {
            let (mut chunks, metadata, mut usages) = state?;
            match chunks.next().await {
                Some(Ok(chunk)) => {
                    usages.extend(chunk.share_of_total());
                    let mut envelope = metadata.wrap(vec![chunk.choice], None);
                    if E::REPORTS_USAGE {
                        envelope.usage = chunk.usage.map(|usage| Some(TokenCounts::of(&[usage])));
                    }
                    Some((event(envelope), Some((chunks, metadata, usages))))
                }
                Some(Err(error)) => Some((error_event(error, dialect), None)),
                None => includes_usage
                    .then(|| (event(metadata.wrap::<()>(Vec::new(), Some(&usages))), None)),
            }
        });
        events.chain(stream::iter([Ok(Event::default().data("[DONE]"))]))
    }
}

fn error_event(error: RequestError, dialect: ApiDialect) -> EventResult {
    let error = ApiError::in_stream(error);
    if dialect == ApiDialect::OpenAi {
        return event(OpenAiError::in_stream(error));
    }
    event(json!({"error": {"message": error.message, "http_status_code": error.status.as_u16()}}))
}
