//! Validates and tokenizes a request, once for all of its choices.
//!
//! The cheapest checks run first, and nothing is copied until all have passed.

use std::sync::Arc;

use text_generation_common::ApiDialect;
use tokio::sync::OwnedSemaphorePermit;

use super::{Generator, Parameters};
use crate::error::{RequestError, ValidationError};
use crate::grammar::Grammar;
use crate::images::LoadedImages;
use crate::scheduler::{EmbeddedRun, Request};
use crate::text::{Input, Overflow};

/// Each choice has its own copy of `logit_bias`. One choice may bias all of the largest vocabulary.
const MAX_BIASES: usize = 1 << 18;

pub enum Prompt {
    Text(Input),
    /// These get no BOS, and are not truncated.
    TokenIds(Vec<u32>),
    /// A text with these images' tokens in it. It is its request's only prompt.
    WithImages(Input, LoadedImages),
    Embeddings(EmbeddedRun),
}

impl Prompt {
    pub fn new(input: Input, images: Option<LoadedImages>) -> Self {
        match images.filter(|images| !images.is_empty()) {
            Some(images) => Self::WithImages(input, images),
            None => Self::Text(input),
        }
    }

    pub fn num_characters(&self) -> usize {
        match self {
            Self::Text(input) | Self::WithImages(input, _) => input.text.chars().count(),
            Self::TokenIds(_) | Self::Embeddings(_) => 0,
        }
    }
}

/// A valid request whose grammar is yet to be compiled, and whose images are yet to be encoded. Its
/// choices start together or not at all.
pub struct PreparedRequest {
    pub(super) choices: Vec<PreparedChoice>,
    pub(super) grammar: Option<Grammar>,
    pub(super) images: Option<LoadedImages>,
}

impl PreparedRequest {
    /// The length of the first prompt.
    pub fn prompt_tokens(&self) -> usize {
        (self.choices.first()).map_or(0, |choice| choice.request.prompt.len())
    }
}

/// A generation that has its permit under the concurrency limit, but is not yet queued.
pub(super) struct PreparedChoice {
    pub request: Request,
    pub prompt_characters: usize,
    pub stop: Arc<[String]>,
    pub stop_token_ids: Arc<[u32]>,
    pub min_tokens: usize,
    pub echo: bool,
    /// The client wants only the echoed prompt. The one token that the engine samples is dropped.
    pub prompt_only: bool,
    pub permit: OwnedSemaphorePermit,
}

impl Generator {
    /// Refuses more generations than could ever run at once. A 429 would invite retries in vain.
    pub fn check_could_run(&self, given: usize) -> Result<(), ValidationError> {
        let max = self.limits.max_concurrent_requests;
        if given > max {
            return Err(ValidationError::Generations { max, given });
        }
        Ok(())
    }

