//! A generation as the routes see it: a prompt and parameters in, tokens with their text out.

mod adapters;
mod defaults;
mod endings;
mod metrics;
mod output;
mod parameters;
mod prepare;
mod prompt_embeddings;
mod running;

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::engine::{Constraint, Engine};
use crate::error::{RequestError, ValidationError};
use crate::grammar::{CompiledGrammar, Grammar, GrammarCompiler, GrammarState};
use crate::limits::Limits;
use crate::telemetry::request_log::RequestLog;
use crate::text::Tokenizer;
pub use crate::usage::Usage;
use crate::workers::Workers;
use crate::{Args, pb};
pub use adapters::ANY_MODEL;
use adapters::Adapters;
use endings::{MinTokens, StopTokens};
pub use metrics::{RequestMetrics, count_refusal};
pub use output::{Output, PromptToken, Token};
pub use parameters::{Decoding, Parameters, SamplingParams};
use prepare::PreparedChoice;
pub use prepare::{PreparedRequest, Prompt};
pub use prompt_embeddings::parse_embeddings;
pub use running::Generation;

impl Constraint for GrammarState {
    fn allowed_after(&mut self, new_tokens: &[u32]) -> Result<Vec<u8>, String> {
        GrammarState::allowed_after(self, new_tokens)
    }
}

pub struct Generator {
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    pub limits: Limits,
    pub adapters: Adapters,
    watermark: pb::Watermark,
    /// One permit for each of `--max-concurrent-requests`.
    permits: Arc<Semaphore>,
    /// `None` if grammars are refused.
    compiler: Option<Arc<GrammarCompiler>>,
    /// Grammars compile on their own threads, so that they delay no request without one.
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
        let tokenizer = Arc::new(tokenizer);
        Self {
            engine,
            compiler: (!args.disable_grammar_support)
                .then(|| Arc::new(GrammarCompiler::new(Arc::clone(&tokenizer)))),
            tokenizer,
            limits,
            adapters: Adapters {
                base_model: args.model_name().to_owned(),
                model_id: args.model_id.clone(),
                names: adapters,
            },
            watermark: pb::Watermark {
                gamma: args.watermark_gamma,
                delta: args.watermark_delta,
            },
            permits: Arc::new(Semaphore::new(limits.max_concurrent_requests)),
            grammar_workers: Workers::new(limits.validation_workers),
        }
    }

    /// Compiles the grammar and encodes the images once, and queues every choice.
    pub async fn start(
        &self,
        prepared: PreparedRequest,
        log: &Arc<RequestLog>,
    ) -> Result<Vec<Generation>, RequestError> {
        self.start_with(prepared, log, |grammar| grammar).await
    }

    /// Like [`Self::start`], but `wrap` turns each choice's grammar, if any, into its constraint.
    pub async fn start_with(
        &self,
        mut prepared: PreparedRequest,
        log: &Arc<RequestLog>,
        wrap: impl Fn(Option<Box<dyn Constraint>>) -> Option<Box<dyn Constraint>>,
    ) -> Result<Vec<Generation>, RequestError> {
        let grammar = match prepared.grammar {
            Some(grammar) => Some(self.compile(grammar).await?),
            None => None,
        };
        if let Some(images) = prepared.images {
            let embedded = images.embed(&prepared.choices[0].request.prompt).await?;
            for choice in &mut prepared.choices {
                choice.request.embedded = Arc::clone(&embedded);
            }
        }
        let start = |choice: PreparedChoice| {
            let mut constraint = wrap(grammar.as_ref().map(|of| self.follow(of, &choice)));
            if choice.min_tokens > 0 && !choice.request.eos_ids.is_empty() {
                constraint = Some(Box::new(MinTokens {
                    inner: constraint,
                    num_missing: choice.min_tokens,
                    end_ids: Arc::clone(&choice.request.eos_ids),
                    num_ids: self.tokenizer.num_ids(),
                }));
            }
            Generation::start(choice, constraint, self, Arc::clone(log))
        };
        Ok(prepared.choices.into_iter().map(start).collect())
    }

    fn follow(&self, grammar: &CompiledGrammar, choice: &PreparedChoice) -> Box<dyn Constraint> {
        let grammar = Box::new(grammar.start());
        if choice.stop_token_ids.is_empty() {
            return grammar;
        }
        Box::new(StopTokens {
            grammar,
            eos_ids: Arc::clone(&self.tokenizer.eos_ids),
            stop_ids: Arc::clone(&choice.stop_token_ids),
        })
    }

    async fn compile(&self, grammar: Grammar) -> Result<CompiledGrammar, RequestError> {
        let compiler = (self.compiler.clone()).ok_or(ValidationError::GrammarsDisabled)?;
        let pool = self.grammar_workers.for_size(grammar.size());
        let compiled = pool.run(move || compiler.compile(&grammar)).await?;
        Ok(compiled.map_err(ValidationError::Grammar)?)
    }
}
