//! A generation as the routes see it: a prompt and parameters in, tokens with their text out.

mod adapters;
mod meter;
mod output;
mod parameters;
mod running;
mod workers;

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::engine::{Constraint, Engine};
use crate::error::{RequestError, ValidationError};
use crate::limits::Limits;
use crate::scheduler::Request;
use crate::text::{Grammar, GrammarCompiler, GrammarState, Tokenizer};
use crate::{Args, pb};
pub use adapters::{ANY_MODEL, Adapters};
pub use meter::count_refusal;
pub use output::{Output, PromptToken, Token, Transcript, Usage};
pub use parameters::{Choice, Parameters, Sampling};
pub use running::Generation;
use workers::Workers;

/// Jobs that may wait for a text worker, beyond one for each concurrent request.
const SPARE_WAITING_JOBS: usize = 128;

#[derive(Clone)]
pub enum Prompt {
    /// Gets the tokenizer's special tokens, such as BOS.
    Text(String),
    /// From a chat template, which has written the special tokens itself.
    Templated(String),
    /// Used as they are.
    TokenIds(Vec<u32>),
}

impl Prompt {
    pub fn num_characters(&self) -> usize {
        match self {
            Self::Text(text) | Self::Templated(text) => text.chars().count(),
            Self::TokenIds(_) => 0,
        }
    }
}

/// A request that is valid and has its place under the concurrency limit, but is not yet queued.
pub struct Accepted {
    request: Request,
    constraint: Option<Box<dyn Constraint>>,
    prompt_characters: usize,
    stop: Vec<String>,
    echo: bool,
    /// No output is wanted. The engine samples one token all the same.
    prompt_only: bool,
    place: OwnedSemaphorePermit,
    received: Instant,
}

impl Constraint for GrammarState {
    fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        GrammarState::allowed_after(self, new_tokens)
    }
}

pub struct Generator {
    engine: Engine,
    tokenizer: Arc<Tokenizer>,
    limits: Limits,
    adapters: Adapters,
    watermark: pb::Watermark,
    places: Arc<Semaphore>,
    text_workers: Workers,
    /// `None` if grammars are refused.
    compiler: Option<Arc<GrammarCompiler>>,
    /// Their own, so that hard grammars delay no request that has none.
    grammar_workers: Workers,
}

impl Generator {
    pub fn new(
        args: &Args,
        engine: Engine,
        tokenizer: Tokenizer,
        limits: Limits,
        adapters: Vec<String>,
    ) -> Self {
        let max_waiting = limits.max_concurrent_requests + SPARE_WAITING_JOBS;
        let tokenizer = Arc::new(tokenizer);
        Self {
            engine,
            compiler: (!args.disable_grammar_support)
                .then(|| Arc::new(GrammarCompiler::new(Arc::clone(&tokenizer)))),
            tokenizer,
            limits,
            adapters: Adapters::new(args.model_id.clone(), adapters),
            watermark: pb::Watermark {
                gamma: args.watermark_gamma,
                delta: args.watermark_delta,
            },
            places: Arc::new(Semaphore::new(limits.max_concurrent_requests)),
            text_workers: Workers::new(limits.validation_workers, max_waiting),
            grammar_workers: Workers::new(limits.validation_workers, max_waiting),
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn adapters(&self) -> &Adapters {
        &self.adapters
    }

    pub async fn is_healthy(&self) -> bool {
        self.engine.is_healthy().await
    }

    /// Requests no longer wait for shards that are lost.
    pub fn stop_recovering(&self) {
        self.engine.stop_recovering();
    }

    /// Runs work whose length a client decides, such as tokenizing or rendering a template, on
    /// another thread. On this one it would stall every stream.
    pub async fn off_loop<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Tokenizer) -> T + Send + 'static,
    ) -> Result<T, RequestError> {
        let tokenizer = Arc::clone(&self.tokenizer);
        self.text_workers.run(move || job(&tokenizer)).await
    }

    /// Validates and tokenizes. It is apart from [`Self::start`] so that a request for several
    /// generations can start all of them or none.
    pub async fn accept(
        &self,
        prompt: Prompt,
        parameters: &Parameters,
    ) -> Result<Accepted, RequestError> {
        let received = Instant::now();
        let sampling = parameters.sampling.resolve(self.watermark)?;
        parameters.check(&self.limits)?;
        let adapter = self.adapters.number(parameters.adapter.as_deref())?;
        self.check_ids(sampling.logit_bias.keys())?;
        let place = Arc::clone(&self.places).try_acquire_owned();
        let place = place.map_err(|_| RequestError::Overloaded)?;

        let prompt_characters = prompt.num_characters();
        let prompt = self.tokenize(prompt, parameters.truncate).await?;
        self.check_ids(&prompt)?;
        let output_length = parameters.output_length(prompt.len(), &self.limits)?;
        let constraint: Option<Box<dyn Constraint>> = match &parameters.grammar {
            Some(grammar) => Some(Box::new(self.compile(grammar.clone()).await?)),
            None => None,
        };
        let request = Request {
            prompt,
            adapter,
            max_new_tokens: output_length.max(1),
            eos_ids: if parameters.ignore_eos {
                Arc::default()
            } else {
                self.tokenizer.eos_ids()
            },
            sampling,
            top_n_tokens: parameters.top_n_tokens,
            prompt_logprobs: parameters.prompt_logprobs,
            prompt_top_n_tokens: parameters.prompt_top_n_tokens,
        };
        Ok(Accepted {
            request,
            constraint,
            prompt_characters,
            stop: parameters.stop.clone(),
            echo: parameters.echo,
            prompt_only: output_length == 0,
            place,
            received,
        })
    }

    pub fn start(&self, accepted: Accepted) -> Generation {
        Generation::start(accepted, &self.engine, Arc::clone(&self.tokenizer))
    }

    fn check_ids<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> Result<(), ValidationError> {
        match ids.into_iter().find(|&&id| !self.tokenizer.has_id(id)) {
            Some(&id) => Err(ValidationError::UnknownToken(id)),
            None => Ok(()),
        }
    }

    async fn compile(&self, grammar: Grammar) -> Result<GrammarState, RequestError> {
        let compiler = (self.compiler.clone()).ok_or(ValidationError::GrammarsDisabled)?;
        let compiled = self.grammar_workers.run(move || compiler.compile(&grammar));
        Ok(compiled.await?.map_err(ValidationError::Grammar)?.start())
    }

    async fn tokenize(
        &self,
        prompt: Prompt,
        truncate: Option<usize>,
    ) -> Result<Vec<u32>, RequestError> {
        let encoded = match prompt {
            Prompt::TokenIds(ids) => return Ok(ids),
            Prompt::Text(text) if text.is_empty() => return Err(ValidationError::EmptyInput.into()),
            Prompt::Text(text) => (self.off_loop(move |by| by.encode(&text, truncate))).await?,
            Prompt::Templated(text) => self.off_loop(move |by| by.encode_bare(&text)).await?,
        };
        Ok(encoded.map_err(|error| ValidationError::Tokenizer(error.to_string()))?)
    }
}