    /// The choices are ordered by prompt, and choice i of a prompt has the seed plus i. Call this
    /// on a worker thread.
    pub fn prepare(
        &self,
        prompts: &[Prompt],
        choices_per_prompt: usize,
        mut parameters: Parameters,
    ) -> Result<PreparedRequest, RequestError> {
        if parameters.dialect == Some(ApiDialect::OpenAi) {
            (parameters.sampling).apply_defaults(&self.tokenizer.sampling_defaults);
        }
        if parameters.dialect.is_some() {
            parameters.sampling.translate_openai();
        }
        let sampling = parameters.sampling.resolve(self.watermark)?;
        parameters.check(&self.limits.under(parameters.dialect))?;
        if parameters.grammar.is_some() && self.compiler.is_none() {
            return Err(ValidationError::GrammarsDisabled.into());
        }
        let adapter = self.adapters.number(parameters.adapter.as_deref())?;
        let logit_bias = &parameters.sampling.logit_bias;
        self.check_ids(logit_bias.keys())?;
        let count = prompts.len().saturating_mul(choices_per_prompt);
        self.check_could_run(count)?;
        let (max, given) = (MAX_BIASES, logit_bias.len().saturating_mul(count));
        if given > max {
            return Err(ValidationError::Biases { max, given }.into());
        }
        let permits = Arc::clone(&self.permits).try_acquire_many_owned(count as u32);
        let mut permits = permits.map_err(|_| RequestError::Overloaded)?;

        let tokenized = prompts
            .iter()
            .map(|prompt| self.tokenize(prompt, &parameters));
        let tokenized: Vec<_> = tokenized.collect::<Result<_, _>>()?;
        let stop: Arc<[String]> = parameters.stop.into();
        let stop_token_ids: Arc<[u32]> = parameters.stop_token_ids.into();
        let eos_ids = self
            .tokenizer
            .eos_ids
            .iter()
            .filter(|_| !parameters.ignore_eos);
        let eos_ids: Arc<[u32]> = eos_ids.chain(&*stop_token_ids).copied().collect();
        let (mut choices, mut images) = (Vec::with_capacity(count), None);
        for (prompt, (ids, output_length)) in prompts.iter().zip(tokenized) {
            let prompt_characters = prompt.num_characters();
            let control_positions = self.tokenizer.control_tokens.positions(&ids);
            let mut embedded = Arc::default();
            match prompt {
                Prompt::WithImages(_, own) => images.insert(own.clone()).check_ids(&ids)?,
                Prompt::Embeddings(run) => embedded = Arc::from([run.clone()]),
                Prompt::Text(_) | Prompt::TokenIds(_) => {}
            }
            for number in 0..choices_per_prompt {
                let mut sampling = sampling.clone();
                sampling.logit_bias.clone_from(logit_bias);
                sampling.seed = (sampling.seed).map(|_| parameters.sampling.seed_of_choice(number));
                let request = Request {
                    prompt: ids.clone(),
                    control_positions: Arc::clone(&control_positions),
                    embedded: Arc::clone(&embedded),
                    adapter,
                    max_new_tokens: output_length.max(1),
                    eos_ids: Arc::clone(&eos_ids),
                    sampling,
                    top_n_tokens: parameters.top_n_tokens,
                    prompt_logprobs: parameters.prompt_logprobs,
                    prompt_top_n_tokens: parameters.prompt_top_n_tokens,
                };
                choices.push(PreparedChoice {
                    request,
                    prompt_characters,
                    stop: Arc::clone(&stop),
                    stop_token_ids: Arc::clone(&stop_token_ids),
                    min_tokens: parameters.min_tokens as usize,
                    echo: parameters.echo,
                    prompt_only: output_length == 0,
                    permit: permits.split(1).expect("there is a permit for each"),
                });
            }
        }
        let grammar = parameters.grammar;
        Ok(PreparedRequest {
            choices,
            grammar,
            images,
        })
    }

    /// Returns the prompt's ids, and how many tokens may follow them.
    fn tokenize(
        &self,
        prompt: &Prompt,
        parameters: &Parameters,
    ) -> Result<(Vec<u32>, usize), ValidationError> {
        let output_length = |input| parameters.output_length(input, &self.limits);
        let (ids, output_length) = match prompt {
            Prompt::TokenIds(ids) => {
                let output_length = output_length(ids.len())?;
                (ids.clone(), output_length)
            }
            Prompt::WithImages(..) | Prompt::Embeddings(_) if parameters.prompt_logprobs => {
                let what = "scoring a prompt that has images or embeddings";
                return Err(ValidationError::Unsupported(what));
            }
            // The shards do not read these ids.
            Prompt::Embeddings(run) => {
                let length = run.positions.len();
                return Ok((vec![0; length], output_length(length)?));
            }
            Prompt::Text(input) if input.text.is_empty() => {
                return Err(ValidationError::EmptyInput);
            }
            Prompt::Text(input) | Prompt::WithImages(input, _) => {
                let refuse = Overflow::StopAfter(self.limits.max_input_tokens);
                let overflow = parameters.truncate.map_or(refuse, Overflow::KeepLast);
                let encoded = self.tokenizer.encode_prompt(input, overflow)?;
                match output_length(encoded.ids.len()) {
                    Err(error) if encoded.is_partial => {
                        return Err(ValidationError::PromptTooLong(error.into()));
                    }
                    output_length => (encoded.ids, output_length?),
                }
            }
        };
        self.check_ids(&ids)?;
        Ok((ids, output_length))
    }

    fn check_ids<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> Result<(), ValidationError> {
        match ids.into_iter().find(|&&id| !self.tokenizer.has_id(id)) {
            Some(&id) => Err(ValidationError::UnknownToken(id)),
            None => Ok(()),
        }
    }
}
