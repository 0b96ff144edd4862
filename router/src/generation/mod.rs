//! A generation as the routes see it: a prompt and parameters in, tokens with their text out.

mod output;
mod parameters;

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::engine::Engine;
use crate::error::{RequestError, ValidationError};
use crate::limits::Limits;
use crate::scheduler::Request;
use crate::text::Tokenizer;
pub use output::{Generation, Output, PromptToken, Token, Usage};
pub use parameters::{Choice, Parameters, Sampling};

pub enum Prompt {
    Text(String),
    /// Used as they are: no special tokens are added.
    TokenIds(Vec<u32>),
}

impl Prompt {
    pub fn num_characters(&self) -> usize {
        match self {
            Self::Text(text) => text.chars().count(),
            Self::TokenIds(_) => 0,
        }
    }
}

/// A request that is valid and has its place under the concurrency limit, but is not yet queued.
pub struct Accepted {
    request: Request,
    stop: Vec<String>,
    place: OwnedSemaphorePermit,
    received: Instant,
}

pub struct Generator {
    engine: Engine,
    tokenizer: Arc<Tokenizer>,
    limits: Limits,
    places: Arc<Semaphore>,
    tokenizer_threads: Arc<Semaphore>,
}

impl Generator {
    pub fn new(engine: Engine, tokenizer: Tokenizer, limits: Limits) -> Self {
        Self {
            engine,
            tokenizer: Arc::new(tokenizer),
            limits,
            places: Arc::new(Semaphore::new(limits.max_concurrent_requests)),
            tokenizer_threads: Arc::new(Semaphore::new(limits.validation_workers)),
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub async fn is_healthy(&self) -> bool {
        self.engine.is_healthy().await
    }

    /// Validates and tokenizes. It is apart from [`Self::start`] so that a request with several
    /// prompts can start all of them or none.
    pub async fn accept(
        &self,
        prompt: Prompt,
        parameters: &Parameters,
    ) -> Result<Accepted, RequestError> {
        let received = Instant::now();
        let sampling = parameters.sampling.resolve()?;
        parameters.check(&self.limits)?;
        let place = Arc::clone(&self.places).try_acquire_owned();
        let place = place.map_err(|_| RequestError::Overloaded)?;

        let prompt = match prompt {
            Prompt::Text(text) => self.tokenize(text, parameters.truncate).await?,
            Prompt::TokenIds(ids) => ids,
        };
        if let Some(&id) = prompt.iter().find(|&&id| !self.tokenizer.has_id(id)) {
            return Err(ValidationError::UnknownToken(id).into());
        }
        let request = Request {
            max_new_tokens: parameters.output_length(prompt.len(), &self.limits)?,
            prompt,
            eos_ids: if parameters.ignore_eos {
                Arc::default()
            } else {
                self.tokenizer.eos_ids()
            },
            sampling,
            top_n_tokens: parameters.top_n_tokens,
            prompt_logprobs: parameters.prompt_logprobs,
        };
        Ok(Accepted {
            request,
            stop: parameters.stop.clone(),
            place,
            received,
        })
    }

    pub fn start(&self, accepted: Accepted) -> Generation {
        Generation::start(accepted, &self.engine, Arc::clone(&self.tokenizer))
    }

    /// Runs on another thread, because a long prompt would stall every stream on this one.
    async fn tokenize(
        &self,
        text: String,
        truncate: Option<usize>,
    ) -> Result<Vec<u32>, ValidationError> {
        if text.is_empty() {
            return Err(ValidationError::EmptyInput);
        }
        let tokenizer = Arc::clone(&self.tokenizer);
        let thread = Arc::clone(&self.tokenizer_threads).acquire_owned().await;
        let encoded = tokio::task::spawn_blocking(move || {
            // Held by the work and not by its caller, who may leave first.
            let _thread = thread;
            tokenizer.encode(&text, truncate)
        });
        (encoded.await.unwrap_or_else(|panic| Err(panic.into())))
            .map_err(|error| ValidationError::Tokenizer(error.to_string()))
    }
}
